"""Find the factors that bring failing slices within noise."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..reference.contract import limits
from ..reference.numerics.arrays import Array
from ..reference.numerics.blocks import Blocks
from .fit import Gain
from .judge import Judge
from .score import Score
from .slices import Slice, column_axis

Scored = list[tuple[Slice, Score]]

_BLOCKS = (
    ("block of 128 x 128", (128, 128)),
    ("row", (1, -1)),
    ("column", (-1, 1)),
    ("block of 32 x 32", (32, 32)),
    ("block of 1 x 128", (1, 128)),
    ("block of 1 x 32", (1, 32)),
)


def gains(
    judge: Judge, failing: Scored, ignore: Array, brief: bool = False
) -> tuple[list[tuple[float, Array]], Scored]:
    """Each factor with the elements that have it, and the slices that no factor explains.
    A `brief` search leaves out the parts of slices, and makes no new replays."""
    found, left = _of_slices(judge, failing, ignore, brief)
    if left and not brief:
        of_parts = _of_parts(judge, left, ignore)
        if of_parts:
            found, left = [*found, of_parts], []
    if has_few_rows(failing) and (left or len(found) > 1):
        return [], failing
    # A slight gain of one value for each row, such as an LSE, cannot be told from an offset.
    doubtful = left or (column_axis(judge.expected) is None and judge.expected.replay)
    if doubtful and any(abs(factor - 1) < limits.SLIGHT_GAIN for factor, _ in found):
        return [], failing
    return [(factor, mask & judge.finite & ~ignore) for factor, mask in found], left


def has_few_rows(failing: Scored) -> bool:
    return all(len(found.error) <= limits.FEW_ROWS for _, found in failing)


def gain_text(factor: float, alone: bool = True, sources: Sequence[str] = ()) -> str:
    """Unless it is `alone`, a gain is often the effect of other faults: when terms are dropped from
    a normalised sum, the others weigh more."""
    if sources:
        advice = f"that is {', or '.join(sources[:3])}; check where it is applied"
    elif not alone:
        advice = "this may follow from the other findings"
    elif abs(factor - 1) < limits.SLIGHT_GAIN:
        advice = "look for a wrong scale, rounding in one direction, or a few terms too many or few"
    else:
        advice = "check the scales"
    digits = max(3, 3 - int(np.log10(abs(factor - 1) or 1)))
    return f"{factor:.{digits}g} times the reference, and otherwise right: {advice}"


def _of_slices(
    judge: Judge, failing: Scored, ignore: Array, brief: bool
) -> tuple[list[tuple[float, Array]], Scored]:
    def fits(pair: tuple[Slice, Score], factor: float) -> bool:
        return _fits(judge, pair[0], ignore, factor, not brief or pair[0].place in judge.replayed)

    found: list[tuple[float, Array]] = []
    unexplained: Scored = []
    left = sorted(failing, key=lambda pair: -pair[1].gain.weight)
    while left:
        # First one factor for all; failing that, the clearest slice's.
        fitting: Scored = []
        for fit in (_pooled(left), left[0][1].gain)[len(left) == 1 :]:
            if _is_significant(fit) and fits(left[0], fit.factor):
                fitting = [left[0], *(pair for pair in left[1:] if fits(pair, fit.factor))]
                break
        if not fitting:
            unexplained.append(left.pop(0))
            continue
        taken = {id(piece) for piece, _ in fitting}
        left = [pair for pair in left if id(pair[0]) not in taken]
        if not found:
            fitting += _also_scaled(judge, failing, ignore, _pooled(fitting).factor)
        mask = np.zeros_like(ignore)
        for piece, _ in fitting:
            mask[piece.index] = True
        found.append((_pooled(fitting).factor, mask))
    return found, unexplained


def _also_scaled(judge: Judge, failing: Scored, ignore: Array, factor: float) -> Scored:
    """Slices too small or noisy to fail alone, if together they have the factor too."""
    failed = {id(piece) for piece, _ in failing}
    others = [pair for pair in judge.scored if id(pair[0]) not in failed and pair[1].gain.weight]
    own = _pooled(others).factor
    if abs(own - factor) < abs(own - 1):
        return [pair for pair in others if _fits(judge, pair[0], ignore, factor, replay=False)]
    return []


def _of_parts(judge: Judge, failing: Scored, ignore: Array) -> tuple[float, Array] | None:
    """One factor on the same kind of part, rows or columns, of every slice."""
    for part in (
        Score.rows_standing_out,
        Score.columns_standing_out,
        lambda found: found.off,
        _block_standing_out,
    ):
        mask, fit = np.zeros_like(ignore), Gain()
        parts = [np.broadcast_to(part(found), found.error.shape) for _, found in failing]
        if not all(map(_may_explain, parts, (found for _, found in failing))):
            continue
        for (piece, _), marks in zip(failing, parts, strict=True):
            judge.mark(mask, piece, marks)
        for piece, _ in failing:
            fit += judge.score(piece, ignore=ignore | ~mask).gain
        factors = np.where(mask, fit.factor, 1)
        if _is_significant(fit) and all(
            _fits(judge, piece, ignore, factors) for piece, _ in failing
        ):
            return fit.factor, mask
    return None


def _may_explain(part: Array, found: Score) -> bool:
    """Whether a factor on this part could bring a slice within noise."""
    return bool(part.any()) and not (found.error[~part] > 2 * found.limit).any()


def _block_standing_out(found: Score) -> Array:
    over = found.error > found.limit
    return np.asarray(over.any(1, keepdims=True) & over.any(0))


@np.errstate(all="ignore")
def varying_gain(judge: Judge, failing: Scored, ignore: Array) -> str | None:
    """A description, if each row, column or block is right but for a factor of its own."""
    if column_axis(judge.expected) is None:
        return None
    for words, block in _BLOCKS[1:2] if has_few_rows(failing) else _BLOCKS:
        factors = np.ones(judge.actual.shape)
        for piece, _ in failing:
            judged = judge.rows(judge.finite & ~ignore, piece)
            actual, exact = (
                np.where(judged, judge.rows(x, piece), np.float64(0))
                for x in (judge.actual, judge.expected.exact)
            )
            blocks = Blocks(exact.shape, block)
            products, squares = (_block_sums(x * exact, block) for x in (actual, exact))
            own = blocks.spread(np.where(squares > 0, products / squares, 1))
            judge.mark(factors, piece, np.broadcast_to(own, exact.shape))
            left = np.linalg.norm(actual - judge.rows(factors, piece) * exact)
            few = exact.size < 2 * limits.FEWEST_ELEMENTS * squares.size
            if few or not left < 0.3 * np.linalg.norm(actual - exact):
                break
            if not _fits(judge, piece, ignore, factors):
                break
        else:
            ends = [f(factors[piece.index]) for piece, _ in failing for f in (np.min, np.max)]
            if np.abs(np.array(ends) - 1).max() > limits.SLIGHT_GAIN:
                return (
                    f"each {words} is right but for a factor of its own, "
                    f"from {min(ends):.3g} to {max(ends):.3g}"
                )
    return None


def _block_sums(x: Array, block: tuple[int, int]) -> Array:
    for axis, size in enumerate(block):
        x = np.add.reduceat(
            x, np.arange(0, x.shape[axis], x.shape[axis] if size < 0 else size), axis
        )
    return x


def _fits(
    judge: Judge, piece: Slice, ignore: Array, gain: Array | float, replay: bool = True
) -> bool:
    """Whether a slice passes with this gain. Replays are costly, so only near misses get them."""
    plain = judge.score(piece, ignore=ignore, gain=gain, brief=True)
    if plain.ok or plain.severity > 2 or not replay:
        return plain.ok
    return judge.score(piece, replay=True, ignore=ignore, gain=gain, brief=True).ok


def _pooled(scored: Scored) -> Gain:
    return sum((found.gain for _, found in scored), Gain())


def _is_significant(fit: Gain) -> bool:
    return bool(fit.measurable and fit.count >= limits.FEWEST_ELEMENTS and not fit.ok)
