"""Attention in float64, a strip of queries at a time, so that memory grows with the length."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ...numerics.arrays import Array, is_cupy
from .operands import Operand
from .recipes import ROUNDINGS, Recipe
from .unit import Unit

_STRIP_ELEMENTS = 1 << 15  # in a CPU's cache
_GPU_STRIP_ELEMENTS = 1 << 23
_FEWEST_ROWS, _MANY_KEYS = 64, 8192
_MOST_LOG_P = 60  # with a given LSE; beyond it float32 overflows


class Strip:
    """Some queries of one head against all the keys that they see. Every row sees a key.

    Matrices are (query, key); a value for each query is a column. `u` is `exp(s - top)`, and `g`
    is `dp - delta`. `strip[use]` is that operand's part.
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
        self.top = self.given("lse") if unit.given else s.max(1, keepdims=True)
        self.log_u = s - self.top
        if unit.given:
            self._check_lse()
        self.u = np.exp(self.log_u)
        self.total = np.ones_like(self.top) if unit.given else self.u.sum(1, keepdims=True)
        if unit.weigh:
            self.u, self.total = unit.weigh(self)
            del self.log_u
        self.p = self.u / self.total

    @cached_property
    def log_u(self) -> Array:
        """Worked out here only after a mistake has changed `u`."""
        return np.log(self.u, where=self.u > 0, out=np.full_like(self.u, -np.inf))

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
        return x if self.kept is None else x * self.kept * self.boost**power

    @property
    def boost(self) -> float:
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
        limit = self.unit.out_limit
        return row_dot(self["dout_for_delta"], np.clip(self.out, -limit, limit))

    @cached_property
    def g(self) -> Array:
        return self.dp - self.delta

    @cached_property
    def lever(self) -> Array:
        """What takes `g` to dS."""
        return through_cap(self.p, self.tanh)

    @cached_property
    def ds(self) -> Array:
        return self.lever * self.g

    @cached_property
    def results(self) -> dict[str, Array]:
        """This strip's part of each result."""
        results = {} if self.unit.given else {"out": self.out, "lse": self.top + np.log(self.total)}
        if self.unit.backward:
            ds, p, spoil = self.ds, self.masked(self.p), self.unit.spoil
            ds, p = (spoil(self, "ds", ds), spoil(self, "p", p)) if spoil else (ds, p)
            results |= self.gradients(ds, ds, p)
        return results

    def gradients(self, ds_for_dq: Array, ds_for_dk: Array, masked_p: Array) -> dict[str, Array]:
        scale = self.unit.options.softmax_scale
        return {
            "dq": scale * (ds_for_dq @ self["k_for_dq"]),
            "dk": scale * (ds_for_dk.T @ self["q_for_dk"]),
            "dv": self.boost * (masked_p.T @ self["dout_for_dv"]),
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
                f"lse must be that of these inputs, got {float(self.top[row, 0]):g} for query "
                f"{self.rows.start + row} of a sequence, far below its largest logit. "
                "Check lse_layout, lse_base and the mask"
            )


def strips(unit: Unit, recipe: Recipe, lean: bool = False) -> Iterator[Strip]:
    """Strips start where the recipe's tiles do, so that no scale is shared between two. `lean`
    ones may cut a tile that has no scale of its own, to save memory where there are many keys."""
    (_, heads, keys), seeing = unit.sizes, unit.seeing
    if seeing.start == seeing.stop:
        return
    blocks = [block for name in ROUNDINGS if (block := getattr(recipe, name).block)]
    rows_together = _FEWEST_ROWS if lean and keys > _MANY_KEYS else recipe.query_tile
    tile = math.lcm(rows_together, *(block[0] for block in blocks))
    key_tile = math.lcm(recipe.key_tile, *(block[1] for block in blocks))
    elements = _GPU_STRIP_ELEMENTS if is_cupy(unit.operands["q"].values) else _STRIP_ELEMENTS
    height = max(1, elements // (keys * tile)) * tile
    for head in range(heads):
        for start in range(seeing.start // height * height, seeing.stop, height):
            rows = slice(max(start, seeing.start), min(start + height, seeing.stop))
            with np.errstate(invalid="ignore"):  # an LSE of -inf, which is then refused
                strip = Strip(unit, head, rows, unit.keys_of(rows, key_tile))
            yield strip


def through_cap(p: Array, tanh: Array | None) -> Array:
    """`p` times the softcap's derivative."""
    return p if tanh is None else p * (1 - tanh**2)


def row_dot(a: Array, b: Array) -> Array:
    if is_cupy(a):  # its einsum makes a batch of tiny matmuls of this
        return (a * b).sum(1, keepdims=True)
    return np.einsum("ij,ij->i", a, b)[:, None]
