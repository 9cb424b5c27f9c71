"""Mistakes in which keys a query reaches: masks, partial tiles, sequences and heads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ....contract.suspects import distinct_tiles
from ....numerics.arrays import Array
from ..problem import Key, Problem
from ..unit import Unit
from .mistake import Mistake, as_own, first_key, stored_keys, with_keys

_OF_QUERIES = ("out", "lse", "dq")


def mistakes(problem: Problem) -> Iterator[Mistake]:
    yield from _masks(problem)
    yield from _tails(problem)
    if problem.shape.sequences > 1:
        yield from _sequences(problem, as_codes=False)
    if problem.shape.kv_heads > 1:
        yield from _heads(problem, as_codes=False)


def misread_codes(problem: Problem) -> Iterator[Mistake]:
    """The wrong codes with the right descale, for a problem whose operands have descales."""
    if problem.shape.sequences > 1:
        yield from _sequences(problem, as_codes=True)
    if problem.shape.kv_heads > 1:
        yield from _heads(problem, as_codes=True)


def _masks(problem: Problem) -> Iterator[Mistake]:
    options = problem.options

    def moved(before: int, after: int, problem: Problem, key: Key, unit: Unit) -> Unit:
        return replace(unit, widened=(before, after))

    def without(**sides: int) -> dict[str, object]:
        return {"options": options._replace(**sides)}  # type: ignore[arg-type]

    ahead = "the causal mask" if options.right == 0 else "the window's right edge"
    for size in (1, -1, 2, -2):
        amount = f"{abs(size)} key{'s' * (abs(size) > 1)} too {'many' if size > 0 else 'few'}"
        advice = "check < against <=, and the diagonal's offset"
        if options.right >= 0:
            message = f"{ahead} lets through {amount}: {advice}"
            yield Mistake("mask_offset", message, partial(moved, 0, size))
        if options.left >= 0:
            message = f"the window's left edge lets through {amount}: {advice}"
            yield Mistake("mask_offset", message, partial(moved, size, 0))
        if options.left >= 0 and options.right >= 0 and abs(size) == 1:
            message = f"the window lets through {amount} on each side: its bounds are inclusive"
            yield Mistake("mask_offset", message, partial(moved, size, size))
            message = f"the whole window lies one key too {'late' if size > 0 else 'early'}"
            yield Mistake("mask_offset", f"{message}: {advice}", partial(moved, -size, size))
    if options.right >= 0:
        yield Mistake("mask_offset", f"{ahead} is not applied: apply it", None, without(right=-1))
    else:
        message = "a causal mask is applied: remove it, or give the reference causal=True"
        yield Mistake("mask_offset", message, None, without(right=0))
    if options.left >= 0:
        message = "the window's left edge is not applied: apply it"
        yield Mistake("mask_offset", message, None, without(left=-1))
    if min(options.left, options.right) >= 0:
        message = "the window's sides are swapped: it is (left, right)"
        yield Mistake("mask_offset", message, None, without(left=options.right, right=options.left))
    if max(options.left, options.right) >= 0:
        other = "top_left" if options.causal_align == "bottom_right" else "bottom_right"
        message = f"the mask is anchored {other}, unlike elsewhere: use one diagonal in all passes"
        changes = {"options": options._replace(causal_align=other)}
        yield Mistake("causal_alignment", message, None, changes)


def _tails(problem: Problem) -> Iterator[Mistake]:
    lengths = [problem.lengths(sequence) for sequence in range(problem.shape.sequences)]

    def cut(tile: int, axis: int, short: int, problem: Problem, key: Key, unit: Unit) -> Unit:
        stop = max(problem.lengths(key[0])[axis] - short, 0) // tile * tile
        return replace(unit, key_stop=stop) if axis else replace(unit, query_stop=stop)

    for axis, noun, only in ((1, "keys", None), (0, "queries", ("dk", "dv"))):
        for short, which, advice in (
            (0, "last partial", "round the count of tiles up, and mask the last"),
            (1, "last", "the loop ends one tile early"),
        ):

            def stops(tile: int, axis: int = axis, short: int = short) -> tuple[int, ...]:
                return tuple((pair[axis] - short) // tile * tile for pair in lengths)

            for tile, words in distinct_tiles(stops):
                differs = any(pair[axis] and pair[axis] % tile == 0 for pair in lengths)
                if (max(stops(tile)) > 0 or (axis and not problem.given)) and (
                    differs or not short
                ):
                    message = f"the {which} tile of {noun} is skipped ({words}): {advice}"
                    yield Mistake("tail", message, partial(cut, tile, axis, short), only=only)
    for what, fill in _FILLERS:
        yield from _unmasked(problem, "tail", what, fill)
    longest = max((keys for _, keys in lengths), default=0)
    if any(0 < keys < longest for _, keys in lengths):
        message = (
            "keys are masked by the longest sequence's length, so zeros past the end take part in "
            "the softmax: use each sequence's own"
        )
        yield Mistake("tail", message, partial(_padded, _FILLERS[0][1], longest))


Filler = Callable[[Problem, Key, str, Array, int], Array]
_FILLERS: tuple[tuple[str, Filler], ...] = (
    ("zeros past the end", lambda problem, key, use, x, n: np.zeros_like(x[[0] * n])),
    ("copies of the last key", lambda problem, key, use, x, n: x[[-1] * n]),
    ("the first keys again", lambda problem, key, use, x, n: x[np.arange(n) % len(x)]),
)


def _padded(fill: Filler, tile: int, problem: Problem, key: Key, unit: Unit) -> Unit:
    def values(use: str, x: Array) -> Array:
        return np.concatenate([x, fill(problem, key, use, x, -len(x) % tile)]) if len(x) else x

    return with_keys(unit, values)


def _unmasked(problem: Problem, kind: str, what: str, fill: Filler) -> Iterator[Mistake]:
    if problem.options.right == 0 and problem.options.causal_align == "bottom_right":
        return  # the causal mask hides them
    lengths = [problem.lengths(sequence)[1] for sequence in range(problem.shape.sequences)]
    for tile, words in distinct_tiles(lambda tile: tuple(-keys % tile for keys in lengths)):
        message = (
            f"the last tile of keys is not masked, so {what} take part in the softmax "
            f"({words}): set their scores to -inf"
        )
        yield Mistake(kind, message, partial(_padded, fill, tile))


def _sequences(problem: Problem, as_codes: bool) -> Iterator[Mistake]:
    def read(span: Callable[[int, int, int], tuple[int, int]], uses: str) -> Callable[..., Unit]:
        def edit(problem: Problem, key: Key, unit: Unit) -> Unit:
            own, count = first_key(problem, key[0]), problem.lengths(key[0])[1]
            first, length = span(key[0], own, count)
            changed = with_keys(
                unit,
                lambda use, x: (
                    stored_keys(problem, key, use, first, length, as_codes) if use[0] in uses else x
                ),
            )
            return replace(changed, diagonal=unit.diagonal + (own - first) * (length != count))

        return edit

    def leak(message: str, span: Callable[[int, int, int], tuple[int, int]], uses: str) -> Mistake:
        return Mistake("sequence_leak", message, read(span, uses), only=_OF_QUERIES)

    def following(problem: Problem, key: Key, use: str, x: Array, count: int) -> Array:
        return stored_keys(problem, key, use, first_key(problem, key[0]) + len(x), count, as_codes)

    yield from _unmasked(problem, "sequence_leak", "the next sequence's keys", following)
    shape, offsets_q = problem.shape, problem.offsets_q
    for uses, what in (("kv", "K and V are"), ("k", "K is"), ("v", "V is")):
        message = f"{what} read from the start of the tensor: add the sequence's offset"
        yield leak(message, lambda _, own, count: (0, count), uses)
    if offsets_q:
        message = "K and V are read at the queries' offsets: use cu_seqlens_k"
        yield leak(message, lambda sequence, _, count: (offsets_q[sequence], count), "kv")
        message = "queries see the keys of other sequences: bound the loop by cu_seqlens_k"
        longest = max(problem.lengths(sequence)[1] for sequence in range(shape.sequences))
        yield leak(message, lambda *_: (0, shape.k_tokens), "kv")
        yield leak(message, lambda _, own, count: (0, own + count), "kv")
        yield leak(message, lambda _, own, count: (own, shape.k_tokens - own), "kv")
        message = "every sequence takes as many keys as the longest: use its own length"
        yield leak(message, lambda _, own, count: (own, min(longest, shape.k_tokens - own)), "kv")
        message = "one key of the next sequence takes part: the end offset is exclusive"
        yield leak(message, lambda _, own, count: (own, min(count + 1, shape.k_tokens - own)), "kv")
        message = "one key of the sequence before takes part: check the start offset"
        yield leak(message, lambda _, own, count: (max(own - 1, 0), count + (own > 0)), "kv")


def _heads(problem: Problem, as_codes: bool) -> Iterator[Mistake]:
    def of_head_0(uses: str, problem: Problem, key: Key, unit: Unit) -> Unit:
        def values(use: str, x: Array) -> Array:
            other = problem.operands[use][problem.index(use, (key[0], 0))][:, 0]
            if use[0] not in uses:
                return x
            return as_own(problem, key, use, other) if as_codes else other.values

        return with_keys(unit, values)

    if problem.shape.group > 1 and not as_codes:
        message = "query head h reads KV head h % kv_heads: it should read h // group"
        yield Mistake("head_mapping", message, None, {"interleaved": True})
    for uses, what in (("kv", "K and V"), ("k", "K"), ("v", "V")):
        message = f"every query head reads the {what} of head 0: add the head's stride"
        yield Mistake("head_mapping", message, partial(of_head_0, uses), only=_OF_QUERIES)
