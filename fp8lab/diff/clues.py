"""Take a small sample of a failing tensor, and measure how near a guess comes to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..reference.contract.suspects import Clue
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import step_at
from .judge import Judge

_ROWS, _COLUMNS = 24, 32
_UNLIKE = 0.6
_FAR = 50.0  # in units of noise: one wild element must not outweigh all others


@dataclass(frozen=True)
class Sample:
    """Arrays are (row, column). `unit` is all that the budget allows an element."""

    clue: Clue
    actual: Array
    exact: Array
    unit: Array
    judged: Array

    def distance_to(self, glance: Callable[[], Array]) -> float:
        """Infinite for a guess that cannot be worked out on these inputs, or that is within
        noise only because both are small."""
        try:
            with np.errstate(all="ignore"):
                guess = np.reshape(glance(), self.actual.shape)
                both = self.judged & np.isfinite(guess) & np.isfinite(self.actual)
                miss, size = (np.linalg.norm(x[both]) for x in (self.actual - guess, self.actual))
        except ValueError:
            return np.inf
        return self.distance(guess) if miss <= _UNLIKE * size else np.inf

    @np.errstate(all="ignore")
    def distance(self, guess: Array) -> float:
        """The rms error against `guess`. Where that is over the reference, so is its noise."""
        growth = _row_norms(guess) / self._exact_norms
        unit = np.where(np.isfinite(growth), self.unit * np.maximum(growth, 1), np.abs(guess) / 16)
        same = (self.actual == guess) | (np.isnan(self.actual) & np.isnan(guess))
        errors = np.where(same, 0, np.fmin(np.abs(self.actual - guess) / unit, _FAR))
        return float(np.sqrt(np.mean(errors[self.judged] ** 2)))

    @cached_property
    def _exact_norms(self) -> Array:
        return _row_norms(self.exact)


def _row_norms(x: Array) -> Array:
    return np.sqrt(np.sum(x * x, 1, keepdims=True, where=np.isfinite(x)))


@np.errstate(all="ignore")
def sample_of(judges: Mapping[str, Judge], name: str) -> Sample:
    """The run of rows with the most error, in the slice that has the most. `judges` go by the
    names that the reference knows."""
    judge = judges[name]
    expected, stored = judge.expected, judge.stored
    masses = [
        (piece, np.minimum(found.error / found.limit, 1) ** 2) for piece, found in judge.failing
    ]
    valid = judge.finite
    if not masses:
        masses = [(piece, judge.rows(judge.nonfinite, piece) * 1.0) for piece in judge.slices]
        valid = judge.finite | judge.nonfinite
    piece, mass = max(masses, key=lambda pair: float(pair[1].sum()))
    runs = np.convolve(mass.sum(1), np.ones(min(_ROWS, len(mass))), "valid")
    rows = slice(start := int(runs.argmax()), min(start + _ROWS, len(mass)))
    columns = np.sort(np.argsort(-mass[rows].sum(0), kind="stable")[:_COLUMNS])
    shape = expected.exact[piece.index].shape or (1,)
    flat = np.arange(rows.start, rows.stop)[:, None] * mass.shape[1] + columns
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
    # An element that is known exactly, as after a ReLU, need not be so under a mistake.
    unit = np.nan_to_num(unit, posinf=0)
    unit = np.maximum(unit, np.sqrt(np.mean(unit**2, axis=1, keepdims=True)) / 2)
    values = {other: x.actual for other, x in judges.items()}
    failing = [other for other, x in judges.items() if not x.ok]
    clue = Clue(name, piece.place, rows, index, values, failing)
    return Sample(clue, actual, picked(expected.exact), unit, picked(valid) > 0)
