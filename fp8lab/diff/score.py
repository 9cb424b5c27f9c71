"""The three tests of one slice: its largest error, its typical error, and its gain."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..reference.arrays import Array
from ..reference.casts import round_to, step_at
from .outcome import Actual

ELEMENT_LIMIT = 6.5  # a true Gaussian passes it once in 10**10
RMS_LIMIT = 1.15
RMS_ERRORS = 3
GAIN_ERRORS = 5
_CORRELATED_WEIGHT = 6  # one shared rounding may be 2.4 times its own rms


@dataclass(frozen=True)
class Gain:
    """The sums of a weighted fit of `actual = (1 + excess) * exact`. Those of slices add up."""

    count: int = 0
    weight: float = 0.0
    error: float = 0.0
    lowest: float = 0.0  # the `error` that bias and the output's rounding could give
    highest: float = 0.0
    scatter: float = 0.0  # the variance of `error`, from how rows disagree
    replayed: Array | float = 0.0  # the `error` of each replay

    def __add__(self, other: Gain) -> Gain:
        return Gain(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def measurable(self) -> bool:
        """Whether the values stand out from their noise."""
        return self.count > 0 and self.weight >= self.count

    @property
    def factor(self) -> float:
        return 1 + self.error / self.weight if self.weight else 1.0

    @property
    def ok(self) -> bool:
        spread = max(self.scatter**0.5, self.weight**0.5, float(np.std(self.replayed)))
        slack = GAIN_ERRORS * spread + abs(float(np.mean(self.replayed)))
        return not self.measurable or self.lowest - slack <= self.error <= self.highest + slack


@dataclass(frozen=True)
class Score:
    """`error` is in units of noise, or of the allowance where there is no noise."""

    error: Array
    limit: float
    rms: float = 0.0
    rms_limit: float = RMS_LIMIT
    gain: Gain = Gain()

    @property
    def ok(self) -> bool:
        return self.severity <= 1 and self.gain.ok

    @property
    def severity(self) -> float:
        """The largest or the typical error over its limit, whichever is worse."""
        return max(float(self.error.max()) / self.limit, self.rms / self.rms_limit)


@np.errstate(all="ignore")
def score(
    stored: Actual,
    exact: Array,
    noise: Array | None,
    bias: Array,
    judged: Array,
    replays: Array | None = None,
) -> Score:
    """Arrays are (row, column)."""
    actual, exact, bias = (np.where(judged, x, np.float64(0)) for x in (stored.values, exact, bias))
    format = stored.format
    descale = np.where(judged & (stored.descale != 0), np.abs(stored.descale), np.float64(1))
    residual = actual - exact
    allowed = bias + step_at(actual / descale, format) * descale / 2 if format else bias
    if noise is None:
        return Score(_ratio(np.abs(residual), allowed), limit=1.0)

    noise = np.where(judged, noise, np.float64(0))
    count = int(np.count_nonzero(noise)) or 1
    rms_spread = count**-0.5
    if replays is not None:
        replays = np.where(judged, replays, np.float64(0))
        beyond = np.maximum(np.mean(replays**2, axis=0) - noise**2 / 2, 0)
        noise = np.sqrt(noise**2 + _CORRELATED_WEIGHT * beyond)
        replayed_rms = np.sqrt(np.sum(_ratio(replays, noise) ** 2, axis=(1, 2)) / count)
        rms_spread = max(rms_spread, float(replayed_rms.std()))
    error = _ratio(np.maximum(np.abs(residual) - allowed, 0), noise)
    rms = float(np.sqrt(np.sum(error**2, where=noise > 0) / count))

    scale = np.where(noise + allowed > 0, noise + allowed, np.inf)
    lever = exact / scale / scale
    weight, total = float(np.sum(lever * exact)), float(np.sum(lever * residual))
    by_row = np.sum(lever * (residual - exact * (total / weight if weight else 0)), axis=1)
    edges = [exact + side * np.copysign(bias, exact) for side in (-1, 1)]
    if format and format.bits <= 16:
        edges += [round_to(edge / descale, format) * descale for edge in edges]
    reach = [float(np.sum(lever * (edge - exact))) for edge in edges]
    gain = Gain(
        int(np.count_nonzero(exact)),
        weight,
        total,
        min(reach),
        max(reach),
        float(np.sum(by_row**2)),
        0.0 if replays is None else np.sum(lever * replays, axis=(1, 2)),
    )
    return Score(error, ELEMENT_LIMIT, rms, RMS_LIMIT + RMS_ERRORS * rms_spread, gain)


def _ratio(error: Array, unit: Array) -> Array:
    """No error is within any unit, even one of zero."""
    return np.where(error == 0, 0, error / unit)
