"""The tests of one slice: its largest error, its typical error, its gain and its parts' gains."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from ..reference.contract import limits
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import round_to, step_at
from .fit import Gain, Terms
from .outcome import Actual


@dataclass(frozen=True)
class Score:
    """`error` has each element's error in deviations, or with no noise, over the error allowed.
    `off` marks the rows or columns that have a wrong gain of their own."""

    error: Array
    limit: float
    off: Array
    rms: float = 0.0
    rms_limit: float = limits.RMS_LIMIT
    gain: Gain = field(default_factory=Gain)

    @property
    def ok(self) -> bool:
        return self.severity <= 1 and self.gain.ok and not self.off.any()

    @property
    def severity(self) -> float:
        """The largest or the typical error over its limit, whichever is worse."""
        return max(float(self.error.max()) / self.limit, self.rms / self.rms_limit)

    def rows_standing_out(self) -> Array:
        """A column that marks rows with an error over the limit, or with too many large ones."""
        error = np.minimum(self.error, 2 * self.limit)
        typical = np.sqrt(np.mean(error**2, axis=1, keepdims=True))
        usual = limits.RMS_LIMIT + limits.RMS_ERRORS * error.shape[1] ** -0.5
        return (error > self.limit).any(1, keepdims=True) | (typical > usual)

    def columns_standing_out(self) -> Array:
        return replace(self, error=self.error.T).rows_standing_out().T


@np.errstate(all="ignore")
def score(
    stored: Actual,
    exact: Array,
    noise: Array | None,
    bias: Array,
    judged: Array,
    replays: Array | None = None,
    signed_bias: Array | None = None,
    brief: bool = False,
) -> Score:
    """Arrays are (row, column), and `replays` is a stack of them. With `brief`, no gain is fitted
    to a slice that fails by its errors alone."""
    actual, exact, bias = (np.where(judged, x, np.float64(0)) for x in (stored.values, exact, bias))
    format = stored.format
    descale = np.where(judged & (stored.descale != 0), np.abs(stored.descale), np.float64(1))
    residual, middle = actual - exact, exact  # the middle of the interval that the bias allows
    if signed_bias is not None:
        signed_bias = np.where(judged, signed_bias / 2, np.float64(0))
        middle, bias = exact + signed_bias, bias - np.abs(signed_bias)
    allowed = bias + step_at(actual / descale, format) * descale / 2 if format else bias
    if noise is None:
        return Score(_ratio(np.abs(actual - middle), allowed), 1.0, np.zeros(exact.shape, bool))

    noise = np.where(judged, noise, np.float64(0))
    count = int(np.count_nonzero(noise)) or 1
    rms_spread = count**-0.5
    if replays is not None:
        replays = np.where(judged, replays, np.float64(0))
        beyond = np.maximum(np.mean(replays**2, axis=0) - noise**2 / 2, 0)
        noise = np.sqrt(noise**2 + limits.CORRELATED_WEIGHT * beyond)
        replayed_rms = np.sqrt(np.sum(_ratio(replays, noise) ** 2, axis=(1, 2)) / count)
        rms_spread = max(rms_spread, float(replayed_rms.std()))
    error = _ratio(np.maximum(np.abs(actual - middle) - allowed, 0), noise)
    rms = float(np.sqrt(np.sum(error**2, where=noise > 0) / count))
    rms_limit = limits.RMS_LIMIT + limits.RMS_ERRORS * rms_spread
    unfitted = Score(error, limits.ELEMENT_LIMIT, np.zeros(exact.shape, bool), rms, rms_limit)
    if brief and not unfitted.ok:
        return unfitted

    scale = np.where(noise + allowed > 0, noise + allowed, np.inf)
    weight = exact / scale / scale
    outward = np.copysign(bias, exact)
    edges = [middle - outward, middle + outward]
    if format and format.bits <= 16:
        edges += [round_to(edge / descale, format) * descale for edge in edges]
    extremes = np.empty((len(edges), *exact.shape))
    for extreme, edge in zip(extremes, edges, strict=True):
        np.multiply(np.subtract(edge, exact, out=edge), weight, out=extreme)
    terms = Terms(
        weight * exact,
        weight * residual,
        weight * noise,
        extremes,
        None if replays is None else weight * replays,
    )
    off = terms.parts_with_wrong_gain() if rms < limits.OBVIOUS_RMS else unfitted.off
    return replace(unfitted, off=off, gain=terms.whole())


def _ratio(error: Array, unit: Array) -> Array:
    """`error / unit`, where no error is 0 even if the unit is."""
    return np.where(error == 0, 0, error / unit)
