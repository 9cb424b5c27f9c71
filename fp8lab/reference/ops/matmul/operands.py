"""a and b as the tensor cores see them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...numerics.arrays import Array, as_floats, dtype_name
from ...numerics.formats import DTYPE_FORMATS, Format
from ...numerics.quantized import Quantized
from .shapes import PROMOTE_EVERY, block_side


@dataclass(frozen=True)
class Operand:
    """`codes` are the values (..., rows, K) before their `descale`, which is (..., rows, blocks).
    `deep` values of K share one; 0 stands for all. `shared` says that all rows have the same.
    Plain floats have no `format`."""

    codes: Array
    descale: Array
    deep: int
    format: Format | None
    shared: bool = False

    def __getitem__(self, index: Any) -> Operand:
        return Operand(self.codes[index], self.descale[index], self.deep, self.format, self.shared)

    def descale_at(self, k: int) -> Array:
        return self.descale[:, k // self.deep if self.deep else 0]


def step_depth(a: Operand, b: Operand) -> int:
    """How many values of K a promoted sum takes at a time."""
    return math.gcd(PROMOTE_EVERY, a.deep, b.deep)


def read_operand(x: Any, name: str) -> Operand:
    format = DTYPE_FORMATS.get(dtype_name(x)) if hasattr(x, "dtype") else None
    if format and format.bits <= 8:
        x = Quantized(x, 1.0, format)
    if not isinstance(x, Quantized):
        return _of_floats(as_floats(x, name))
    if x.format.bits > 8 or x.format.exponent_bits > 5 or len(x.shape) < 2 or 0 in x.shape:
        return _of_floats(x.dequantize(np.float64))
    deep = block_side(x.blocks.sizes[-1], x.shape[-1])
    descales = x.descales().astype(np.float64)
    if descales.ndim:  # one for each row, and still one for each block along K
        by_row = replace(x.blocks, shape=(*x.shape[:-1], 1))
        descales = by_row.spread(descales)
    blocks = descales.shape[-1] if descales.ndim else 1
    descales = np.broadcast_to(descales, (*x.shape[:-1], blocks))
    shared = not block_side(x.blocks.sizes[-2], x.shape[-2])
    return Operand(x.decoded(), descales, deep, x.format, shared)


def _of_floats(values: Array) -> Operand:
    """Each row is brought near 1 by a power of two, so that its squares fit a float32."""
    if not values.ndim:
        return Operand(values, values, 0, None)
    sizes = np.where(np.isfinite(values), np.abs(values), 0).max(-1, keepdims=True, initial=0)
    descale = np.ldexp(np.ones_like(sizes, np.float64), np.frexp(sizes)[1] - 1)
    return Operand(values / descale, descale, 0, None)
