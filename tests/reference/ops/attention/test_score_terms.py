"""`mask`, `bias`, `sinks` and `dlse`, with the gradients of bias and sinks."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch

from benchmarks.faults.operations import attention_terms
from fp8lab import compare, compare_kernel, reference, sweep, sweep_cases
from tests.problems import gaussian

from .test_attention import KV, Q, assert_exact

SINKS = np.array([2.0, -1.0, -np.inf, 6.0])
PROBLEMS = {
    "more keys": gaussian(40, 150, heads=4, kv_heads=2, batch=2, dim=8),
    "more queries": gaussian(300, 140, heads=4, batch=2, dim=8, v_dim=12),
    "packed": gaussian([70, 9], [33, 0], heads=4, kv_heads=2, dim=8),
}


def by_autograd(q, k, v, dout, *, bias=None, sinks=None, dlse=None, **options):
    """Float64 torch, in which the sink is one more column of the softmax."""
    given = {"q": q, "k": k, "v": v, "bias": bias, "sinks": sinks}
    leaves = {n: torch.tensor(x, requires_grad=True) for n, x in given.items() if x is not None}
    out, lse = in_torch(**leaves, **options)
    loss = (out * torch.tensor(dout)).sum()
    if dlse is not None:
        loss += (lse.nan_to_num(neginf=0) * torch.tensor(dlse)).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    named = {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return {"out": out.detach(), "lse": lse.detach()} | named


def in_torch(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    if cu_seqlens_q is None:
        return dense(q, k, v, **options)
    parts = []
    spans = zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True)
    for i, (rows, keys) in enumerate(spans):
        own = dict(options)
        for name in {"mask", "bias"} & own.keys():
            whole = torch.as_tensor(own[name]).expand(len(cu_seqlens_q) - 1, 4, 70, 33)
            own[name] = whole[i, :, : rows[1] - rows[0], : keys[1] - keys[0]]
        qkv = q[None, slice(*rows)], k[None, slice(*keys)], v[None, slice(*keys)]
        parts.append(dense(*qkv, **own))
    return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], 1)


def dense(
    q, k, v, mask=None, bias=None, sinks=None, causal=False, softcap=None, lse_includes_sinks=True
):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    s = torch.einsum("bmhd,bnhd->bhmn", q, k) * q.shape[-1] ** -0.5
    s = softcap * torch.tanh(s / softcap) if softcap else s
    s = s if bias is None else s + bias
    seen = torch.ones(s.shape, dtype=torch.bool)
    seen = seen.tril(s.shape[-1] - s.shape[-2]) if causal else seen
    s = s.masked_fill(~(seen if mask is None else seen & torch.as_tensor(mask)), -torch.inf)
    sinks = s.new_full((s.shape[1],), -torch.inf) if sinks is None else sinks
    every = torch.cat([s, sinks[:, None, None].expand(*s.shape[:3], 1)], -1)
    empty = every.isneginf().all(-1, keepdim=True)
    every = every.masked_fill(empty, 0)
    p = every.softmax(-1).masked_fill(empty, 0)[..., :-1]
    lse = every.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
    return torch.einsum("bhmn,bnhd->bmhd", p, v), lse if lse_includes_sinks else s.logsumexp(-1)


def with_features(name, feature):
    tensors, options = PROBLEMS[name]
    rng = np.random.default_rng(1)
    queries, keys = (70, 33) if name == "packed" else (tensors[0].shape[1], tensors[1].shape[1])
    mask = (rng.random((2, 1, queries, keys)) < 0.6) & (rng.random((queries, 1)) < 0.8)
    bias = rng.standard_normal((2, 4, queries, keys))
    dlse = rng.standard_normal((4, 79) if name == "packed" else (2, 4, queries))
    features = {
        "mask": {"mask": mask},
        "padding": {"mask": mask[:, :, 1:2], "causal": True},
        "bias with -inf": {"bias": np.where(mask, bias, -np.inf), "softcap": 1.5},
        "bias of heads": {"bias": bias[0], "causal": True},
        "bias of keys": {"bias": bias[0, 0, 0]},
        "bias of queries": {"bias": bias[:, :1, :, :1], "sinks": SINKS},
        "sinks": {"sinks": SINKS, "causal": True},
        "sinks outside the LSE": {"sinks": SINKS, "mask": mask, "lse_includes_sinks": False},
        "dlse": {"dlse": dlse, "causal": True},
        "all": {"mask": mask, "bias": bias[:, :1], "sinks": SINKS, "dlse": dlse, "causal": True},
    }
    return tensors, options | features[feature]


FEATURES = [
    *("mask", "padding", "bias with -inf", "bias of heads", "bias of keys", "bias of queries"),
    *("sinks", "sinks outside the LSE", "dlse", "all"),
]


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", PROBLEMS)
def test_exact_values_equal_float64_autograd(name, feature):
    tensors, options = with_features(name, feature)
    wanted = by_autograd(*tensors, **options)
    assert_exact(reference.attention(*tensors, **options), wanted)
    forward = {"out": wanted.pop("out"), "lse": wanted.pop("lse")}
    assert_exact(reference.attention_backward(*tensors, **forward, **options), wanted)


@pytest.mark.parametrize("recipe", ["generic", "bf16", "fp8lab_train"])
@pytest.mark.parametrize("feature", ["bias with -inf", "sinks outside the LSE", "all"])
def test_the_emulation_passes_and_replays_are_of_the_budgets_size(feature, recipe):
    tensors, options = with_features("packed", feature)
    expected = reference.attention(*tensors, **options, recipe=recipe)
    compare({name: x.emulated for name, x in expected.items()}, expected).check()
    for name, x in expected.items():
        places = {"dbias": {"batch": 0, "head": 0}, "dsinks": {}}
        place = places.get(name, {"sequence": 0, "head": 0})
        replays, budget = x.replay(place), (x.noise + x.bias)[x.index(place)]
        assert 0 < np.sqrt(np.mean(replays**2)) < 1.5 * np.sqrt(np.mean(budget**2)), name


def in_bf16(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).bfloat16() for shape in shapes]


def test_compare_kernel_judges_the_gradients_of_keywords():
    q, k, v, dout, bias = in_bf16(*[(2, 20, 4, 16)] * 4, (4, 20, 20))
    options = {"dout": dout, "bias": bias, "sinks": torch.randn(4), "dlse": torch.randn(2, 4, 20)}

    def check(kernel):
        return compare_kernel(reference.attention, kernel, q, k, v, recipe="bf16", **options)

    def sound(q, k, v, **terms):
        return dense(q.float(), k.float(), v.float(), **terms)

    def faulty(q, k, v, bias, sinks):
        return sound(q, k, v, bias=bias.detach(), sinks=2 * sinks - sinks.detach())

    report = check(sound)
    assert (report.ok, report.logic, list(report.tensors)[-2:]) == (
        True,
        "same",
        ["dbias", "dsinks"],
    )
    report = check(faulty)
    assert (report.findings[0].tensors, report.not_checked) == (("dsinks",), ("dbias",))


@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.bfloat16).min])
def test_rows_that_a_finite_bias_hides_need_only_be_finite(lowest):
    q, k, v, dout = in_bf16(*[(1, 20, 2, 16)] * 4)
    seen = torch.ones(20, 20, dtype=torch.bool).tril() & (torch.arange(20) >= 5)
    bias = torch.where(seen, 0, lowest)

    def kernel(q, k, v, bias):
        return dense(q.float(), k.float(), v.float(), bias=bias)

    with pytest.raises(ValueError, match="dout must be zero in a row whose keys are all hidden"):
        reference.attention(q, k, v, dout, bias=bias)
    dout[:, :5] = 0
    report = compare_kernel(reference.attention, kernel, q, k, v, dout=dout, bias=bias)
    assert (report.ok, report.logic, "hidden by a finite bias" in str(report)) == (
        True,
        "same",
        True,
    )
    expected = reference.attention(q, k, v, bias=bias)
    out, lse = dense(q.float(), k.float(), v.float(), mask=seen)
    assert compare({"out": out, "lse": lse}, expected).ok
    out[0, 0] = torch.nan
    assert not compare(out, expected).ok


def test_a_sample_of_heads_judges_only_the_sums_that_it_completes():
    (q, k, v, dout), _ = PROBLEMS["more keys"]
    options = {"bias": np.zeros((2, 4, 1, 150)), "sinks": SINKS}
    whole, part = (reference.attention(q, k, v, dout, **options, sample_heads=n) for n in (None, 3))
    for name, share in (("dbias", 3 / 4), ("dsinks", 1 / 2)):
        valid = part[name].valid
        assert valid.mean() == share
        np.testing.assert_allclose(part[name].exact[valid], whole[name].exact[valid])


@pytest.mark.parametrize(
    ("fault", "variety"),
    {
        "mask_added": "added", "mask_transposed": "transposed", "bias_before_softcap": "capped",
        "mask_empty_rows_nan": "empty rows: NaN", "bias_of_kv_head": "KV head's",
        "dbias_overwritten": "last sequence", "sinks_once_a_split": "repeated",
        "sinks_without_log2e": "base 2", "sinks_not_in_lse": "lse_includes_sinks=False",
    }.items(),
)  # fmt: skip
def test_a_fault_is_told_from_the_others_of_its_kind(fault, variety, rng):
    (q, k, v, dout), _ = gaussian(40, 40, heads=4, kv_heads=2, batch=2)
    mask = (rng.random((40, 40)) < 0.6) & (np.arange(40)[:, None] != 7)
    options = {"mask": mask, "bias": rng.normal(0, 2, (4, 40, 40)), "softcap": 3.0, "dout": dout}
    options |= {"sinks": rng.normal(4, 1, 4)} if "sinks" in fault else {}
    actual = attention_terms.attention(q, k, v, **options, fault=fault, splits=3)
    finding = compare(actual, reference.attention(q, k, v, **options)).findings[0]
    assert finding.params["variety"] == variety


@pytest.mark.parametrize(
    ("term", "misread", "variety"),
    [
        ("bias", lambda x: x / 4, "scaled"),
        ("bias", lambda x: x.mT, "transposed"),
        ("bias", lambda x: x[[0, 0]], "first sequence's"),
        ("bias", lambda x: x[:, [0, 0, 0, 0]], "first head's"),
        ("sinks", lambda x: x / 4, "scaled"),
        ("sinks", lambda x: x[[0, 0, 0, 0]], "first head's"),
    ],
)
def test_a_misread_term_explains_the_gradient_that_autograd_gives_it(term, misread, variety):
    torch.manual_seed(0)
    *inputs, dout = torch.randn(4, 2, 24, 4, 16).bfloat16()
    given = {term: torch.randn(2, 4, 24, 24) if term == "bias" else torch.arange(2.0, 6)}

    def kernel(q, k, v, **terms):
        return dense(q.float(), k.float(), v.float(), **{term: misread(terms[term])})[0].bfloat16()

    check = partial(compare_kernel, reference.attention, kernel, *inputs, recipe="bf16", **given)
    (finding,) = check(dout=dout).findings
    assert (finding.kind, finding.params["variety"]) == (term, variety)
    assert f"d{term}" in finding.tensors
    if variety == "scaled":
        report = check(logic=True)
        assert (report.logic, report.findings[0].kind) == ("different", term)


def test_a_sweep_has_these_features_only_on_request():
    def features(**limits):
        return {name for case in sweep_cases(reference.attention, **limits) for name in case.spec}

    assert features(also=("mask", "bias", "sinks")) - features() == {"mask", "bias", "sinks"}

    def kernel(q, k, v, mask=None, sinks=None):
        return dense(q.float(), k.float(), v.float(), mask=mask)

    skip = "backward", "causal", "window", "softmax_scale", "packed"
    limits = {"skip": skip, "max_length": 24, "dims": 16, "count": 0, "repeats": 1, "device": "cpu"}
    assert sweep(reference.attention, kernel, also="mask", **limits).ok
    assert sweep(reference.attention, kernel, also="sinks", **limits).findings[0].kind == "sinks"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": np.ones((6, 5))}, "mask must be boolean.* go in bias="),
        ({"mask": [[True]]}, "mask must be an array or None, got list"),
        ({"bias": np.ones((6, 5), bool)}, "bias must hold floats.* goes in mask="),
        (
            {"mask": np.ones((5, 6), bool)},
            r"mask must broadcast to .* \(1, 4, 6, 5\), got \(5, 6\)",
        ),
        ({"bias": np.ones((2, 6, 5))}, "bias must broadcast to"),
        ({"bias": np.ones((1, 1, 1, 1, 1))}, "bias must broadcast to"),
        ({"bias": np.full(5, np.inf)}, r"bias must be finite or -inf, got 5 NaN or \+inf"),
        ({"sinks": np.ones(2)}, r"sinks must have shape \(heads,\) = \(4,\), got \(2,\)"),
        ({"sinks": np.full(4, np.nan)}, "sinks must be finite or -inf"),
        ({"lse_includes_sinks": "no"}, "lse_includes_sinks must be True or False"),
        ({"dlse": np.ones((1, 4, 6))}, "dlse needs dout"),
        ({"dlse": np.ones((1, 6, 4)), "dout": Q}, r"dlse must have the LSE's shape \(1, 4, 6\)"),
        (
            {"q": Q[0], "k": KV[0], "v": KV[0], "mask": np.ones((3, 3), bool)}
            | {"cu_seqlens_q": [0, 2, 6], "cu_seqlens_k": [0, 2, 5]},
            r"mask must cover the longest sequence's \(queries, keys\) = \(4, 3\)",
        ),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        reference.attention(**{"q": Q, "k": KV, "v": KV} | change)
