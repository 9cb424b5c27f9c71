"""Judge one tensor slice by slice, replaying roundings only where the plain budget fails."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..reference.contract import limits
from ..reference.contract.expected import Expected, Place
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import step_at
from ..reference.numerics.working import parallel_map
from .fit import Gain
from .outcome import Actual
from .score import Rows, Score, score
from .slices import Slice, column_axis, slices_of


@dataclass
class Shared:
    """What the tensors of one call share. The forward pass is replayed as one, and so is the
    backward, so each lists the places whose replays cost nothing more. `settled` says that some
    tensor is known to fail."""

    forward: list[Place] = field(default_factory=list)
    backward: list[Place] = field(default_factory=list)
    settled: bool = False


class Judge:
    """One tensor against its `Expected`. `finite` marks the valid elements that are finite on both
    sides, and `nonfinite` those that fail because one side is NaN or Inf."""

    def __init__(self, stored: Actual, expected: Expected, shared: Shared | None = None) -> None:
        self.stored, self.actual, self.expected = stored, stored.values, expected
        self.shared = shared or Shared()
        self.replayed = self.shared.backward if expected.gradient_of else self.shared.forward
        actual, exact = stored.values, expected.exact
        self.finite: Array = np.asarray(np.isfinite(actual) & np.isfinite(exact))
        self.nonfinite: Array = np.zeros(exact.shape, bool)
        if not self.finite.all():
            same = (actual == exact) | (np.isnan(actual) & np.isnan(exact))
            self.nonfinite = np.asarray(~self.finite & ~same)
        self.slices = list(slices_of(expected))
        if (valid := expected.valid) is not None:
            self.finite &= valid
            self.nonfinite &= valid
            self.slices = [piece for piece in self.slices if valid[piece.index].any()]

    def score(
        self,
        piece: Slice,
        *,
        replay: bool = False,
        ignore: Array | None = None,
        gain: Array | float = 1.0,
        brief: bool = False,
    ) -> Score:
        """Score a slice's finite elements, less those to `ignore`, against `gain` times the
        reference. With `brief`, a failing score may have no more than its `severity`."""
        rows = self.parts(piece, replay=replay)
        if ignore is not None:
            rows = replace(rows, judged=rows.judged & ~self.rows(ignore, piece))
        if np.ndim(gain) or gain != 1:
            rows = replace(rows, gain=self.rows(np.broadcast_to(gain, self.actual.shape), piece))
        return score(rows, brief)

    def parts(self, piece: Slice, replay: bool = False) -> Rows:
        """All that is needed to score a slice."""
        expected, descale = self.expected, self.stored.descale

        def rows(values: Any) -> Any:
            if values is None:
                return None
            return self.rows(np.broadcast_to(values, expected.shape), piece)

        judged, replays = rows(self.finite), None
        if replay and expected.replay:
            replays = expected.replay(piece.place).reshape(-1, *judged.shape)
        groups = expected.membership
        of_rows = groups and groups.axis == expected.axes[0] and len(groups.ids) == len(judged)
        return Rows(
            actual=rows(self.actual),
            format=self.stored.format,
            descale=rows(descale) if np.ndim(descale) or descale != 1 else None,
            judged=judged,
            exact=rows(expected.exact),
            noise=rows(expected.noise),
            bias=rows(expected.bias),
            signed_bias=rows(expected.signed_bias),
            replays=replays,
            groups=groups.table if groups and of_rows else None,
        )

    def final_scores(
        self, pieces: list[Slice], ignore: Array | None = None
    ) -> list[tuple[Slice, Score]]:
        """Score these slices, with replays for as many failing ones as the verdict needs.

        The mildest failures are replayed first, as the likeliest to be saved. If replays save them
        but change little, the worst follows, as the likeliest to settle the verdict.
        """
        scores = parallel_map(partial(self.score, ignore=ignore), pieces, self.actual.size)
        failing = [i for i, found in enumerate(scores) if self._worth_replay(pieces[i], found)]
        worst = max((float(scores[i].error.max()) for i in failing), default=0)
        if worst > self.expected.replay_limit or (
            self.shared.settled and worst > limits.BEYOND_REPLAYS * limits.ELEMENT_LIMIT
        ):
            failing = [i for i in failing if pieces[i].place in self.replayed]
        failing.sort(key=lambda i: (pieces[i].place not in self.replayed, scores[i].severity))
        saved = widened = False
        for done in range(1, len(failing) + 1):
            i = failing.pop(-1 if saved and not widened else 0)
            plain, scores[i] = scores[i], self.score(pieces[i], replay=True, ignore=ignore)
            self.replayed.append(pieces[i].place)
            saved |= scores[i].ok
            widened |= scores[i].rms < limits.REPLAYS_CHANGE_LITTLE * plain.rms
            if not scores[i].ok and (not widened or (done >= limits.ENOUGH_REPLAYS and not saved)):
                break
        self.shared.settled |= not all(found.ok for found in scores)
        return list(zip(pieces, scores, strict=True))

    def _worth_replay(self, piece: Slice, found: Score) -> bool:
        """Roundings that fall alike do not turn a whole row into zeros."""
        if found.ok or not self.expected.replay:
            return False
        zeros = found.error[~self.rows(self.actual, piece).any(1)]
        return zeros.shape[1] == 1 or not (zeros > limits.BEYOND_REPLAYS * found.limit).any()

    @cached_property
    def scored(self) -> list[tuple[Slice, Score]]:
        return self.final_scores(self.slices)

    @cached_property
    def failing(self) -> list[tuple[Slice, Score]]:
        """The slices whose finite elements fail: all, if only their pooled gain does."""
        failing = [(piece, found) for piece, found in self.scored if not found.ok]
        if failing or sum((found.gain for _, found in self.scored), Gain()).ok:
            return failing
        replayed = sum((self.score(piece, replay=True).gain for piece in self.slices), Gain())
        return [] if replayed.ok else self.scored

    @property
    def ok(self) -> bool:
        return not self.nonfinite.any() and not self.failing

    @property
    def failing_slices(self) -> list[Slice]:
        """Those that fail by their finite elements, or by NaN or Inf."""
        finite = {id(piece) for piece, _ in self.failing}
        return [x for x in self.slices if id(x) in finite or self.nonfinite[x.index].any()]

    @property
    def expects_values(self) -> bool:
        """False if the right answer is all zeros."""
        exact, finite = self.expected.exact, self.finite
        return bool(exact.size and exact.flat[0] and finite.flat[0]) or bool(
            exact.any(where=finite)
        )

    @np.errstate(all="ignore")
    def largest_passing_error(self, index: tuple[int, ...], error: float) -> float:
        """How far one element may be off, on the side where it is. `error` is its score."""

        def at(values: Array | float | None) -> float:
            return float(
                np.broadcast_to(0.0 if values is None else values, self.actual.shape)[index]
            )

        expected, format, descale = self.expected, self.stored.format, abs(at(self.stored.descale))
        off, signed = at(self.actual) - at(expected.exact), at(expected.signed_bias)
        allowed = at(expected.bias) - (abs(signed) if signed * off < 0 else 0)
        if format and descale:
            allowed += float(step_at(np.asarray(at(self.actual) / descale), format)) * descale / 2
        noise = at(expected.noise)
        if noise and 0 < error < np.inf:  # replays may have widened the noise
            noise = (abs(off) - allowed) / error
        return allowed + limits.ELEMENT_LIMIT * noise

    def nearly_passes(self, replay: bool = True) -> bool:
        """Whether the finite elements pass. Only slices that fail mildly are replayed."""
        scores = []
        for piece in self.slices:
            found = self.score(piece, brief=True)
            if (
                not found.ok
                and replay
                and self.expected.replay
                and found.severity <= limits.BEYOND_REPLAYS
            ):
                found = self.score(piece, replay=True, brief=True)
            if not found.ok:
                return False
            scores.append((piece, found))
        self.scored = scores
        return not self.failing

    def rows(self, values: Array, piece: Slice) -> Array:
        """The slice as (row, column)."""
        columns = 1 if column_axis(self.expected) is None else values.shape[-1]
        return values[piece.index].reshape(-1, columns)

    def mark(self, into: Array, piece: Slice, rows: Array) -> None:
        """Write a (row, column) array back to its slice."""
        whole = np.broadcast_to(rows, self.rows(self.finite, piece).shape)
        into[piece.index] = whole.reshape(into[piece.index].shape)
