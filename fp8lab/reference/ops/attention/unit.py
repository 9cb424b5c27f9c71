"""The part of an attention problem that can be solved alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...numerics.arrays import Array
from .operands import Operand
from .options import Options

_ALL = 2**62


@dataclass(frozen=True)
class Unit:
    """One KV head of one sequence, with the query heads that read it.

    `operands` goes by use; those of q and dout are (query, head, dim), and those of k and v
    (key, dim). `given` holds the out, natural LSE and delta that the caller handed in. Query `m`
    has key `m + diagonal` for its own. `kept(head, queries, keys)` is the dropout mask.
    """

    operands: Mapping[str, Operand]
    given: Mapping[str, Array]
    results: tuple[str, ...]
    options: Options
    diagonal: int
    slopes: Array | None
    kept: Callable[[int, slice, slice], Array] | None
    out_limit: float  # where the cast of O saturates
    # Only mistakes set the rest: more keys on each side of the band, where the loops end, the
    # forward's P and its sum from a strip, and a change to the backward's "p" or "ds".
    widened: tuple[int, int] = (0, 0)
    query_stop: int = _ALL
    key_stop: int = _ALL
    weigh: Callable[[Any], tuple[Array, Array]] | None = None
    spoil: Callable[[Any, str, Array], Array] | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Queries, their heads, and keys."""
        queries, heads, _ = self.operands["q"].values.shape
        return queries, heads, len(self.operands["k"].values)

    @property
    def backward(self) -> bool:
        return "dq" in self.results

    @property
    def band(self) -> tuple[int, int]:
        """Query `m` sees the keys from `m + band[0]` to `m + band[1]`."""
        (queries, _, keys), left, right = self.sizes, self.options.left, self.options.right
        low = -queries if left < 0 else self.diagonal - left - self.widened[0]
        return low, keys if right < 0 else self.diagonal + right + self.widened[1]

    @property
    def seeing(self) -> slice:
        """The queries that see a key."""
        (queries, _, keys), (low, high) = self.sizes, self.band
        queries, keys = min(queries, self.query_stop), min(keys, self.key_stop)
        first = min(max(-high, 0), queries)
        return slice(first, max(min(keys - low, queries), first) if keys and low <= high else first)

    def keys_of(self, rows: slice, tile: int = 1) -> slice:
        """The keys that some of these queries see, from the start of a tile."""
        first = max(rows.start + self.band[0], 0) // tile * tile
        return slice(first, min(rows.stop + self.band[1], self.sizes[2], self.key_stop))

    def zeros(self, *draws: int) -> dict[str, Array]:
        """Room for each result, with the rows first, then the heads, then the channels."""
        q, (queries, heads, keys) = self.operands["q"].values, self.sizes
        dim, v_dim = q.shape[-1], self.operands["v_for_out"].values.shape[-1]
        shapes = {"out": (queries, heads, v_dim), "lse": (queries, heads, 1), "dq": q.shape}
        shapes |= {"dk": (keys, 1, dim), "dv": (keys, 1, v_dim)}
        return {name: np.zeros((*draws, *shapes[name]), like=q) for name in self.results}
