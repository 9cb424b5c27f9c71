"""Scales on the device, from an amax held as the bits of a float32."""

import triton
import triton.language as tl

_INF_BITS = tl.constexpr(0x7F800000)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers that order as |x| does. Unlike a float maximum, theirs keeps a NaN."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def pow2_scales(amax_bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scale and descale of the rule "pow2" for e4m3; NaN if the amax is not finite."""
    # 448 is 1.75 * 2**8: the sum carries into the exponent when the significand is over 1.75.
    exponent = ((tl.minimum(amax_bits, _INF_BITS) + 0x1FFFFF) >> 23) - 127 - 8
    exponent = tl.where(amax_bits == 0, 0, tl.maximum(exponent, -126))
    scale = ((127 - exponent) << 23).to(tl.float32, bitcast=True)
    descale = ((127 + exponent) << 23).to(tl.float32, bitcast=True)
    finite = amax_bits < _INF_BITS
    return tl.where(finite, scale, float("nan")), tl.where(finite, descale, float("nan"))


@triton.jit
def load_descale(amax_bits: tl.tensor) -> tl.tensor:
    _, descale = pow2_scales(tl.load(amax_bits))
    return descale
