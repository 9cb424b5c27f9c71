"""Attention in float64: the ground truth.

The problem is cut into units, which can be solved alone, and each unit into strips of queries, so
that memory grows with the length and not with its square.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...numerics.arrays import Array, is_cupy
from .operands import Operand
from .options import Options
from .recipes import ROUNDINGS, Recipe

_STRIP_ELEMENTS = 1 << 15  # in a CPU's cache
_GPU_STRIP_ELEMENTS = 1 << 23
_FEWEST_ROWS, _MANY_KEYS = 64, 8192  # beyond so many keys, a strip may be this low
_MOST_LOG_P = 60  # with a given LSE; beyond it float32 overflows


@dataclass(frozen=True)
class Unit:
    """One KV head of one sequence, with the query heads that read it.

    `operands` goes by use; those of q and dout are (query, head, dim), and those of k and v
    (key, dim). `given` holds the out, natural LSE and delta that the caller handed in. The diagonal
    joins query `m` and key `m + diagonal`. `kept(head, queries, keys)` is the dropout mask.
    """

    operands: Mapping[str, Operand]
    given: Mapping[str, Array]
    results: tuple[str, ...]
    options: Options
    diagonal: int
    slopes: Array | None
    kept: Callable[[int, slice, slice], Array] | None
    out_limit: float  # where the cast of O saturates
    consistent_delta: bool  # it comes from P and dP, and not from O

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The counts of queries, of their heads, and of keys."""
        queries, heads, _ = self.operands["q"].values.shape
        return queries, heads, len(self.operands["k"].values)

    @property
    def loop_ends(self) -> tuple[int, int]:
        """Where the loops over queries and over keys end."""
        return self.sizes[::2]

    @property
    def backward(self) -> bool:
        return "dq" in self.results

    @property
    def band(self) -> tuple[int, int]:
        """Query `m` sees the keys from `m + band[0]` to `m + band[1]`."""
        (queries, _, keys), left, right = self.sizes, self.options.left, self.options.right
        low = -queries if left < 0 else self.diagonal - left
        return low, keys if right < 0 else self.diagonal + right

    @property
    def live_rows(self) -> slice:
        """The queries that see at least one key."""
        (queries, keys), (low, high) = self.loop_ends, self.band
        first = min(max(-high, 0), queries)
        return slice(first, max(min(keys - low, queries), first) if keys and low <= high else first)

    def keys_of(self, rows: slice, tile: int = 1) -> slice:
        """The keys that any of these queries sees, from the start of a tile."""
        first = max(rows.start + self.band[0], 0) // tile * tile
        return slice(first, min(rows.stop + self.band[1], self.loop_ends[1]))

    def strip(self, head: int, rows: slice, keys: slice) -> Strip:
        return Strip(self, head, rows, keys)

    def zeros(self, *draws: int) -> dict[str, Array]:
        """Room for each result, with the rows first, then the heads, then the channels."""
        q, (queries, heads, keys) = self.operands["q"].values, self.sizes
        dim, v_dim = q.shape[-1], self.operands["v_for_out"].values.shape[-1]
        shapes = {"out": (queries, heads, v_dim), "lse": (queries, heads, 1), "dq": q.shape}
        shapes |= {"dk": (keys, 1, dim), "dv": (keys, 1, v_dim)}
        return {name: np.zeros((*draws, *shapes[name]), like=q) for name in self.results}


