"""NVIDIA's libdevice, by the symbols that Triton calls.

The functions are computed in float64, where the GPU's may be a few units off in the last place.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import torch

from ..reference.numerics.arrays import Array
from . import arithmetic
from .arithmetic import from_libm
from .values import flushed, saturated

Function = Callable[..., Array]

_TYPES = {
    "int": "i4", "uint": "u4", "ll": "i8", "longlong": "i8", "ull": "u8",
    "float": "f4", "double": "f8",
}  # fmt: skip
_STEPS = re.compile(r"__nv_(floor|ceil|trunc|(?:ll)?r(?:int|ound)|nearbyint|i?logb)f?")


def _from_torch(name: str) -> Function:
    return lambda x: getattr(torch.special, name)(torch.from_numpy(np.array(x, np.float64))).numpy()


def _norm(*xs: Array) -> Array:
    return reduce(np.hypot, xs)


def _round(x: Array) -> Array:
    """Ties go away from zero."""
    return np.where(np.abs(x - np.trunc(x)) == 0.5, x + np.copysign(0.5, x), np.rint(x))


def _sinpi(x: Array) -> Array:
    whole = np.rint(x)
    return np.where(x == whole, x * 0, np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2)))


def _logb(x: Array) -> Array:
    return np.where(np.isfinite(x), np.where(x == 0, -np.inf, np.frexp(x)[1] - 1), np.abs(x))


def _nextafter(x: Array, y: Array) -> Array:
    x, y = flushed(x), flushed(y)
    result = np.nextafter(x, y)
    return np.where((x == 0) & (flushed(result) != result), np.sign(y) * 2.0**-126, result)


def _cbrt(x: Array) -> Array:
    return np.where(flushed(x) == x, np.cbrt(x, dtype=np.float64), np.nan)


def _pow(x: Array, y: Array) -> Array:
    """A subnormal base is read as if it had a leading one. Only the least was recorded."""
    wide = x.astype(np.float64)
    return np.where(flushed(x) == x, wide, wide / 2 + np.sign(wide) * 2.0**-127) ** y


def _rounded(operation: str, mode: str, *xs: Array) -> Array:
    """A quotient is flushed before it is rounded, and other results after."""
    xs = tuple(map(flushed, xs))
    result = flushed(arithmetic.rounded(operation, mode, *xs))
    if operation == "div" and result.dtype == np.float32:
        result = result * ~(np.abs(np.divide(*xs, dtype=np.float64)) < 2.0**-126)
    return result


def _bessel(name: str) -> Function:
    return lambda n, x: np.where(n < 0, np.nan, from_libm(name, "id")(n, x))


def _low_24_bits(x: Array) -> Array:
    return x << 8 >> 8


def _bits(x: Array) -> Array:
    """Along a new last axis, lowest first."""
    return (x[..., None] >> np.arange(8 * x.itemsize, dtype=x.dtype) & 1).astype(np.uint64)


def _lowest_bit(bits: Array) -> Array:
    return np.where(bits.any(-1), bits.argmax(-1), bits.shape[-1])


erf = _from_torch("erf")
# These take float64. Each has a twin for float32, whose name ends in f.
_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in (
        "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh",
        "acosh", "atanh", "exp", "expm1", "log", "log2", "log10", "log1p", "hypot",
        "fmod", "copysign", "ldexp", "rint", "trunc", "isnan", "isinf", "signbit",
    )},
    **{name: _from_torch(name) for name in ("erf", "erfc", "erfcx", "erfinv")},
    **{name: from_libm(name) for name in ("j0", "j1", "y0", "y1", "tgamma", "lgamma")},
    "jn": _bessel("jn"), "yn": _bessel("yn"),
    "cyl_bessel_i0": lambda x: np.where(np.isinf(x), np.inf, _from_torch("i0")(x)),
    "cyl_bessel_i1": lambda x: np.where(np.isinf(x), x, _from_torch("i1")(x)),
    "normcdf": lambda x: _from_torch("erfc")(-x / 2**0.5) / 2,
    "normcdfinv": _from_torch("ndtri"),
    "erfcinv": lambda x: 0 - _from_torch("ndtri")(x / 2) / 2**0.5,
    "sinpi": _sinpi, "cospi": lambda x: _sinpi(0.5 - np.abs(x) % 2) + 0,
    "exp10": lambda x: 10**x, "powi": np.pow, "scalbn": np.ldexp,
    "norm3d": _norm, "norm4d": _norm,
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *xs: 1 / _norm(*xs)),
    "remainder": from_libm("remainder", "dd"),
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "nearbyint": np.rint, "round": _round,
    "llrint": lambda x: saturated(np.rint(x), np.dtype("i8")),
    "llround": lambda x: saturated(_round(x), np.dtype("i8")),
    "finite": np.isfinite, "isfinite": np.isfinite,
}  # fmt: skip
# Triton builds libdevice to flush subnormals. For these, that changes more than the last bits.
_FLUSHING = ("atan2", "erfcinv", "normcdfinv", "fmod", "remainder")
# These take their operands as they are. For float32, most flush subnormals.
_AS_GIVEN: dict[str, Function] = {
    "floor": arithmetic.floor, "ceil": arithmetic.ceil, "exp2": arithmetic.exp2,
    "sqrt": arithmetic.sqrt, "rsqrt": arithmetic.rsqrt,
    "fabs": lambda x: np.abs(flushed(x)), "nextafter": _nextafter,
    "pow": _pow, "cbrt": _cbrt, "rcbrt": lambda x: 1 / _cbrt(x),
    "logb": lambda x: np.where((flushed(x) == 0) & (x != 0), -150, _logb(x)),
    "ilogb": lambda x: saturated(np.fmax(_logb(flushed(x)), -np.inf), np.dtype("i4")),
    "saturate": lambda x: np.where(flushed(x) > 0, np.minimum(x, 1), 0),
    "fast_exp": lambda x: arithmetic.exp2(x * arithmetic.LOG2_E),
    "fast_exp10": lambda x: arithmetic.exp2(x * np.float32(np.log2(10))),
    "fast_pow": lambda x, y: arithmetic.exp2(y * np.log2(flushed(x))),
    "fast_fdivide": lambda x, y: flushed(arithmetic.fast_divide(flushed(x), flushed(y))),
    "abs": np.abs, "llabs": np.abs,
    "popc": lambda x: _bits(x).sum(-1),
    "clz": lambda x: _lowest_bit(_bits(x)[..., ::-1]),
    "ffs": lambda x: (_lowest_bit(_bits(x)) + 1) * (x != 0),
    "brev": lambda x: (_bits(x)[..., ::-1] << np.arange(8 * x.itemsize, dtype=np.uint64)).sum(-1),
    "byte_perm": lambda x, y, selectors: arithmetic.permuted_bytes(x, y, selectors & 0x7777),
    "mulhi": arithmetic.high_product, "mul64hi": arithmetic.high_product,
    "mul24": lambda x, y: _low_24_bits(x) * _low_24_bits(y),
    "sad": lambda x, y, z: np.abs(x.astype(np.int64) - y) + z,
    "hadd": lambda x, y: x.astype(np.int64) + y >> 1,
    "rhadd": lambda x, y: x.astype(np.int64) + y + 1 >> 1,
    "double2hiint": lambda x: x.view(np.int64) >> 32, "double2loint": lambda x: x.view(np.int64),
    "hiloint2double": lambda x, y: (x.astype(np.int64) << 32 | y.view(np.uint32)).view(np.float64),
}  # fmt: skip


@cache
def function_of(symbol: str) -> Function | None:
    """Its result is yet to be cast to the symbol's type."""
    if not symbol.startswith("__nv_"):
        return None
    name = symbol.removeprefix("__nv_")
    if found := re.fullmatch(r"(\w+)_as_(\w+)", name):
        dtype = _TYPES[found[2]]
        return lambda x: x.view(dtype)
    if found := re.fullmatch(r"([a-z]+)2([a-z]+)_r([nzud])", name):
        return partial(_converted, np.dtype(_TYPES[found[2]]), found[3])
    if found := re.fullmatch(r"[fd]?(fma|add|sub|mul|div|rcp|r?sqrt)f?_r([nzud])|fmaf?", name):
        operation, mode = found[1] or "fma", found[2] or "n"
        if mode != "n" and name.startswith(("d", "fma_")):  # nothing is wider than float64
            return None
        return partial(_rounded, operation, mode)
    # A name may have a u in front for unsigned integers, and ll, f or d behind for its type.
    for stem in (name, name.removeprefix("u"), name.removesuffix("ll"), re.sub("[fd]$", "", name)):
        if stem in _AS_GIVEN:
            return _AS_GIVEN[stem]
        if stem.removeprefix("fast_") in _FLOATS:
            flushing = "fast_" in stem or stem in _FLUSHING
            return partial(_in_float64, _FLOATS[stem.removeprefix("fast_")], flushing)
    return None


def step_of(symbol: str) -> str | None:
    """What to call the function, if its result jumps."""
    if "_as_" in symbol:
        return "work on the bits of floats"
    if re.search(r"(float|double)2u?(int|ll)", symbol):
        return "a cast to integers"
    return found[1] if (found := _STEPS.fullmatch(symbol)) else None


def _in_float64(function: Function, flushing: bool, *operands: Any) -> Array:
    operands = tuple(map(flushed, operands)) if flushing else operands
    return function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in operands))


def _converted(target: np.dtype[Any], mode: str, x: Array) -> Array:
    if target.kind != "f":
        return saturated(arithmetic.TO_WHOLE[mode](flushed(x)), target)
    return flushed(arithmetic.directed(x.astype(np.longdouble), x.astype(target), mode))
