"""The budget of a value that passes through a few formats on its way out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..numerics.arrays import Array
from ..numerics.formats import Format, as_format
from .limits import ARITHMETIC_BIAS, ARITHMETIC_NOISE, REPLAYS

_FLOAT32, _SHARED = ARITHMETIC_NOISE * 2.0**-24, ARITHMETIC_BIAS * 2.0**-24


def as_formats(via: Any) -> list[Format]:
    if isinstance(via, str | Format):
        via = [via]
    if not isinstance(via, Sequence):
        raise TypeError(f"via must be a list of formats, got {via!r}")
    return [as_format(format, "via") for format in via]


def budget(y: Array, via: Sequence[Format]) -> tuple[Array, Array]:
    """The noise and the bias of `y`.

    A rounding may happen at any scale, for instance before a weight is applied, so its error is
    taken relative to the value and not to the format's grid at `y`. The row's rms counts too,
    as small elements are often differences of larger ones.
    """
    size = np.where(np.isfinite(y), np.abs(y), 0)
    largest = size.max(initial=0) or 1
    squares = np.atleast_1d(size / largest) ** 2
    row = np.sqrt(squares.sum(-1, keepdims=True) / (squares.shape[-1] or 1)) * largest
    noise, bias = _FLOAT32 * (size + row.reshape(row.shape[: y.ndim])), _SHARED * size
    for format in via:
        if format.bits > 8:
            bias = bias + (size + bias) * 2.0 ** -(format.mantissa_bits + 1)
            bias += format.smallest_step / 2
        else:  # as a bias, it would hide gains of several percent
            noise = np.hypot(noise, size * 2.0**-format.mantissa_bits / 12**0.5)
            bias = bias + np.minimum(size, largest * format.smallest_step / format.max)
    return noise, bias


def replayed(y: Array, via: Sequence[Format]) -> Array:
    """The errors that the FP8 formats give `y`, at scales spread between 1 and 2."""
    y, errors = np.where(np.isfinite(y), y, 0), np.zeros((REPLAYS, *y.shape))
    for site, format in enumerate(via):
        for draw in range(REPLAYS if format.bits <= 8 else 0):
            scale, steps = 2.0 ** ((draw + 1) * (2 + site) ** 0.51 % 1), 2 << format.mantissa_bits
            half, exponent = np.frexp(y * scale)
            errors[draw] += np.ldexp(np.rint(half * steps) / steps - half, exponent) / scale
    return errors
