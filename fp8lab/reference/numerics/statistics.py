"""What a cast cost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import as_floats
from .quantized import Quantized

_SCALE_ROUNDING = 1 + 2.0**-21  # an amax times its own float32 scale may just exceed the maximum


@dataclass(frozen=True)
class CastStatistics:
    """Shares are of all elements.

    `clipped` lay beyond the format's maximum after scaling. `flushed` were not zero and became
    zero. `nonfinite` are NaN or Inf after the cast. `sqnr_db` is the power of the signal over that
    of the error, in decibels, among the elements that are finite before and after.
    """

    clipped: float
    flushed: float
    nonfinite: float
    sqnr_db: float


def cast_statistics(x: Any, quantized: Quantized) -> CastStatistics:
    """Compare `x` with its quantized form, whoever made that."""
    if not isinstance(quantized, Quantized):
        raise TypeError(f"quantized must be a Quantized, got {type(quantized).__name__}")
    values = as_floats(x, "x", integers=True).astype(np.float64)
    if values.shape != quantized.shape:
        raise ValueError(f"x must have quantized's shape {quantized.shape}, got {values.shape}")
    restored = quantized.dequantize(np.float64)
    descale = np.abs(quantized.blocks.spread(quantized.descales()), dtype=np.float64)
    finite = np.isfinite(values) & np.isfinite(restored)
    signal = float(np.sum(values[finite] ** 2))
    error = float(np.sum((values[finite] - restored[finite]) ** 2))

    def share(marked: Any) -> float:
        return int(np.count_nonzero(marked)) / (values.size or 1)

    with np.errstate(divide="ignore"):
        lossless = np.inf if finite.any() else np.nan
        sqnr_db = float(10 * np.log10(signal / error)) if error else lossless
    return CastStatistics(
        clipped=share(np.abs(values) > descale * (quantized.format.max * _SCALE_ROUNDING)),
        flushed=share((values != 0) & (restored == 0)),
        nonfinite=share(~np.isfinite(restored)),
        sqnr_db=sqnr_db,
    )
