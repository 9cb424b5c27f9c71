"""Checks on what a file's header claims, made before any of it is allocated."""

from __future__ import annotations

import io
import math
from typing import IO, Any

import numpy as np

from ...reference.numerics.arrays import Array

_CHUNK = 1 << 24


class Allowance:
    """The bytes that one file's tensors may take together."""

    def __init__(self, max_bytes: int) -> None:
        if not isinstance(max_bytes, int | np.integer) or max_bytes < 0:
            raise ValueError(f"max_bytes must be an integer, 0 or more, got {max_bytes!r}")
        self._most: int = max_bytes
        self._taken: int = 0

    def take(self, size: int) -> None:
        self._taken += size
        if self._taken > self._most:
            raise ValueError(
                f"its tensors claim {self._taken:,} bytes or more, over the limit of "
                f"{self._most:,}. If that is right, raise max_bytes (--max-bytes)"
            )

    def fresh(self) -> Allowance:
        return Allowance(self._most)


def as_shape(shape: Any, name: str) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError(f"the header gives {name!r} the shape {shape!r:.80}, which is not one")
    return tuple(shape)


def claimed(name: str, shape: tuple[int, ...], dtype: np.dtype[Any], held: int) -> int:
    """The size of a tensor, if the `held` bytes are enough for it."""
    size = math.prod(shape) * dtype.itemsize
    if size > held:
        raise ValueError(
            f"truncated: the header claims {size:,} bytes for {name!r} of shape {shape}, "
            f"and the file holds {max(held, 0):,}"
        )
    return size


def read_array(file: IO[bytes], name: str, count: int, dtype: np.dtype[Any]) -> Array:
    """`count` elements from where the file stands, in the machine's byte order."""
    assert isinstance(file, io.BufferedIOBase)
    raw = np.empty(count * dtype.itemsize, np.uint8)
    for start in range(0, raw.size, _CHUNK):
        part = raw[start : start + _CHUNK]
        if file.readinto(part.data) != part.size:
            raise ValueError(f"truncated: the data of {name!r} ends before its {raw.size:,} bytes")
    array = raw.view(dtype)
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))
