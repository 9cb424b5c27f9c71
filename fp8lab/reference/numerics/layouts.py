"""How scales and 4-bit codes lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import Array, on_host
from .casts import as_codes
from .formats import E2M1

SWIZZLE = "128x4"


def swizzled_shape(shape: Sequence[int], name: str = "shape") -> tuple[int, ...]:
    if len(shape) < 2:
        raise ValueError(f"{name} must have rows and columns to be swizzled, got {tuple(shape)}")
    return (*shape[:-2], -(-shape[-2] // 128) * -(-shape[-1] // 4) * 512)


def swizzle_scales(scales: Any) -> Array:
    """(..., rows, columns) to (..., length), in the 128x4 order that cuBLAS and cuDNN read.

    The matrix is padded with zeros to tiles of 128 by 4, which follow in row-major order. In a
    tile, element (r, c) lies at `16 * (r % 32) + 4 * (r // 32) + c`.
    """
    array = on_host(scales)
    shape = swizzled_shape(array.shape, "scales")
    rows, columns = array.shape[-2:]
    padded = np.zeros((*shape[:-1], rows + -rows % 128, columns + -columns % 4), array.dtype)
    padded[..., :rows, :columns] = array
    tiles = padded.reshape(*shape[:-1], -(-rows // 128), 4, 32, -(-columns // 4), 4)
    return tiles.swapaxes(-4, -2).reshape(shape)


def unswizzle_scales(swizzled: Any, shape: Sequence[int]) -> Array:
    """The inverse of `swizzle_scales`, for scales of this `shape`."""
    array, wanted = on_host(swizzled), swizzled_shape(shape)
    if array.shape != wanted:
        raise ValueError(f"swizzled must have shape {wanted} for {tuple(shape)}, got {array.shape}")
    *batch, rows, columns = shape
    down, across = -(-rows // 128), -(-columns // 4)
    tiles = array.reshape(*batch, down, across, 32, 4, 4).swapaxes(-4, -2)
    return tiles.reshape(*batch, down * 128, across * 4)[..., :rows, :columns]


def pack_fp4(codes: Any) -> Array:
    """Two e2m1 codes to a byte along the last axis, the even one in the low half."""
    array = as_codes(codes, E2M1)
    if not array.ndim or array.shape[-1] % 2:
        raise ValueError(f"codes must have a last axis of even length, got shape {array.shape}")
    return array[..., 0::2] | array[..., 1::2] << 4


def unpack_fp4(packed: Any) -> Array:
    """The inverse of `pack_fp4`."""
    array = on_host(packed)
    if array.dtype != np.uint8 or not array.ndim:
        raise TypeError(f"packed must be an array of uint8, got {array.dtype} {array.shape}")
    return np.stack([array & 15, array >> 4], -1).reshape(*array.shape[:-1], 2 * array.shape[-1])
