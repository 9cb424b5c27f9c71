"""Casts, addressing mistakes and races that the implementations share."""

import itertools

import ml_dtypes
import numpy as np

F32 = np.float32
DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2": ml_dtypes.float8_e5m2,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "fp32": np.float32,
}
LARGEST = {name: F32(ml_dtypes.finfo(dtype).max) for name, dtype in DTYPES.items()}

_calls = itertools.count()


def cast(x, format="e4m3"):
    """`x` in the format's dtype: to nearest even, and saturating."""
    return np.clip(x, -LARGEST[format], LARGEST[format]).astype(F32).astype(DTYPES[format])


def rounded(x, format="e4m3"):
    return cast(x, format).astype(F32)


def truncated(x, format="e4m3"):
    """The format's values, cut toward zero."""
    step = spacing(x, format)
    return rounded(np.trunc(x / step) * step, format)


def spacing(x, format):
    """The distance between the format's two values around `x`."""
    info = ml_dtypes.finfo(DTYPES[format])
    return np.ldexp(F32(1), np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant)


def amax(x, axis=None):
    return np.abs(x).max(axis=axis, initial=0, keepdims=axis is not None)


def amax_scales(top, format="e4m3"):
    """The float32 scale and descale that take `top` to the format's maximum; 1 for zeros."""
    largest = LARGEST[format]
    top = np.where(top == 0, largest, np.maximum(top, largest * F32(2.0**-126))).astype(F32)
    return largest / top, top / largest


def scaled_by(x, scale, descale, arithmetic, spread=lambda scales: scales):
    """`x` before its rounding, and the descale to store, in the arithmetic of a public project."""
    if arithmetic == "x / d":
        return x / spread(descale), descale
    if arithmetic == "x * (1 / d)":
        return x * spread(1 / descale), descale
    return x * spread(scale), 1 / scale if arithmetic == "d = 1 / s" else descale


def cast_by_amax(x, format="e4m3"):
    """The FP8 values of `x` in float32, and their one descale."""
    scale, descale = amax_scales(amax(x), format)
    return rounded(x * scale, format), descale


def misread(values, written, read):
    """What comes of storing `values` in one FP8 format and loading the bytes as another."""
    return cast(values, written).view(DTYPES[read]).astype(F32)


def as_if_contiguous(x):
    """What a reader that ignores the strides of `x` finds, kept inside the buffer under `x`."""
    base = x.base
    if x.flags.c_contiguous or not isinstance(base, np.ndarray) or base.dtype != x.dtype:
        return x
    start = (x.ctypes.data - base.ctypes.data) // x.itemsize
    return base.ravel("K").take(start + np.arange(x.size), mode="wrap").reshape(x.shape)


def ceil_to(size, multiple):
    return -(-size // multiple) * multiple


def tiles(length, size):
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def race_generator():
    """A generator that differs from call to call."""
    return np.random.default_rng(next(_calls))


def restart_races(seed):
    """Make the races that follow reproducible."""
    global _calls
    _calls = itertools.count(seed << 20)
