"""One step of each kind of tensor core, in float64, where all of it is exact.

A step takes a's and b's share of K, and the accumulator c as (row, column). It gives the next c.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..numerics.arrays import Array
from ..numerics.formats import FP32, Format
from .models import TensorCore

_OF_ZERO = -400  # an exponent under that of any product, as zeros take no part in the alignment
FP4_PRODUCTS, _FP4_GROUP, _FP4_FRACTION_BITS = 64, 16, 35


@dataclass(frozen=True)
class Terms:
    """Values, and the exponents by which a core aligns them. The first axis is K."""

    values: Array
    exponents: Array

    @classmethod
    def of(cls, x: Array, format: Format = FP32) -> Terms:
        """A subnormal counts as its format's least normal number."""
        exponents = np.maximum(np.frexp(x)[1] - 1, format.min_exponent)
        return cls(x.astype(np.float64), np.where(x == 0, _OF_ZERO, exponents))

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Terms:
        return Terms(self.values[index], self.exponents[index])

    def scaled(self, scales: Terms) -> Terms:
        return Terms(self.values * scales.values, self.exponents + scales.exponents)

    def times(self, other: Terms) -> Terms:
        """The products of (K, row) and (K, column), as (K, row, column)."""
        return Terms(
            self.values[:, :, None] * other.values[:, None],
            self.exponents[:, :, None] + other.exponents[:, None],
        )

    @property
    def top(self) -> Array:
        return self.exponents.max(0, initial=_OF_ZERO)


def aligned(a: Terms, b: Terms, c: Array, model: TensorCore) -> Array:
    """NVIDIA's step, as `TensorCore` describes it."""
    return _aligned_sum(a.times(b), c, model.fraction_bits, model.sum_bits)


def scaled_fp4(a: Terms, b: Terms, scales: Terms, c: Array) -> Array:
    """tcgen05's step for MXFP4 and NVFP4. Each 16 products are summed exactly, and multiplied by
    the product of their two `scales`, whose exponent that term takes."""
    products = a.times(b).values
    groups = np.arange(0, len(products), _FP4_GROUP)
    sums = np.add.reduceat(products, groups) * scales.values[groups]
    terms = Terms(sums, np.where(sums == 0, _OF_ZERO, scales.exponents[groups]))
    return _aligned_sum(terms, c, _FP4_FRACTION_BITS, FP32.mantissa_bits)


def cdna3(a: Terms, b: Terms, c: Array, model: TensorCore) -> Array:
    """AMD's step. The products are aligned among themselves; for FP8, the even and the odd ones
    apart. Their sum and c are then rounded down, and added to nearest even."""
    products, bits = a.times(b), model.fraction_bits
    products.values[np.abs(products.values) >= 2.0**128] *= np.inf
    is_fp8 = model.products > model.half_products
    total, top = np.zeros_like(c), products.top
    for part in (products[0::2], products[1::2]) if is_fp8 else (products,):
        total += _floored(_cut(part.values, part.top - bits).sum(0), top - bits)
    c_exponent = Terms.of(c).exponents
    top = np.maximum(top, c_exponent)
    c = np.where(is_fp8 & (c_exponent < top - bits - 1), 0, c)
    total = _floored(total, top - 31) + _floored(c, top - bits)
    return total.astype(np.float32).astype(np.float64)


def _aligned_sum(terms: Terms, c: Array, fraction_bits: int, sum_bits: int) -> Array:
    last_bit = np.maximum(terms.top, Terms.of(c).exponents) - fraction_bits
    total = _cut(terms.values, last_bit).sum(0) + _cut(c, last_bit)
    total = _cut(total, Terms.of(total).exponents - sum_bits) + 0.0  # a zero is +0
    return total.astype(np.float32).astype(np.float64)  # it may overflow


def _cut(x: Array, exponent: Array) -> Array:
    """`x` rounded toward zero to a multiple of `2 ** exponent`."""
    unit = np.exp2(exponent, dtype=np.float64)
    return np.trunc(x / unit) * unit


def _floored(x: Array, exponent: Array) -> Array:
    unit = np.exp2(exponent, dtype=np.float64)
    return np.floor(x / unit) * unit
