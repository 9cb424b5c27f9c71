"""Fit `actual = factor * exact` over a slice and over its parts, and test the factor against 1."""

from __future__ import annotations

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
        return not self.beyond(limits.GAIN_SIGMAS)

    @property
    def least_visible(self) -> float:
        """How much the result must be scaled to fail, on the side where that takes more."""
        room = max(self.highest - self.error, self.error - self.lowest)
        slack = self._slack(limits.GAIN_SIGMAS)
        return float((room + slack) / self.weight) if self.measurable else np.inf

    def beyond(self, errors: float, excused: Array | float = 0.0) -> Any:
        """Whether the factor lies this many standard errors outside what is allowed, even if any
        part of `excused` is taken off the error."""
        slack, rest = self._slack(errors), self.error - excused
        too_low = np.maximum(self.error, rest) < self.lowest - slack
        too_high = np.minimum(self.error, rest) > self.highest + slack
        return self.measurable & (too_low | too_high)

    def _slack(self, errors: float) -> Any:
        replayed = np.atleast_1d(self.replayed)
        spread = np.maximum(np.maximum(self.scatter, self.weight) ** 0.5, replayed.std(0))
        return errors * spread + np.abs(replayed.mean(0))


@dataclass(frozen=True)
class Terms:
    """Some rows of a slice, as (row, column), all in units of each element's allowed error."""

    exact: Array
    residual: Array
    noise: Array
    extremes: list[Array]  # the residual at each end of the bias, before and after rounding
    replayed: list[Array]  # the residual in each replay


class Fits:
    """The gains of one slice: of the whole, of each tile or group of rows, and of each column.

    Rows are added a few at a time. For each part it keeps the six sums of `_moments`, followed by
    the `error` that each extreme and each replay would give.
    """

    def __init__(self, shape: tuple[int, ...], first: Terms, groups: Array | None = None) -> None:
        self.rows, self.columns = shape[0], shape[1]
        self.extremes = len(first.extremes)
        self.tests_columns = self.columns > 1 and self.rows >= limits.PART_ROWS
        depth = 6 + self.extremes + len(first.replayed)
        self._tiles = np.zeros((depth, -(-self.rows // limits.PART_ROWS)))
        self._members = np.zeros((self.rows, 0), bool) if groups is None else groups
        self._groups = np.zeros((depth, self._members.shape[1]))
        self._columns = np.zeros((depth, self.columns * self.tests_columns))
        # Each column's sums of the noise times the exact value, the residual and the noise.
        self._noise = np.zeros((3, self._columns.shape[1]))

    def add(self, first_row: int, terms: Terms) -> None:
        """The rows must start a tile, or lie within one."""
        exact = terms.exact
        weight, error = exact * exact, exact * terms.residual
        others = (*terms.extremes, *terms.replayed)
        by_row = [
            *_moments(weight.sum(1)[None], error.sum(1)[None]),
            *(np.einsum("ij,ij->i", exact, x) for x in others),
        ]
        tiles = np.add.reduceat(by_row, np.arange(0, len(exact), limits.PART_ROWS), axis=1)
        self._tiles[:, first_row // limits.PART_ROWS :][:, : tiles.shape[1]] += tiles
        self._groups += np.array(by_row) @ self._members[first_row : first_row + len(exact)]
        if self.tests_columns:
            sums = (*_moments(weight, error), *(_dot(exact, x) for x in others))
            for total, part in zip(self._columns, sums, strict=True):
                total += part
            for total, x in zip(self._noise, (exact, terms.residual, terms.noise), strict=True):
                total += _dot(terms.noise, x)

    def joined(self, other: Fits) -> Fits:
        """These fits, with the sums of another's rows added to them."""
        self._tiles += other._tiles
        self._groups += other._groups
        self._columns += other._columns
        self._noise += other._noise
        return self

    def whole(self) -> Gain:
        return self._gain(self._tiles.sum(1))

    def wrong_parts(self) -> Array:
        """Marks the groups or the tiles of rows whose gain is wrong, or else such columns."""
        groups = self._gain(self._groups)
        wrong = groups.beyond(limits.PART_SIGMAS) & (groups.count >= limits.FEWEST_ELEMENTS)
        if wrong.any():  # groups that share rows with a wrong one have a part of its gain
            off = np.where(wrong, np.abs(groups.error / groups.weight), 0)
            return np.asarray(self._members[:, off > off.max() / 2].any(1, keepdims=True))
        if self.rows > limits.PART_ROWS:
            wrong = self._gain(self._tiles).beyond(limits.PART_SIGMAS)
            wrong[-1] &= not 0 < self.rows % limits.PART_ROWS < limits.FEWEST_ELEMENTS
            if wrong.any():
                return np.repeat(wrong, limits.PART_ROWS)[: self.rows, None]
        return self.wrong_columns()[None]

    def wrong_columns(self) -> Array:
        """All rows of a column may share one rounding error. That moves them all the same way,
        while a gain follows each row's own value, so the shared error is fitted and taken off."""
        if not self.tests_columns:
            return np.zeros(self.columns, bool)
        with_exact, with_residual, squares = self._noise
        shared = with_residual / np.where(squares > 0, squares, 1)
        shared = np.clip(shared, -limits.SHARED_COLUMN_ERROR, limits.SHARED_COLUMN_ERROR)
        return self._gain(self._columns).beyond(limits.PART_SIGMAS, shared * with_exact)

    def _gain(self, sums: Array) -> Gain:
        count, weight, error, error_error, error_weight, weight_weight = sums[:6]
        extremes, replayed = sums[6 : 6 + self.extremes], sums[6 + self.extremes :]
        slope = error / np.where(weight > 0, weight, 1)
        scatter = error_error - 2 * slope * error_weight + slope**2 * weight_weight
        replayed_or_none = replayed if len(replayed) else 0.0
        lowest, highest = extremes.min(0), extremes.max(0)
        return Gain(count, weight, error, lowest, highest, np.fmax(scatter, 0), replayed_or_none)


def _moments(weight: Array, error: Array) -> list[Array]:
    """Sums down the first axis, whose entries are taken to have independent errors."""
    products = _dot(error, error), _dot(error, weight), _dot(weight, weight)
    return [(weight > 0).sum(0), weight.sum(0), error.sum(0), *products]


def _dot(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->j", a, b)
