"""Evaluate a case's oracle, with numpy, ml_dtypes and mpmath."""

from fractions import Fraction
from functools import reduce

import ml_dtypes
import mpmath
import numpy as np

from .dtypes import is_float
from .running import operands


def _larger(x, y):
    """It ignores a NaN, and takes -0 for less than +0."""
    return np.where((y != y) | (x > y) | ((x == y) & np.signbit(np.array(y, float))), x, y)


def _quotient(x, y):
    return abs(x) // abs(y) * np.where((x < 0) == (y < 0), 1, -1)


@np.vectorize(otypes=[object])
def _fused(x, y, z):
    if not np.isfinite([x, y, z]).all():
        return z if np.isfinite([x, y]).all() else x * y + z
    return Fraction(x) * Fraction(y) + Fraction(z) or x * y + z


@np.vectorize(otypes=[float], excluded=[0])
def _precise(name, *args):
    result = getattr(mpmath, name)(*args)
    return np.nan if isinstance(result, mpmath.mpc) else float(result)


def _nearest(x, dtype):
    """A float, an integer or a fraction, rounded once."""
    info = ml_dtypes.finfo(dtype)
    if x == 0 or x != x or abs(x) == np.inf:
        return float(x)
    x = Fraction(x)
    exponent = abs(x.numerator).bit_length() - x.denominator.bit_length()
    step = Fraction(2) ** (
        max(exponent - (abs(x) < Fraction(2) ** exponent), info.minexp) - info.nmant
    )
    size = round(abs(x) / step) * step
    return (np.inf if size > float(info.max) else float(size)) * (-1 if x < 0 else 1)


@np.errstate(all="ignore")
def expected(case, dtype):
    """The oracle's result, flat and in numpy's `dtype`."""

    def converted(x):  # a cast to FP8 saturates
        if dtype.itemsize == 1 and is_float(dtype.name):
            return x.clip(-float(ml_dtypes.finfo(dtype).max), float(ml_dtypes.finfo(dtype).max))
        return x != 0 if dtype.kind == "b" else x

    def flushed(x):  # float32's subnormals
        return x * (abs(x) >= 2.0**-126) if dtype == np.float32 else x

    wide = [
        x.astype(float) if is_float(x.dtype.name) else x.astype(object) + 0 for x in operands(case)
    ]
    names = dict(zip("xyz", wide, strict=True), i=np.arange(wide[0].size).reshape(case.shape))
    names |= {"larger": _larger, "quotient": _quotient, "fused": _fused, "precise": _precise}
    names |= {"converted": converted, "flushed": flushed, "np": np, "reduce": reduce}
    values = np.ravel(np.array(eval(case.oracle, names), object)).tolist()
    if is_float(dtype.name):
        return np.array([_nearest(x, dtype) for x in values]).astype(dtype)
    wrapped = np.array([int(x) % 2**64 for x in values], np.uint64)
    return (wrapped & 1 if dtype.kind == "b" else wrapped).astype(dtype)
