"""Windows, softcap, ALiBi, dropout, V's own head dim, LSE conventions and the backward alone."""

import numpy as np
import pytest

from fp8lab import compare, reference
from fp8lab.reference.ops.attention.dropout import philox
from tests import oracles
from tests.problems import gaussian

from .test_attention import KV, Q, assert_exact

PROBLEMS = {
    "more keys": gaussian(70, 300, heads=4, kv_heads=2, batch=2, v_dim=20),
    "more queries": gaussian(700, 290, heads=4, batch=2, dim=8, v_dim=40),
    "packed": gaussian([130, 9], [65, 0], heads=4, kv_heads=2),
}
MASK = np.random.default_rng(0).random((2, 4, 700, 300)) > 0.3
SLOPES = np.array([[0.5, 0.1, 0.01, 0], [0.2, 0.3, 0.02, 1]])
FEATURES = {
    "window": {"window": (20, 3)},
    "one key": {"window": (0, 0), "causal_align": "top_left"},
    "causal window": {"window": (140, 9), "causal": True},
    "left only": {"window": (5, -1), "causal_align": "top_left"},
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi_slopes": SLOPES[0]},
    "dropout": {"dropout_p": 0.3},
    "all": {"window": (200, 50), "softcap": 2, "alibi_slopes": SLOPES, "dropout_p": 0.3},
}


def problem(name, feature):
    tensors, options = PROBLEMS[name]
    options = options | FEATURES[feature]
    if "dropout_p" in options:
        own = MASK[..., : tensors[0].shape[1], : tensors[1].shape[1]]
        options["dropout_mask"] = MASK if name == "packed" else own
    return tensors, options


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", PROBLEMS)
def test_exact_values_equal_float64_autograd(name, feature):
    tensors, options = problem(name, feature)
    wanted = oracles.with_gradients(*tensors, **options)
    assert_exact(reference.attention(*tensors, **options), wanted)
    forward = {"out": wanted.pop("out"), "lse": wanted.pop("lse")}
    assert_exact(reference.attention_backward(*tensors, **forward, **options), wanted)


@pytest.mark.parametrize(
    ("feature", "fault"),
    [
        ("window", {"window": (21, 3)}),
        ("softcap", {"softcap": None}),
        ("alibi", {"alibi_slopes": SLOPES[0] * 1.1}),
        ("dropout", {"dropout_p": 0.28}),
        ("dropout", {"dropout_mask": np.roll(MASK, 1, -1)[:, :, :70]}),
    ],
)
def test_a_feature_that_is_slightly_off_is_a_fault(feature, fault):
    tensors, options = problem("more keys", feature)
    out = oracles.with_gradients(*tensors, **options | fault)["out"]
    assert compare(out, reference.attention(*tensors[:3], **options)).verdict == "fault"


@pytest.mark.parametrize(("name", "layout"), [("more keys", "bsh"), ("packed", "th")])
def test_lse_conventions(name, layout):
    tensors, options = PROBLEMS[name]
    wanted = oracles.with_gradients(*tensors, **options)
    lse = (wanted["lse"].swapaxes(-1, -2) / np.log(2)).nan_to_num(neginf=7)
    options = options | {"lse_layout": layout, "empty_lse": 7}
    expected = reference.attention(*tensors, **options, lse_base=2)
    assert_exact(expected, wanted | {"lse": lse})
    assert compare({"lse": expected["lse"].emulated}, expected).ok
    backward = reference.attention_backward(
        *tensors, out=wanted["out"], lse=lse, **options, lse_base="2"
    )
    np.testing.assert_allclose(backward["dk"].exact, wanted["dk"], atol=1e-10)
    report = compare({"lse": lse}, reference.attention(*tensors, **options))
    assert (report.verdict, report.findings[0].kind) == ("convention", "lse_base")
    assert 'pass lse_base="2"' in report.findings[0].message


def test_the_backward_takes_out_lse_and_delta_as_given():
    tensors, _ = gaussian(40, 50)
    right = oracles.with_gradients(*tensors)
    delta = (right["out"].numpy() * tensors[3]).sum(-1).swapaxes(1, 2)
    halved = reference.attention_backward(
        *tensors, out=None, lse=right["lse"] + np.log(2), delta=delta
    )
    assert_exact(halved, {name: right[name] / 2 for name in ("dq", "dk", "dv")})
    no_delta = reference.attention_backward(*tensors, out=0 * right["out"], lse=right["lse"])
    report = compare({name: right[name] for name in no_delta}, no_delta)
    assert [report.tensors[name].ok for name in ("dq", "dk", "dv")] == [False, False, True]


def test_philox_gives_random123s_known_answers():
    def words(seed, *counter):
        return [int(x[0]) for x in philox(seed, [np.array([c], np.uint64) for c in counter])]

    assert words(0, 0, 0, 0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    of_pi = words(0x299F31D0_A4093822, 0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)
    assert of_pi == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_a_seed_stands_for_its_mask():
    tensors, options = problem("more queries", "all")
    mask = reference.dropout_mask(-5, 0.3, (2, 4, 700, 290))
    assert mask.mean() == pytest.approx(0.7, abs=0.002)
    assert (mask[0, 0] == mask[1, 0]).mean() == pytest.approx(0.58, abs=0.01)
    got = reference.attention(*tensors, **options | {"dropout_mask": None, "dropout_seed": -5})
    assert_exact(got, oracles.with_gradients(*tensors, **options | {"dropout_mask": mask}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 5}, r"window must be \(left, right\)"),
        ({"window": (-2, 0)}, r"window must be \(left, right\), each -1 or more"),
        ({"softcap": -1}, "softcap must be a finite number"),
        ({"alibi_slopes": np.ones(2)}, r"alibi_slopes must have shape \(4,\) or \(1, 4\)"),
        ({"alibi_slopes": np.full(4, np.nan)}, "alibi_slopes must be finite"),
        ({"dropout_p": 1}, "dropout_p must be at least 0 and under 1"),
        ({"dropout_p": 0.1}, "dropout_p needs either dropout_seed"),
        ({"dropout_seed": 1}, "dropout_seed needs a dropout_p above 0"),
        ({"dropout_p": 0.1, "dropout_seed": 0.5}, "dropout_seed must be one integer"),
        ({"dropout_p": 0.1, "dropout_mask": np.ones((1, 4, 6, 5))}, "dropout_mask must be boolean"),
        (
            {"dropout_p": 0.1, "dropout_mask": MASK},
            r"dropout_mask must have shape .* \(1, 4, 6, 5\)",
        ),
        ({"lse_base": 10}, "lse_base must be one of"),
        ({"lse_layout": "th"}, "lse_layout must be one of None, 'bhs', 'bsh'"),
        ({"v": KV[..., :3]}, r"dout must have the output's shape \(1, 6, 4, 3\)"),
        ({"out": None}, "lse must be given, and out too unless delta is"),
        ({"lse": np.ones((1, 6, 4))}, r"lse must have shape \(1, 4, 6\) for lse_layout='bhs'"),
        ({"lse": np.full((1, 4, 6), -np.inf)}, "lse must be that of these inputs, got -inf"),
        ({"recipe": "fa3"}, "'fa3' has no backward pass"),
        ({"casual": True}, "unexpected keyword argument 'casual'"),
    ],
)
def test_bad_input(change, message):
    arguments = {"q": Q, "k": KV, "v": KV, "dout": Q, "out": Q, "lse": np.ones((1, 4, 6))}
    with pytest.raises((ValueError, TypeError), match=message):
        reference.attention_backward(**arguments | change)
