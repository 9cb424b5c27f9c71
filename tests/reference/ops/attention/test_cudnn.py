"""The `cudnn` recipe, against recordings of cuDNN and of Hopper's fast accumulator."""

from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fp8lab import compare, reference
from fp8lab.reference import CUDNN, FA3, Quantized, decode, encode
from tests import oracles
from tests.problems import gaussian

FOLDER = Path(__file__).parents[3] / "recordings"
RECORDED = np.load(FOLDER / "cudnn_attention.npz")
PARAMS = {key.partition("/")[2]: RECORDED[key] for key in RECORDED if key.startswith("params/")}
INPUTS = [RECORDED[name].view(ml_dtypes.float8_e4m3fn) for name in ("q", "k", "v", "do")]


def results_of(mask):
    names = {"out": "o", "dq": "dq", "dk": "dk", "dv": "dv"}
    return {name: RECORDED[f"{mask}/{x}"].view(INPUTS[0].dtype) for name, x in names.items()}


def options_of(mask):
    return {"causal": mask == "causal", "recipe": "cudnn", "fp8_params": PARAMS}


@pytest.mark.parametrize("mask", ["full", "causal"])
@pytest.mark.parametrize("form", ["codes", "Quantized", "restored"])
def test_cudnns_results_pass_but_for_its_real_fault_in_dv(mask, form):
    actual, inputs = results_of(mask), INPUTS
    if form != "codes":
        actual = {name: Quantized(x, 1 / 64, "e4m3") for name, x in actual.items()}
        inputs = [Quantized(x, 1 / 64, "e4m3") for x in inputs]
    if form == "restored":
        actual = {name: x.dequantize() for name, x in actual.items()}
        inputs = [x.dequantize() for x in inputs]
    report = compare(actual, reference.attention(*inputs, **options_of(mask)))
    assert [name for name, x in report.tensors.items() if x.ok] == ["out", "dq", "dk"]
    (finding,) = report.findings
    assert (finding.kind, finding.tensors) == ("gain", ("dv",))
    assert finding.factor == pytest.approx(0.25, rel=0.01)


@pytest.mark.parametrize("mask", ["full", "causal"])
def test_the_emulation_gives_nine_in_ten_of_cudnns_codes(mask):
    recorded = results_of(mask)
    whole = reference.attention(*INPUTS, **options_of(mask))
    forward = {"out": recorded["out"], "lse": whole["lse"].emulated}
    backward = reference.attention_backward(*INPUTS, **forward, **options_of(mask))
    assert compare({name: recorded[name] for name in ("dq", "dk")}, backward).ok
    for name, expected in (("out", whole), ("dq", backward), ("dk", backward)):
        codes = encode(expected[name].emulated * 64, "e4m3")
        assert (decode(codes, "e4m3") == recorded[name].astype(np.float32)).mean() >= 0.9, name


def test_the_fast_accumulator_is_a_fault_unless_the_recipe_has_it():
    recorded = np.load(FOLDER / "long_context.npz")
    inputs = [Quantized(recorded[name][None, :, None], 1.0, "e4m3") for name in "qkv"]
    fast, promoted = (
        recorded[f"out_{name}"][None, :, None].astype(ml_dtypes.bfloat16)
        for name in ("fast", "promoted")
    )
    generic, fa3 = (reference.attention(*inputs, recipe=name) for name in ("generic", FA3))
    assert compare(promoted, generic).verdict == "noise"
    assert compare(fast, generic).verdict == "fault"
    assert compare(fast, fa3).verdict == "noise"
    assert (fa3["out"].emulated.astype(ml_dtypes.bfloat16) == fast).mean() > 0.9


def test_scale_dp_applies_to_ds_times_the_softmax_scale():
    tensors, _ = gaussian(64, 64, heads=1)
    amax = reference.attention(*tensors, recipe=CUDNN, return_amax=True)["amax_dP"].exact

    def error(scale):
        dq = reference.attention(*tensors, recipe=CUDNN, fp8_params={"scale_dP": scale})["dq"]
        assert compare(dq.emulated, dq).ok  # what the caller's scale clips is no fault
        return np.abs(dq.emulated - dq.exact).max() / np.abs(dq.exact).max()

    assert error(448 / amax) < 0.07
    assert error(4 * 448 / amax) > 0.2


def test_amaxes_are_those_of_float64_and_are_judged():
    tensors, _ = gaussian(90, 90, heads=1)
    expected = reference.attention(*tensors, return_amax=True, softmax_scale=0.2)
    exact = oracles.with_gradients(*tensors, softmax_scale=0.2)
    q, k, v, dout = (x[0, :, 0] for x in tensors)
    p = np.exp(q @ k.T * 0.2 - exact["lse"][0].numpy().T)
    ds = p * (dout @ v.T - (dout * (p @ v)).sum(1, keepdims=True)) * 0.2
    of = {"s": p, "o": exact["out"], "dQ": exact["dq"], "dK": exact["dk"], "dV": exact["dv"]}
    amaxes = {f"amax_{name}": np.abs(np.asarray(x)).max() for name, x in (of | {"dP": ds}).items()}
    for name, amax in amaxes.items():
        assert expected[name].exact == pytest.approx(amax)
        assert compare({name: np.float32(amax)}, expected).ok
        assert compare({name: np.float32(amax * 2)}, expected).verdict == "fault"


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_restored_results_are_judged_on_their_own_grid(dtype):
    """With V of a large mean, the output's rounding is far above all other noise."""
    q, k, v, _ = gaussian(200, 200)[0]
    by_amax = CUDNN.with_casts(out=replace(CUDNN.inputs, rule="amax"))
    out = reference.attention(q, k, v + 3, recipe=by_amax)["out"].emulated
    expected = reference.attention(q, k, v + 3, recipe=CUDNN)
    assert compare(out.astype(dtype), expected).verdict == "noise"
    assert compare((out * 1.04).astype(dtype), expected).findings[0].kind == "gain"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"recipe": "rocm"}, "fp8_params needs a recipe with one scale for each tensor"),
        ({"fp8_params": {"scale_p": 1}}, "fp8_params' keys must be among .* got 'scale_p'"),
        ({"fp8_params": {"scale_s": 0}}, r"fp8_params\['scale_s'\] must be positive and finite"),
        ({"fp8_params": {"scale_s": np.ones(2)}}, "must be one number"),
        ({"fp8_params": PARAMS | {"descale_s": 1}}, r"'descale_s'\] must be 1 / scale_s"),
        ({"q": Quantized(INPUTS[0], 0.5, "e4m3")}, "q must have the descale that fp8_params gives"),
    ],
)
def test_bad_params(change, message):
    with pytest.raises(ValueError, match=message):
        reference.attention(**dict(zip("qkv", INPUTS, strict=False)) | options_of("full") | change)
