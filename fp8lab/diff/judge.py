"""Judge one tensor slice by slice, replaying roundings only where the plain budget fails."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from ..reference.arrays import Array
from ..reference.expected import Expected
from .outcome import Actual
from .score import Gain, Score, score
from .slices import Slice, column_axis, slices_of

# Once this many slices fail in spite of their replays, and replays have saved none, the verdict
# is settled and the rest are judged without.
_ENOUGH_REPLAYS = 6
# Zeros that fail by this factor are taken to fail without a replay.
_PLAINLY = 4


class Judge:
    def __init__(self, stored: Actual, expected: Expected) -> None:
        self.stored, self.actual, self.expected = stored, stored.values, expected
        actual, exact = stored.values, expected.exact
        valid = np.ones(exact.shape, bool) if expected.valid is None else expected.valid
        self.finite: Array = np.asarray(valid & np.isfinite(actual) & np.isfinite(exact))
        same = (actual == exact) | (np.isnan(actual) & np.isnan(exact))
        self.nonfinite: Array = np.asarray(valid & ~self.finite & ~same)
        self.slices = [piece for piece in slices_of(expected) if valid[piece.index].any()]

    def score(
        self, piece: Slice, *, replay: bool = False, ignore: Array | None = None, gain: float = 1.0
    ) -> Score:
        """Its finite elements, less those to `ignore`, against `gain` times the reference."""
        expected = self.expected
        exact = self.rows(expected.exact, piece)
        judged = self.rows(self.finite, piece)
        replays = None
        if replay and expected.replay:
            replays = expected.replay(piece.place).reshape(-1, *exact.shape) * np.float64(gain)

        def budget(values: Array) -> Array:
            return self.rows(values, piece) * abs(gain)

        descale = self.rows(np.broadcast_to(self.stored.descale, expected.shape), piece)
        return score(
            Actual(self.rows(self.actual, piece), self.stored.format, descale),
            exact * gain,
            None if expected.noise is None else budget(expected.noise),
            np.zeros(()) if expected.bias is None else budget(expected.bias),
            judged if ignore is None else judged & ~self.rows(ignore, piece),
            replays,
        )

    def scores_of(
        self, pieces: list[Slice], ignore: Array | None = None, gain: float = 1.0
    ) -> list[Score]:
        """Final scores. The mildest failures are replayed first, as the likeliest to be saved."""
        scores = [self.score(piece, ignore=ignore, gain=gain) for piece in pieces]
        failing = [i for i, found in enumerate(scores) if not found.ok and self.expected.replay]
        saved = False
        for done, i in enumerate(sorted(failing, key=lambda i: scores[i].severity)):
            if done >= _ENOUGH_REPLAYS and not saved:
                break
            scores[i] = self.score(pieces[i], replay=True, ignore=ignore, gain=gain)
            saved |= scores[i].ok
        return scores

    @cached_property
    def scores(self) -> list[Score]:
        return self.scores_of(self.slices)

    @cached_property
    def failing(self) -> list[Slice]:
        """The slices whose finite elements fail: all, if only their pooled gain does."""
        failing = [
            piece for piece, found in zip(self.slices, self.scores, strict=True) if not found.ok
        ]
        if failing or sum((found.gain for found in self.scores), Gain()).ok:
            return failing
        replayed = sum((self.score(piece, replay=True).gain for piece in self.slices), Gain())
        return [] if replayed.ok else self.slices

    @property
    def ok(self) -> bool:
        return not self.nonfinite.any() and not self.failing

    def zeros_pass(self) -> bool:
        """Whether a tensor of zeros would pass as well."""
        zeros = Judge(replace(self.stored, values=np.zeros_like(self.actual)), self.expected)
        zeros.finite = self.finite
        for piece in self.slices:
            found = zeros.score(piece)
            if found.severity > _PLAINLY or not (found.ok or zeros.score(piece, replay=True).ok):
                return False
        return True

    def rows(self, values: Array, piece: Slice) -> Array:
        """The slice as (row, column)."""
        columns = 1 if column_axis(self.expected) is None else values.shape[-1]
        return values[piece.index].reshape(-1, columns)

    def mark(self, into: Array, piece: Slice, rows: Array) -> None:
        """Write a (row, column) array back to its slice."""
        into[piece.index] = rows.reshape(into[piece.index].shape)
