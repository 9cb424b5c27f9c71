"""Faults in where K and V are read: in another sequence, or in another head.

With `as_codes`, the kernel reads the wrong codes but applies the right descale.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ....contract.expected import Place
from ....contract.fault import Fault
from ....numerics.arrays import Array
from ..exact import Unit
from ..operands import Operand
from ..problem import Key, Problem, of_keys
from .masks import unmasked_tile
from .rerun import fault, with_keys

_OF_QUERIES = ("out", "lse", "dq")
# From a sequence's number, its first key and its count of keys: the first and the count it reads.
Span = Callable[[int, int, int], tuple[int, int]]


@dataclass(frozen=True)
class _InterleavedHeads(Problem):
    """Query head `h` reads KV head `h % kv_heads`."""

    def index(self, name: str, key: Key) -> tuple[int, slice, slice]:
        batch, rows, heads = super().index(name, key)
        return batch, rows, heads if of_keys(name) else slice(key[1], None, self.shape.kv_heads)

    def locate(self, name: str, place: Place) -> tuple[Key, int]:
        key, head = super().locate(name, place)
        if of_keys(name):
            return key, head
        head, kv_head = divmod(place["head"], self.shape.kv_heads)
        return (key[0], kv_head), head


def faults(problem: Problem, as_codes: bool = False) -> Iterator[Fault]:
    if problem.shape.sequences > 1:
        yield from _other_sequences(problem, as_codes)
    if problem.shape.kv_heads > 1:
        yield from _other_heads(problem, as_codes)


def _other_sequences(problem: Problem, as_codes: bool) -> Iterator[Fault]:
    def leak(variety: str, message: str, span: Span, tensors: str = "kv") -> Fault:
        edit = partial(_read_span, span, tensors, as_codes)
        return fault(problem, "sequence_leak", variety, message, edit, only=_OF_QUERIES)

    def following(problem: Problem, key: Key, use: str, x: Array, count: int) -> Array:
        return _stored_rows(problem, key, use, _first_key(problem, key) + len(x), count, as_codes)

    yield from unmasked_tile(problem, "sequence_leak", "the next sequence's keys", following)
    for tensors, what in (("kv", "K and V are"), ("k", "K is"), ("v", "V is")):
        message = f"{what} read from the start of the tensor: add the sequence's offset"
        yield leak(f"no_offset_{tensors}", message, lambda _, first, count: (0, count), tensors)
    offsets_q, total = problem.offsets_q, problem.shape.k_tokens
    if not offsets_q:
        return
    message = "K and V are read at the queries' offsets: use cu_seqlens_k"
    yield leak("query_offsets", message, lambda sequence, _, count: (offsets_q[sequence], count))
    message = "queries see the keys of other sequences: bound the loop by cu_seqlens_k"
    yield leak("unbounded", message, lambda *_: (0, total))
    yield leak("unbounded", message, lambda _, first, count: (0, first + count))
    yield leak("unbounded", message, lambda _, first, count: (first, total - first))
    longest = max(problem.all_lengths(1))
    message = "every sequence takes as many keys as the longest: use its own length"
    yield leak("longest", message, lambda _, first, count: (first, min(longest, total - first)))
    message = "one key of the next sequence takes part: the end offset is exclusive"
    yield leak("one_after", message, lambda _, first, n: (first, min(n + 1, total - first)))
    message = "one key of the sequence before takes part: check the start offset"
    yield leak("one_before", message, lambda _, first, n: (max(first - 1, 0), n + (first > 0)))


def _other_heads(problem: Problem, as_codes: bool) -> Iterator[Fault]:
    def of_head_0(tensors: str, unit: Unit, problem: Problem, key: Key) -> Unit:
        def values(use: str, x: Array) -> Array:
            if use[0] not in tensors:
                return x
            other = problem.operands[use][problem.index(use, (key[0], 0))][:, 0]
            return _with_own_descale(problem, key, use, other) if as_codes else other.values

        return with_keys(unit, values)

    if problem.shape.group > 1 and not as_codes:
        message = "query head h reads KV head h % kv_heads: it should read h // group"
        yield fault(problem, "head_mapping", "modulo", message, subclass=_InterleavedHeads)
    for tensors, what in (("kv", "K and V"), ("k", "K"), ("v", "V")):
        message = f"every query head reads the {what} of head 0: add the head's stride"
        edit = partial(of_head_0, tensors)
        yield fault(problem, "head_mapping", f"first_{tensors}", message, edit, only=_OF_QUERIES)


def _read_span(
    span: Span, tensors: str, as_codes: bool, unit: Unit, problem: Problem, key: Key
) -> Unit:
    own_first, own_count = _first_key(problem, key), problem.lengths(key[0])[1]
    first, count = span(key[0], own_first, own_count)

    def values(use: str, x: Array) -> Array:
        return _stored_rows(problem, key, use, first, count, as_codes) if use[0] in tensors else x

    shift = 0 if count == own_count else own_first - first
    return replace(with_keys(unit, values), diagonal=unit.diagonal + shift)


def _stored_rows(
    problem: Problem, key: Key, use: str, first: int, count: int, as_codes: bool
) -> Array:
    """Rows of K or V as they lie in memory, sequence after sequence, with zeros outside."""
    whole = problem.operands[use][:, :, key[1]]
    rows, (sequences, length, _) = np.arange(first, first + count), whole.values.shape
    inside = (rows >= 0) & (rows < sequences * length)
    found = whole[divmod(rows * inside, length)]
    values = _with_own_descale(problem, key, use, found) if as_codes else found.values
    return values * inside[:, None]


def _with_own_descale(problem: Problem, key: Key, use: str, other: Operand) -> Array:
    """The codes of another place, times the descale of the unit `key`."""
    own = problem.operands[use].descale[problem.index(use, key)]
    return other.values / other.descale * (own.flat[0] if own.size else 1)


def _first_key(problem: Problem, key: Key) -> int:
    return problem.offsets_k[key[0]] if problem.offsets_k else key[0] * problem.shape.k_tokens
