"""Casts as public projects compute them, written in torch, against the default reference."""

import numpy as np
import pytest
import torch

from fp8lab import compare, reference
from fp8lab.reference import Quantized, quantize

FP8 = torch.float8_e4m3fn
TOP = torch.tensor(448.0)


def one_ulp_off(amax):
    """A GPU's approximate reciprocal is sometimes an ulp too large or too small."""
    scale = 1 / (amax / TOP)
    nudged = (scale.view(torch.int32) + torch.randint(-1, 2, scale.shape).int()).view(torch.float32)
    return torch.where(torch.frexp(scale).mantissa == 0.5, scale, nudged)


# Each gives the scaled values and the descale.
WAYS = {
    "deepseek": lambda x, amax: (x / (amax / TOP), amax / TOP),
    "deepgemm": lambda x, amax: (x * (1 / (amax / TOP)), amax / TOP),
    "vllm": lambda x, amax: (x / (amax * (1 / TOP)), amax * (1 / TOP)),
    "fbgemm": lambda x, amax: (x * (TOP / amax), 1 / (TOP / amax)),
    "approximate": lambda x, amax: (x * one_ulp_off(amax), amax / TOP),
}
EXACT_WAYS = [way for way in WAYS if way != "approximate"]


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(256, 256).bfloat16()


def cast(x, way, rounding=lambda y: y):
    scaled, descale = WAYS[way](x.float(), x.float().abs().amax(-1, keepdim=True).clamp(1e-12))
    return Quantized(rounding(scaled).to(FP8), descale, "e4m3", -1)


def stepped(to_integer):
    def rounding(y):
        step = 2.0 ** (torch.frexp(y).exponent.clamp(-5) - 4)
        return to_integer(y / step) * step

    return rounding


@pytest.mark.parametrize("way", WAYS)
def test_each_order_of_the_arithmetic_passes(way, x):
    x[3] = 0
    wanted, got = quantize(x, "e4m3", block=-1), cast(x, way)
    assert (got.dequantize() != wanted.dequantize()).any()
    compare(got, wanted).check()


@pytest.mark.parametrize("way", EXACT_WAYS)
@pytest.mark.parametrize(
    ("to_integer", "cause"),
    [
        (torch.trunc, "the cast rounds toward zero"),
        (lambda y: torch.trunc(y.double() + y.sign() / 2).float(), "ties round away from zero"),
    ],
)
def test_a_wrong_rounding_fails_in_each_order(way, to_integer, cause, x):
    report = compare(cast(x, way, stepped(to_integer)), quantize(x, "e4m3", block=-1))
    assert (report.verdict, report.findings[0].kind) == ("fault", "rounding_mode")
    assert cause in report.findings[0].cause


@pytest.mark.parametrize(
    ("way", "name"),
    [("deepseek", "divide"), ("deepgemm", "reciprocal"), ("vllm", "divide_by_product")],
)
def test_cast_gives_a_projects_very_codes(way, name, x):
    ours = quantize(x, "e4m3", block=-1, cast=name)
    np.testing.assert_array_equal(ours.dequantize(), cast(x, way).dequantize())


def test_codes_under_a_nan_scale_do_not_count(x):
    x[5, 5] = torch.nan
    wanted = quantize(x, "e4m3", block=-1)
    compare(cast(x, "deepseek"), wanted).check()
    assert not compare(cast(x.nan_to_num(), "deepseek"), wanted).ok


@pytest.mark.parametrize("way", EXACT_WAYS)
@pytest.mark.parametrize("casts_b", [True, False])
def test_a_matmul_that_casts_in_another_order_passes(way, casts_b, x):
    a, b = (quantize(part, "e4m3", block=-1) for part in (x[:128], x[128:]))
    own_b = cast(x[128:], way) if casts_b else b
    out = torch.tensor(cast(x[:128], way).dequantize() @ own_b.dequantize().T)
    compare(out.bfloat16(), reference.scaled_matmul(a, b)).check()
    assert compare((out * 1.01).bfloat16(), reference.scaled_matmul(a, b)).verdict == "fault"


def torch_attention(q, k, v):
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return (scores.softmax(-1) @ v).transpose(1, 2).float(), scores.logsumexp(-1).float()


@pytest.mark.parametrize("way", EXACT_WAYS)
def test_an_attention_that_casts_in_another_order_passes(way, x):
    inputs = (2 * x[:192]).view(3, 1, 128, 2, 64)
    results = torch_attention(*(torch.tensor(cast(y, way).dequantize()) for y in inputs))
    recipe = reference.GENERIC.with_inputs(reference.InputCast(block=(1, 1, -1)))
    compare(results, reference.attention(*inputs, recipe=recipe)).check()
    compare(results, reference.attention(*(quantize(y, "e4m3", block=-1) for y in inputs))).check()


def test_rocm_may_scale_its_inputs_in_bf16(x):
    def in_bf16(y):
        amax = y.abs().amax((1, 3), keepdim=True)
        scale, descale = (240 / amax.float()).bfloat16(), (amax.float() / 240).bfloat16()
        return (y * scale).clamp(-240, 240).to(torch.float8_e4m3fnuz).float() * descale

    inputs = x[:192].view(3, 1, 128, 2, 64)
    results = torch_attention(*map(in_bf16, inputs))
    report = compare(results, reference.attention(*inputs, recipe="rocm"))
    assert (report.verdict, "scaled in bf16" in report.notes[0]) == ("noise", True)


def test_transformer_engines_nvfp4_has_no_floor(rng):
    x = rng.standard_normal((64, 256), np.float32)
    x[0] *= 1e-5
    blocks, scale = x.reshape(64, 16, 16), np.float32(448 * 6) / np.abs(x).max()
    stored = reference.encode(np.abs(blocks).max(2) * (scale * np.float32(1 / 6)), "e4m3")
    scaled = blocks * (1 / (reference.decode(stored, "e4m3") * (1 / scale)))[..., None]
    codes = reference.encode(scaled, "e2m1").reshape(x.shape)
    theirs = Quantized(codes, stored, "e2m1", 16, scale_format="e4m3", tensor_descale=1 / scale)
    compare(theirs, quantize(x, "e2m1", block=16, rule="nvfp4_te")).check()
    report = compare(theirs, quantize(x, "e2m1", block=16, rule="nvfp4"))
    assert (report.verdict, report.findings[0].fix) == ("convention", 'rule="nvfp4_te"')
