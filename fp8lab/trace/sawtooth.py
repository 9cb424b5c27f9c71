"""Tell, from a few runs, whether a difference has the shape of a rounding error.

A rounded value stands still while the true one moves, and then catches up. So its error drifts one
way, jumps back to or across zero, and drifts on as before. The error of a wrong constant, clamp or
epsilon has no jump. That of a wrong threshold has one, but does not drift so on both sides of it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ..reference.numerics.arrays import Array
from .facts import Untraceable

# The inputs move by up to this share, which takes a scale past a power of two.
_FAR = 0.55
# Slopes are taken over this share. It is well within one step of fp16, and far above float32's.
_NEAR = 2.0**-14
# A jump is this many times as steep as the drift beside it. No narrower interval is searched.
_STEEP, _NARROWEST = 32, 2.0**-20
# A jump explains an error of up to this many times its height, as steps shrink with the values.
_EXPLAINED = 4
# Up to this many elements are followed, but no new one is begun after this many runs.
_FOLLOWED, _RUNS = 4, 8
# This many elements are watched on the way, and this share of them may come to agree.
_WATCHED, _AGREEING = 256, 0.1
# A difference has vanished if no more than this share of it is left.
VANISHED = 2.0**-8


class _NoRounding(Exception):
    """Ends the search early."""


def has_teeth(moved: Callable[[float], Array], marks: Array, kernels_only: bool) -> bool:
    """Whether one of the largest differences at `marks` moves as a rounding error does. A smaller
    one would not do, as a bug may come on top of rounding.

    `moved` gives the kernel's and the reference's values, stacked, for inputs that have moved by a
    share. With `kernels_only`, a jump of the reference does not count.
    """
    centres, marked = moved(0).reshape(2, -1), np.flatnonzero(marks)
    sizes = np.abs(centres[0] - centres[1])
    large = marked[sizes[marked] > sizes[marked].max(initial=0) / 2]
    followed = _some(large[np.argsort(-sizes[large])], _FOLLOWED)
    kept = np.concatenate([followed, _some(marked, _WATCHED)])
    seen = {0.0: centres[:, kept]}

    def sides(element: int, share: float) -> Array:
        if share not in seen:
            seen[share] = moved(share).reshape(2, -1)[:, kept]
            if _come_to_agree(*np.stack(list(seen.values()), 1)[..., len(followed) :]):
                raise _NoRounding
        return seen[share][:, element]

    try:
        return any(
            len(seen) <= _RUNS and _is_sawtooth(partial(sides, element), kernels_only)
            for element in range(len(followed))
        )
    except (_NoRounding, Untraceable):  # a side may refuse inputs that have moved this far
        return False


def _some(x: Array, most: int) -> Array:
    return x[:: len(x) // most + 1]


def _is_sawtooth(sides: Callable[[float], Array], kernels_only: bool) -> bool:
    """Finds one element's first jump by bisection, and then looks before and after it."""

    def error(share: float) -> float:
        return float(np.subtract(*sides(share)))

    # One of two short steps may hold a jump itself.
    slope = min(error(_NEAR) - error(0), error(2 * _NEAR) - error(_NEAR), key=abs) / _NEAR
    sign, slope, least = (1 if slope > 0 else -1), abs(slope), abs(error(0)) / _EXPLAINED

    def at(share: float) -> float:
        """The error, with the sign that makes it drift up and jump down."""
        return sign * error(share)

    def may_jump(start: float, end: float) -> bool:
        """However many even teeth lie between two points, they undo over half of the drift. And
        the error is at or over zero before each jump, and at or under zero after it."""
        drift = slope * (end - start)
        return (
            at(start) + 2 * drift > 0
            and drift - (at(end) - at(start)) > max(drift / 2, least)
            and at(end) < 2 * drift
        )

    start, end = 0.0, _FAR
    while slope > 0 and end - start > _NARROWEST and may_jump(start, end):
        width, drop = end - start, at(start) - at(end)
        if drop > _STEEP * slope * width:
            own, others = np.abs(sides(start - width) - 2 * sides(start) + sides(end))
            if kernels_only and own < others:
                return False
            beside = at(start) - at(start - width), at(end + width) - at(end)
            return all(slope * width / 4 < rise < drop / 4 for rise in beside)
        middle = start + width / 2
        if may_jump(start, middle):
            end = middle
        else:
            start, slope = middle, (at(middle) - at(start)) / (middle - start)
    return False


def _come_to_agree(own: Array, others: Array) -> bool:
    """Whether many elements stop differing over a stretch in which they still move, as clipped ones
    do. The values are by point and element, and the first point is the inputs as given.

    A scale that is rounded down clips each row's largest value, whose error is then a sawtooth.
    Only the other clipped values show that the cause is a clamp.
    """
    sizes = np.abs(own - others)
    agree = sizes <= VANISHED * sizes[0]
    lowest = others.min(0, where=agree, initial=np.inf)
    return bool(np.mean((agree & (others - lowest > sizes[0] / _EXPLAINED)).any(0)) > _AGREEING)
