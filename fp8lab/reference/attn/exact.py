"""Attention in float64, a strip of queries at a time, so that memory grows with the length."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ..arrays import Array
from ..recipes import Recipe
from .problem import Unit

_STRIP_ELEMENTS = 1 << 15


class Strip:
    """Some queries of one head against all the keys that they see. Every row sees a key.

    Matrices are (query, key); a value for each query is a column. `u` is `exp(s - top)`, and
    `g` is `dp - delta`.
    """

    def __init__(self, unit: Unit, head: int, rows: slice) -> None:
        self.unit, self.head, self.rows = unit, head, rows
        self.keys = slice(0, min(rows.stop + unit.diagonal, len(unit.k.values)))
        self.q = unit.q.values[rows, head]
        self.k, self.v = unit.k.values[self.keys], unit.v.values[self.keys]
        last_seen = np.arange(rows.start, rows.stop, like=self.q) + unit.diagonal
        self.seen = np.arange(self.keys.stop, like=self.q) <= last_seen[:, None]
        self.dots = self.q @ self.k.T
        s = np.where(self.seen, unit.softmax_scale * self.dots, -np.inf)
        self.top = s.max(1, keepdims=True)
        self.log_u = s - self.top
        self.u = np.exp(self.log_u)
        self.total = self.u.sum(1, keepdims=True)
        self.p = self.u / self.total
        self.out = self.p @ self.v

    @cached_property
    def dout(self) -> Array:
        assert self.unit.dout is not None
        return self.unit.dout.values[self.rows, self.head]

    @cached_property
    def dp(self) -> Array:
        return self.dout @ self.v.T

    @cached_property
    def g(self) -> Array:
        return self.dp - row_dot(self.dout, self.out)

    @cached_property
    def ds(self) -> Array:
        return self.p * self.g

    @cached_property
    def results(self) -> dict[str, Array]:
        """This strip's part of each result."""
        results = {"out": self.out, "lse": self.top + np.log(self.total)}
        if self.unit.dout is not None:
            results["dq"] = self.unit.softmax_scale * (self.ds @ self.k)
            results["dk"] = self.unit.softmax_scale * (self.ds.T @ self.q)
            results["dv"] = self.p.T @ self.dout
        return results

    def add(self, totals: dict[str, Array], parts: dict[str, Array]) -> None:
        """Add this strip's parts to the unit's totals."""
        for name, part in parts.items():
            rows, head = (self.keys, 0) if name in ("dk", "dv") else (self.rows, self.head)
            totals[name][rows, head] += part


def strips(unit: Unit, recipe: Recipe) -> Iterator[Strip]:
    """Strips end where the recipe's tiles do, so that no scale is shared between two."""
    queries, heads, _ = unit.q.values.shape
    keys, first = len(unit.k.values), blind_rows(unit)
    if first == queries:
        return
    casts = (recipe.p_backward, recipe.ds_for_dq, recipe.ds_for_dk)
    tile = math.lcm(recipe.query_tile, *(abs(cast.block[0]) for cast in casts if cast.block))
    height = max(1, _STRIP_ELEMENTS // (keys * tile)) * tile
    for head in range(heads):
        for start in range(first // height * height, queries, height):
            yield Strip(unit, head, slice(max(start, first), min(start + height, queries)))


def blind_rows(unit: Unit) -> int:
    """How many queries see no key. They come first."""
    queries = len(unit.q.values)
    return min(max(-unit.diagonal, 0), queries) if len(unit.k.values) else queries


def row_dot(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->i", a, b)[:, None]
