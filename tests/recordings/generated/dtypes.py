"""Triton's dtypes as numpy's, and awkward values of each."""

import ml_dtypes
import numpy as np

SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = tuple(f"u{name}" for name in SIGNED)
INTEGERS = SIGNED + UNSIGNED
WIDE_FLOATS = ("float32", "float64")
FLOATS = ("float16", "bfloat16", *WIDE_FLOATS)
FP8 = ("float8e4nv", "float8e5")
NUMBERS = INTEGERS + FLOATS
EVERY = ("int1", *NUMBERS, *FP8)
_RENAMED = {
    "int1": bool,
    "bfloat16": ml_dtypes.bfloat16,
    "float8e4nv": ml_dtypes.float8_e4m3fn,
    "float8e5": ml_dtypes.float8_e5m2,
}
NUMPY = {name: np.dtype(_RENAMED.get(name, name)) for name in EVERY}


def is_float(dtype):
    return "float" in dtype


def bits_of(x):
    return x.view(f"u{x.itemsize}").astype(np.uint64)


def from_bits(bits, dtype):
    return bits.astype(f"u{NUMPY[dtype].itemsize}").view(NUMPY[dtype])


@np.errstate(all="ignore")
def draw(rng, dtype, count, data):
    """ "whole" is small integers, which add up alike in any order. "tame" is ordinary values.
    "awkward" is a third each of those, of random bits, and of the dtype's edges. "edges" has
    every one of the edges equally often, in a random order."""
    numpy = NUMPY[dtype]
    if dtype == "int1":
        return rng.rand(count) < 0.5
    if data == "whole":
        return rng.randint(0 if dtype in UNSIGNED else -3, 4, count).astype(numpy)
    tame = rng.standard_normal(count) * (3 if is_float(dtype) else 20)
    tame = (np.abs(tame) if dtype in UNSIGNED else tame).astype(numpy)
    if data == "tame":
        return tame
    if is_float(dtype):
        info = ml_dtypes.finfo(numpy)
        edges = [0, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan, 0.5, 1, 1.5, 2.5]
        edges = np.array([*edges, 1 + float(info.eps), 127.5, 256, 464, 65520, 2.0**31], float)
        edges = np.concatenate([edges, -edges]).astype(numpy)
    else:
        info = np.iinfo(numpy)
        edges = [0, 1, -1, 2, info.min, info.min + 1, info.max, info.max - 1, info.bits, 257]
        edges = [*edges, 2**24 + 1, 2**24 + 2**16 + 1, 2**60 + 2**52 + 1]  # ties, and just past
        edges = np.array([x % 2**64 for x in edges], np.uint64).astype(numpy)
    if data == "edges":
        return rng.permutation(np.resize(edges, count))
    anything = from_bits(np.frombuffer(rng.bytes(8 * count), np.uint64), dtype)
    kinds = np.stack([tame, anything, edges[rng.randint(len(edges), size=count)]])
    return kinds[rng.randint(3, size=count), np.arange(count)]
