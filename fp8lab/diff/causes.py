"""Say what is wrong with the failing elements of one tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..reference.arrays import Array
from .judge import Judge
from .score import RMS_ERRORS, RMS_LIMIT, Gain, Score
from .slices import Slice

_FEWEST_FOR_A_GAIN = 8  # any one value is some multiple of the right one
_MOSTLY = 0.9


@dataclass(frozen=True)
class Cause:
    kind: str
    mask: Array
    text: str
    factor: float | None = None


def causes(judge: Judge) -> Iterator[Cause]:
    """Every failing element goes to the first cause that covers it."""
    if judge.nonfinite.any():
        yield Cause("nonfinite", judge.nonfinite, _nonfinite_text(judge))
    failing = judge.failing
    if not failing:
        return
    scores = {id(piece): found for piece, found in zip(judge.slices, judge.scores, strict=True)}
    rest = [(piece, scores[id(piece)]) for piece in failing]

    blank = np.zeros(judge.actual.shape, bool)
    for piece, found in rest:
        judge.mark(blank, piece, _blank(judge, piece, found))
    if blank.any():
        yield Cause("unwritten", blank, _blank_text(judge.actual[blank]))
        rescored = zip(failing, judge.scores_of(failing, ignore=blank), strict=True)
        rest = [(piece, found) for piece, found in rescored if not found.ok]
    if rest:
        yield from _gains(judge, rest, blank) or [_unexplained(judge, rest)]


def _nonfinite_text(judge: Judge) -> str:
    actual, exact = judge.actual[judge.nonfinite], judge.expected.exact[judge.nonfinite]
    if np.isfinite(actual).all():
        return f"finite values where the reference has {exact[0]:g}"
    kinds = [name for name, test in (("NaN", np.isnan), ("Inf", np.isinf)) if test(actual).any()]
    return f"{' and '.join(kinds)} that the reference does not have"


def _blank(judge: Judge, piece: Slice, found: Score) -> Array:
    """Failing elements that hold zeros, or whole rows that hold one value."""
    actual, exact = judge.rows(judge.actual, piece), judge.rows(judge.expected.exact, piece)
    finite, over = judge.rows(judge.finite, piece), found.error > found.limit
    zero = finite & (actual == 0) & (exact != 0)
    if not actual[finite].any():
        return zero
    level = (actual == actual[:, :1]).all(1)
    filled = level & ((actual[:, 0] == 0) | (exact != exact[:, :1]).any(1))
    blank = finite & (filled & _standing_out(found))[:, None]
    over &= ~blank
    if over.any() and np.count_nonzero(over & zero) >= _MOSTLY * np.count_nonzero(over):
        blank |= zero & (over.any(0) & _standing_out(found)[:, None])
    return blank


def _blank_text(values: Array) -> str:
    if not values.any():
        return "exactly 0 where the reference is not: never written, masked out or flushed to zero"
    fill = f"{values[0]:g}" if (values == values[0]).all() else "one value"
    return f"whole rows hold {fill}, as if they were never written"


def _gains(judge: Judge, rest: list[tuple[Slice, Score]], blank: Array) -> list[Cause]:
    """A gain is claimed only if every failing slice is within noise of its multiple."""
    found, left = [], sorted(rest, key=lambda pair: -pair[1].gain.weight)
    while left:
        lead = left[0][1].gain
        if not lead.measurable or lead.count < _FEWEST_FOR_A_GAIN:
            return []
        # First one factor for all; failing that, the clearest slice's.
        for factor in (sum((score.gain for _, score in left), Gain()).factor, lead.factor):
            scores = judge.scores_of([piece for piece, _ in left], blank, factor)
            if all(score.ok for score in scores):
                break
        if not scores[0].ok:
            return []
        explained = [pair for pair, score in zip(left, scores, strict=True) if score.ok]
        left = [pair for pair, score in zip(left, scores, strict=True) if not score.ok]
        factor = sum((score.gain for _, score in explained), Gain()).factor
        mask = np.zeros_like(blank)
        for piece, _ in explained:
            mask[piece.index] = True
        mask &= judge.finite & ~blank
        found.append(Cause("gain", mask, gain_text(factor), factor))
    return found


def gain_text(factor: float) -> str:
    digits = 4 if abs(factor - 1) < 0.1 else 3
    return f"{factor:.{digits}g} times the reference, and otherwise within noise: check the scales"


def _unexplained(judge: Judge, rest: list[tuple[Slice, Score]]) -> Cause:
    mask = np.zeros(judge.actual.shape, bool)
    for piece, found in rest:
        marked = found.error > found.limit
        if found.rms > found.rms_limit or not marked.any():  # spread out, not a few elements
            rows = _standing_out(found)
            marked = judge.rows(judge.finite, piece) & (rows if rows.any() else ~rows)[:, None]
        judge.mark(mask, piece, marked)
    if any(found.error.max() > found.limit for _, found in rest):
        return Cause("unexplained", mask, "more error than rounding gives, of no known pattern")
    return Cause("unexplained", mask, "no one error is too large, but together they are")


def _standing_out(found: Score) -> Array:
    """Rows with an error over the limit, or with too many large ones."""
    error = np.minimum(found.error, 2 * found.limit)
    typical = np.sqrt(np.mean(error**2, axis=1))
    return (error > found.limit).any(1) | (
        typical > RMS_LIMIT + RMS_ERRORS * error.shape[1] ** -0.5
    )
