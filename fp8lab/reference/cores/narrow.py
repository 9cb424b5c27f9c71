"""A faster `steps.aligned`, for operands whose products stay well within float32's range."""

from __future__ import annotations

import math

import numpy as np

from ..numerics.arrays import Array
from ..numerics.formats import Format
from .models import TensorCore

_TILE = (64, 128)  # outputs at a time
_PRODUCTS_AT_ONCE = 16  # for each output, so that they stay in the cache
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
    if model.sum_bits <= model.fraction_bits and not out.view(np.int32).any():
        # The zeros that pad a tile then change nothing.
        (rows, a_depth), (columns, b_depth) = _unpadded(a), _unpadded(b)
        depth = min(a_depth, b_depth)
        out, a, b = out[:rows, :columns], a[:rows, :depth], b[:columns, :depth]
    wide = any(format.min_exponent < -7 or format.max_exponent > 8 for format in formats)
    for at in range(0, a.shape[1], model.products * _STEPS_AT_ONCE):
        part = slice(at, at + model.products * _STEPS_AT_ONCE)
        left, right = _by_step(a[:, part], model), _by_step(b[:, part], model)
        a_weights = _weights(left[:, :, 0], formats[0], wide)
        b_weights = _weights(right[:, :, 0], formats[1], wide)
        left *= 2.0**model.fraction_bits
        for row in range(0, len(a), _TILE[0]):
            for column in range(0, len(b), _TILE[1]):
                m, n = slice(row, row + _TILE[0]), slice(column, column + _TILE[1])
                tops = _top_powers(a_weights[..., m], b_weights[..., n])
                out[m, n] = _steps(left[..., m], right[..., n], tops, out[m, n], model)


def _unpadded(x: Array) -> tuple[int, int]:
    """The shape of `x` without the rows and columns of zeros at its ends."""
    if x[-1, -1]:
        return x.shape[0], x.shape[1]
    rows, columns = (int(np.flatnonzero(x.any(axis)).max(initial=-1)) + 1 for axis in (1, 0))
    return rows, columns


# Each value gets the weight 2 ** (_SPREAD * exponent). A matmul of the weights then shows the
# largest exponent among a step's products, as there are fewer than 2 ** _SPREAD of them.
_SPREAD = 8
_EXPONENT = 0xFF << 23  # the mask of a float32's exponent


def _by_step(x: Array, model: TensorCore) -> Array:
    """The values as (step, product, 2, row). BLAS is the fastest way to outer products, but numpy
    uses it only from two terms on, so each value has a zero beside it."""
    values = np.zeros((-(-x.shape[1] // model.products) * model.products, 2, len(x)), np.float32)
    values[: x.shape[1], 0] = x.T
    return values.reshape(-1, model.products, 2, len(x))


def _weights(x: Array, format: Format, wide: bool) -> Array:
    """In float64 if `wide`. For exponents from -7 to 8, float32 holds them over 2 ** 4."""
    fields = np.maximum(x.view(np.int32) & _EXPONENT, 127 + format.min_exponent << 23)
    if wide:  # float64's exponent lies 3 bits lower in its upper word: a factor of _SPREAD
        fields += 1023 - _SPREAD * 127 << 20
    else:
        fields -= 127 << 23
        fields *= _SPREAD
        fields += 127 - 4 << 23
    fields *= x != 0
    return (fields.astype(np.int64) << 32).view(np.float64) if wide else fields.view(np.float32)


def _top_powers(a_weights: Array, b_weights: Array) -> Array:
    """2 to the largest exponent among each step's products, in float32."""
    total = a_weights.transpose(0, 2, 1) @ b_weights
    if total.dtype == np.float64:
        fields = (total.view(np.int64) >> 32).astype(np.int32)
        fields -= 1023 - _SPREAD * 127 << 20
    else:
        fields = total.view(np.int32) >> 3
        fields += _SPREAD * 127 - (127 - 8) << 20
        fields *= total != 0
    fields &= -1 << 23
    return np.maximum(fields, 1 << 23, out=fields).view(np.float32)


def _steps(a: Array, b: Array, tops: Array, acc: Array, model: TensorCore) -> Array:
    """Add each step's products to `acc`. Terms are counted in units of the last bit that is kept,
    as `a` is scaled for that, and every operation on them is exact."""
    narrow = model.fraction_bits <= 15  # then float32 holds the sum too
    dtype, bits = (np.float32, np.int32) if narrow else (np.float64, np.int64)
    keep, units_in_top = -1 << (np.finfo(dtype).nmant - model.sum_bits), 2.0**model.fraction_bits
    terms = np.empty((math.gcd(model.products, _PRODUCTS_AT_ONCE), *acc.shape), np.float32)
    rows, ones = terms.reshape(len(terms), -1), np.ones(len(terms), np.float32)
    total = acc.astype(np.float32).ravel()
    for a_step, b_step, top in zip(a, b, tops.reshape(len(tops), -1), strict=True):
        np.maximum(top, (total.view(np.int32) & _EXPONENT).view(np.float32), out=top)
        per_top = 1 / top
        units = np.trunc(total * per_top * units_in_top, dtype=dtype)
        for at in range(0, model.products, len(terms)):
            part = slice(at, at + len(terms))
            np.matmul(a_step[part].swapaxes(1, 2), b_step[part], out=terms)
            rows *= per_top
            np.trunc(rows, out=rows)
            units += ones @ rows if narrow else rows.sum(0, dtype=dtype)
        as_bits: Array = units.view(bits)
        as_bits &= keep
        total = (units / units_in_top * top).astype(np.float32, copy=False)
    return total.reshape(acc.shape) + 0.0  # a zero is +0