class Strip:
    """Some queries of one head against all the keys that they see. Each sees at least one.

    Matrices are (query, key), and a value for each query is a column. `u` is the unnormalised P,
    `exp(scores - row_max)`, and `total` its row sum. `strip[use]` is that operand's part.
    """

    def __init__(self, unit: Unit, head: int, rows: slice, keys: slice) -> None:
        self.unit, self.head, self.rows, self.keys = unit, head, rows, keys
        self.q, self.k, self.v = self["q"], self["k"], self["v_for_out"]
        self._queries = np.arange(rows.start, rows.stop, like=self.q)[:, None]
        self._keys = np.arange(keys.start, keys.stop, like=self.q)
        low, high = unit.band
        self.seen = self._keys <= self._queries + high
        if unit.options.left >= 0:
            self.seen &= self._keys >= self._queries + low
        self.kept = unit.kept(head, rows, keys) if unit.kept else None
        self.dots = self.q @ self.k.T
        s, self.tanh = self.logits(self.dots)
        self.row_max = self.given("lse") if unit.given else s.max(1, keepdims=True)
        self.log_u = s - self.row_max
        if unit.given:
            self._check_lse()
        self.u = np.exp(self.log_u)
        self.total = np.ones_like(self.row_max) if unit.given else self.u.sum(1, keepdims=True)
        self.p = self.u / self.total

    def __getitem__(self, use: str) -> Array:
        x = self.unit.operands[use].values
        return x[self.keys] if x.ndim == 2 else x[self.rows, self.head]

    def operand(self, use: str) -> Operand:
        x = self.unit.operands[use]
        return x[self.keys] if x.values.ndim == 2 else x[self.rows, self.head]

    def given(self, name: str) -> Array:
        return self.unit.given[name][self.rows, self.head]

    def logits(self, dots: Array) -> tuple[Array, Array | None]:
        """The softmax's input, and the softcap's tanh if there is one."""
        options, slopes = self.unit.options, self.unit.slopes
        if "offset" in self.unit.operands:  # what centring K took from each row
            dots = dots + self["offset"]
        s, tanh = options.softmax_scale * dots, None
        if options.softcap:
            tanh = np.tanh(s / options.softcap)
            s = options.softcap * tanh
        if slopes is not None:
            s -= float(slopes[self.head]) * np.abs(self._queries + self.unit.diagonal - self._keys)
        return np.where(self.seen, s, -np.inf), tanh

    def masked(self, x: Array) -> Array:
        """`x` with zeros where dropout has them, as P is cast."""
        return x if self.kept is None else x * self.kept

    def dropped(self, x: Array, power: int = 1) -> Array:
        """`x` through dropout. A variance goes through with a `power` of 2."""
        return x if self.kept is None else x * self.kept * self.dropout_gain**power

    @property
    def dropout_gain(self) -> float:
        return 1 / (1 - self.unit.options.dropout_p)

    @cached_property
    def out(self) -> Array:
        return self.given("out") if "out" in self.unit.given else self.dropped(self.p) @ self.v

    @cached_property
    def undropped_dp(self) -> Array:
        return self["dout"] @ self["v"].T

    @cached_property
    def dp(self) -> Array:
        return self.dropped(self.undropped_dp)

    @cached_property
    def delta(self) -> Array:
        if "delta" in self.unit.given:
            return self.given("delta")
        if self.unit.consistent_delta:
            return weighted_mean(self.p, self.dp)
        limit = self.unit.out_limit
        return row_dot(self["dout_for_delta"], np.clip(self.out, -limit, limit))

    @cached_property
    def dp_minus_delta(self) -> Array:
        return self.dp - self.delta

    @cached_property
    def ds_factor(self) -> Array:
        """P times the softcap's derivative: dS = this * (dP - delta)."""
        return through_cap(self.p, self.tanh)

    @cached_property
    def ds(self) -> Array:
        return self.ds_factor * self.dp_minus_delta

    @cached_property
    def results(self) -> dict[str, Array]:
        """This strip's part of each result."""
        results = {}
        if not self.unit.given:
            results = {"out": self.out, "lse": self.row_max + np.log(self.total)}
        if self.unit.backward:
            results |= self.gradients(self.ds, self.masked(self.p))
        return results

    def gradients(self, ds: Array, masked_p: Array) -> dict[str, Array]:
        scale = self.unit.options.softmax_scale
        return {
            "dq": scale * (ds @ self["k_for_dq"]),
            "dk": scale * (ds.T @ self["q_for_dk"]),
            "dv": self.dropout_gain * (masked_p.T @ self["dout_for_dv"]),
        }

    def index(self, name: str) -> tuple[slice, int]:
        """Where this strip lies in one of the unit's results."""
        return (self.keys, 0) if name in ("dk", "dv") else (self.rows, self.head)

    def add(self, totals: dict[str, Array], parts: dict[str, Array]) -> None:
        """Add this strip's parts to the unit's totals."""
        for name, part in parts.items():
            totals[name][self.index(name)] += part

    def _check_lse(self) -> None:
        wrong = ~(self.log_u.max(1) <= _MOST_LOG_P)
        if wrong.any():
            row = int(wrong.argmax())
            raise ValueError(
                f"lse must be that of these inputs, got {float(self.row_max[row, 0]):g} for query "
                f"{self.rows.start + row} of a sequence, far below its largest logit. "
                "Check lse_layout, lse_base and the mask"
            )


def strips(unit: Unit, recipe: Recipe, low: bool = False) -> Iterator[Strip]:
    """Strips start where the recipe's tiles do, so that no two share a scale. Where there are many
    keys, `low` ones save memory by cutting through any tile that has no scale of its own."""
    (_, heads, keys), live_rows = unit.sizes, unit.live_rows
    if live_rows.start == live_rows.stop:
        return
    blocks = [block for name in ROUNDINGS if (block := getattr(recipe, name).block)]
    rows_together = _FEWEST_ROWS if low and keys > _MANY_KEYS else recipe.query_tile
    tile = math.lcm(rows_together, *(block[0] for block in blocks))
    key_tile = math.lcm(recipe.key_tile, *(block[1] for block in blocks))
    elements = _GPU_STRIP_ELEMENTS if is_cupy(unit.operands["q"].values) else _STRIP_ELEMENTS
    height = max(1, elements // (keys * tile)) * tile
    for head in range(heads):
        for start in range(live_rows.start // height * height, live_rows.stop, height):
            rows = slice(max(start, live_rows.start), min(start + height, live_rows.stop))
            with np.errstate(invalid="ignore"):  # an LSE of -inf, which is then refused
                strip = unit.strip(head, rows, unit.keys_of(rows, key_tile))
            yield strip


def through_cap(p: Array, tanh: Array | None) -> Array:
    """`p` times the softcap's derivative."""
    return p if tanh is None else p * (1 - tanh**2)


def weighted_mean(p: Array, x: Array) -> Array:
    total = p.sum(1, keepdims=True)
    return row_dot(p, x) / np.where(total > 0, total, 1)


def row_dot(a: Array, b: Array) -> Array:
    if is_cupy(a):  # its einsum makes a batch of tiny matmuls of this
        return (a * b).sum(1, keepdims=True)
    return np.einsum("ij,ij->i", a, b)[:, None]
