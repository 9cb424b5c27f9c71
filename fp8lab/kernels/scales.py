"""Scales on the device, from an amax held as the bits of a float32."""

from dataclasses import dataclass

import numpy as np
import triton
import triton.language as tl

from ..reference.numerics.formats import Format
from ..reference.numerics.scaling import raising_significand

INF_BITS = tl.constexpr(0x7F800000)
_ONE = 1 << 23  # the significand 1.0, as bits


@dataclass(frozen=True)
class Rule:
    """A rule of `reference.quantize` for one format, as constants for a kernel."""

    top: float  # the format's maximum
    power_of_two: bool
    mx: bool
    addend: int  # added to an amax's bits, it leaves the descale's exponent in theirs
    nvfp4: bool = False  # the descales are e4m3, under one for the whole tensor
    floored: bool = False  # and at least e4m3's least normal value
    fp4: bool = False  # the codes are e2m1
    mantissa_bits: int = 3
    min_exponent: int = -6


def rule_for(format: Format, rule: str) -> Rule:
    threshold, inclusive = raising_significand(format, rule)
    carry = max(2 * _ONE - int(threshold * _ONE) - 1 + inclusive, 0)
    return Rule(
        top=format.max,
        power_of_two=rule == "pow2" or rule.startswith("mx_"),
        mx=rule.startswith("mx_"),
        addend=carry - format.max_exponent * _ONE,
        nvfp4=rule.startswith("nvfp4"),
        floored=rule == "nvfp4",
        fp4=format.bits == 4,
        mantissa_bits=format.mantissa_bits,
        min_exponent=format.min_exponent,
    )


def bounds_bits(amax_floor: float, amax_cap: float) -> tuple[int, ...]:
    """The `bounds` that `scales_of` takes."""
    with np.errstate(over="ignore"):
        return tuple(np.abs(np.array([amax_floor, amax_cap], np.float32)).view(np.int32).tolist())


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers that order as |x| does. Unlike a float maximum, theirs keeps a NaN."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def power_of_two_scales(
    amax_bits: tl.tensor, ADDEND: tl.constexpr, MX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale, and the descale's biased exponent, of a finite amax."""
    exponent = tl.maximum((amax_bits + ADDEND) >> 23, 0 if MX else 1)
    if not MX:
        exponent = tl.where(amax_bits == 0, 127, exponent)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True), exponent


@triton.jit
def bounded(amax_bits: tl.tensor, bounds: tl.tuple) -> tl.tuple:
    """The amax clamped to `bounds`, and whether it then is finite."""
    clamped = tl.minimum(tl.maximum(amax_bits, bounds[0]), bounds[1])
    return clamped, (amax_bits <= INF_BITS) & (clamped < INF_BITS)


@triton.jit
def scales_of(amax_bits: tl.tensor, bounds: tl.tuple, RULE: tl.constexpr) -> tl.tuple:
    """The scale, 0 if the amax is not finite, and the descale as it is stored. The amax is first
    clamped to `bounds`, which are bits too."""
    clamped, finite = bounded(amax_bits, bounds)
    if RULE.power_of_two:
        scale, exponent = power_of_two_scales(clamped, RULE.addend, RULE.mx)
        descale = (exponent << 23).to(tl.float32, bitcast=True)
    else:
        amax = tl.where(clamped == 0, RULE.top, clamped.to(tl.float32, bitcast=True))
        top = tl.full(amax.shape, RULE.top, tl.float32)
        scale = tl.minimum(tl.div_rn(top, amax), 2.0**126)
        descale = tl.maximum(tl.div_rn(amax, top), 2.0**-126)
    if RULE.mx:
        stored = tl.where(finite, exponent, 255).to(tl.uint8)
    else:
        stored = tl.where(finite, descale, float("nan"))
    return tl.where(finite, scale, 0.0), stored
