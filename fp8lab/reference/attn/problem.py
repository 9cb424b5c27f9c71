"""An attention problem, cut into units that can be solved alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from ..arrays import Array
from ..expected import Place, Segments
from ..quantized import Quantized
from ..recipes import Recipe
from .operands import Operand, as_bshd, cast_input
from .shapes import LAYOUT_AXES, AttentionShape

KEY_SIDE = ("k", "v", "dk", "dv")


@dataclass(frozen=True)
class Unit:
    """One KV head of one sequence, with the query heads that read it.

    q and dout are (query, head, dim); k and v are (key, dim). Query `m` sees the keys up to
    `m + diagonal`.
    """

    q: Operand
    k: Operand
    v: Operand
    dout: Operand | None
    diagonal: int
    softmax_scale: float

    def zeros(self, *draws: int) -> dict[str, Array]:
        """Room for each result, with the rows first, then the heads, then the channels."""
        q, k = self.q.values, self.k.values[:, None]
        shapes = {"out": q.shape, "lse": (*q.shape[:2], 1)}
        if self.dout is not None:
            shapes |= {"dq": q.shape, "dk": k.shape, "dv": k.shape}
        return {name: np.zeros((*draws, *shape), like=q) for name, shape in shapes.items()}


@dataclass(frozen=True)
class Problem:
    """Checked arguments of `attention`. `half` says that the inputs, and so O, are float16."""

    inputs: Mapping[str, Array | Quantized]
    shape: AttentionShape
    offsets_q: tuple[int, ...] | None
    offsets_k: tuple[int, ...] | None
    causal_align: str | None  # None if not causal
    softmax_scale: float
    empty_lse: float
    recipe: Recipe
    half: bool

    @property
    def results(self) -> tuple[str, ...]:
        return ("out", "lse", "dq", "dk", "dv") if "dout" in self.inputs else ("out", "lse")

    @cached_property
    def operands(self) -> dict[str, Operand]:
        return {
            name: cast_input(x, self.recipe.inputs, self.shape.layout, self._offsets(name))
            for name, x in self.inputs.items()
        }

    def lengths(self, sequence: int) -> tuple[int, int]:
        queries, keys = (self._rows(name, sequence)[1] for name in ("q", "k"))
        return queries.stop - queries.start, keys.stop - keys.start

    def diagonal(self, sequence: int) -> int:
        queries, keys = self.lengths(sequence)
        return {None: keys, "top_left": 0, "bottom_right": keys - queries}[self.causal_align]

    def unit_keys(self) -> list[tuple[int, int]]:
        """Every (sequence, KV head)."""
        return list(product(range(self.shape.sequences), range(self.shape.kv_heads)))

    def unit(self, key: tuple[int, int]) -> Unit:
        parts = {name: x[self.index(name, key)] for name, x in self.operands.items()}
        return Unit(
            parts["q"],
            parts["k"][:, 0],
            parts["v"][:, 0],
            parts.get("dout"),
            self.diagonal(key[0]),
            self.softmax_scale,
        )

    def index(self, name: str, key: tuple[int, int]) -> tuple[int, slice, slice]:
        """Where a unit lies in a (batch, token, head, dim) view of a tensor."""
        sequence, kv_head = key
        heads = 1 if name in KEY_SIDE else self.shape.group
        return *self._rows(name, sequence), slice(kv_head * heads, (kv_head + 1) * heads)

    def locate(self, name: str, place: Place) -> tuple[tuple[int, int], int]:
        """The unit that holds a slice of a result, and the head within it."""
        kv_head, head = divmod(place["head"], 1 if name in KEY_SIDE else self.shape.group)
        return (place["sequence" if self.shape.packed else "batch"], kv_head), head

    def axes(self, name: str) -> tuple[str, ...]:
        if name == "lse":
            return ("head", "token") if self.shape.packed else ("batch", "head", "seq")
        return LAYOUT_AXES[self.shape.layout]

    def segments(self, name: str) -> Segments | None:
        offsets = self._offsets(name)
        return Segments("token", offsets) if offsets else None

    def zeros(self, name: str, dtype: type = np.float64) -> Array:
        """A result in the user's layout."""
        shape, keys = self.shape, name in KEY_SIDE
        tokens = shape.k_tokens if keys else shape.q_tokens
        sizes = {"batch": shape.sequences, "seq": tokens, "token": tokens, "dim": shape.dim}
        sizes["head"] = shape.kv_heads if keys else shape.heads
        like = self.operands["q"].values
        return np.zeros([sizes[axis] for axis in self.axes(name)], dtype, like=like)

    def store(self, name: str, key: tuple[int, int], result: Array, values: Array | bool) -> None:
        """Write one unit's part of a result."""
        if name == "lse":
            result = result.swapaxes(-1, -2)[..., None]
        layout = "bshd" if name == "lse" and not self.shape.packed else self.shape.layout
        as_bshd(result, layout)[self.index(name, key)] = values

    def _offsets(self, name: str) -> tuple[int, ...] | None:
        return self.offsets_k if name in KEY_SIDE else self.offsets_q

    def _rows(self, name: str, sequence: int) -> tuple[int, slice]:
        offsets = self._offsets(name)
        if offsets:
            return 0, slice(offsets[sequence], offsets[sequence + 1])
        return sequence, slice(0, self.shape.k_tokens if name in KEY_SIDE else self.shape.q_tokens)
