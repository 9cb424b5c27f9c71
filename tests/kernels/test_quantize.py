"""These run on a Hopper GPU if there is one, and otherwise in the simulator."""

from functools import partial

import numpy as np
import pytest
import torch

from fp8lab import compare, kernels, reference

RULES = ["amax", "pow2", "mx_floor", "mx_ceil", "mx_even", "mx_rceil"]
BLOCKS = {
    "tensor": ((3, 50, 70), None),
    "large tensor": ((300, 130), None),
    "head": ((2, 40, 3, 24), (-1, 1, -1)),
    "head first": ((2, 3, 40, 24), (-1, -1)),
    "row": ((2, 37, 200), (-1,)),
    "long row": ((2, 33000), (-1,)),
    "column": ((100, 70), (-1, 1)),
    "long column": ((33000, 3), (-1, 1)),
    "1x128": ((37, 300), (1, 128)),
    "128x128": ((2, 130, 300), (128, 128)),
    "1x32": ((3, 20, 96), (32,)),
    "32x1": ((2, 70, 48), (32, 1)),
    "32 on an outer axis": ((2, 70, 3, 16), (32, 1, 1)),
    "32x32": ((70, 100), (32, 32)),
    "32x32 around the heads": ((70, 3, 40), (32, 1, 32)),
    "odd": ((5, 23, 150), (2, 5, 7)),
    "wide and odd": ((9, 800), (3, 384)),
    "each element": ((5, 9), (1, 1)),
    "larger than the tensor": ((1, 5), (128, 128)),
}


def uneven(rng, shape, device, dtype=torch.bfloat16):
    """Sizes vary along every axis, so that a scale from the wrong block shows."""
    x = rng.standard_normal(shape)
    for axis, length in enumerate(shape):
        x = x * np.exp(rng.uniform(-4, 1, (length,) + (1,) * (len(shape) - axis - 1)))
    return torch.tensor(x).to(device, dtype)


def assert_same_codes(got, wanted):
    if wanted.descale.size:  # or else there is nothing to judge
        assert compare(got, wanted).ok
    np.testing.assert_array_equal(got.to_numpy().codes, wanted.codes)


@pytest.mark.parametrize(
    ("rule", "format", "dtype"),
    [("amax", "e4m3", torch.bfloat16), ("mx_rceil", "e5m2", torch.float32)],
)
@pytest.mark.parametrize("name", BLOCKS)
def test_every_granularity_and_its_transposed_copy(name, rule, format, dtype, device, rng):
    shape, block = BLOCKS[name]
    x, options = uneven(rng, shape, device, dtype), {"block": block, "rule": rule}
    wanted = reference.quantize(x, format, **options)
    assert_same_codes(kernels.quantize(x, format, **options), wanted)
    got, turned = kernels.quantize(x, format, **options, transposed=True)
    assert_same_codes(got, wanted)
    assert turned.codes.is_contiguous()
    assert_same_codes(turned, reference.quantize(x.mT, format, block=turned.block, rule=rule))


@pytest.mark.parametrize("block", [2, 3], ids=["one pass", "two passes"])
@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_at_its_thresholds_and_on_special_blocks(rule, format, block, device):
    """Every amax of five significant bits, subnormal, infinite and NaN too, and its neighbours."""
    bits = (np.arange(1 << 12, dtype=np.int32)[:, None] << 19) + np.int32([-1, 0, 1])
    x = torch.tensor(np.abs(bits).ravel()).view(torch.float32)[:, None]
    x = (x * torch.tensor([-1, 0.3, 0, 1e-3, 0.9, -0.0])).to(device)
    options = {"block": block, "rule": rule}
    assert_same_codes(
        kernels.quantize(x, format, **options), reference.quantize(x, format, **options)
    )


