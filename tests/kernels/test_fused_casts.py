"""`kernels.rms_norm_quantize` and `kernels.swiglu_quantize`."""

import pytest
import torch

from fp8lab import compare, compare_kernel, kernels, reference, sweep

from ..matmuls import uneven

CASTS = [
    {},
    {"block": 64, "format": "e5m2", "amax_floor": 2.0, "amax_cap": 8.0},
    {"block": (8, 32), "rule": "pow2"},
    {"block": 32, "rule": "mx_rceil", "format": "e2m1"},
    {"block": None},
    {"block": 16, "rule": "nvfp4", "format": "e2m1"},
]


def draw(rng, device, *shape, dtype=torch.bfloat16):
    return torch.tensor(uneven(rng, shape)).to(device, dtype)


def checked(name, *inputs, **options):
    operation, kernel = getattr(reference, name), getattr(kernels, name)
    compare_kernel(operation, kernel, *inputs, logic=False, **options).check()


@pytest.mark.parametrize("cast", CASTS, ids=str)
def test_each_cast(cast, device, rng):
    x, residual = draw(rng, device, 11, 200), draw(rng, device, 11, 200, dtype=torch.float32)
    checked("rms_norm_quantize", x, draw(rng, device, 200), residual=residual, eps=0.0, **cast)
    checked("swiglu_quantize", x * 3, activation="swigluoai", **cast)


@pytest.mark.parametrize(
    "options",
    [{"activation": "gelu"}, {"activation": "gelu_tanh", "limit": 2}, {"alpha": 0.5, "beta": -1}],
    ids=str,
)
def test_each_gating_at_other_ranks_and_strides(options, device, rng):
    x = draw(rng, device, 3, 96, 4, dtype=torch.float16).mT
    checked("swiglu_quantize", x, block=16, **options)
    checked("swiglu_quantize", x[0, 0], interleaved=True, **options)
    checked("swiglu_quantize", x, block=(2, 16), **options)


def test_the_codes_are_those_of_quantize_on_the_unrounded_values(device, rng):
    """Far from 0 SiLU is the identity, so the value before the cast is known exactly."""
    gate, up = draw(rng, device, 8, 256).abs() + 32, draw(rng, device, 8, 256)
    out = kernels.swiglu_quantize(torch.cat([gate, up], 1), block=128, rule="pow2")
    compare(out, reference.quantize(gate.float() * up, "e4m3", block=128, rule="pow2")).check()


def test_the_norm_keeps_its_inputs_and_the_residuals_dtype(device, rng):
    x, residual = draw(rng, device, 2, 3, 96)[..., ::2], draw(rng, device, 2, 3, 48).float()
    weight, before = draw(rng, device, 96)[::2], residual.clone()
    out, total = kernels.rms_norm_quantize(x, weight, residual=residual)
    assert torch.equal(residual, before)
    assert torch.equal(total, x + residual)
    compare((out, total), reference.rms_norm_quantize(x, weight, residual=residual)).check()


def test_zeros_nan_and_no_rows(device, rng):
    x, weight = draw(rng, device, 4, 64), draw(rng, device, 64)
    x[1], x[2, 3] = 0, torch.nan
    checked("rms_norm_quantize", x, weight)
    checked("swiglu_quantize", x, limit=1.0, block=16)
    out, total = kernels.rms_norm_quantize(x[:0], weight, residual=x[:0])
    assert (out.shape, total.shape) == ((0, 64), (0, 64))
    assert kernels.swiglu_quantize(x[:0]).shape == (0, 32)


@pytest.mark.parametrize("output", ["codes", "residual"])
def test_a_backward_pass_raises(output, device, rng):
    x, weight = draw(rng, device, 2, 32).requires_grad_(), draw(rng, device, 32)
    out, total = kernels.rms_norm_quantize(x, weight, residual=x.detach())
    with pytest.raises(RuntimeError, match="rms_norm_quantize has no gradient"):
        (out.codes if output == "codes" else total).float().sum().backward()


def test_bad_arguments_are_named(device):
    x = torch.ones(1, 6, device=device)
    with pytest.raises(ValueError, match="x must give an even width"):
        kernels.swiglu_quantize(x, "e2m1")
    with pytest.raises(TypeError, match="weight must be a torch tensor"):
        kernels.rms_norm_quantize(x, [1.0] * 6)
    with pytest.raises(ValueError, match="x must have rows of at most 32,768"):
        kernels.rms_norm_quantize(x.new_ones(1, 40_000), x.new_ones(40_000))


@pytest.mark.long
@pytest.mark.parametrize("cast", [{}, {"block": 128}], ids=str)
@pytest.mark.parametrize("name", ["rms_norm_quantize", "swiglu_quantize"])
def test_a_sweep_passes(name, cast, device):
    operation, kernel = getattr(reference, name), getattr(kernels, name)
    sweep(operation, kernel, device=device, count=12, repeats=1, **cast).check()
