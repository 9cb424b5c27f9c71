"""An attention problem, cut into units that can be solved alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from ...contract.expected import Place, Segments
from ...numerics.arrays import Array
from ...numerics.formats import FP16, Format
from ...numerics.quantized import Quantized
from ...numerics.rounding import InputCast
from ...numerics.working import each
from .dropout import kept
from .operands import SECOND_COPIES, Operand, as_bshd, cast_input, cast_part
from .options import LSE_AXES, Options
from .recipes import Recipe
from .shapes import KEY_SIDE, LAYOUT_AXES, AttentionShape
from .unit import Unit

Key = tuple[int, int]  # a unit's sequence and KV head
Source = tuple[str, InputCast | None]  # an input, and its cast
GRADIENTS = ("dq", "dk", "dv")


@dataclass(frozen=True)
class Problem:
    """Checked arguments of `attention`.

    `inputs` has q, k, v, dout and any second copies. `given` has the forward's results, for a
    backward pass alone. `dropout` is a seed or a mask. `half` says that O is float16. Only
    mistakes `edit` each unit, or have query heads `interleaved` among the KV heads. A `piecemeal`
    problem casts its inputs for each unit that is asked for, and keeps none.
    """

    inputs: Mapping[str, Array | Quantized]
    given: Mapping[str, Array | Quantized]
    shape: AttentionShape
    offsets_q: tuple[int, ...] | None
    offsets_k: tuple[int, ...] | None
    options: Options
    slopes: Array | None
    dropout: int | Array | None
    recipe: Recipe
    half: bool
    return_amax: bool
    edit: Callable[[Problem, Key, Unit], Unit] | None = None
    like: Any = None  # a CuPy array, on whose GPU the units are solved
    sample: tuple[Key, ...] | None = None  # the units to judge, if not all
    interleaved: bool = False
    piecemeal: bool = False
    # Inputs after each cast that has been asked for. Every variant of the problem shares it.
    made: dict[Source, Operand] = field(default_factory=dict)

    def changed(self, **changes: Any) -> Problem:
        """It keeps what has been worked out and still holds."""
        other = replace(self, **changes)
        if "recipe" not in changes and "inputs" not in changes:
            vars(other).update(operands=self.operands, _sources=self._sources)
        if "given" not in changes and "options" not in changes:
            vars(other)["_given"] = self._given
        return other

    def forward_alone(self) -> Problem:
        return self.changed(inputs={use: x for use, x in self.inputs.items() if "dout" not in use})

    @property
    def results(self) -> tuple[str, ...]:
        return ("out", "lse") * (not self.given) + GRADIENTS * ("dout" in self.inputs)

    @property
    def o_format(self) -> Format:
        return FP16 if self.half and self.recipe.o_format.bits == 16 else self.recipe.o_format

    @property
    def rounds_out(self) -> bool:
        """Whether the kernel may round O before it takes delta from it."""
        return "delta" not in self.given and not isinstance(self.given.get("out"), Quantized)

    @cached_property
    def operands(self) -> dict[str, Operand]:
        wanted = [x for x in dict.fromkeys(self._sources.values()) if x not in self.made]
        size = math.prod(self.shape.of("q"))
        made = each(lambda x: self.cast(x[0], self.inputs[x[0]], x[1]), wanted, size)
        self.made.update(zip(wanted, made, strict=True))
        return {use: self.made[source] for use, source in self._sources.items()}

    def cast(self, name: str, x: Array | Quantized, cast: InputCast | None) -> Operand:
        return cast_input(x, cast, self.shape.layout, self._offsets(name), self._heads(name))

    def lengths(self, sequence: int) -> tuple[int, int]:
        queries, keys = (self._rows(name, sequence)[1] for name in ("q", "k"))
        return queries.stop - queries.start, keys.stop - keys.start

    def unit_keys(self) -> list[Key]:
        return list(product(range(self.shape.sequences), range(self.shape.kv_heads)))

    def unit(self, key: Key, offloaded: bool = False) -> Unit:
        """If `offloaded`, its arrays are of the kind of `like`, if there is one."""
        parts = self._parts(key)
        given = {name: x[self.index(name, key)] for name, x in self._given.items()}
        if offloaded and self.like is not None:
            parts = {source: x.moved(self.like) for source, x in parts.items()}
            given = {name: np.asarray(x.copy(), like=self.like) for name, x in given.items()}
        operands = {use: parts[source] for use, source in self._sources.items()}
        (queries, keys), heads = self.lengths(key[0]), self.index("q", key)[2]

        def mask(head: int, rows: slice, columns: slice) -> Array:
            at, like = (key[0], range(self.shape.heads)[heads][head]), operands["q"].values
            if isinstance(self.dropout, int):
                return kept(self.dropout, self.options.dropout_p, *at, rows, columns, like)
            assert self.dropout is not None
            return np.asarray(self.dropout[at][rows, columns], like=like)

        unit = Unit(
            operands,
            given,
            self.results,
            self.options,
            keys - queries if self.options.causal_align == "bottom_right" else 0,
            None if self.slopes is None else self.slopes[key[0], heads],
            None if self.dropout is None else mask,
            self.limit("out") if self.rounds_out else np.inf,
        )
        return self.edit(self, key, unit) if self.edit else unit

    def limit(self, name: str) -> float:
        """Where a result's cast saturates, if the caller has fixed its scale."""
        cast = None if name == "lse" else self.recipe.cast_of(name)
        return cast.element.max * cast.descale if cast and cast.descale else np.inf

    def index(self, name: str, key: Key) -> tuple[int, slice, slice]:
        """Where a unit lies in a (batch, token, head, dim) view of a tensor."""
        (sequence, kv_head), heads = key, self._heads(name)
        if self.interleaved and not of_keys(name):
            return *self._rows(name, sequence), slice(kv_head, None, self.shape.kv_heads)
        return *self._rows(name, sequence), slice(kv_head * heads, (kv_head + 1) * heads)

    def locate(self, name: str, place: Place) -> tuple[Key, int]:
        """The unit that holds a slice of a result, and the head within it."""
        kv_head, head = divmod(place["head"], self._heads(name))
        if self.interleaved and not of_keys(name):
            head, kv_head = divmod(place["head"], self.shape.kv_heads)
        return (place["sequence" if self.shape.packed else "batch"], kv_head), head

    def axes(self, name: str) -> tuple[str, ...]:
        if name == "lse":
            return LSE_AXES[self.options.lse_layout]
        return LAYOUT_AXES[self.shape.layout]

    def segments(self, name: str) -> Segments | None:
        offsets = self._offsets(name)
        return Segments("token", offsets) if offsets else None

    def zeros(self, name: str, dtype: type = np.float64) -> Array:
        """A result in the user's layout."""
        return np.zeros(self.shape.of(name, self.axes(name)), dtype, like=self.operands["q"].values)

    def view(self, name: str, x: Array) -> Array:
        """A tensor in the user's layout as (batch, token, head, dim)."""
        if name not in ("lse", "delta"):
            return as_bshd(x, self.shape.layout)
        x = x if self.axes("lse")[-1] == "head" else x.swapaxes(-1, -2)
        return as_bshd(x[..., None], "thd" if self.shape.packed else "bshd")

    def store(self, name: str, key: Key, result: Array, values: Array | bool) -> None:
        """Write one unit's part of a result."""
        part = self.view(name, result)[self.index(name, key)]
        part[...] = values if isinstance(values, bool) else values[: len(part)]

    @cached_property
    def _given(self) -> dict[str, Array]:
        given = {name: self.view(name, Operand.of(x).values) for name, x in self.given.items()}
        return given and given | {"lse": given["lse"] / self.options.lse_unit}

    @cached_property
    def _sources(self) -> dict[str, Source]:
        uses = ["q", "k", "v_for_out"]
        if "dout" in self.inputs:
            uses = [*SECOND_COPIES, *SECOND_COPIES.values(), "dout_for_delta"]
        return {use: self._source(use) for use in uses}

    def _parts(self, key: Key) -> dict[Source, Operand]:
        """A unit's part of each input after each cast."""
        parts = {}
        for source, use in {source: use for use, source in self._sources.items()}.items():
            (name, cast), index = source, self.index(use, key)
            x = self.inputs[name]
            if self.piecemeal and not isinstance(x, Quantized):
                part = cast_part(self.view(name, x), index, cast)
            else:
                part = self.operands[use][index]
            parts[source] = part[:, 0] if of_keys(use) else part
        return parts

    def _source(self, use: str) -> Source:
        if use == "dout_for_delta":
            return "dout", None if self.recipe.delta_from_uncast_dout else self._source("dout")[1]
        name = use if use in self.inputs else use.partition("_for_")[0]
        return name, None if isinstance(self.inputs[name], Quantized) else self.recipe.cast_of(use)

    def _heads(self, name: str) -> int:
        return 1 if of_keys(name) else self.shape.group

    def _offsets(self, name: str) -> tuple[int, ...] | None:
        return self.offsets_k if of_keys(name) else self.offsets_q

    def _rows(self, name: str, sequence: int) -> tuple[int, slice]:
        offsets = self._offsets(name)
        if offsets:
            return 0, slice(offsets[sequence], offsets[sequence + 1])
        return sequence, slice(0, self.shape.k_tokens if of_keys(name) else self.shape.q_tokens)


def of_keys(name: str) -> bool:
    return name.partition("_for_")[0] in KEY_SIDE
