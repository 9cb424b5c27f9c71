"""Read a `Quantized` operand's codes and descales, rightly or not."""

import numpy as np

from .numerics import DTYPES, F32, ceil_to


def block_sizes(block, shape):
    """The extent of a block on every axis."""
    block = (-1,) * len(shape) if block is None else tuple(np.atleast_1d(block))
    block = (1,) * (len(shape) - len(block)) + block
    return tuple(max(n, 1) if b == -1 else int(b) for b, n in zip(block, shape, strict=True))


def grid_shape(sizes, shape):
    return tuple(-(-n // size) for n, size in zip(shape, sizes, strict=True))


def spread(grid, sizes, shape):
    """One value for each block as one for each element."""
    return grid[np.ix_(*(np.arange(n) // size for n, size in zip(shape, sizes, strict=True)))]


def swizzle_offsets(rows, columns):
    """Where the 128x4 layout keeps each descale of a matrix."""
    r, c = np.ogrid[:rows, :columns]
    tile = r // 128 * -(-columns // 4) + c // 4
    return 512 * tile + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4


def swizzle(grid):
    *outer, rows, columns = grid.shape
    flat = np.zeros((*outer, ceil_to(rows, 128) * ceil_to(columns, 4)), grid.dtype)
    flat[..., swizzle_offsets(rows, columns)] = grid
    return flat


def values(x, format=None):
    """The codes' own values, in float32."""
    return np.asarray(x.codes).view(DTYPES[format or x.format.name]).astype(F32)


def _with_wrong_pitch(grid):
    """Columns packed into a buffer of 0xFF, and unpacked as if they had 128 more rows."""
    *outer, rows, columns = grid.shape
    pitch = ceil_to(rows, 128)
    buffer = np.full((*outer, columns * (pitch + 128)), np.nan, F32)
    r, c = np.ogrid[:rows, :columns]
    buffer[..., c * pitch + r] = grid
    return buffer[..., c * (pitch + 128) + r]


def descales(x, fault=None):
    """A float32 descale for each element."""
    shape = x.codes.shape
    sizes = block_sizes(x.block, shape)
    *outer, rows, columns = blocks = grid_shape(sizes, shape)
    if 0 in shape:
        return np.ones(shape, F32)
    stored = np.asarray(x.descale)
    if x.scale_format:
        bias = 128 if fault == "e8m0_bias_128" else 127
        stored = np.ldexp(F32(1), stored.view(np.uint8).astype(np.int32) - bias)
    flat = stored.astype(F32).reshape(*outer, -1)
    swizzled = bool(x.scale_layout)
    if fault == "linear_scales_read_as_swizzled" and x.scale_format:
        swizzled = True
    if fault == "swizzled_scales_read_as_linear":
        swizzled = False
    linear = np.arange(rows * columns).reshape(rows, columns)
    grid = flat.take(swizzle_offsets(rows, columns) if swizzled else linear, axis=-1, mode="wrap")

    if fault == "scales_transposed":
        grid = grid.swapaxes(-1, -2).reshape(blocks)
    elif fault == "scales_unpacked_with_wrong_pitch":
        grid = _with_wrong_pitch(grid)
    elif fault == "scales_one_block_behind":
        grid = grid[..., np.maximum(np.arange(columns) - 1, 0)]
    return spread(grid, sizes, shape)


def dequantized(x):
    return values(x).astype(np.float64) * descales(x)
