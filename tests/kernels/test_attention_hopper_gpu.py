"""The Hopper kernels against the portable ones, which round alike. The reference judges both in
the other files; this one has the sizes at which programs take many jobs."""

import warnings
from functools import partial
from itertools import accumulate, product
from unittest import mock

import pytest
import torch

from fp8lab import compare_kernel, kernels, reference
from fp8lab.kernels.attn import chunks, dispatch, passes
from fp8lab.kernels.attn.scheme import retiled
from fp8lab.kernels.hopper import support
from fp8lab.kernels.launching import forget_plans
from fp8lab.kernels.replay import Replay
from fp8lab.reference import CUDNN, FP8LAB_128, ROCM, Quantized

from .running import assert_same, portable_only, run, with_lse

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
RECIPES = {name: name for name in ("fp8lab", "fp8lab_fast", "fp8lab_train", "cudnn", "mxfp8")}
RECIPES |= {"fp8lab_128": FP8LAB_128, "rocm": retiled(ROCM.with_formats("e4m3"))}

MIXED = [1500, 0, 1, 191, 192, 193, 64, 2100, 257, 5]
CASES = {
    "many jobs": (1000, 1100, {}),
    "causal": (2049, 2049, {"causal": True}),
    "blind rows": (900, 300, {"causal": True}),
    "top left": (300, 900, {"causal": True, "causal_align": "top_left"}),
    "window": (1300, 1500, {"window": (200, 70)}),
    "narrow window": (1300, 700, {"window": (3, 0), "causal_align": "top_left"}),
    "no scale": (200, 200, {"causal": True, "softmax_scale": 0.0}),
    "packed": (MIXED, MIXED[::-1], {}),
    "packed causal": (MIXED, MIXED, {"causal": True}),
}


def problem(name, dim):
    """q, k, v and dout with 16 and 4 heads of unequal size, and the options."""
    queries, keys, options = CASES[name]
    if isinstance(queries, list):
        options = options | {
            "cu_seqlens_q": [0, *accumulate(queries)],
            "cu_seqlens_k": [0, *accumulate(keys)],
        }
    torch.manual_seed(0)
    tensors = []
    for tokens, heads in ((queries, 16), (keys, 4), (keys, 4), (queries, 16)):
        shape = [sum(tokens)] if isinstance(tokens, list) else [3, tokens]
        x = torch.randn(*shape, heads, dim, device=DEVICE)
        tensors.append((x * torch.linspace(0.3, 2, heads, device=DEVICE)[:, None]).bfloat16())
    return tensors, options


def assert_alike(got, wanted):
    """Float32 sums in another order flip a few roundings, and no more."""
    for name, x in wanted.items():
        y, finite = got[name], x.isfinite()
        assert torch.equal(y[~finite], x[~finite]), name
        error, size = (float(z[finite].double().norm()) for z in (y - x, x))
        assert error <= 2e-3 * size, name
        share = float(torch.isclose(y, x, rtol=1e-4, atol=1e-5).float().mean())
        assert share > 0.98, name


