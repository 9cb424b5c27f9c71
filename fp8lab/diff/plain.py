"""Budgets for a plain array, which comes with no budget of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from ..reference.contract import limits
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import step_at
from ..reference.numerics.working import row_chunks
from .outcome import Actual


def plain_budget(exact: Array, sides: Sequence[Actual]) -> dict[str, Array]:
    """The `noise` of one rounding. A result of 32 bits or more has been through the arithmetic's
    roundings too, which are no finer than its own, so it gets their `noise` and their `bias`."""
    noise = _row_noise(exact, sides)
    format = min(sides, key=_bits).format
    if format is None or format.bits <= 16:
        return {"noise": noise}
    noise *= limits.ARITHMETIC_NOISE
    bias = np.asarray(np.abs(exact, dtype=noise.dtype))
    bias *= limits.ARITHMETIC_BIAS * 2.0 ** -(format.mantissa_bits + 1)
    return {"noise": noise, "bias": bias}


@np.errstate(all="ignore")
def _row_noise(exact: Array, sides: Sequence[Actual]) -> Array:
    """Half a step of the coarser side's format, at the size of the terms behind each element.

    Small elements are often sums of larger ones, so that size is the row's largest. But an outlier
    or a mask value says nothing of its neighbours, so it is no more than what is usual for the
    element's row or column, or than the element itself if that is larger.
    """
    if not exact.size:
        return np.zeros(())
    table = exact.reshape(-1, exact.shape[-1] if exact.ndim else 1)
    fits_float32 = min(map(_bits, sides)) <= 32 and 1e-20 < np.ptp(exact) < 1e20
    noise = np.empty(table.shape, np.float32 if fits_float32 else np.float64)
    usual_in_column = _usual_sizes(table.T)
    grids = [
        (x.format, np.broadcast_to(x.descale, exact.shape).reshape(table.shape))
        for x in sides
        if x.format and (x.format.bits <= 16 or x is min(sides, key=_bits))
    ]
    for rows in row_chunks(table.shape):
        sizes = _sizes(table[rows])
        largest = sizes.max(1, keepdims=True)
        np.maximum(sizes, _usual_sizes(table[rows])[:, None], out=sizes)
        np.minimum(np.maximum(sizes, usual_in_column, out=sizes), largest, out=sizes)
        steps = np.zeros(())
        for format, descale in grids:
            scale = _sizes(descale[rows] if any(descale.strides) else descale[:1, :1])
            steps = np.maximum(steps, step_at(sizes / np.where(scale, scale, 1), format) * scale)
        noise[rows] = steps / 2
    return noise.reshape(exact.shape)


def tolerance(exact: Array, atol: float | None, rtol: float | None) -> Array:
    for name, value in (("atol", atol), ("rtol", rtol)):
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise ValueError(f"{name} must be a finite number, 0 or more, got {value!r}")
    allowed = _sizes(exact) if rtol else np.zeros(())
    allowed *= rtol or 0
    allowed += atol or 0
    return allowed


def _usual_sizes(table: Array) -> Array:
    """For each row, a size that only outliers exceed. Zeros and mask values are left out."""
    some = table[:, :: table.shape[1] // limits.USUAL_SAMPLE | 1]
    lowest = some.min(1, keepdims=True, initial=0, where=np.isfinite(some))
    is_mask = (some <= -limits.LEAST_MASK) & (some <= 0.99 * lowest)
    sizes = np.sort(np.where(is_mask, 0, _sizes(some)), axis=1)
    middle = sizes.shape[1] - 1 - np.count_nonzero(sizes, axis=1) // 2
    return limits.OUTLIER * sizes[np.arange(len(sizes)), middle]


def _sizes(x: Array) -> Array:
    """Magnitudes in float64, with zeros for NaN and Inf."""
    sizes = np.asarray(np.abs(x, dtype=np.float64))
    return sizes if np.isfinite(sizes.max(initial=0)) else np.where(np.isfinite(sizes), sizes, 0)


def _bits(side: Actual) -> int:
    return side.format.bits if side.format else 64
