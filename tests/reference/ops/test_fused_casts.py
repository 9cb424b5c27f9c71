"""The references of the fused casts, against torch's own functions and planted faults."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.faults.operations.fused_casts import ENTRIES
from benchmarks.faults.sweeps import swept
from fp8lab import compare, compare_kernel, reference, sweep
from fp8lab.reference import quantize, rms_norm_quantize, swiglu_quantize

CASTS = [
    {"block": -1},
    {"block": None, "format": "e5m2"},
    {"block": 128, "rule": "pow2"},
    {"block": 32, "rule": "mx_floor"},
    {"block": (16, 32), "format": "e4m3fnuz"},
    {"block": 16, "rule": "nvfp4", "format": "e2m1"},
]


def randn(rng, *shape, dtype=torch.bfloat16):
    return torch.tensor(rng.standard_normal(shape)).to(dtype)


def gpt_oss(x):
    gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def silu_and_mul(x, function=F.silu):
    gate, up = x.chunk(2, -1)
    return function(gate) * up


def norm(x, weight, eps=1e-6):
    """In x's dtype but for the statistic, as Llama's is."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


def test_the_exact_values_are_torchs(rng):
    x, residual = (randn(rng, 2, 5, 48, dtype=torch.float64) * 4 for _ in range(2))
    weight = randn(rng, 48, dtype=torch.float64)
    found = rms_norm_quantize(x, weight, residual=residual, eps=0.1)
    np.testing.assert_allclose(found["out"].exact, F.rms_norm(x + residual, (48,), weight, 0.1))
    np.testing.assert_allclose(found["residual"].exact, x + residual)
    for activation, wanted in (
        ("silu", silu_and_mul(x)),
        ("gelu", silu_and_mul(x, F.gelu)),
        ("gelu_tanh", silu_and_mul(x, lambda g: F.gelu(g, approximate="tanh"))),
        ("swigluoai", gpt_oss(x)),
    ):
        exact = swiglu_quantize(x, activation=activation)["out"].exact
        np.testing.assert_allclose(exact, wanted, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cast", CASTS, ids=str)
def test_chains_of_16_bit_kernels_pass(cast, dtype, rng):
    cast = {"format": "e4m3"} | cast
    x, residual, weight = (randn(rng, *s, dtype=dtype) for s in ((64, 320), (64, 320), (320,)))
    x[3] = residual[3] = 0
    actual = quantize(norm(x + residual, weight), **cast), x + residual
    compare(actual, rms_norm_quantize(x, weight, residual=residual, **cast)).check()
    compare(quantize(silu_and_mul(x * 3), **cast), swiglu_quantize(x * 3, **cast)).check()
    expected = swiglu_quantize(x * 5, activation="swigluoai", **cast)
    compare(quantize(gpt_oss(x * 5), **cast), expected).check()


def test_float16_may_lose_its_smallest_values(rng):
    x = randn(rng, 8, 256, dtype=torch.float16) * 1e-3
    compare(quantize(silu_and_mul(x), "e4m3", block=-1), swiglu_quantize(x)).check()


def test_a_nan_may_spoil_its_block_or_only_itself(rng):
    x = randn(rng, 8, 256)
    x[2, 5] = torch.nan
    y, expected = silu_and_mul(x), swiglu_quantize(x, block=32)
    compare(quantize(y, "e4m3", block=32), expected).check()
    alone = quantize(y.nan_to_num(), "e4m3", block=32)
    assert not compare(alone, expected).ok
    alone.codes[2, 5] = 0x7F
    compare(alone, expected).check()


def test_a_wrong_descale_is_placed_by_its_scale_group(rng):
    x, weight = randn(rng, 16, 512), randn(rng, 512)
    out = quantize(norm(x, weight), "e4m3", block=128)
    out.descale[4:8, 2] *= 1.03
    report = compare(out, rms_norm_quantize(x, weight, block=128))
    assert not report.tensors["out.descale"].ok
    for finding in report.findings:
        assert (finding.where["scale_group"], finding.where["row"]) == ([2], [4, 5, 6, 7])
        assert "scale group 2" in finding.place


def test_wrong_codes_under_right_descales_are_placed_by_their_scale_group(rng):
    x = randn(rng, 16, 1024)
    out = quantize(silu_and_mul(x), "e4m3", block=128)
    out.codes[:, 128:256] ^= 0x80
    (finding,) = compare(out, swiglu_quantize(x, block=128)).findings
    assert (finding.tensors, finding.where["scale_group"]) == (("out",), [1])
    assert finding.place == "scale group 1 (channels 128-255)"


@pytest.mark.parametrize("cast", CASTS[:4], ids=str)
def test_a_slight_error_gets_no_invented_cause(cast, rng):
    x, cast = randn(rng, 128, 512), {"format": "e4m3"} | cast
    y = silu_and_mul(x.float()) * (1 + 0.022 * randn(rng, 128, 256).sign().float())
    report = compare(quantize(y, **cast), swiglu_quantize(x, **cast))
    assert {finding.kind for finding in report.findings} == {"unexplained"}


def test_a_cast_that_truncates_is_named(rng):
    x = randn(rng, 16, 512)
    out = quantize(silu_and_mul(x), "e4m3", block=-1, rounding="toward_zero")
    assert compare(out, swiglu_quantize(x)).findings[0].kind == "rounding_mode"


@pytest.mark.parametrize(
    ("fix", "size"),
    [
        ({"rule": "pow2"}, 1),
        ({"amax_floor": 1e-4}, 1e-3),
        ({"interleaved": True}, 1),
        ({"limit": 7.0}, 5),
        ({"activation": "gelu"}, 1),
    ],
    ids=str,
)
def test_a_convention_comes_with_its_argument(fix, size, rng):
    x = randn(rng, 16, 512) * size
    cast = {name: value for name, value in fix.items() if name in ("rule", "amax_floor")}
    out = quantize(swiglu_quantize(x, **fix)["out"].exact, "e4m3", block=-1, **cast)
    report = compare(out, swiglu_quantize(x))
    ((name, value),) = fix.items()
    assert (report.verdict, report.findings[0].fix) == ("convention", f"{name}={value!r}")


def test_a_kernel_may_return_codes_descales_and_the_residual(rng):
    def kernel(x, weight, residual):
        y = norm(x + residual, weight).float()
        descale = y.abs().amax(-1) / 448
        residual += x
        return (y / descale[..., None]).to(torch.float8_e4m3fn), descale, residual

    x, residual = randn(rng, 2, 3, 64), randn(rng, 2, 3, 64)
    report = compare_kernel(
        rms_norm_quantize, kernel, x, randn(rng, 64), residual=residual, logic=False
    )
    report.check()
    assert list(report.tensors) == ["out", "out.descale", "residual"]


@pytest.mark.parametrize("shape", [(64,), (3, 4, 64), (2, 2, 3, 64)])
def test_faults_are_named_at_any_rank(shape, rng):
    x = randn(rng, *shape)
    out = quantize(silu_and_mul(x.roll(32, -1)), "e4m3", block=16)
    assert compare(out, swiglu_quantize(x, block=16)).findings[0].kind == "gate_order"
    out = quantize(silu_and_mul(x), "e4m3", block=None)
    out = replace(out, descale=1 / out.descale)
    assert compare(out, swiglu_quantize(x, block=None)).findings[0].kind == "gain"


def test_a_sweep_finds_a_misplaced_epsilon_and_skips_the_residual():
    def sound(x, weight):
        return quantize(norm(x, weight), "e4m3", block=-1)

    def faulty(x, weight):
        rms = x.float().square().mean(-1, keepdim=True).sqrt()
        return quantize(x / (rms + 1e-6) * weight, "e4m3", block=-1)

    report = sweep(rms_norm_quantize, sound, device="cpu", count=3, repeats=1)
    assert report.ok
    assert "not swept: residual, as impl has no keyword residual" in report.notes
    assert sweep(rms_norm_quantize, faulty, device="cpu", repeats=1).findings[0].kind == "epsilon"


@pytest.mark.long
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_a_sweep_names_each_fault_of_the_benchmark(entry):
    report, _ = swept(entry, repeats=1)
    assert report.findings[0].kind in entry.kinds if entry.twin else report.ok


@pytest.mark.parametrize(
    ("name", "arguments", "options", "words"),
    [
        ("swiglu_quantize", [(4, 7)], {}, r"x must have shape \(..., 2 \* I\)"),
        ("swiglu_quantize", [(4, 8)], {"limit": 0}, "limit must be a positive number"),
        ("swiglu_quantize", [(4, 8)], {"beta": np.nan}, "beta must be a finite number"),
        ("swiglu_quantize", [(4, 8)], {"activation": "relu"}, "activation must be one of"),
        ("swiglu_quantize", [(4, 8)], {"activation": "gelu", "alpha": 2}, "alpha must be left out"),
        ("swiglu_quantize", [(4, 8)], {"rule": "max"}, "rule must be one of"),
        ("rms_norm_quantize", [(4, 8), (4,)], {}, r"weight must have shape \(8,\)"),
        ("rms_norm_quantize", [(4, 8), (8,)], {"residual": np.ones(8)}, "residual must have"),
        ("rms_norm_quantize", [(4, 8), (8,)], {"eps": -1}, "eps must not be negative"),
    ],
)
def test_bad_arguments_are_named(name, arguments, options, words):
    with pytest.raises(ValueError, match=words):
        getattr(reference, name)(*map(np.ones, arguments), **options)


def test_a_block_that_gelu_may_cancel_to_zero_may_have_any_descale(rng):
    x = randn(rng, 8, 128, dtype=torch.float32)
    x[3, :64] = -6 - x[3, :64].abs()
    made = quantize(F.gelu(x[:, :64]) * x[:, 64:], "e4m3", block=-1)
    compare(made, swiglu_quantize(x, activation="gelu")).check()