def assert_as_portable(function, *tensors, **options):
    """The third run is a replay of the second."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", support.FallbackWarning)
        support.warn_of_fallback.cache_clear()
        got = function(*tensors, **options)
    for _ in range(3):
        assert_same(function(*tensors, **options), got)
    with portable_only():
        assert_alike(got, function(*tensors, **options))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("packed", "dim"), [(False, 128), (True, 128), (False, 64)])
def test_training_gives_the_portable_results_and_the_same_bits_every_run(packed, dim, recipe):
    for name in (name for name in CASES if name.startswith("packed") == packed):
        tensors, options = problem(name, dim)
        options = {"window": (2**20, 2**20)} | options  # so that one portable kernel serves all
        print(name)
        assert_as_portable(run, *tensors, recipe=RECIPES[recipe], **options)


@pytest.mark.parametrize("recipe", RECIPES)
def test_compare_kernel_on_keys_and_values_with_a_mean(recipe):
    (q, k, v, dout), options = problem("causal", 128)
    q, k, v, dout = (x[:2, :700, : x.shape[2] // 4] for x in (q, k + 2, v + 2, dout))
    judged_by = ROCM.with_formats("e4m3") if recipe == "rocm" else RECIPES[recipe]
    kernel = partial(with_lse, recipe="rocm" if recipe == "rocm" else judged_by)
    compare_kernel(
        reference.attention, kernel, q, k, v, dout=dout, recipe=judged_by, **options
    ).check()


@pytest.mark.parametrize(
    ("recipe", "name", "dim", "features"),
    [
        ("fp8lab", "window", 128, "dropout softcap alibi"),
        ("fp8lab_128", "packed causal", 64, "dropout"),
        ("fp8lab_fast", "blind rows", 128, "softcap alibi"),
        ("fp8lab_train", "window", 128, "dropout softcap"),
        ("rocm", "packed causal", 128, "dropout alibi"),
        ("mxfp8", "top left", 128, "dropout softcap alibi"),
    ],
)
def test_features(recipe, name, dim, features):
    tensors, options = problem(name, dim)
    known = {
        "dropout": {"dropout_p": 0.2, "dropout_seed": 7},
        "softcap": {"softcap": 2.0},
        "alibi": {"alibi_slopes": torch.linspace(0, 0.1, 16, device=DEVICE)},
    }
    for feature in features.split():
        options = options | known[feature]
    assert_as_portable(run, *tensors, recipe=RECIPES[recipe], **options)


def in_two_calls(*tensors, delta=None, **options):
    """With any amaxes, and with results that are FP8 as their codes."""
    out, lse, *amaxes = kernels.attention(*tensors[:3], return_lse=True, **options)
    delta = None if delta is None else torch.full_like(lse, delta)
    grads = kernels.attention_backward(*tensors, out=out, lse=lse, delta=delta, **options)
    return {i: getattr(x, "codes", x).float() for i, x in enumerate((out, lse, *amaxes, *grads))}


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("fp8lab_train", {}),
        ("fp8lab_train", {"delta": 0.1}),
        ("cudnn_mxfp8", {}),
        (RECIPES["rocm"], {"return_amax": True}),
    ],
    ids=["train", "train with delta", "cudnn_mxfp8", "rocm"],
)
def test_the_backward_alone(recipe, options):
    tensors, masks = problem("blind rows", 128)
    assert_as_portable(in_two_calls, *tensors, recipe=recipe, **masks, **options)


@pytest.mark.parametrize("gradients", ["e4m3", "e5m2"])
def test_cudnns_given_scales_amaxes_and_fp8_results(gradients):
    (*qkv, dout), options = problem("causal", 128)
    codes = [x.to(torch.float8_e4m3fn) for x in qkv]
    codes += [dout.to(torch.float8_e5m2 if gradients == "e5m2" else torch.float8_e4m3fn)]
    params = {"scale_s": 200, "scale_dP": 99, "scale_o": 50, "scale_dQ": 20, "descale_dO": 0.7}
    options = options | {"fp8_params": params, "return_amax": True}
    assert_as_portable(
        in_two_calls, *codes, recipe=CUDNN.with_formats(gradients=gradients), **options
    )


@pytest.mark.parametrize("units", [1, 2, 9])
def test_chunks_of_stored_ds_change_no_bit(units, monkeypatch):
    """There are three sequences of four KV heads."""
    tensors, options = problem("window", 128)
    whole = run(*tensors, recipe="fp8lab_fast", **options)
    monkeypatch.setattr(chunks, "MOST_BYTES", units * 4 * 1408 * 1536)
    monkeypatch.setattr(chunks, "processor_count", lambda device: 0)
    forget_plans()
    assert_same(run(*tensors, recipe="fp8lab_fast", **options), whole)
    forget_plans()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_training_step_is_replayed(recipe):
    tensors, options = problem("causal", 128)
    forget_plans()
    for _ in range(2):
        run(*tensors, recipe=RECIPES[recipe], **options)
    assert [type(plan) for plan in dispatch._run.plans.values()] == [Replay, Replay]


@pytest.mark.parametrize("recipe", ["fp8lab", "fp8lab_train", "cudnn"])
def test_under_a_triton_that_has_not_run_the_kernels_pass_their_check(recipe, monkeypatch):
    tensors, options = problem("causal", 128)
    wanted = run(*tensors, recipe=recipe, **options)
    monkeypatch.setattr(support, "RUN_ON_A_GPU", ())
    monkeypatch.setattr(support, "_passed", {})
    forget_plans()
    assert_same(run(*tensors, recipe=recipe, **options), wanted)
    assert list(support._passed.values()) == [True, True]


def from_codes(tensors, descales, **options):
    *qkv, dout = (
        Quantized(x, torch.tensor(descale, device=DEVICE), "e4m3")
        for x, descale in zip(tensors, descales, strict=True)
    )
    out, lse = kernels.attention(*qkv, return_lse=True, **options)
    grads = kernels.attention_backward(*qkv, dout, out=out, lse=lse, **options)
    return dict(zip(("out", "lse", "dq", "dk", "dv"), (out, lse, *grads), strict=True))


@pytest.mark.parametrize("recipe", ["fp8lab", "fp8lab_128", "fp8lab_fast"])
@pytest.mark.parametrize("name", ["blind rows", "packed"])
def test_codes_are_read_in_place_whatever_their_descale(name, recipe):
    tensors, options = problem(name, 128)
    codes = [(8 * x).to(torch.float8_e4m3fn) for x in tensors]
    for where, sign in product(range(4), (1, -1, 0)):
        descales = [0.11, 0.13, 3.0, 0.2]
        descales[where] *= sign
        assert_as_portable(from_codes, codes, descales, recipe=RECIPES[recipe], **options)


@pytest.mark.parametrize("dim", [64, 128])
def test_the_backward_in_place_gives_the_bits_of_its_copies(dim):
    """With a descale for each sequence and head of q and v, and one for all of k and of dout."""
    tensors, options = problem("window", dim)
    *qkv, dout = (
        kernels.quantize(x, "e4m3", block=block)
        for x, block in zip(tensors, [(-1, 1, -1), None] * 2, strict=True)
    )
    out, lse = kernels.attention(*qkv, return_lse=True, **options)
    backward = partial(kernels.attention_backward, *qkv, dout, out=out, lse=lse, **options)
    got = backward()
    forget_plans()
    with mock.patch.object(passes, "in_place", return_value={}):
        assert all(map(torch.equal, got, backward()))


@pytest.mark.parametrize("dim", [64, 128])
def test_where_codes_lie_changes_no_bit(dim):
    """The same values with heads first, inside a wider tensor, and at an odd address."""
    tensors, options = problem("top left", dim)
    q, k, v = (x.to(torch.float8_e4m3fn) for x in tensors[:3])
    wanted = kernels.attention(q, k, v, **options)
    turned = [x.transpose(1, 2).contiguous() for x in (q, k, v)]
    assert torch.equal(kernels.attention(*turned, layout="bhsd", **options).transpose(1, 2), wanted)
    for start in (16, 1):
        wider = torch.full((*k.shape[:3], dim + 32), torch.nan, device=DEVICE).to(k.dtype)
        inside = wider[..., start : start + dim].copy_(k)
        assert torch.equal(kernels.attention(q, inside, v, **options), wanted)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-20), (torch.float16, 1.0)])
def test_other_dtypes_and_padded_head_dims(dtype, size):
    (q, k, v, dout), options = problem("blind rows", 100)
    tensors = [x.to(dtype) for x in (q, k, v[..., :72], dout[..., :72] * size)]
    got = run(*tensors, **options, lse_layout="bsh")
    with portable_only():
        assert_alike(got, run(*tensors, **options, lse_layout="bsh"))


@pytest.mark.parametrize("recipe", ["fp8lab", "fp8lab_train"])
@pytest.mark.parametrize("where", range(4), ids=["q", "k", "v", "dout"])
def test_nan_spreads_through_its_sequence_and_head_and_no_further(where, recipe):
    tensors, options = problem("packed causal", 128)
    options = options | {"recipe": recipe}
    clean = run(*tensors, **options)
    tensors[where][1700, 0, 5] = torch.nan
    own = slice(1692, 1884)  # the sequence of 192 tokens
    got = run(*tensors, **options)
    for name in ("dq", "dk") if where == 3 else ("out", "dq", "dk"):
        assert got[name][own, 0].isnan().all(), name
        got[name][own, : 1 if name == "dk" else 4] = clean[name][own, : 1 if name == "dk" else 4]
        assert torch.equal(got[name], clean[name]), name
