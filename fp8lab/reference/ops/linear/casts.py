"""One operand of a matmul after its cast, with all that sound casts of it may differ in.

A stochastic rounding is unbiased, so its operand holds the unrounded values, and the rounding is
noise. A rounding to nearest is known, except at ties: under a scale that is no power of two, the
last bit of the kernel's arithmetic decides those. They are found by casting again a hair to either
side, and count as noise too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ...contract.limits import FLOAT32_ROUNDINGS
from ...numerics.arrays import Array
from ...numerics.casts import round_to, step_at
from ...numerics.formats import BF16, FP16, Format
from ...numerics.quantized import Quantized
from ...numerics.scaling import descales_for, quantize
from ..matmul.emulate import dequantized
from ..matmul.operands import Operand, read_operand
from .recipes import ROTATED, LinearCast

# A value next to a code rarely rounds away from it, but then errs by a whole step. So its variance
# counts as no less than this many squared steps, which makes that error 4 deviations.
_LEAST_VARIANCE = 1 / 16
_NUDGES = (1 - FLOAT32_ROUNDINGS, 1 + FLOAT32_ROUNDINGS)


@dataclass(frozen=True)
class CastOperand:
    """`operand` is what the matmul reads, and `nearest` the cast to nearest, if there is a cast.

    `doubt` is each value's standard deviation over sound casts. `shift` bounds the gain of each row
    if all its ties fall the same way. Both are None if the cast is certain.
    """

    operand: Operand
    nearest: Quantized | None = None
    doubt: Array | None = None
    shift: Array | None = None

    @classmethod
    def uncast(cls, values: Array) -> CastOperand:
        return cls(read_operand(values, "values"))

    def values(self, rows: Array | slice = slice(None)) -> Array:
        return dequantized(self.operand[rows])

    @np.errstate(all="ignore")
    def with_descales(self, descales: Array) -> CastOperand:
        """The same codes under other descales, which have the shape of the cast's own."""
        assert self.nearest is not None
        own, by_row = self.operand, replace(self.nearest.blocks, shape=(len(self.operand.codes), 1))
        descale = np.broadcast_to(by_row.spread(descales.astype(np.float64)), own.descale.shape)
        doubt = self.doubt
        if doubt is not None:
            doubt = dequantized(replace(own, codes=doubt, descale=_finite(descale / own.descale)))
        return replace(self, operand=replace(own, descale=descale), doubt=doubt)


@np.errstate(all="ignore")
def cast_operand(values: Array, cast: LinearCast, rotation: str | None = None) -> CastOperand:
    """`values` is (rows, summed axis)."""
    versions = [values]
    if rotation:  # Transformer Engine rounds the rotated values to 16 bits
        versions = [rotated(values, rotation)]
        versions.append(round_to(versions[0], half_format(values) or BF16))
    options = {"block": cast.block, "rule": cast.rule, "amax_floor": cast.amax_floor}
    nearest = quantize(versions[0], cast.format, **options)  # type: ignore[arg-type]
    made, stochastic = CastOperand(read_operand(nearest, "values"), nearest), cast.is_stochastic
    if not values.size or (cast.has_exact_scales and not stochastic and not rotation):
        return made

    variance: Array | float = 0.0
    if stochastic:
        descales = nearest.blocks.spread(nearest.descales())
        mean = _scaled(versions[0], descales, nearest.format)
        step = step_at(mean, nearest.format)
        up = np.abs(mean) / step % 1  # the chance of rounding away from zero
        variance = np.maximum(up * (1 - up), _LEAST_VARIANCE) * (step * descales * (mean != 0)) ** 2
        made = replace(made, operand=replace(made.operand, codes=mean, format=None))
    own = made.values()
    others = (other for x in versions for other in _nudged(x, nearest, cast))
    apart = _finite(reduce(np.maximum, (np.abs(other - own) for other in others)))
    shift = _finite(np.sum(apart * np.abs(own), 1) / np.sum(own * own, 1))
    doubt = _finite(np.sqrt(variance + apart**2))
    return replace(made, doubt=doubt, shift=shift) if doubt.any() else made


def rotated(values: Array, signs: str) -> Array:
    """Each run of 16 along the rows, times the signs and Sylvester's Hadamard matrix over 4. That
    is orthogonal. Zeros fill the last run."""
    matrix = reduce(np.kron, [np.array([[1.0, 1.0], [1.0, -1.0]])] * 4) / 4
    matrix *= np.array([[float(f"{sign}1")] for sign in signs])
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % ROTATED)])
    return (padded.reshape(-1, ROTATED) @ matrix).reshape(padded.shape)


@np.errstate(all="ignore")
def half_format(values: Array) -> Format | None:
    """The 16-bit format that these values may have come in."""
    finite = _finite(values)
    return next((x for x in (BF16, FP16) if np.array_equal(round_to(finite, x), finite)), None)


def _nudged(x: Array, nearest: Quantized, cast: LinearCast) -> Iterator[Array]:
    """The values after casts whose float32 arithmetic errs a little in each direction."""
    format, amax = nearest.format, np.maximum(nearest.blocks.reduce(np.abs(x)), cast.amax_floor)
    amaxes = [amax]
    if (
        nearest.tensor_descale is not None
    ):  # the blocks' descales are rounded too, so they have ties
        amaxes = [np.where(amax == amax.max(), amax, amax * nudge) for nudge in _NUDGES]
    for amax in amaxes:
        descales = nearest.blocks.spread(descales_for(amax, format, cast.rule)).astype(np.float64)
        scaled = _scaled(x, descales, format)
        if cast.is_stochastic:
            yield scaled * descales
            continue
        inexact = np.frexp(descales)[0] != 0.5
        for nudge in _NUDGES:
            yield round_to(np.where(inexact, scaled * nudge, scaled), format) * descales


def _scaled(x: Array, descales: Array, format: Format) -> Array:
    return np.clip(_finite(np.divide(x, descales, dtype=np.float64)), -format.max, format.max)


def _finite(x: Array) -> Array:
    return np.nan_to_num(x, posinf=0, neginf=0)