@pytest.mark.parametrize("block", [16, (16, 16), (3, 6)], ids=str)
@pytest.mark.parametrize("rule", ["nvfp4", "nvfp4_te", "mx_floor"])
def test_fp4_is_packed_and_equals_the_reference(rule, block, device, rng):
    x = uneven(rng, (2, 38, 72), device)
    x[0, :16], x[1, 0, 0], x[1, 20, 20] = 0, torch.nan, torch.inf
    x[1, 30, :16] = torch.arange(16) / 4 * 2.0**-8  # ties, under a power of two
    options = {"block": block, "rule": rule}
    got, turned = kernels.quantize(x, "e2m1", **options, transposed=True)
    assert (got.codes.shape, got.codes.dtype) == ((2, 38, 36), torch.uint8)
    assert_same_codes(got, reference.quantize(x, "e2m1", **options))
    assert_same_codes(turned, reference.quantize(x.mT, "e2m1", block=turned.block, rule=rule))


@pytest.mark.parametrize(("format", "block"), [("e2m1", 16), ("e4m3", None), ("e5m2", (3, 6))])
def test_stochastic_rounding_is_unbiased_and_follows_its_seed(format, block, device, rng):
    x = uneven(rng, (64, 96), device)
    cast = partial(kernels.quantize, x, format, block=block, rounding="stochastic")
    got, turned = cast(seed=7, transposed=True)
    wanted = reference.quantize(x, format, block=block, rounding="stochastic", seed=0)
    compare(got, wanted).check()
    np.testing.assert_array_equal(got.decoded(), turned.decoded().T)
    np.testing.assert_array_equal(got.decoded(), cast(seed=torch.tensor(7)).decoded())
    assert (cast().decoded() != cast().decoded()).mean() > 0.2
    for rounding in ("nearest_even", "toward_zero"):
        report = compare(reference.quantize(x, format, block=block, rounding=rounding), wanted)
        assert "not stochastically" in report.findings[0].message


def test_amax_floor_and_cap(device, rng):
    x = uneven(rng, (40, 64), device, torch.float16)
    x[0, 0], x[1, 0] = torch.inf, torch.nan
    options = {"block": -1, "amax_floor": 0.3, "amax_cap": 1.7}
    assert_same_codes(
        kernels.quantize(x, "e4m3", **options), reference.quantize(x, "e4m3", **options)
    )


@pytest.mark.parametrize("block", [32, (3, 5)])
def test_strides_and_offsets_past_32_bits(block, device, rng):
    x = uneven(rng, (5, 40), device)
    far = x.new_empty(2**31 + 81).as_strided(x.shape, (2**29, 2), 1).copy_(x)
    wanted = reference.quantize(x, "e4m3", block=block)
    assert_same_codes(kernels.quantize(far, "e4m3", block=block), wanted)


@pytest.mark.parametrize(("shape", "block"), [((), None), ((70,), 32), ((0, 4), -1), ((4, 0), -1)])
def test_small_shapes(shape, block, device):
    x = torch.full(shape, 3.0, device=device)
    assert_same_codes(
        kernels.quantize(x, "e4m3", block=block), reference.quantize(x, "e4m3", block=block)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, -1, 32, (128, 128)])
def test_large_tensors_and_the_host_never_waits(block, rng):
    x = uneven(rng, (1024, 7168), "cuda")
    kernels.quantize(x, "e4m3", block=block, transposed=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got, turned = kernels.quantize(x, "e4m3", block=block, transposed=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_codes(got, reference.quantize(x, "e4m3", block=block))
    assert torch.equal(turned.codes.view(torch.uint8), got.codes.view(torch.uint8).T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, r"with fp8lab.simulate\(\):"),
        ({"x": np.ones(4)}, "x must be a torch tensor, got ndarray"),
        ({"x": torch.ones(4).double()}, "x must be bfloat16, float16 or float32"),
        ({"format": "e4m3fnuz"}, "format must be e4m3, e5m2 or e2m1 in this kernel, got e4m3fnuz"),
        ({"rule": "nvfp8"}, "rule must be one of"),
        ({"block": (1, 32)}, "block must have at most one size for each of 1 axes"),
        ({"x": torch.ones(3), "format": "e2m1"}, "x must be even on its last axis"),
        ({"rounding": "toward_zero"}, "rounding must be one of"),
        ({"seed": 1}, "seed needs rounding='stochastic'"),
        ({"rounding": "stochastic", "seed": 0.5}, "seed must be one integer"),
        ({"transposed": True}, "x must have two or more axes"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        kernels.quantize(**{"x": torch.ones(4), "format": "e4m3"} | change)
