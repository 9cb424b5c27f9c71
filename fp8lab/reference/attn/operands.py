"""q, k, v and dout as the tensor cores see them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Array, as_floats, dtype_name
from ..formats import DTYPE_FORMATS, Format
from ..quantized import Quantized
from ..recipes import InputCast
from ..scaling import quantize


@dataclass(frozen=True)
class Operand:
    """Float64 `values`. If they are FP8 codes times `descale`, `format` is that of the codes."""

    values: Array
    descale: Array
    format: Format | None

    @classmethod
    def of(cls, x: Array | Quantized) -> Operand:
        if not isinstance(x, Quantized):
            return cls(x.astype(np.float64), np.broadcast_to(1.0, x.shape), None)
        descale = np.broadcast_to(x.blocks.spread(x.descales()), x.shape)
        return cls(x.dequantize(np.float64), descale, x.format if x.format.bits <= 8 else None)

    def __getitem__(self, index: Any) -> Operand:
        return Operand(self.values[index], self.descale[index], self.format)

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


def read_input(x: Any, name: str) -> Array | Quantized:
    """A float array, or `Quantized` for what is FP8 already.

    It is a copy, because replays and variants read it long after the call has returned.
    """
    format = DTYPE_FORMATS.get(dtype_name(x)) if hasattr(x, "dtype") else None
    if format and format.bits <= 8:
        x = Quantized(x, 1.0, format)
    values = x.dequantize(np.float64) if isinstance(x, Quantized) else as_floats(x, name)
    wrong = ~np.isfinite(values)
    if wrong.any():
        raise ValueError(
            f"{name} must be finite, got {np.count_nonzero(wrong)} NaN or Inf, "
            f"the first at {tuple(np.argwhere(wrong)[0].tolist())}"
        )
    return x.to_numpy() if isinstance(x, Quantized) else values.copy()


def cast_input(
    x: Array | Quantized, cast: InputCast | None, layout: str, offsets: tuple[int, ...] | None
) -> Operand:
    """`x` after the recipe's cast, as (batch, token, head, dim)."""
    if cast is not None and not isinstance(x, Quantized):
        block = cast.block
        if block and layout == "bhsd":
            block = (block[1], block[0], block[2])
        x = quantize(
            x,
            cast.format,
            block=block,
            rule=cast.rule,
            cast=cast.cast,
            cu_seqlens=offsets if block else None,
        )
    return Operand.of(x).to_bshd(layout)
