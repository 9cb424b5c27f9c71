import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

from fp8lab.reference import (
    E2M1,
    E4M3,
    E5M2,
    Quantized,
    decode,
    encode,
    pack_fp4,
    quantize,
    swizzle_scales,
    unpack_fp4,
    unswizzle_scales,
)

MX_RULES = ["mx_floor", "mx_ceil", "mx_even", "mx_rceil"]
OCP = {
    E4M3: gfloat.formats.format_info_mxfp8_e4m3,
    E5M2: gfloat.formats.format_info_mxfp8_e5m2,
    E2M1: gfloat.formats.format_info_mxfp4_e2m1,
}
formats = pytest.mark.parametrize("format", OCP, ids=lambda format: format.name)


def wide_blocks(rng, count):
    sizes = 2.0 ** (rng.integers(-100, 100, (count, 1)) + rng.uniform(-20, 0, (count, 32)))
    return (rng.standard_normal((count, 32)) * sizes).astype(np.float32)


@formats
def test_the_floor_rule_equals_gfloats_ocp_blocks(format, rng):
    x = wide_blocks(rng, 200)
    x[0] = 0
    got = quantize(x, format, block=32, rule="mx_floor")
    for row, descale, restored in zip(x, got.descales(), got.dequantize(np.float64), strict=True):
        row = row.astype(np.float64)
        assert descale == gfloat.compute_scale_amax(format.max_exponent, row)
        wanted = gfloat.quantize_block(OCP[format], row, gfloat.compute_scale_amax)
        np.testing.assert_array_equal(restored, wanted)


@formats
@pytest.mark.parametrize("rule", MX_RULES)
def test_each_rule_equals_its_formula_on_every_bf16_amax(rule, format):
    amax = np.arange(1, 0x7F80, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float64)
    step = 2 ** (np.floor(np.log2(amax)) - format.mantissa_bits)
    exponent = {
        "mx_floor": np.floor(np.log2(amax)) - format.max_exponent,
        "mx_ceil": np.ceil(np.log2(amax)) - format.max_exponent,
        "mx_even": np.floor(np.log2(np.floor(amax / step + 0.5) * step)) - format.max_exponent,
        "mx_rceil": np.ceil(np.log2(amax / format.max)),
    }[rule]
    got = quantize(amax.astype(np.float32), format, block=1, rule=rule)
    np.testing.assert_array_equal(got.descale, np.clip(exponent + 127, 0, 254))
    np.testing.assert_array_equal(
        got.descales(), got.descale.view(ml_dtypes.float8_e8m0fnu).astype("f")
    )


def test_a_float64_amax_is_not_rounded_across_a_threshold():
    assert quantize([512 - 1e-9], E4M3, rule="mx_floor").descale == 127


@pytest.mark.parametrize("rule", MX_RULES)
def test_zero_inf_and_nan_blocks_and_byte_zero(rule):
    x = np.float32([[0, -0.0], [np.inf, 1], [1, np.nan], [2.0**-130, 0]])
    got = quantize(x, E4M3, block=-1, rule=rule)
    assert got.descale.ravel().tolist() == [0, 255, 255, 0]
    assert not got.codes[1:3].any()
    wanted = [[0, 0], [np.nan] * 2, [np.nan] * 2, [2.0**-130, 0]]
    np.testing.assert_array_equal(got.dequantize(), wanted)


