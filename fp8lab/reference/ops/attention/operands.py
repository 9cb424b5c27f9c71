"""q, k, v and dout as the tensor cores see them: after the recipe's cast.

A tensor may be cast differently for each matmul that reads it. Each such role is called a use:
"k" is K in the scores, and "k_for_dq" is K in the matmul that gives dQ.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...numerics.arrays import Array, as_floats
from ...numerics.casts import encode
from ...numerics.formats import Format
from ...numerics.quantized import Quantized, as_quantized_if_fp8
from ...numerics.rounding import InputCast
from ...numerics.scaling import quantize

SECOND_COPIES = {"q": "q_for_dk", "k": "k_for_dq", "v": "v_for_out", "dout": "dout_for_dv"}


@dataclass(frozen=True)
class Operand:
    """Float64 `values`. If they are FP8 codes times `descale`, `format` is that of the codes."""

    values: Array
    descale: Array
    format: Format | None

    @classmethod
    def of(cls, x: Array | Quantized) -> Operand:
        if not isinstance(x, Quantized):
            return cls(x.astype(np.float64, copy=False), np.broadcast_to(1.0, x.shape), None)
        descale = np.broadcast_to(x.blocks.spread(x.descales()), x.shape)
        return cls(x.dequantize(np.float64), descale, x.format if x.format.bits <= 8 else None)

    def __getitem__(self, index: Any) -> Operand:
        return Operand(self.values[index], self.descale[index], self.format)

    def moved(self, like: Array) -> Operand:
        """The values alone, in an array of another library."""
        values = np.asarray(np.ascontiguousarray(self.values), like=like)
        return Operand(values, np.broadcast_to(np.zeros((), like=like) + 1, values.shape), None)

    def to_bshd(self, layout: str) -> Operand:
        return Operand(as_bshd(self.values, layout), as_bshd(self.descale, layout), self.format)

    @property
    def T(self) -> Operand:
        return Operand(self.values.T, self.descale.T, self.format)

    def codes(self) -> tuple[Array, Array] | None:
        """A matrix's codes as values, and a column of descales, if each row has just one."""
        descale = self.descale[:, :1].astype(np.float64)
        if self.format is None or not descale.all() or (self.descale != descale).any():
            return None
        return (self.values / descale).astype(np.float32), descale


def as_bshd(x: Array, layout: str) -> Array:
    """A view as (batch, token, head, dim); packed sequences are one batch."""
    return x[None] if layout == "thd" else x.swapaxes(1, 2) if layout == "bhsd" else x


def read_input(x: Any, name: str, descale: float | None = None) -> Array | Quantized:
    """A float array, or `Quantized` for what is FP8 already. `descale` is from `fp8_params`.

    It is a copy, because replays and faults read it long after the call has returned.
    """
    x = as_quantized_if_fp8(x)
    if descale and isinstance(x, Quantized):
        x = _with_descale(x, name, descale)
    values = x.dequantize(np.float64) if isinstance(x, Quantized) else as_floats(x, name)
    wrong = ~np.isfinite(values)
    if wrong.any():
        raise ValueError(
            f"{name} must be finite, got {np.count_nonzero(wrong)} NaN or Inf, "
            f"the first at {tuple(np.argwhere(wrong)[0].tolist())}"
        )
    return x.to_numpy() if isinstance(x, Quantized) else values.copy()


def quantized(inputs: Mapping[str, Array | Quantized]) -> set[str]:
    return {name for name, x in inputs.items() if isinstance(x, Quantized)}


def _with_descale(x: Quantized, name: str, descale: float) -> Quantized:
    """Codes that came with no descale, and so have one of 1, take that of `fp8_params`."""
    own = x.descales()
    if not ((own == 1).all() or np.allclose(own, descale, rtol=1e-5, atol=0)):
        raise ValueError(
            f"{name} must have the descale that fp8_params gives it, {descale:g}, got {own}"
        )
    return Quantized(x.codes, descale, x.format)


def copies_of(x: Any, name: str) -> dict[str, Any]:
    """An input by use: itself, or the two copies of a pair of `Quantized`."""
    if not (isinstance(x, tuple | list) and any(isinstance(part, Quantized) for part in x)):
        return {name: x}
    if name not in SECOND_COPIES:
        raise TypeError(f"{name} must be one tensor, got a {type(x).__name__} of {len(x)}")
    if len(x) != 2 or not all(isinstance(p, Quantized) and p.shape == x[0].shape for p in x):
        raise ValueError(
            f"{name} must be one tensor, or two Quantized of one shape: the copy that is summed "
            "over channels, then the one that is summed over tokens"
        )
    return {name: x[0], SECOND_COPIES[name]: x[1]}


def cast_part(x: Array, index: tuple[int, slice, slice], cast: InputCast | None) -> Operand:
    """`cast_input(x)[index]`, for one sequence and the heads of one KV head of a bshd `x`."""
    batch, tokens, heads = index
    if cast and cast.block and cast.block[1] != 1:  # its scales span other heads
        group = len(range(x.shape[2])[heads])
        return cast_input(x[None, batch, tokens], cast, "bshd", None, group)[0, :, heads]
    if cast and cast.block is None and cast.descale is None:
        amax = max(x.max(initial=0), -x.min(initial=0))
        cast = replace(cast, amax_floor=max(cast.amax_floor, float(amax)))
    part = x[index][None]
    return cast_input(part, cast, "bshd", None, part.shape[2])[0]


def cast_input(
    x: Array | Quantized,
    cast: InputCast | None,
    layout: str,
    offsets: tuple[int, ...] | None,
    group: int = 1,
) -> Operand:
    """`x` after a cast, as (batch, token, head, dim). `group` of its heads read one KV head."""
    if cast is None or isinstance(x, Quantized):
        return Operand.of(x).to_bshd(layout)
    if cast.descale is not None:
        descale, scale = np.float32(cast.descale), np.float32(1 / cast.descale)
        with np.errstate(over="ignore"):
            scaled = x / descale if cast.cast.startswith("divide") else x * scale
        x = Quantized(encode(scaled, cast.format), cast.descale, cast.format)
        return Operand.of(x).to_bshd(layout)
    block = cast.block
    if block:
        tokens, heads, channels = block
        heads *= group if cast.per_kv_head and heads > 0 else 1
        block = (heads, tokens, channels) if layout == "bhsd" else (tokens, heads, channels)
    x = quantize(
        x,
        cast.format,
        block=block,
        rule=cast.rule,
        cast=cast.cast,
        amax_floor=cast.amax_floor,
        cu_seqlens=offsets if block else None,
    )
    return Operand.of(x).to_bshd(layout)
