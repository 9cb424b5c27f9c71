"""Budgets for a plain array, which comes with no budget of its own."""

from __future__ import annotations

import math
from numbers import Real

import numpy as np

from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import step_at
from .outcome import Actual


def row_noise(exact: Array, stored: Actual) -> Array:
    """Half a step of the stored format at the size of each row: small elements are often sums of
    larger ones."""
    assert stored.format is not None
    sizes = np.where(np.isfinite(exact), np.abs(exact), np.float64(0))
    largest = sizes.max(axis=-1, keepdims=True, initial=0) if exact.ndim else sizes
    descale = np.abs(np.where(np.isfinite(stored.descale), stored.descale, 0))
    return np.asarray(step_at(largest / np.where(descale, descale, 1), stored.format) * descale / 2)


def tolerance(exact: Array, atol: float | None, rtol: float | None) -> Array:
    for name, value in (("atol", atol), ("rtol", rtol)):
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise ValueError(f"{name} must be a finite number, 0 or more, got {value!r}")
    sizes = np.where(np.isfinite(exact), np.abs(exact), np.float64(0))
    return np.asarray((atol or 0) + (rtol or 0) * sizes)
