"""Attention in float64: the ground truth.

The problem is cut into units, which can be solved alone, and each unit into strips of queries, so
that memory grows with the length and not with its square.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np

from ...numerics.arrays import Array, is_cupy
from ...numerics.formats import FP32
from .operands import Operand
from .options import Options
from .recipes import ROUNDINGS, Recipe

_STRIP_ELEMENTS = 1 << 15  # in a CPU's cache
_GPU_STRIP_ELEMENTS = 1 << 23
_FEWEST_ROWS, _MANY_KEYS = 64, 8192  # beyond so many keys, a strip may be this low
_MOST_LOG_P = 60  # with a given LSE; beyond it float32 overflows
_MOST_LOG_SINK = 300  # so far above every score, a sink has taken all of P
# A finite bias under minus this is meant as a mask, and leaves few bits of a float32 score.
HIDING_BIAS = 2.0**17


@dataclass(frozen=True)
class Unit:
    """One KV head of one sequence, with the query heads that read it.

    `operands` goes by use; those of q and dout are (query, head, dim), and those of k and v
    (key, dim). `given` holds the out, natural LSE and delta that the caller handed in. The diagonal
    joins query `m` and key `m + diagonal`. `kept(head, queries, keys)` is the dropout mask.
    `mask` and `bias` are (query, head, key), of which any may have the size 1. `dlse` is the
    gradient of the natural LSE.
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
    _: KW_ONLY
    mask: Array | None = None
    bias: Array | None = None
    sinks: Array | None = None
    dlse: Array | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The counts of queries, of their heads, and of keys."""
        queries, heads, _ = self.operands["q"].values.shape
        return queries, heads, len(self.operands["k"].values)

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return () if self.bias is None else self.bias.shape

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
        """The queries whose band holds at least one key."""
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
        shapes |= {"dbias": self.bias_shape, "dsinks": (1, heads, 1)}
        return {name: np.zeros((*draws, *shapes[name]), like=q) for name in self.results}

    def before_strips(self) -> dict[str, Array]:
        """`zeros`, with what the queries outside `live_rows` give: their LSE is their sink."""
        results, q = self.zeros(), self.operands["q"].values
        outside = np.ones((len(q), 1, 1), bool)
        outside[self.live_rows] = False
        counted = self.sinks if self.options.lse_includes_sinks else None
        sinks = np.full((1, 1), -np.inf) if counted is None else counted[:, None]
        if "lse" in results:
            results["lse"] += np.asarray(np.where(outside, sinks, 0), like=q)
        if "dsinks" in results and self.dlse is not None:
            results["dsinks"] += np.asarray(
                (self.dlse * outside).sum(0) * (sinks > -np.inf), like=q
            )
        return results


class Strip:
    """Some queries of one head against all the keys in their band.

    Matrices are (query, key), and a value for each query is a column. `u` is the unnormalised P,
    `exp(scores - row_max)`, and `total` the softmax's denominator: the row sum of `u`, plus the
    sink's term. `empty` marks the rows that have no LSE. `strip[use]` is that operand's part.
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
        if unit.mask is not None:
            self.seen &= self.part(unit.mask)
        self.bias = None
        if unit.bias is not None:
            bias = self.part(unit.bias).astype(np.float64)
            self.seen &= bias > -np.inf
            self.bias = np.maximum(bias, -FP32.max)
        self.sink = -math.inf if unit.sinks is None else float(unit.sinks[head])
        self.kept = unit.kept(head, rows, keys) if unit.kept else None
        self.dots = self.q @ self.k.T
        s, self.tanh = self.logits(self.dots)
        self.top_score = s.max(1, keepdims=True)
        self.row_max = np.maximum(self.top_score, self.first_maximum)
        self.empty = self.row_max == -np.inf
        if unit.given:
            self.row_max = self.log_total(self.given("lse"))
        else:
            self.row_max = np.where(self.empty, 0, self.row_max)
        self.log_u = s - self.row_max
        if unit.given:
            self._check_lse()
        self.u = np.exp(self.log_u)
        self.total = np.ones_like(self.row_max)
        if not unit.given:
            self.total = self.denominator(self.row_max, self.u.sum(1, keepdims=True))[0]
        self.p = self.u / self.total

    def __getitem__(self, use: str) -> Array:
        x = self.unit.operands[use].values
        return x[self.keys] if x.ndim == 2 else x[self.rows, self.head]

    def operand(self, use: str) -> Operand:
        x = self.unit.operands[use]
        return x[self.keys] if x.values.ndim == 2 else x[self.rows, self.head]

    def given(self, name: str) -> Array:
        return self.unit.given[name][self.rows, self.head]

    def part(self, x: Array) -> Array:
        """This strip's part of a mask or a bias, which broadcasts to (query, key)."""
        return np.asarray(x[self._place_in(x.shape)], like=self.q)

    @property
    def first_maximum(self) -> float:
        """Where the running maximum starts. A sink that the LSE leaves out comes in at the end."""
        return self.sink if self.unit.options.lse_includes_sinks else -math.inf

    def sink_term(self, top: Array) -> Array:
        return np.exp(np.minimum(self.sink - top, _MOST_LOG_SINK))

    def denominator(self, top: Array, of_keys: Array) -> tuple[Array, Array]:
        """The softmax's denominator and the LSE, from the sum of `exp(scores - top)` over keys."""
        total = of_keys + self.sink_term(top)
        with np.errstate(divide="ignore"):
            lse = top + np.log(total if self.unit.options.lse_includes_sinks else of_keys)
        return np.where(total > 0, total, 1), lse

    def log_total(self, lse: Array) -> Array:
        """What a backward pass takes from the scores to get P, given the forward's LSE. In a row
        whose keys are all hidden, that LSE may be anything."""
        if not self.unit.options.lse_includes_sinks:
            lse = np.logaddexp(lse, self.sink)
        hidden = self.top_score <= (-np.inf if self.bias is None else -HIDING_BIAS)
        return np.where(hidden, self.sink if self.sink > -HIDING_BIAS else 0, lse)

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
        if self.bias is not None:
            s += self.bias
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
    def p_sink(self) -> Array:
        return self.sink_term(self.row_max) / self.total

    @cached_property
    def lse_share(self) -> Array:
        """How much of the denominator the LSE counts."""
        if self.unit.options.lse_includes_sinks:
            return np.ones_like(self.total)
        return np.where(self.empty, 1, self.p.sum(1, keepdims=True))

    @cached_property
    def lse(self) -> Array:
        return np.where(self.empty, -np.inf, self.row_max + np.log(self.total * self.lse_share))

    @cached_property
    def dlse(self) -> Array:
        if self.unit.dlse is None:
            return np.zeros_like(self.total)
        return np.asarray(self.unit.dlse[self.rows, self.head], like=self.q)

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
            return weighted_mean(self.p, self.dp, self.p_sink)
        limit = self.unit.out_limit
        return row_dot(self["dout_for_delta"], np.clip(self.out, -limit, limit))

    @cached_property
    def dp_minus_delta(self) -> Array:
        """A gradient of the LSE counts as that much less delta."""
        return self.dp - (self.delta - self.dlse)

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
            results = {"out": self.out, "lse": self.lse}
        if self.unit.backward:
            results |= self.gradients(self.ds, self.masked(self.p))
            results |= self.term_gradients(self.p, self.dp_minus_delta, self.p_sink, self.delta)
        return results

    def gradients(self, ds: Array, masked_p: Array) -> dict[str, Array]:
        scale = self.unit.options.softmax_scale
        return {
            "dq": scale * (ds @ self["k_for_dq"]),
            "dk": scale * (ds.T @ self["q_for_dk"]),
            "dv": self.dropout_gain * (masked_p.T @ self["dout_for_dv"]),
        }

    def term_gradients(
        self, p: Array, dp_minus_delta: Array, p_sink: Array, delta: Array
    ) -> dict[str, Array]:
        """dbias and dsinks, if they are wanted. A sink is like a key whose dP is zero."""
        results = {}
        if "dbias" in self.unit.results:
            results["dbias"] = self.summed_like_bias(p * dp_minus_delta)
        if "dsinks" in self.unit.results:
            results["dsinks"] = (p_sink * (self.dlse - delta)).sum(0, keepdims=True)
        return results

    def summed_like_bias(self, x: Array) -> Array:
        """A (query, key) matrix, summed over the axes along which the bias is broadcast."""
        sizes = self.unit.bias_shape[::2]
        return x.sum(tuple(axis for axis in (0, 1) if sizes[axis] == 1), keepdims=True)

    def index(self, name: str) -> tuple[slice | int, ...]:
        """Where this strip lies in one of the unit's results."""
        if name == "dbias":
            return self._place_in(self.unit.bias_shape)
        if name == "dsinks":
            return slice(None), self.head
        return (self.keys, 0) if name in ("dk", "dv") else (self.rows, self.head)

    def add(self, totals: dict[str, Array], parts: dict[str, Array]) -> None:
        """Add this strip's parts to the unit's totals."""
        for name, part in parts.items():
            totals[name][self.index(name)] += part

    def _place_in(self, sizes: tuple[int, ...]) -> tuple[slice, int, slice]:
        queries, heads, keys = (size > 1 for size in sizes)
        whole = slice(None)
        return self.rows if queries else whole, self.head * heads, self.keys if keys else whole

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


def weighted_mean(p: Array, x: Array, p_sink: Array) -> Array:
    """The sink has a weight too, and a value of zero."""
    total = p.sum(1, keepdims=True) + p_sink
    return row_dot(p, x) / np.where(total > 0, total, 1)


def row_dot(a: Array, b: Array) -> Array:
    if is_cupy(a):  # its einsum makes a batch of tiny matmuls of this
        return (a * b).sum(1, keepdims=True)
    return np.einsum("ij,ij->i", a, b)[:, None]
