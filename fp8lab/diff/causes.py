"""Say what is wrong with the failing elements of one tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..reference.arrays import Array
from .gains import Scored, gain_text, gains
from .judge import Judge
from .score import Score
from .slices import Slice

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
    rest = judge.failing
    if not rest:
        return
    blank = np.zeros(judge.actual.shape, bool)
    for piece, found in rest:
        judge.mark(blank, piece, _blank(judge, piece, found))
    if blank.any():
        yield Cause("unwritten", blank, _blank_text(judge.actual[blank]))
        rescored = judge.final_scores([piece for piece, _ in rest], ignore=blank)
        rest = [(piece, found) for piece, found in rescored if not found.ok]
    factors, rest = gains(judge, rest, blank)
    for factor, mask in factors:
        yield Cause("gain", mask, gain_text(factor), factor)
    if rest:
        yield _unexplained(judge, rest, blank)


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
        return finite
    level = (actual == actual[:, :1]).all(1)
    filled = level & ((actual[:, 0] == 0) | (exact != exact[:, :1]).any(1))
    blank = finite & filled[:, None] & found.rows_standing_out()
    over &= ~blank
    if over.any() and np.count_nonzero(over & zero) >= _MOSTLY * np.count_nonzero(over):
        blank |= zero & over.any(0) & found.rows_standing_out()
    return blank


def _blank_text(values: Array) -> str:
    if not values.any():
        return "exactly 0 where the reference is not: never written, masked out or flushed to zero"
    fill = f"{values[0]:g}" if (values == values[0]).all() else "one value"
    return f"whole rows hold {fill}, as if they were never written"


def _unexplained(judge: Judge, rest: Scored, ignore: Array) -> Cause:
    mask = np.zeros(judge.actual.shape, bool)
    for piece, found in rest:
        marked = found.error > found.limit
        if found.rms > found.rms_limit or not marked.any():  # spread out, not a few elements
            marked = found.rows_standing_out() | found.off
        judge.mark(mask, piece, marked if marked.any() else ~marked)
    mask &= judge.finite & ~ignore
    if any(found.error.max() > found.limit for _, found in rest):
        return Cause("unexplained", mask, "more error than is allowed for, of no known pattern")
    return Cause("unexplained", mask, "no one error is too large, but together they are")
