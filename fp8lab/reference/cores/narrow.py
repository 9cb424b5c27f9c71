"""A faster `steps.aligned`, for operands whose products stay well within float32's range."""

from __future__ import annotations

import numpy as np

from ..numerics.arrays import Array
from ..numerics.formats import Format
from .models import TensorCore

_TILE = (64, 128)  # outputs at a time: a step's products stay in the cache
_STEPS_AT_ONCE = 8
_RANGE = 2.0**45


def is_narrow(x: Array, format: Format) -> bool:
    """Whether `add_products` can take these finite values."""
    if format.max < _RANGE:
        return True
    sizes = np.abs(x[x != 0])
    return bool(((sizes < _RANGE) & (sizes > 1 / _RANGE)).all())


def add_products(
    out: Array, a: Array, b: Array, formats: tuple[Format, Format], model: TensorCore
) -> None:
    """Add `a @ b.T` to `out`."""
    for at in range(0, a.shape[1], model.products * _STEPS_AT_ONCE):
        part = slice(at, at + model.products * _STEPS_AT_ONCE)
        a_values, a_weights = _by_step(a[:, part], formats[0], model)
        b_values, b_weights = _by_step(b[:, part], formats[1], model)
        for row in range(0, len(a), _TILE[0]):
            for column in range(0, len(b), _TILE[1]):
                m, n = slice(row, row + _TILE[0]), slice(column, column + _TILE[1])
                tops = _top_powers(a_weights[..., m], b_weights[..., n])
                out[m, n] = _steps(a_values[..., m], b_values[..., n], tops, out[m, n], model)


# Each value gets the weight 2 ** (_SPREAD * exponent). A matmul of the weights then shows the
# largest exponent among a step's products, as there are fewer than 2 ** _SPREAD of them.
_SPREAD = 8
_EXPONENT = 0xFF << 23  # the mask of a float32's exponent


def _by_step(x: Array, format: Format, model: TensorCore) -> tuple[Array, Array]:
    """The values, and the weights of their exponents, as (step, product, row)."""
    values = np.zeros((-(-x.shape[1] // model.products) * model.products, len(x)), np.float32)
    values[: x.shape[1]] = x.T
    values = values.reshape(-1, model.products, len(x))
    fields = np.maximum(values.view(np.int32) & _EXPONENT, 127 + format.min_exponent << 23)
    # float64's exponent lies 3 bits lower in its upper word, so this multiplies it by _SPREAD.
    fields += 1023 - _SPREAD * 127 << 20
    fields *= values != 0
    weights = fields.astype(np.int64)
    weights <<= 32
    return values, weights.view(np.float64)


def _top_powers(a_weights: Array, b_weights: Array) -> Array:
    """2 to the largest exponent among each step's products, in float32."""
    total = (a_weights.transpose(0, 2, 1) @ b_weights).view(np.int64)
    total >>= 32
    fields = total.astype(np.int32)
    fields -= 1023 - _SPREAD * 127 << 20
    fields &= -1 << 23
    return np.maximum(fields, 1 << 23, out=fields).view(np.float32)


def _steps(a: Array, b: Array, tops: Array, acc: Array, model: TensorCore) -> Array:
    """Add each step's products to `acc`. Terms are counted in units of the last bit that is kept,
    and every operation on them is exact."""
    narrow = model.fraction_bits <= 15  # then float32 holds the sum too
    dtype, bits = (np.float32, np.int32) if narrow else (np.float64, np.int64)
    keep, units_in_top = -1 << (np.finfo(dtype).nmant - model.sum_bits), 2.0**model.fraction_bits
    # BLAS is the fastest way to outer products, but numpy uses it only from two terms on.
    left, right = (np.zeros((*x.shape[:2], 2, x.shape[2]), np.float32) for x in (a, b))
    left[:, :, 0], right[:, :, 0] = a * units_in_top, b
    terms = np.empty((model.products, *acc.shape), np.float32)
    rows, ones = terms.reshape(len(terms), -1), np.ones(len(terms), np.float32)
    total = acc.astype(np.float32).ravel()
    for a_step, b_step, top in zip(left, right, tops.reshape(len(tops), -1), strict=True):
        np.maximum(top, (total.view(np.int32) & _EXPONENT).view(np.float32), out=top)
        np.matmul(a_step.swapaxes(1, 2), b_step, out=terms)
        rows /= top
        np.trunc(rows, out=rows)
        units = ones @ rows if narrow else rows.sum(0, dtype=dtype)
        units += np.trunc(total / top * units_in_top)
        units.view(bits)[...] &= keep
        total = (units / units_in_top * top).astype(np.float32, copy=False)
    return total.reshape(acc.shape) + 0.0  # a zero is +0
