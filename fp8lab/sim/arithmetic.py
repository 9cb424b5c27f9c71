"""The GPU's float arithmetic, where numpy's differs. Arrays in, arrays out."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ..reference.numerics.arrays import Array
from .values import compact, flushed

LOG2_E = np.float32(1.4426950408889634)


@cache
def from_libm(name: str, arguments: str = "d") -> Callable[..., Array]:
    """A function of C's math library that numpy lacks. `arguments` has a d or an i for each."""
    function = getattr(ctypes.CDLL("libm.so.6"), name)
    function.restype = ctypes.c_double
    function.argtypes = [{"d": ctypes.c_double, "i": ctypes.c_int}[x] for x in arguments]
    return np.vectorize(lambda *args: function(*args), otypes=[np.float64])


def fma(x: Array, y: Array, z: Array, for_float32: bool = False) -> Array:
    """`x * y + z` in float64, such that a cast to a narrower format is as good as rounding once.
    With `for_float32`, that holds only for rounding to the nearest float32, and is faster."""
    if x.dtype == np.float64:
        return from_libm("fma", "ddd")(x, y, z)
    product = x.astype(np.float64) * compact(y).astype(np.float64)  # exact
    total = product + compact(z).astype(np.float64)
    if for_float32 and (total.view(np.int64) << 35).min() > -1 << 63:  # no ties
        return total
    back = total - product
    lost = (product - (total - back)) + (z - back)
    even = np.isfinite(total) & (lost != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(even, np.nextafter(total, np.copysign(np.inf, lost)), total)  # round to odd


def exp2(x: Array) -> Array:
    """`ex2.approx.ftz` for float32, though correctly rounded."""
    if x.dtype != np.float32:
        return np.exp2(x)
    low = x < -126
    if not low.any():
        return np.exp2(x, dtype=np.float64).astype(np.float32)
    return np.exp2(np.where(low, 0, x), dtype=np.float64).astype(np.float32) * ~low  # faster so


def exp(x: Array) -> Array:
    """For float32, Triton rounds `x * log2(e)` and takes `ex2.approx` of it."""
    return np.exp2(x * LOG2_E, dtype=np.float64) if x.dtype == np.float32 else np.exp(x)


def remainder(x: Array, y: Array) -> Array:
    """`x % y` goes by the rounded quotient, so it is not C's `fmod` where that is large."""
    return np.where(np.isinf(y), x, fma(-np.trunc(x / y), y, x))


def _with_signed_zeros(ufunc: Any, sign_bits: Any) -> Callable[[Array, Array], Array]:
    def extreme(x: Array, y: Array) -> Array:
        result: Array = ufunc(x, y)
        if result.dtype.kind != "f" or not (result == 0).any():
            return result
        bits = f"u{result.itemsize}"
        return np.where(x == y, sign_bits(x.view(bits), y.view(bits)).view(result.dtype), result)

    return extreme


# The GPU takes -0 for less than +0. The first two ignore a NaN, and the others keep it.
fmax, fmin = _with_signed_zeros(np.fmax, np.bitwise_and), _with_signed_zeros(np.fmin, np.bitwise_or)
maximum = _with_signed_zeros(np.maximum, np.bitwise_and)
minimum = _with_signed_zeros(np.minimum, np.bitwise_or)


def floor(x: Array) -> Array:
    return np.floor(flushed(x))


def ceil(x: Array) -> Array:
    return np.ceil(flushed(x))


def sqrt(x: Array) -> Array:
    return np.sqrt(flushed(x))


def rsqrt(x: Array) -> Array:
    return 1 / np.sqrt(flushed(x), dtype=np.float64)


def high_product(x: Array, y: Array) -> Array:
    """The upper half of the integers' full product."""
    wide = object if x.itemsize == 8 else f"{x.dtype.kind}8"
    return (x.astype(wide) * y.astype(wide) >> 8 * x.itemsize).astype(x.dtype)


def directed(exact: Array, nearest: Array, mode: str) -> Array:
    """`exact` rounded to the dtype of `nearest`: to "n"earest, toward "z"ero, "u"p or "d"own."""
    if mode == "n":
        return nearest
    up = exact < 0 if mode == "z" else np.full(exact.shape, mode == "u")
    wrong_side = np.where(up, nearest < exact, nearest > exact)
    toward = np.where(up, np.inf, -np.inf).astype(nearest.dtype)
    return np.where(wrong_side, np.nextafter(nearest, toward), nearest)


TO_WHOLE: dict[str, Any] = {"n": np.rint, "z": np.trunc, "u": np.ceil, "d": np.floor}
# The operations that IEEE 754 rounds correctly. From float32 they give float64 that is close
# enough to round again, in any direction.
EXACT: dict[str, Callable[..., Array]] = {
    "add": lambda x, y: x + y if x.dtype == np.float64 else fma(x, np.ones_like(x), y),
    "sub": lambda x, y: EXACT["add"](x, -y),
    "mul": lambda x, y: np.multiply(x, y, dtype=np.float64),
    "div": lambda x, y: np.divide(x, y, dtype=np.float64),
    "rcp": lambda x: np.reciprocal(x, dtype=np.float64),
    "sqrt": lambda x: np.sqrt(x, dtype=np.float64),
    "rsqrt": lambda x: 1 / np.sqrt(x, dtype=np.float64),
    "fma": fma,
}


def rounded(name: str, mode: str, *operands: Array) -> Array:
    """An operation of `EXACT`, in its operands' dtype. float64 can only be rounded to nearest."""
    if mode == "d" and name in ("add", "sub", "fma"):  # so that an exact zero gets its sign
        signs = (-1, 1, -1) if name == "fma" else (-1, -1)
        return -rounded(name, "u", *(sign * x for sign, x in zip(signs, operands, strict=True)))
    exact = EXACT[name](*operands)
    return directed(exact, exact.astype(operands[0].dtype), mode)


def fast_divide(x: Array, y: Array) -> Array:
    """`div.approx` multiplies by a reciprocal, which is zero for a divisor over 2^126."""
    return np.where(np.abs(y) > 2.0**126, x * np.copysign(0, y), x / y)


def permuted_bytes(low: Array, high: Array, selectors: Array) -> Array:
    """`prmt`. Each selector's low 3 bits pick a byte, and the next asks for its sign instead."""
    low, high, selectors = (x.astype(np.uint32).astype(np.uint64) for x in (low, high, selectors))
    both, result = high << 32 | low, np.zeros((), np.uint64)
    for at in range(4):
        selector = selectors >> 4 * at
        byte = both >> 8 * (selector & 7) & 0xFF
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * at
    return result.astype(np.uint32)
