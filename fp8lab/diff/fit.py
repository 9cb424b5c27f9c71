"""Fit `actual = factor * exact` over a slice and over its parts, and test the factor against 1."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..reference.contract import limits
from ..reference.numerics.arrays import Array


@dataclass(frozen=True)
class Gain:
    """The sums of a weighted least-squares fit, whose factor is `1 + error / weight`.

    Each field is a number, or an array with one for each part. The sums of two fits add up to those
    of their joint fit.
    """

    count: Any = 0
    weight: Any = 0.0
    error: Any = 0.0
    lowest: Any = 0.0  # the `error` that bias and the output's rounding could give
    highest: Any = 0.0
    scatter: Any = 0.0  # the variance of `error`, from how rows disagree
    replayed: Any = 0.0  # the `error` of each replay, on the first axis

    def __add__(self, other: Gain) -> Gain:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Gain(*(a + b for a, b in pairs))

    @property
    def measurable(self) -> Any:
        """Whether the values stand out from their noise."""
        return (self.count > 0) & (self.weight >= self.count)

    @property
    def factor(self) -> float:
        return float(1 + self.error / self.weight) if self.weight else 1.0

    @property
    def ok(self) -> bool:
        return not self.beyond(limits.GAIN_ERRORS)

    @property
    def least_visible(self) -> float:
        """How far from 1 the factor must be to fail, on the side where that is further."""
        furthest = max(self.highest, -self.lowest) + self._slack(limits.GAIN_ERRORS)
        return float(furthest / self.weight) if self.measurable else np.inf

    def beyond(self, errors: float, shared: Array | float = 0.0) -> Any:
        """Whether the factor lies this many standard errors outside what is allowed."""
        slack = self._slack(errors) + shared
        outside = (self.error < self.lowest - slack) | (self.error > self.highest + slack)
        return self.measurable & outside

    def _slack(self, errors: float) -> Any:
        replayed = np.atleast_1d(self.replayed)
        spread = np.maximum(np.maximum(self.scatter, self.weight) ** 0.5, replayed.std(0))
        return errors * spread + np.abs(replayed.mean(0))


@dataclass(frozen=True)
class Terms:
    """Each element's term in the sums of a `Gain`, as (row, column)."""

    weight: Array
    error: Array
    shifted: Array  # the `error` of an element that is one deviation too high
    extremes: Array  # a stack: the `error` of an element at each end of its bias
    replayed: Array | None  # a stack: its `error` in each replay

    def whole(self) -> Gain:
        return self._pooled(lambda x: x.sum(-1))

    def parts_with_wrong_gain(self) -> Array:
        """Marks the tiles of rows whose own gain is wrong, or if none is, such columns."""
        rows, columns = self.weight.shape
        off = np.zeros((rows, columns), bool)
        if rows > limits.PART_ROWS:
            tiles = self._pooled(_by_tile)
            wrong = tiles.beyond(limits.PART_ERRORS) & (
                _by_tile(np.ones((rows, 1))).sum(1) >= limits.FEWEST_ELEMENTS
            )
            off |= np.repeat(wrong, limits.PART_ROWS)[:rows, None]
        if columns > 1 and rows >= limits.PART_ROWS and not off.any():
            shared = limits.COLUMN_ERRORS * np.abs(self.shifted.sum(0))
            off |= self._pooled(lambda x: x.swapaxes(-1, -2)).beyond(limits.PART_ERRORS, shared)
        return off

    def _pooled(self, arrange: Callable[[Array], Array]) -> Gain:
        """`arrange` turns (..., row, column) into (..., part, the independent rows of a part)."""
        weights, errors = arrange(self.weight), arrange(self.error)
        weight, error = weights.sum(-1), errors.sum(-1)
        explained = weights * (error / np.where(weight > 0, weight, 1))[..., None]
        extremes = arrange(self.extremes).sum(-1)
        return Gain(
            arrange(self.weight > 0).sum(-1),
            weight,
            error,
            extremes.min(0),
            extremes.max(0),
            np.sum((errors - explained) ** 2, axis=-1),
            0.0 if self.replayed is None else arrange(self.replayed).sum(-1),
        )


def _by_tile(x: Array) -> Array:
    sums = x.sum(-1)
    padding = [(0, 0)] * (sums.ndim - 1) + [(0, -sums.shape[-1] % limits.PART_ROWS)]
    return np.pad(sums, padding).reshape(*sums.shape[:-1], -1, limits.PART_ROWS)
