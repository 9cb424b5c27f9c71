"""Read a `Quantized` operand's codes and descales, rightly or not."""

import numpy as np

from .numerics import DTYPES, F32, ceil_to


def _by_axis(block, shape):
    """Pairs of a block's size, -1 for all, and the tensor's."""
    block = (-1,) * len(shape) if block is None else tuple(map(int, np.atleast_1d(block)))
    return zip((1,) * (len(shape) - len(block)) + block, shape, strict=True)


def block_sizes(block, shape):
    """The extent of a block on every axis."""
    return tuple(max(n, 1) if size == -1 else size for size, n in _by_axis(block, shape))


def grid_shape(block, shape):
    return tuple(1 if size == -1 else -(-n // size) for size, n in _by_axis(block, shape))


def spread(grid, block, shape):
    """One value for each block as one for each element."""
    sizes = block_sizes(block, shape)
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
    *outer, rows, columns = blocks = grid_shape(x.block, shape)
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
    return spread(grid, x.block, shape)


def dequantized(x):
    return values(x).astype(np.float64) * descales(x)
