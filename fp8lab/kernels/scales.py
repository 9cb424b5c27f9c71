"""Scales on the device, from an amax held as the bits of a float32."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..reference.numerics.formats import Format
from ..reference.numerics.scaling import raising_significand

INF_BITS = tl.constexpr(0x7F800000)
_ONE = 1 << 23  # the significand 1.0, as bits


class Rule(NamedTuple):
    """A rule of `reference.quantize` for one format, as constants for a kernel."""

    top: float  # the format's maximum
    power_of_two: bool
    mx: bool
    addend: int  # added to an amax's bits, it leaves the descale's exponent in theirs


def rule_for(format: Format, rule: str) -> Rule:
    threshold, inclusive = raising_significand(format, rule)
    carry = max(2 * _ONE - int(threshold * _ONE) - 1 + inclusive, 0)
    return Rule(
        format.max, rule != "amax", rule.startswith("mx_"), carry - format.max_exponent * _ONE
    )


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
