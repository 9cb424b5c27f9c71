"""Block-scaled FP8 casts in numpy, with their faults."""

import numpy as np

from fp8lab.reference import Quantized

from .numerics import (
    DTYPES,
    F32,
    LARGEST,
    amax_scales,
    cast,
    rounded,
    scaled_by,
    spacing,
    truncated,
)
from .scales import block_sizes, grid_shape, spread


def _block_amax(x, block, fault):
    top, sizes = np.abs(x), block_sizes(block, x.shape)
    if fault == "tail_left_out_of_amax":
        top[..., x.shape[-1] // 32 * 32 :] = 0
    if fault == "nan_padding_in_amax" and x.ndim > 1 and x.shape[-2] % 32 and sizes[-2] > 1:
        top[..., -1, :] = np.nan
    if not x.size:
        return np.zeros(grid_shape(block, x.shape), F32)
    for axis, size in enumerate(sizes):
        top = np.maximum.reduceat(top, np.arange(0, x.shape[axis], size), axis)
    if fault == "amax_too_small_no_clamp":
        return top * F32(0.9)
    if fault == "stale_amax":
        return top * F32(1e5)
    return rounded(top, "bf16") if fault == "exponent_from_bf16_amax" else top


def _exponents(top, format, rule):
    """The power of two of each descale; -127 for a block of zeros."""
    largest = LARGEST[format]
    if rule == "mx_floor":
        exponent = np.frexp(top)[1] - np.frexp(largest)[1]
    else:
        fraction, exponent = np.frexp(top / largest)
        exponent = exponent - (fraction == 0.5)
    return np.where(top / largest == 0, -127, np.clip(exponent, -127, 127))


def _scales(top, format, rule, fault):
    """The scales, and the descales as they are stored."""
    if rule == "amax":
        if fault == "zero_block_divided":
            return LARGEST[format] / top, top / LARGEST[format]
        scale, descale = amax_scales(top, format)
        return scale, scale if fault == "scale_stored_for_descale" else descale
    if rule not in ("pow2", "mx_rceil", "mx_floor"):
        raise ValueError(f"rule must be amax, pow2, mx_rceil or mx_floor, got {rule!r}")
    exponent = _exponents(top, format, "mx_floor" if fault == "exponent_rounded_down" else rule)
    if rule == "pow2":
        exponent = np.where(top == 0, 0, np.maximum(exponent, -126))
        return np.ldexp(F32(1), -exponent), np.ldexp(F32(1), exponent)
    return np.ldexp(F32(1), -exponent), (exponent + 127).astype(np.uint8)


def _codes(y, format, fault):
    if fault == "low_bits_cleared":
        y = (y.view(np.uint32) & np.uint32(0xFFFFE000)).view(F32)
    elif fault == "truncated":
        y = truncated(y, format)
    elif fault == "ties_away_from_zero":
        step = spacing(y, format)
        y = np.copysign(np.floor(np.abs(y / step).astype(np.float64) + 0.5) * step, y)
    elif fault == "carry_dropped":
        nearest = rounded(y, format)
        carried = spacing(nearest, format) > spacing(y, format)
        y = np.where(carried & (nearest != 0), nearest / 2, nearest)
    elif fault == "subnormals_flushed":
        y = np.where(np.abs(rounded(y, format)) < 2.0**-6, F32(0), y)
    elif fault == "amax_too_small_no_clamp":
        return y.astype(DTYPES[format])
    elif fault == "fnuz_codes_labelled_fn":
        return cast(y, "e4m3fnuz")
    return cast(y, format)


@np.errstate(all="ignore")
def quantize(x, *, format, block, rule, arithmetic="x * s", fault=None):
    """`x` as FP8 codes with one descale for each block."""
    x = np.asarray(x, F32)
    scale, descale = _scales(_block_amax(x, block, fault), format, rule, fault)
    scaled, descale = scaled_by(x, scale, descale, arithmetic, lambda y: spread(y, block, x.shape))
    codes = _codes(scaled, format, fault).view(np.uint8)
    if fault == "descales_stored_transposed":
        descale = descale.T.reshape(descale.shape)
    if block is None:
        descale = descale.reshape(())
    scale_format = "e8m0" if rule.startswith("mx") else None
    return Quantized(codes, descale, format, block, scale_format=scale_format)
