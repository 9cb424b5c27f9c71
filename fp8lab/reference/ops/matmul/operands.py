"""a and b as the tensor cores see them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...numerics.arrays import Array, as_floats
from ...numerics.formats import Format
from ...numerics.quantized import Quantized, as_quantized_if_fp8
from .shapes import PROMOTE_EVERY, block_side


@dataclass(frozen=True)
class Operand:
    """A matrix, or a stack of them, with one descale for each row and each block along K.

    `codes` holds the codes' values as (..., rows, K), and `descale` is (..., rows, blocks). A block
    is `block_k` values long, or 0 if it spans all of K. `shared` says that all rows have the same
    descale. Plain floats have no `format`.
    """

    codes: Array
    descale: Array
    block_k: int
    format: Format | None
    shared: bool = False

    def __getitem__(self, index: Any) -> Operand:
        return Operand(
            self.codes[index], self.descale[index], self.block_k, self.format, self.shared
        )

    def moved(self, like: Array | None) -> Operand:
        """On the GPU of the CuPy array `like`, if there is one."""
        if like is None:
            return self
        codes, descale = (np.ascontiguousarray(x) for x in (self.codes, self.descale))
        return replace(
            self, codes=np.asarray(codes, like=like), descale=np.asarray(descale, like=like)
        )

    def descale_at(self, k: int) -> Array:
        return self.descale[:, k // self.block_k if self.block_k else 0]


def step_depth(a: Operand, b: Operand) -> int:
    """How many values of K a promoted sum takes at a time."""
    return math.gcd(PROMOTE_EVERY, a.block_k, b.block_k)


def read_operand(x: Any, name: str) -> Operand:
    x = as_quantized_if_fp8(x)
    if not isinstance(x, Quantized):
        return _of_floats(as_floats(x, name))
    if x.format.bits > 8 or x.format.exponent_bits > 5 or len(x.shape) < 2 or 0 in x.shape:
        return _of_floats(x.dequantize(np.float64))
    block_k = block_side(x.blocks.sizes[-1], x.shape[-1])
    descales = x.descales().astype(np.float64)
    if descales.ndim:  # one for each row, and still one for each block along K
        by_row = replace(x.blocks, shape=(*x.shape[:-1], 1))
        descales = by_row.spread(descales)
    blocks = descales.shape[-1] if descales.ndim else 1
    descales = np.broadcast_to(descales, (*x.shape[:-1], blocks))
    shared = not block_side(x.blocks.sizes[-2], x.shape[-2])
    return Operand(x.decoded(), descales, block_k, x.format, shared)


def _of_floats(values: Array) -> Operand:
    """Each row is brought near 1 by a power of two, so that its squares fit a float32."""
    if not values.ndim:
        return Operand(values, values, 0, None)
    sizes = np.where(np.isfinite(values), np.abs(values), 0).max(-1, keepdims=True, initial=0)
    descale = np.ldexp(np.ones_like(sizes, np.float64), np.frexp(sizes)[1] - 1)
    return Operand(values / descale, descale, 0, None)
