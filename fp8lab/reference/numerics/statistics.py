"""Measure what a cast lost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import Array, as_floats
from .quantized import Quantized

_SCALE_ROUNDING = 1 + 2.0**-21  # an amax times its own float32 scale may just exceed the maximum


@dataclass(frozen=True)
class CastStatistics:
    """The first three are fractions of all elements.

    `clipped` lay beyond the format's maximum after scaling. `flushed` were not zero and became
    zero. `nonfinite` are NaN or Inf after the cast. `sqnr_db` is the power of the signal over that
    of the error, in decibels, among the elements that are finite before and after.
    """

    clipped: float
    flushed: float
    nonfinite: float
    sqnr_db: float


def cast_statistics(x: Any, quantized: Quantized) -> CastStatistics:
    """Compare `x` with its quantized form, which any kernel may have made."""
    if not isinstance(quantized, Quantized):
        raise TypeError(f"quantized must be a Quantized, got {type(quantized).__name__}")
    values = as_floats(x, "x", integers=True).astype(np.float64)
    if values.shape != quantized.shape:
        raise ValueError(f"x must have quantized's shape {quantized.shape}, got {values.shape}")
    restored = quantized.dequantize(np.float64)
    finite = np.isfinite(values) & np.isfinite(restored)
    signal = float(np.sum(values[finite] ** 2))
    error = float(np.sum((values[finite] - restored[finite]) ** 2))

    with np.errstate(divide="ignore"):
        lossless = np.inf if finite.any() else np.nan
        sqnr_db = float(10 * np.log10(signal / error)) if error else lossless
    masks = lost_in_cast(values, restored, quantized) | {"nonfinite": ~np.isfinite(restored)}
    shares = {name: int(np.count_nonzero(x)) / (values.size or 1) for name, x in masks.items()}
    return CastStatistics(**shares, sqnr_db=sqnr_db)


def lost_in_cast(original: Array, restored: Array, quantized: Quantized) -> dict[str, Array]:
    """Masks of the elements that were clipped and flushed. `restored` is the dequantized tensor."""
    descale = np.abs(quantized.blocks.spread(quantized.descales()), dtype=np.float64)
    return {
        "clipped": np.abs(original) > descale * (quantized.format.max * _SCALE_ROUNDING),
        "flushed": (original != 0) & (restored == 0),
    }
