"""Carry the product and its budget through the bias, the activation, the scale and the clamp."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...contract.limits import ELEMENT_LIMIT
from ...numerics.arrays import Array
from ...numerics.casts import round_to, step_at
from ...numerics.formats import Format
from .activations import activate
from .noise import Budgeted

_FLOAT32 = 2.0**-21  # a few roundings, in any order
_FLUSHED = 2.0**-120  # float32 results may flush, and so may a product of two descales
# Times |x|. Kernels take `1 + erf` or `1 + tanh` in float32, and Hopper's tanh is off by 2^-17.
_GELU_ERROR = {"gelu": 2.0**-20, "gelu_tanh": 2.0**-16}
_STEEPEST, _MOST_BEND = 1.13, 0.8  # of GELU


@dataclass(frozen=True)
class Epilogue:
    bias: Array | None = None
    activation: str | None = None
    out_scale: float = 1.0
    out_format: Format | None = None
    product_format: Format | None = None

    @np.errstate(all="ignore")
    def activated(self, product: Budgeted) -> Budgeted:
        """The product after the bias and the activation. Its amax is the one that kernels give."""
        x, noise = product.exact, product.noise
        bias = product.bias + _FLOAT32 * np.abs(x) + _FLUSHED
        if self.product_format:
            bias += step_at(np.abs(x) + bias + ELEMENT_LIMIT * noise, self.product_format) / 2
        if self.bias is not None:
            added = np.asarray(self.bias, like=x)
            x = x + added
            bias += _FLOAT32 * np.abs(added)
        if self.activation is None:
            return Budgeted(x, noise, bias)
        y, slack = activate(x, self.activation), bias + ELEMENT_LIMIT * noise
        if self.activation == "relu":
            return _finite(Budgeted(y, noise * (x > -slack), bias * (x > -slack)))
        # GELU is x Phi(x). The last term of the slope covers the tanh form's.
        share = np.where(x == 0, 0.5, y / x)
        slope = np.abs(share + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))
        slope = np.minimum(slope + _MOST_BEND * slack + 0.002, _STEEPEST) * (x + slack > -6)
        own = _GELU_ERROR[self.activation] * np.abs(x)
        return _finite(Budgeted(y, noise * slope, bias * slope + own))

    @np.errstate(all="ignore")
    def output(self, y: Budgeted) -> tuple[Budgeted, Array | None]:
        """The output after its scale and clamp. If rounding decides whether some of its elements
        overflow, the second result marks the others, which can be judged."""
        format, size = self.out_format, abs(self.out_scale)
        if self.out_scale != 1:
            exact = y.exact * self.out_scale
            y = _finite(Budgeted(exact, y.noise * size, y.bias * size + _FLOAT32 * np.abs(exact)))
        if format is None:
            return y, None
        slack = y.bias + ELEMENT_LIMIT * y.noise
        if format.bits <= 8:
            inside = np.abs(y.exact) - slack < format.max
            clamped = np.clip(y.exact, -format.max, format.max)
            return _finite(Budgeted(clamped, y.noise * inside, y.bias * inside)), None
        edge = format.max + 2.0 ** (format.max_exponent - format.mantissa_bits - 1)
        doubtful = np.abs(np.abs(y.exact) - edge) <= slack
        exact = np.where(np.abs(y.exact) > edge, y.exact * np.inf, y.exact)
        doubtful &= np.isfinite(y.exact)
        return Budgeted(exact, y.noise, y.bias), ~doubtful if doubtful.any() else None

    @np.errstate(all="ignore")
    def emulated(self, product: Array) -> tuple[Array, Array]:
        """The activated and the output values, with float32's roundings."""
        if self.product_format:
            product = round_to(product.astype(np.float32), self.product_format).astype(np.float64)
        x = (product if self.bias is None else product + self.bias).astype(np.float32)
        y = activate(x.astype(np.float64), self.activation).astype(np.float32)
        out = y * np.float32(self.out_scale)
        if self.out_format and self.out_format.bits <= 8:
            out = np.clip(out, -self.out_format.max, self.out_format.max)
        return y, out


@np.errstate(all="ignore")
def amax_range(y: Budgeted) -> Array:
    """The least, the exact and the largest amax, of values that are not empty."""
    sizes, slack = np.abs(y.exact), y.bias + ELEMENT_LIMIT * y.noise
    slack = np.where(np.isfinite(slack), slack, 0)
    return np.maximum([float(x.max()) for x in (sizes - slack, sizes, sizes + slack)], 0)


def _finite(y: Budgeted) -> Budgeted:
    """An infinite product that became a finite value leaves no doubt about it."""
    known = np.isfinite(y.noise) & np.isfinite(y.bias)
    return (
        y if known.all() else Budgeted(y.exact, *(np.where(known, x, 0) for x in (y.noise, y.bias)))
    )
