"""The tests of one slice: its largest error, its typical error, its gain and its parts' gains."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from ..reference.contract import limits
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import round_to, step_at
from ..reference.numerics.formats import Format
from ..reference.numerics.working import parallel_map, row_bands, with_progress
from .fit import Fits, Gain, Terms


@dataclass(frozen=True)
class Rows:
    """A slice, or some of its rows. Each array is (row, column), and `replays` is a stack of them.

    The kernel's `actual` values were rounded to `format`, on the scale of `descale`. The other
    fields are those of `Expected`. None stands for zeros, or for a descale of 1. With a `gain`,
    they are to be multiplied by it first. `groups` is the `Membership.table` of the rows.
    """

    actual: Array
    format: Format | None
    descale: Array | None
    judged: Array
    exact: Array
    noise: Array | None
    bias: Array | None
    signed_bias: Array | None
    replays: Array | None
    gain: Array | None = None
    groups: Array | None = None

    def chunk(self, rows: slice) -> Rows:
        """These rows in float64, with zeros for the elements that are not judged."""
        judged = self.judged[rows]
        everywhere = judged.all()

        def part(x: Array | None, factor: Array | None = None) -> Any:
            if x is None:
                return None
            x = x[..., rows, :].astype(np.float64, copy=False)
            x = x if factor is None else x * factor
            return x if everywhere else np.where(judged, x, 0)

        descale = part(self.descale)
        if descale is not None:
            descale = np.where(descale == 0, 1, np.abs(descale))
        gain = part(self.gain)
        size = None if gain is None else np.abs(gain)
        return Rows(
            actual=part(self.actual),
            format=self.format,
            descale=descale,
            judged=judged,
            exact=part(self.exact, gain),
            noise=part(self.noise, size),
            bias=part(self.bias, size),
            signed_bias=part(self.signed_bias, gain),
            replays=part(self.replays, gain),
        )

    def on_grid(self, function: Any, x: Array) -> Array:
        """`step_at` or `round_to`, for the grid of values that the kernel can store."""
        if self.descale is None:
            return function(x, self.format)
        return function(x / self.descale, self.format) * self.descale


@dataclass(frozen=True)
class Score:
    """`error` has each element's error in deviations, or with no noise, over the error allowed.
    `fits` has the gains, if they were fitted."""

    error: Array
    limit: float
    rms: float = 0.0
    rms_limit: float = limits.RMS_LIMIT
    fits: Fits | None = field(default=None, repr=False)

    @cached_property
    def gain(self) -> Gain:
        return self.fits.whole() if self.fits else Gain()

    @cached_property
    @np.errstate(all="ignore")
    def off(self) -> Array:
        """Marks the rows or the columns that have a wrong gain of their own."""
        if self.fits and self.rms < limits.OBVIOUS_RMS:
            return self.fits.wrong_parts()
        return np.zeros((1, 1), bool)

    @cached_property
    def ok(self) -> bool:
        return self.severity <= 1 and self.gain.ok and not self.off.any()

    @cached_property
    def severity(self) -> float:
        """The largest or the typical error over its limit, whichever is worse."""
        return max(float(self.error.max()) / self.limit, self.rms / self.rms_limit)

    def rows_standing_out(self) -> Array:
        """A column that marks rows with an error over the limit, or with too many large ones."""
        error = np.minimum(self.error, 2 * self.limit)
        typical = np.sqrt(np.mean(error**2, axis=1, keepdims=True))
        usual = limits.RMS_LIMIT + limits.RMS_SIGMAS * error.shape[1] ** -0.5
        return (error > self.limit).any(1, keepdims=True) | (typical > usual)

    def columns_standing_out(self) -> Array:
        return replace(self, error=self.error.T).rows_standing_out().T


def score(whole: Rows, brief: bool = False, enough: float = np.inf) -> Score:
    """It works on a few rows at a time, so only the errors take memory.

    With `brief`, no gain is fitted to a slice that fails by an element. It stops early once an
    error is over `enough` times the limit.
    """
    errors = np.zeros(whole.exact.shape, np.float32)
    limit = 1.0 if whole.noise is None else limits.ELEMENT_LIMIT

    @np.errstate(all="ignore")
    def sums_of(chunks: list[slice]) -> _Sums:
        sums = _Sums(fitting=whole.noise is not None)
        for rows in chunks if chunks[0].start else with_progress(chunks, "judging, {} chunks"):
            part = whole.chunk(rows)
            noise, allowed, error = _errors(part)
            errors[rows] = error
            worst = error.max() if brief else 0
            sums.fitting &= worst <= limit
            if worst > enough * limit:
                break
            if noise is not None:
                sums.add_errors(part, noise, error)
            if noise is not None and sums.fitting:
                terms = _terms(part, noise, allowed)
                sums.fits = sums.fits or Fits(errors.shape, terms, whole.groups)
                sums.fits.add(rows.start, terms)
        return sums

    bands = parallel_map(sums_of, row_bands(errors.shape, limits.PART_ROWS), errors.size)
    count = sum(band.count for band in bands) or 1
    rms = (sum(band.squares for band in bands) / count) ** 0.5
    replayed_rms = np.sqrt(sum(band.replayed_squares for band in bands) / count)
    rms_limit = limits.RMS_LIMIT + limits.RMS_SIGMAS * max(count**-0.5, float(replayed_rms.std()))
    fits = [band.fits for band in bands if band.fits and band.fitting]
    joint = reduce(Fits.joined, fits) if len(fits) == len(bands) else None
    return Score(errors, limit, rms, rms_limit, joint)


@dataclass
class _Sums:
    """What one thread adds up over its rows. The squares are those of errors in deviations."""

    fitting: bool
    fits: Fits | None = None
    count: int = 0
    squares: float = 0.0
    replayed_squares: Any = 0.0

    def add_errors(self, part: Rows, noise: Array, error: Array) -> None:
        self.count += int(np.count_nonzero(np.asarray(part.noise)))
        noisy = error if noise.all() else np.where(noise > 0, error, 0)
        self.squares += float(np.einsum("ij,ij->", noisy, noisy))
        if part.replays is not None:
            self.replayed_squares += np.sum(_ratio(part.replays, noise) ** 2, (1, 2))


def _errors(part: Rows) -> tuple[Array | None, Array | float, Array]:
    """The noise after replays, the error that is allowed besides, and each element's score."""
    middle, allowed = _interval(part)
    if part.format:
        allowed = part.on_grid(step_at, part.actual) * 0.5 + allowed
    excess, noise = np.abs(part.actual - middle), part.noise
    if noise is None:
        return None, allowed, _ratio(excess, allowed)
    if part.replays is not None:
        beyond = np.maximum(np.mean(part.replays**2, axis=0) - noise**2 / 2, 0)
        noise = np.sqrt(noise**2 + limits.CORRELATED_WEIGHT * beyond)
    excess -= allowed
    return noise, allowed, _ratio(np.maximum(excess, 0, out=excess), noise)


def _interval(part: Rows) -> tuple[Array, Array | float]:
    """The middle of the interval that the bias allows, and half of its width."""
    bias = 0.0 if part.bias is None else part.bias
    if part.signed_bias is None:
        return part.exact, bias
    return part.exact + part.signed_bias / 2, bias - np.abs(part.signed_bias) / 2


def _terms(part: Rows, noise: Array, allowed: Array | float) -> Terms:
    unit, exact = noise + allowed, part.exact
    unit = unit if unit.all() else np.where(unit > 0, unit, np.inf)
    middle, half_width = _interval(part)
    ends = [middle]
    if part.bias is not None:
        outward = np.copysign(half_width, exact)
        ends = [middle - outward, middle + outward]
    if part.format and part.format.bits <= 16:
        ends += [part.on_grid(round_to, end) for end in ends]
    extremes = [(end - exact) / unit for end in ends]
    replayed = [] if part.replays is None else list(part.replays / unit)
    return Terms(exact / unit, (part.actual - exact) / unit, noise / unit, extremes, replayed)


def _ratio(error: Array, unit: Array | float) -> Array:
    """`error / unit`, where no error is 0 even if the unit is."""
    return error / unit if np.all(unit) else np.where(error == 0, 0, error / unit)
