"""Decide which of a file's tensors to read, and check their sizes before they are allocated."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from ...reference.numerics.arrays import Array

_CHUNK = 1 << 24
UNREAD: Any = object()


class ByteLimit:
    """Counts the bytes of one file's tensors, and refuses the file once they pass `max_bytes`.

    A tensor whose name is not `wanted` is left in the file, and its entry is `UNREAD`.
    """

    def __init__(self, max_bytes: int, wanted: Callable[[str], bool] | None = None) -> None:
        if not isinstance(max_bytes, int | np.integer) or max_bytes < 0:
            raise ValueError(f"max_bytes must be an integer, 0 or more, got {max_bytes!r}")
        self._most: int = max_bytes
        self._taken: int = 0
        self.wanted = wanted

    def skips(self, name: str) -> bool:
        return self.wanted is not None and not self.wanted(name)

    def take(self, size: int) -> None:
        self._taken += size
        self.check(self._taken)

    def check(self, size: int) -> None:
        if size > self._most:
            raise ValueError(
                f"its tensors claim {size:,} bytes or more, over the limit of "
                f"{self._most:,}. If that is right, raise max_bytes (--max-bytes)"
            )


def as_shape(shape: Any, name: str) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError(f"the header gives {name!r} the shape {shape!r:.80}, which is not valid")
    return tuple(shape)


def checked_size(name: str, shape: tuple[int, ...], dtype: np.dtype[Any], held: int) -> int:
    """The bytes that a tensor takes. It is an error if that is more than the `held` bytes."""
    size = math.prod(shape) * dtype.itemsize
    if size > held:
        raise ValueError(
            f"truncated: the header claims {size:,} bytes for {name!r} of shape {shape}, "
            f"and the file holds {max(held, 0):,}"
        )
    return size


def read_array(file: IO[bytes], name: str, count: int, dtype: np.dtype[Any]) -> Array:
    """Read `count` elements from the file's position, into the machine's byte order."""
    assert isinstance(file, io.BufferedIOBase)
    raw = np.empty(count * dtype.itemsize, np.uint8)
    for start in range(0, raw.size, _CHUNK):
        part = raw[start : start + _CHUNK]
        if file.readinto(part.data) != part.size:
            raise ValueError(f"truncated: the data of {name!r} ends before its {raw.size:,} bytes")
    array = raw.view(dtype)
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))