@pytest.mark.parametrize("seed", range(40))
def test_round_trips(seed):
    """Any format, rule, shape and block: the error is bounded, and a second cast adds none."""
    rng = np.random.default_rng(seed)
    format = list(OCP)[seed % 3]
    rule = rng.choice(["amax", "pow2", *MX_RULES]).item()
    shape = tuple(rng.integers(1, 70, rng.integers(1, 4)).tolist())
    block = tuple(rng.choice([-1, 1, 3, 32], rng.integers(1, len(shape) + 1)).tolist())
    x = (rng.standard_normal(shape) * 2.0 ** rng.uniform(-30, 30, shape)).astype(np.float32)
    got = quantize(x, format, block=block, rule=rule)
    restored, descale = got.dequantize(np.float64), got.blocks.spread(got.descales())
    clipped = np.abs(x) > format.max * descale * 1.000001
    assert rule in ("mx_floor", "mx_even") or not clipped.any()
    half_step = (
        np.maximum(np.abs(x) * 2.0**-format.mantissa_bits, format.smallest_step * descale) / 2
    )
    assert (clipped | (np.abs(restored - x) <= half_step * 1.00001)).all()
    again = quantize(restored, format, block=block, rule=rule).dequantize(np.float64)
    np.testing.assert_allclose(again, restored, rtol=1e-6 if rule == "amax" else 0)
    np.testing.assert_array_equal(encode(decode(got.codes, format), format), got.codes)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 9), (2, 3, 257, 4)])
def test_the_swizzle_both_ways(shape, rng):
    scales = rng.integers(1, 255, shape, np.uint8)
    swizzled = swizzle_scales(scales)
    r, c = np.indices(shape[-2:])
    tile = r // 128 * -(-shape[-1] // 4) + c // 4
    offset = 512 * tile + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    np.testing.assert_array_equal(swizzled[..., offset], scales)
    assert np.count_nonzero(swizzled) == scales.size
    np.testing.assert_array_equal(unswizzle_scales(swizzled, shape), scales)


def test_quantized_reads_swizzled_scales_and_refuses_linear_ones(rng):
    linear = quantize(wide_blocks(rng, 390).reshape(130, 96), E4M3, block=32, rule="mx_rceil")
    np.testing.assert_array_equal(linear.swizzled().dequantize(), linear.dequantize())
    with pytest.raises(ValueError, match=r"descale must have shape \(1024,\)"):
        Quantized(linear.codes, linear.descale, E4M3, 32, scale_format="e8m0", scale_layout="128x4")


def test_nvfp4_equals_its_definition(rng):
    x = (rng.standard_normal((20, 4, 16)) * np.exp(rng.uniform(-14, 0, (20, 4, 1)))).astype("f")
    whole = np.abs(x).max() / np.float32(448 * 6)
    scales = np.clip(np.abs(x).max(-1, keepdims=True) / 6 / whole, 2**-6, 448)
    scales = scales.astype(ml_dtypes.float8_e4m3fn)
    codes = (x / (scales.astype("f") * whole)).astype(ml_dtypes.float4_e2m1fn)
    got = quantize(x.reshape(20, 64), E2M1, block=16, rule="nvfp4", cast="divide")
    assert got.tensor_descale == whole
    np.testing.assert_array_equal(got.descale, scales.view(np.uint8)[..., 0])
    np.testing.assert_array_equal(got.codes, codes.view(np.uint8).reshape(20, 64))
    wanted = codes.astype("d") * scales.astype("d") * whole
    np.testing.assert_array_equal(got.swizzled().dequantize(np.float64), wanted.reshape(20, 64))


def test_nvfp4_with_zero_and_nonfinite_blocks():
    assert not quantize(np.zeros(32), E2M1, block=16, rule="nvfp4").dequantize().any()
    got = quantize([[0, 0], [np.inf, 1], [6, 3]], E2M1, block=2, rule="nvfp4").dequantize()
    np.testing.assert_allclose(got, [[0, 0], [np.nan, np.nan], [6, 3]], rtol=1e-6)


def test_fp4_packs_the_even_code_low():
    assert pack_fp4([[1, 2, 15, 0]]).tolist() == [[0x21, 0x0F]]
    assert unpack_fp4(np.uint8([[0x21, 0x0F]])).tolist() == [[1, 2, 15, 0]]
    with pytest.raises(ValueError, match="last axis of even length"):
        pack_fp4([1, 2, 3])
