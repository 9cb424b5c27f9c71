"""Take a small sample of a failing tensor, and measure how near a guess comes to it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..reference.contract import limits
from ..reference.contract.expected import Place
from ..reference.contract.fault import Sample
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import step_at
from .judge import Judge


@dataclass(frozen=True)
class FailingSample(Sample):
    """A `Sample` with its elements, as (row, column): the kernel's `values`, the `exact` ones, the
    `unit` of error that the budget gives each, and which of them are `judged`."""

    values: Array
    exact: Array
    unit: Array
    judged: Array

    @np.errstate(all="ignore")
    def distance_if_alike(self, guess: Array) -> float:
        """`distance`, but infinite for a guess that is within noise only because both are small."""
        guess = np.reshape(guess, self.values.shape)
        both = self.judged & np.isfinite(guess) & np.isfinite(self.values)
        miss, size = (np.linalg.norm(x[both]) for x in (self.values - guess, self.values))
        return self.distance(guess) if miss <= limits.MAX_RELATIVE_DIFFERENCE * size else np.inf

    @np.errstate(all="ignore")
    def distance(self, guess: Array) -> float:
        """The kernel's rms error against `guess`, in units. A larger guess has larger units."""
        growth = _row_norms(guess) / self._exact_norms
        unit = np.where(np.isfinite(growth), self.unit * np.maximum(growth, 1), np.abs(guess) / 16)
        same = (self.values == guess) | (np.isnan(self.values) & np.isnan(guess))
        errors = np.where(
            same, 0, np.fmin(np.abs(self.values - guess) / unit, limits.SAMPLE_ERROR_CAP)
        )
        return float(np.sqrt(np.mean(errors[self.judged] ** 2)))

    @cached_property
    def _exact_norms(self) -> Array:
        return _row_norms(self.exact)


def _row_norms(x: Array) -> Array:
    return np.sqrt(np.sum(x * x, 1, keepdims=True, where=np.isfinite(x)))


@np.errstate(all="ignore")
def sample_of(judges: Mapping[str, Judge], name: str, place: Place | None = None) -> FailingSample:
    """The consecutive rows of the tensor `name` that have the most error, in its worst slice or in
    the failing one at `place`."""
    judge = judges[name]
    expected, stored = judge.expected, judge.stored
    weights = [
        (piece, np.minimum(found.error / found.limit, 1) ** 2)
        for piece, found in judge.failing
        if place in (None, piece.place)
    ]
    valid = judge.finite
    if not weights:
        weights = [(piece, judge.rows(judge.nonfinite, piece) * 1.0) for piece in judge.slices]
        valid = judge.finite | judge.nonfinite
    piece, weight = max(weights, key=lambda pair: float(pair[1].sum()))
    runs = np.convolve(weight.sum(1), np.ones(min(limits.SAMPLE_ROWS, len(weight))), "valid")
    rows = slice(start := int(runs.argmax()), min(start + limits.SAMPLE_ROWS, len(weight)))
    columns = np.sort(np.argsort(-weight[rows].sum(0), kind="stable")[: limits.SAMPLE_COLUMNS])
    shape = expected.exact[piece.index].shape or (1,)
    flat = np.arange(rows.start, rows.stop)[:, None] * weight.shape[1] + columns
    within = iter(np.unravel_index(flat, shape))
    index = tuple(
        next(within) + (step.start or 0) if isinstance(step, slice) else np.full_like(flat, step)
        for step in piece.index[:-1]
    )

    def picked(values: Array | float | None) -> Array:
        whole = np.broadcast_to(0.0 if values is None else values, expected.shape)
        return np.asarray(whole[index], np.float64).reshape(flat.shape)

    actual, unit = picked(judge.actual), np.hypot(picked(expected.noise), picked(expected.bias))
    if stored.format:
        descale = np.abs(picked(stored.descale))
        codes = np.nan_to_num(actual / descale, posinf=0, neginf=0)
        unit = np.hypot(unit, np.nan_to_num(step_at(codes, stored.format) * descale / 2))
    # An element that is known exactly, as after a ReLU, need not be so under a fault.
    unit = np.nan_to_num(unit, posinf=0)
    unit = np.maximum(unit, np.sqrt(np.mean(unit**2, axis=1, keepdims=True)) / 2)
    values = {other: x.actual for other, x in judges.items()}
    failing = [other for other, x in judges.items() if not x.ok]
    where, judged = (name, piece.place, rows, index), picked(valid) > 0
    return FailingSample(*where, values, failing, actual, picked(expected.exact), unit, judged)
