"""Say what is wrong with the failing elements of one tensor."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..reference.contract import limits
from ..reference.numerics.arrays import Array
from . import moves, patterns
from .gains import Scored, gain_text, gains, has_few_rows, varying_gain
from .judge import Judge
from .patterns import Cause
from .score import Score
from .slices import Slice


def causes(judge: Judge, brief: bool = False, patterned: bool = True) -> Iterator[Cause]:
    """Try tails, NaN, unwritten rows, gains and other patterns, in that order. Each failing element
    goes to the first cause that covers it.

    `brief` leaves out the costly searches, for a tensor whose errors follow from another's.
    `patterned=False` leaves out only those after the gains.
    """
    if judge.ok:
        return
    wrong, nothing = marked(judge, judge.failing), np.zeros(judge.actual.shape, bool)
    whole = patterns.tail(judge, wrong | judge.nonfinite)
    if not (whole or brief):
        whole = moves.swapped_axes(judge, wrong | judge.nonfinite)
    if whole:
        yield whole
        return
    if judge.nonfinite.any():
        yield patterns.overflow(judge) or nonfinite(judge, judge.nonfinite)
    rest = judge.failing
    if not rest:
        return
    blank = nothing.copy()
    for piece, found in rest:
        judge.mark(blank, piece, _blank(judge, piece, found))
    if blank.any():
        flushed = patterns.of_the_output_cast(judge, wrong, nothing)
        if cause := next((c for c in flushed if c.kind == "underflow"), None):
            yield cause
            return
        yield Cause("unwritten", blank, _blank_text(judge.actual[blank]))
        rescored = judge.final_scores([piece for piece, _ in rest], ignore=blank)
        rest = [(piece, found) for piece, found in rescored if not found.ok]
    factors, rest = gains(judge, rest, blank, brief)
    for factor, mask in factors:
        yield Cause("gain", mask, gain_text(factor), factor)
        blank = blank | mask
    if rest:
        wrong = marked(judge, rest) & ~blank
        cause = None if brief or not patterned else _pattern(judge, rest, wrong, blank)
        if cause:
            yield cause
            wrong = wrong & ~cause.mask
        if wrong.any() or not cause:
            yield _unexplained(judge, rest, wrong)


def _pattern(judge: Judge, rest: Scored, wrong: Array, ignore: Array) -> Cause | None:
    cause = next(patterns.of_the_output_cast(judge, wrong, ignore), None)
    cause = cause or moves.misplaced(judge, wrong)
    varying = None if cause else varying_gain(judge, rest, ignore)
    if varying and has_few_rows(rest):
        advice = "a wrong scale would do that, and so would extra terms in a normalising sum"
        return Cause("unexplained", wrong, f"{varying}: {advice}")
    if varying:
        text = f"{varying}: check which scale it gets"
        return Cause("gain", wrong, text, params={"variety": "varying"})
    return cause


def nonfinite(judge: Judge, mask: Array) -> Cause:
    actual, exact = judge.actual[mask], judge.expected.exact[mask]
    if np.isfinite(actual).all():
        return Cause("nonfinite", mask, f"finite values where the reference has {exact[0]:g}")
    kinds = [name for name, test in (("NaN", np.isnan), ("Inf", np.isinf)) if test(actual).any()]
    return Cause("nonfinite", mask, f"{' and '.join(kinds)} that the reference does not have")


def marked(judge: Judge, failing: Scored) -> Array:
    """The finite elements that make these slices fail."""
    mask = np.zeros(judge.actual.shape, bool)
    for piece, found in failing:
        over = found.error > found.limit
        if found.rms > found.rms_limit or not over.any():  # spread out, not a few elements
            over = found.rows_standing_out() | found.off
            columns = found.columns_standing_out()
            if columns.any() and not found.off.any() and _passes_outside(found, columns):
                over = over & columns
        judge.mark(mask, piece, over if over.any() else ~over)
    return mask & judge.finite


def _passes_outside(found: Score, columns: Array) -> bool:
    rest = found.error[:, ~columns[0]]
    return rest.size >= found.error.size / 4 and bool(np.mean(rest**2) < 1)


def _blank(judge: Judge, piece: Slice, found: Score) -> Array:
    """Failing elements that hold zeros, or whole rows that hold one value."""
    actual, exact = judge.rows(judge.actual, piece), judge.rows(judge.expected.exact, piece)
    finite, over = judge.rows(judge.finite, piece), found.error > found.limit
    zero = finite & (actual == 0) & (exact != 0)
    if not actual[finite].any():
        return finite
    level = (actual == actual[:, :1]).all(1)
    # Rows of one value are common among descales that are powers of two, and mostly right.
    unlike = (exact != exact[:, :1]).any(1) & ((actual != exact).mean(1) > 0.5)
    filled = level & ((actual[:, 0] == 0) | unlike)
    blank = finite & filled[:, None] & found.rows_standing_out()
    over &= ~blank
    if over.any() and np.count_nonzero(over & zero) >= limits.NEARLY_ALL * np.count_nonzero(over):
        blank |= zero & over.any(0) & found.rows_standing_out()
    return blank


def _blank_text(values: Array) -> str:
    if not values.any():
        return "exactly 0 where the reference is not: never written, masked out or flushed to zero"
    fill = f"{values[0]:g}" if (values == values[0]).all() else "one value"
    return f"whole rows hold {fill}, as if they were never written"


def _unexplained(judge: Judge, rest: Scored, wrong: Array) -> Cause:
    text = "each error alone could be rounding, but together they are too large"
    if any(found.error.max() > found.limit for _, found in rest):
        text = "more error than rounding explains, of no known cause"
    return Cause("unexplained", wrong, f"{text}: {patterns.description(judge, wrong)}")
