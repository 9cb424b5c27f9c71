"""Faults in which keys a query sees: the mask's edges, and the last tile of a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ....contract.common_values import tile_words, tiles_by_effect
from ....contract.fault import Fault
from ....numerics.arrays import Array
from ..exact import Unit
from ..problem import Key, Problem
from .rerun import as_subclass, fault, with_keys

# `filler(problem, key, use, rows, count)` gives what a kernel reads past the end of `rows`.
Filler = Callable[[Problem, Key, str, Array, int], Array]
_FILLERS: dict[str, Filler] = {
    "zeros past the end": lambda problem, key, use, x, n: np.zeros_like(x[[0] * n]),
    "copies of the last key": lambda problem, key, use, x, n: x[[-1] * n],
    "the first keys again": lambda problem, key, use, x, n: x[np.arange(n) % len(x)],
}


@dataclass(frozen=True)
class _WiderBand(Unit):
    """Each query sees so many more keys `before` and `after` those that it should."""

    before: int
    after: int

    @property
    def band(self) -> tuple[int, int]:
        low, high = super().band
        return low - self.before, high + self.after


@dataclass(frozen=True)
class _ShortLoop(Unit):
    """The loop over queries (axis 0) or keys (axis 1) ends at the last whole tile, or with
    `one_less`, before the last tile even if that is whole."""

    axis: int
    tile: int
    one_less: bool

    @property
    def loop_ends(self) -> tuple[int, int]:
        ends = list(super().loop_ends)
        ends[self.axis] = max(ends[self.axis] - self.one_less, 0) // self.tile * self.tile
        return ends[0], ends[1]


def edges(problem: Problem) -> Iterator[Fault]:
    options = problem.options
    has_left, has_right = options.left >= 0, options.right >= 0
    right_edge = "the causal mask" if options.right == 0 else "the window's right edge"

    def moved(variety: str, message: str, before: int, after: int) -> Fault:
        edit = as_subclass(_WiderBand, before=before, after=after)
        return fault(problem, "mask_offset", variety, message, edit)

    def other(variety: str, message: str, kind: str = "mask_offset", **changes: Any) -> Fault:
        return fault(problem, kind, variety, message, options=options._replace(**changes))

    for size in (1, -1, 2, -2):
        way = "many" if size > 0 else "few"
        amount = f"1 key too {way}" if abs(size) == 1 else f"2 keys too {way}"
        advice = "check < against <=, and the diagonal's offset"
        if has_right:
            yield moved(f"right_{way}", f"{right_edge} lets through {amount}: {advice}", 0, size)
        if has_left:
            message = f"the window's left edge lets through {amount}: {advice}"
            yield moved(f"left_{way}", message, size, 0)
        if has_left and has_right and abs(size) == 1:
            message = f"the window lets through {amount} on each side: its bounds are inclusive"
            yield moved(f"both_{way}", message, size, size)
            when = "late" if size > 0 else "early"
            yield moved(when, f"the whole window lies one key too {when}: {advice}", -size, size)
    if has_right:
        yield other("right_missing", f"{right_edge} is not applied: apply it", right=-1)
    else:
        message = "a causal mask is applied: remove it, or give the reference causal=True"
        yield other("causal_added", message, right=0)
    if has_left:
        yield other("left_missing", "the window's left edge is not applied: apply it", left=-1)
    if has_left and has_right:
        message = "the window's sides are swapped: it is (left, right)"
        yield other("sides_swapped", message, left=options.right, right=options.left)
    if has_left or has_right:
        corner = other_corner(problem)
        message = f"the mask is anchored {corner}, unlike elsewhere: use one diagonal in all passes"
        yield other("one_pass", message, "causal_alignment", causal_align=corner)


def other_corner(problem: Problem) -> str:
    return "top_left" if problem.options.causal_align == "bottom_right" else "bottom_right"


def last_tiles(problem: Problem) -> Iterator[Fault]:
    for axis in (1, 0):
        for one_less in (False, True):
            yield from _skipped_tile(problem, axis, one_less)
    for what, filler in _FILLERS.items():
        yield from unmasked_tile(problem, "tail", what, filler)
    lengths = problem.all_lengths(1)
    if any(0 < keys < max(lengths) for keys in lengths):
        message = (
            "keys are masked by the longest sequence's length, so zeros past the end take part in "
            "the softmax: use each sequence's own"
        )
        edit = partial(_padded, _FILLERS["zeros past the end"], max(lengths))
        yield fault(problem, "tail", "longest_length", message, edit)


def _skipped_tile(problem: Problem, axis: int, one_less: bool) -> Iterator[Fault]:
    lengths = problem.all_lengths(axis)
    noun, only = ("keys", None) if axis else ("queries", ("dk", "dv"))
    which, advice = "last partial", "round the count of tiles up, and mask the last"
    if one_less:
        which, advice = "last", "the loop ends one tile early"

    def ends(tile: int) -> tuple[int, ...]:
        return tuple((length - one_less) // tile * tile for length in lengths)

    for tiles in tiles_by_effect(ends):
        tile = tiles[0]
        if one_less and not any(length and length % tile == 0 for length in lengths):
            continue  # every last tile is partial, so this is the same as the other fault
        if max(ends(tile)) > 0 or (axis and not problem.given):
            message = f"the {which} tile of {noun} is skipped ({tile_words(tiles)}): {advice}"
            edit = as_subclass(_ShortLoop, axis=axis, tile=tile, one_less=one_less)
            yield fault(problem, "tail", f"{which} {noun}", message, edit, only=only, tiles=tiles)


def unmasked_tile(problem: Problem, kind: str, what: str, filler: Filler) -> Iterator[Fault]:
    """The last tile of keys is filled up with `what`, which takes part in the softmax."""
    if problem.options.right == 0 and problem.options.causal_align == "bottom_right":
        return  # the causal mask hides those keys
    lengths = problem.all_lengths(1)
    for tiles in tiles_by_effect(lambda tile: tuple(-keys % tile for keys in lengths)):
        message = (
            f"the last tile of keys is not masked, so {what} take part in the softmax "
            f"({tile_words(tiles)}): set their scores to -inf"
        )
        yield fault(problem, kind, what, message, partial(_padded, filler, tiles[0]), tiles=tiles)


def _padded(filler: Filler, tile: int, unit: Unit, problem: Problem, key: Key) -> Unit:
    def values(use: str, x: Array) -> Array:
        return np.concatenate([x, filler(problem, key, use, x, -len(x) % tile)]) if len(x) else x

    return with_keys(unit, values)
