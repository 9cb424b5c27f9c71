"""Faults in where a request ends: slots past its length take part, or its last keys do not."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ....contract.common_values import tile_words, tiles_by_effect
from ....contract.fault import Fault
from ....numerics.arrays import Array
from ...attention.exact import Unit
from ...attention.faults.rerun import fault, with_keys
from ...attention.problem import Key, Problem
from ..problem import PagedProblem

Length = Callable[[int], int]  # from a request's count of keys, the count that a kernel takes


def faults(paged: PagedProblem) -> Iterator[Fault]:
    problem, size, lengths = paged.packed, paged.shape.page_size, paged.table.lengths
    has_diagonal = problem.options.left >= 0 or (
        problem.options.right >= 0 and max(problem.all_lengths(0)) > 1
    )

    def with_length(
        variety: str, message: str, length: Length, zeros: bool = False
    ) -> Iterator[Fault]:
        for moves_masks in (False, True)[: 1 + has_diagonal]:
            edit = partial(_with_length, paged, length, zeros, moves_masks)
            yield fault(problem, "tail", variety, message, edit)

    ends = {size: "the last page"} if size > 1 else {}
    for tiles in tiles_by_effect(lambda tile: tuple(-lengths % tile)):
        if (-lengths % tiles[0] != -lengths % size).any():
            ends[tiles[0]] = f"the last tile of keys ({tile_words(tiles)})"
    for step, what in ends.items():
        rounded_up, name = partial(_rounded_up, step), "page" if step == size else "tile"
        for zeros, held in ((False, "what the cache holds"), (True, "zeros")):
            message = (
                f"{what} is not masked, so {held} past seq_lens take{'s' * (not zeros)} part in "
                "the softmax: set those scores to -inf"
            )
            yield from with_length(f"unmasked_{name}", message, rounded_up, zeros)
        message = (
            f"V is loaded past seq_lens in {what}, where it holds NaN or Inf, and 0 times that is "
            "NaN: mask the loads of V and of its descales, not only the scores"
        )
        edit = partial(_zero_times_tail, paged, rounded_up)
        yield fault(problem, "tail", f"unmasked_v_{name}", message, edit, only=("out",))
    if size > 1:
        message = "the last page is skipped unless it is full: round the count of pages up"
        yield from with_length("partial_page", message, lambda n: n // size * size)
        message = (
            f"a full last page is skipped: it holds (length - 1) % {size} + 1 keys, and not "
            f"length % {size}"
        )
        yield from with_length("full_page", message, lambda n: n - size * (n % size == 0))
    message = "the newest key is left out: seq_lens counts the new tokens too"
    yield from with_length("one_less", message, lambda n: n - 1)
    message = "one slot past seq_lens takes part: it counts the new tokens already"
    yield from with_length("one_more", message, lambda n: n + 1)
    if len(set(lengths)) > 1:
        for which, length in (("longest", lengths.max()), ("first", lengths[0])):
            message = f"every request takes the length of the {which} one: use its own"
            yield from with_length(which, message, partial(_fixed, int(length)))


def _rounded_up(step: int, length: int) -> int:
    return length + -length % step


def _fixed(length: int, own: int) -> int:
    return length


def _with_length(
    paged: PagedProblem,
    length: Length,
    zeros: bool,
    moves_masks: bool,
    unit: Unit,
    problem: Problem,
    key: Key,
) -> Unit:
    """With `moves_masks`, the causal mask and the window count from the wrong length too."""
    queries, _, own = unit.sizes
    count = max(length(own), 0)
    at = paged.address(key, np.arange(own, count))

    def values(use: str, x: Array) -> Array:
        tail = paged.caches[use[0]].values(at)
        return np.concatenate([x[:count], np.zeros_like(tail) if zeros else tail])

    unit = with_keys(unit, values)
    if moves_masks:
        return replace(unit, diagonal=unit.diagonal + count - own)
    # A kernel needs no causal mask for one query, so it has none that would hide the tail.
    return replace(unit, options=unit.options._replace(right=-1)) if queries == 1 else unit


def _zero_times_tail(
    paged: PagedProblem, length: Length, unit: Unit, problem: Problem, key: Key
) -> Unit:
    own = unit.sizes[2]
    tail = paged.caches["v"].values(paged.address(key, np.arange(own, length(own))))
    added = np.where(np.isfinite(tail).all(0), 0, np.nan)
    return with_keys(unit, lambda use, x: x + added if use[0] == "v" else x)
