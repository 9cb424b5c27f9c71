"""An attention problem, cut into units that can be solved alone."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from ...contract.expected import Place, Segments
from ...numerics.arrays import Array
from ...numerics.formats import FP16, Format
from ...numerics.quantized import Quantized
from ...numerics.rounding import InputCast
from ...numerics.working import parallel_map
from .dropout import kept
from .exact import Unit
from .operands import SECOND_COPIES, Operand, as_bshd, cast_input, cast_part
from .options import LSE_AXES, Options, padded_shape
from .precondition import Centring, preconditioned
from .recipes import OUTPUTS, Recipe
from .shapes import KEY_SIDE, LAYOUT_AXES, AttentionShape

Key = tuple[int, int]  # a unit's sequence and KV head
Source = tuple[str, InputCast | None]  # an input, and its cast
FORWARD = ("out", "lse")
GRADIENTS = ("dq", "dk", "dv")
SUMMED = ("dbias", "dsinks")  # the gradients to which several units may add
BIAS_AXES = ("batch", "head", "seq", "key")
SINK_AXES = ("sink",)


@dataclass(frozen=True)
class Problem:
    """Checked arguments of `attention`.

    `inputs` has q, k, v, dout and any second copies. `given` has the forward's results, for a
    backward pass alone. `dropout` is a seed or a mask. `half` says that the output is float16. With
    `casts_per_unit`, inputs are cast only for the units that are asked for, and are not kept.
    `mask`, `bias`, `sinks` and `dlse` have the shapes in which the caller gave them.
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
    like: Any = None  # a CuPy array, on whose GPU the units are solved
    sampled: tuple[Key, ...] | None = None  # the units to judge, if not all
    casts_per_unit: bool = False
    mask: Array | None = None
    bias: Array | None = None
    sinks: Array | None = None
    dlse: Array | None = None
    # Inputs after each cast that has been asked for. Changed copies of the problem share it.
    made: dict[Source, Operand] = field(default_factory=dict)

    def changed(self, subclass: type[Problem] | None = None, **changes: Any) -> Problem:
        """A copy, perhaps of a subclass. It keeps whatever has been computed and still holds."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        other = (subclass or type(self))(**(own | changes))
        if "recipe" not in changes and "inputs" not in changes:
            shared = "operands", "_sources", "_before_casts"
            vars(other).update({name: getattr(self, name) for name in shared})
        if "given" not in changes and "options" not in changes:
            vars(other)["_given"] = self._given
        return other

    @cached_property
    def forward_alone(self) -> Problem:
        return self.changed(inputs={use: x for use, x in self.inputs.items() if "dout" not in use})

    @property
    def results(self) -> tuple[str, ...]:
        forward = () if self.given else FORWARD
        summed = tuple(name for name in SUMMED if getattr(self, name[1:]) is not None)
        return forward + GRADIENTS + summed if "dout" in self.inputs else forward

    @property
    def has_float_inputs(self) -> bool:
        return not all(isinstance(x, Quantized) for x in self.inputs.values())

    @property
    def o_format(self) -> Format:
        return FP16 if self.half and self.recipe.o_format.bits == 16 else self.recipe.o_format

    @property
    def rounds_out(self) -> bool:
        """Whether the kernel may round O before it takes delta from it."""
        uses_out = "delta" not in self.given and not self.recipe.consistent_delta
        return uses_out and not isinstance(self.given.get("out"), Quantized)

    @cached_property
    def operands(self) -> dict[str, Operand]:
        wanted = [x for x in dict.fromkeys(self._sources.values()) if x not in self.made]
        size, arrays = math.prod(self.shape.of("q")), self._before_casts
        made = parallel_map(lambda x: self.cast(x[0], arrays[x[0]], x[1]), wanted, size)
        self.made.update(zip(wanted, made, strict=True))
        return {use: self.made[source] for use, source in self._sources.items()}

    def cast(self, name: str, x: Array | Quantized, cast: InputCast | None) -> Operand:
        return cast_input(x, cast, self.shape.layout, self._offsets(name), self._heads(name))

    def lengths(self, sequence: int) -> tuple[int, int]:
        queries, keys = (self._rows(name, sequence)[1] for name in ("q", "k"))
        return queries.stop - queries.start, keys.stop - keys.start

    def all_lengths(self, axis: int) -> list[int]:
        """Each sequence's count of queries (axis 0) or of keys (axis 1)."""
        return [self.lengths(sequence)[axis] for sequence in range(self.shape.sequences)]

    def unit_keys(self) -> list[Key]:
        return list(product(range(self.shape.sequences), range(self.shape.kv_heads)))

    def unit(self, key: Key, offloaded: bool = False) -> Unit:
        """With `offloaded`, the unit's arrays are on the GPU of `like`, if there is one."""
        parts = self._parts(key)
        given = {name: x[self.index(name, key)] for name, x in self._given.items()}
        if offloaded and self.like is not None:
            parts = {source: x.moved(self.like) for source, x in parts.items()}
            given = {name: np.asarray(x.copy(), like=self.like) for name, x in given.items()}
        operands = {use: parts[source] for use, source in self._sources.items()}
        (queries, keys), heads = self.lengths(key[0]), self.index("q", key)[2]

        def dropout(head: int, rows: slice, columns: slice) -> Array:
            at, like = (key[0], range(self.shape.heads)[heads][head]), operands["q"].values
            if isinstance(self.dropout, int):
                return kept(self.dropout, self.options.dropout_p, *at, rows, columns, like)
            assert self.dropout is not None
            return np.asarray(self.dropout[at][rows, columns], like=like)

        return Unit(
            operands,
            given,
            self.results,
            self.options,
            keys - queries if self.options.causal_align == "bottom_right" else 0,
            None if self.slopes is None else self.slopes[key[0], heads],
            None if self.dropout is None else dropout,
            self.limit("out") if self.rounds_out else np.inf,
            self.recipe.consistent_delta and "delta" not in self.given,
            mask=None if self.mask is None else self._of_scores(self.mask, key),
            bias=None if self.bias is None else self._of_scores(self.bias, key),
            sinks=None if self.sinks is None else self.sinks[heads],
            dlse=None if self.dlse is None else self._natural_dlse(key),
        )

    def limit(self, name: str) -> float:
        """Where a result's cast saturates, if the caller has fixed its scale."""
        cast = self.recipe.cast_of(name) if name in OUTPUTS else None
        return cast.element.max * cast.descale if cast and cast.descale else np.inf

    def index(self, name: str, key: Key) -> tuple[int, slice, slice]:
        """Where a unit lies in a (batch, token, head, dim) view of a tensor."""
        if name in SUMMED:
            return self._part(self.view(name, getattr(self, name[1:])).shape, key)
        (sequence, kv_head), heads = key, self._heads(name)
        return *self._rows(name, sequence), slice(kv_head * heads, (kv_head + 1) * heads)

    def locate(self, name: str, place: Place) -> tuple[Key, int]:
        """The unit that holds a slice of a result, and the head within it."""
        kv_head, head = divmod(place["head"], self._heads(name))
        return (place["sequence" if self.shape.packed else "batch"], kv_head), head

    def units_in(self, name: str, place: Place) -> list[Key]:
        """The units that add to a slice of a result."""
        if name not in SUMMED:
            return [self.locate(name, place)[0]]
        sizes = dict(zip(self.axes(name), getattr(self, name[1:]).shape, strict=True))
        fixed = {axis: at for axis, at in place.items() if sizes[axis] > 1}
        return [
            (sequence, kv_head)
            for sequence, kv_head in self.unit_keys()
            if fixed.get("batch", sequence) == sequence
            and ("head" not in fixed or fixed["head"] // self.shape.group == kv_head)
        ]

    def axes(self, name: str) -> tuple[str, ...]:
        if name == "dsinks":
            return SINK_AXES
        if name == "dbias":
            assert self.bias is not None
            return BIAS_AXES[4 - self.bias.ndim :]
        if name == "lse":
            return LSE_AXES[self.options.lse_layout]
        return LAYOUT_AXES[self.shape.layout]

    def segments(self, name: str) -> Segments | None:
        offsets = self._offsets(name)
        return Segments("token", offsets) if offsets and name not in SUMMED else None

    def zeros(self, name: str, dtype: type = np.float64) -> Array:
        """Room for a result, in the user's layout."""
        if name in SUMMED:
            return np.zeros(getattr(self, name[1:]).shape, dtype)
        return np.zeros(self.shape.of(name, self.axes(name)), dtype, like=self.operands["q"].values)

    def view(self, name: str, x: Array) -> Array:
        """A tensor in the user's layout as (batch, token, head, dim). A bias has keys for dim."""
        if name in SUMMED:
            return x.reshape(1, 1, -1, 1) if name == "dsinks" else _queries_first(x)
        if name not in ("lse", "delta"):
            return as_bshd(x, self.shape.layout)
        x = x if self.axes("lse")[-1] == "head" else x.swapaxes(-1, -2)
        return as_bshd(x[..., None], "thd" if self.shape.packed else "bshd")

    def store(self, name: str, key: Key, result: Array, values: Array | bool) -> None:
        """Write one unit's part of a result, or add it to what other units have given."""
        part = self.view(name, result)[self.index(name, key)]
        if isinstance(values, bool):
            part[...] = values
        elif name in SUMMED:
            rows, _, columns = np.minimum(part.shape, values.shape)
            part[:rows, :, :columns] += values[:rows, :, :columns]
        else:
            part[...] = values[: len(part)]

    def _part(self, sizes: tuple[int, ...], key: Key) -> tuple[int, slice, slice]:
        """Where a unit lies in a (batch, query, head, key) tensor whose axes may be broadcast."""
        heads = self.index("q", key)[2] if sizes[2] > 1 else slice(None)
        return key[0] if sizes[0] > 1 else 0, slice(None), heads

    def _of_scores(self, x: Array, key: Key) -> Array:
        """A unit's part of a mask or a bias, as (query, head, key)."""
        x, (queries, keys) = _queries_first(x), self.lengths(key[0])
        return x[self._part(x.shape, key)][: max(queries, 1), :, : max(keys, 1)]

    def _natural_dlse(self, key: Key) -> Array:
        assert self.dlse is not None
        part = self.view("lse", self.dlse)[self.index("lse", key)]
        return part * self.options.lse_unit

    @cached_property
    def _given(self) -> dict[str, Array]:
        given = {name: self.view(name, Operand.of(x).values) for name, x in self.given.items()}
        return given and given | {"lse": given["lse"] / self.options.lse_unit}

    @cached_property
    def _sources(self) -> dict[str, Source]:
        uses = ["q", "k", "v_for_out"]
        if "dout" in self.inputs:
            uses = [*SECOND_COPIES, *SECOND_COPIES.values(), "dout_for_delta"]
        sources = {use: self._source(use) for use in uses}
        for use in ("q", "k", "k_for_dq", "v") if self._preconditions else ():
            if use in sources:
                sources[use] = f"{use}_for_cast", sources[use][1]
        return sources | ({"offset": ("offset_for_cast", None)} if self._preconditions else {})

    @property
    def _preconditions(self) -> bool:
        are_floats = not any(isinstance(self.inputs[name], Quantized) for name in "qkv")
        return self.recipe.preconditions and are_floats and self.shape.sequences > 0

    @cached_property
    def _before_casts(self) -> dict[str, Any]:
        """The inputs, and under "USE_for_cast" what preconditioning makes of them."""
        arrays: dict[str, Any] = dict(self.inputs)
        sums_differ = "delta" in self.given or self.sinks is not None or self.dlse is not None
        centring = Centring.of(self.options, sums_differ)
        for sequence in range(self.shape.sequences if self._preconditions else 0):
            qkv = (self.view(name, arrays[name])[self._rows(name, sequence)] for name in "qkv")
            for use, x in preconditioned(*qkv, centring=centring).items():
                name, shape = f"{use}_for_cast", self.shape.of(use.partition("_for_")[0])
                if name not in arrays:
                    arrays[name] = np.zeros((*shape[:-1], x.shape[-1]), x.dtype)
                self.view(name, arrays[name])[self._rows(name, sequence)] = x
        return arrays

    def _parts(self, key: Key) -> dict[Source, Operand]:
        """A unit's part of each input after each cast."""
        parts = {}
        for source, use in {source: use for use, source in self._sources.items()}.items():
            (name, cast), index = source, self.index(use, key)
            x = self._before_casts[name]
            if self.casts_per_unit and not isinstance(x, Quantized):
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


def _queries_first(x: Array) -> Array:
    return x.reshape(padded_shape(x.shape)).swapaxes(1, 2)


def of_keys(name: str) -> bool:
    """Whether a tensor, or a use of one, has a row for each key and not for each query."""
    return name.partition("_for_")[0] in KEY_SIDE
