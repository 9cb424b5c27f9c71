"""The two kernels. Each computes a tile in float32, and hands it to `quantize`'s own cast."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..matmul.epilogue import gelu
from ..quantization.one_pass import cast_tile
from ..quantization.tile import Tile, own_tile

_LOG2_E = tl.constexpr(1.4426950408889634)
_LINE = tl.constexpr(64)  # 16-bit elements in a cache line
_AHEAD = tl.constexpr(1 << 22)  # how many elements ahead the norm prefetches


@triton.jit
def norm_kernel(
    x: tl.tensor, strides: tl.tuple, shape: tl.tuple, out: tl.tensor, descales: tl.tensor,
    bounds: tl.tuple, weight: tl.tensor, weight_stride: tl.tensor, eps: tl.tensor,
    residual: tl.tensor, residual_strides: tl.tuple, total: tl.tensor, RULE: tl.constexpr,
    HIGH: tl.constexpr, WIDE: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile spans whole rows. `total` gets x plus the residual, which is normalised unrounded."""
    tile = own_tile(x, shape, strides, DOWN * HIGH, ACROSS * WIDE)
    weights = tl.load(weight + tile.columns * weight_stride, tile.columns < shape[2], 0.0)
    values = tl.load(tile.pointers, tile.mask, 0.0).to(tl.float32)
    if residual is not None:
        added = own_tile(residual, shape, residual_strides, DOWN * HIGH, ACROSS * WIDE)
        values += tl.load(added.pointers, tile.mask, 0.0).to(tl.float32)
        _store(total, tile, shape, values)
    elif tl.target_info.is_cuda():
        _prefetch(x, shape, strides, tile.row * DOWN * HIGH, DOWN * HIGH, ACROSS * WIDE)
    squares, values = values * values, values * weights.to(tl.float32)[None, :]
    factor = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / shape[2] + eps)
    if HIGH > 1:  # with no eps, the rows past the end would put NaN into their block's amax
        factor = tl.where(tile.rows[:, None] < shape[1], factor, 0.0)
    values *= factor
    _finish(tile, shape, values, out, descales, bounds, RULE, HIGH, WIDE, DOWN, ACROSS)


@triton.jit
def _prefetch(
    x: tl.tensor, shape: tl.tuple, strides: tl.tuple, first_row: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Bring a later program's rows into L2. Between its two reductions and its store, a program
    spends too little of its time loading to keep the memory busy."""
    at = tl.arange(0, (ROWS * COLUMNS + _LINE - 1) // _LINE) * _LINE
    rows = tl.minimum(first_row + (_AHEAD + at) // COLUMNS, shape[1] - 1)
    columns = tl.minimum(at % COLUMNS, shape[2] - 1).to(tl.int64)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [x + rows * strides[1] + columns * strides[2]],
        tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def swiglu_kernel(
    x: tl.tensor, strides: tl.tuple, shape: tl.tuple, out: tl.tensor, descales: tl.tensor,
    bounds: tl.tuple, FUNCTION: tl.constexpr, limit: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    INTERLEAVED: tl.constexpr, RULE: tl.constexpr,
    HIGH: tl.constexpr, WIDE: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    """`shape` is the output's. `limit` is None for no clamp."""
    ROWS: tl.constexpr = DOWN * HIGH
    COLUMNS: tl.constexpr = ACROSS * WIDE
    tile = own_tile(x, shape, strides, ROWS, COLUMNS)
    if INTERLEAVED:  # one wide load, as two that skip every other value would not be vectorised
        both = own_tile(x, (shape[0], shape[1], 2 * shape[2]), strides, ROWS, 2 * COLUMNS)
        gate, up = tl.load(both.pointers, both.mask, 0.0).reshape(ROWS, COLUMNS, 2).split()
    else:
        gate = tl.load(tile.pointers, tile.mask, 0.0)
        up = tl.load(tile.pointers + tl.cast(shape[2], tl.int64) * strides[2], tile.mask, 0.0)
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if limit is not None:
        gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    if FUNCTION == "silu":  # this division gives 0 for a sigmoid or a gate under 2^-126
        gate = libdevice.fast_dividef(gate, 1 + tl.exp2(gate * (alpha * -_LOG2_E)))
    else:
        gate = gelu(gate, FUNCTION == "gelu")
    _finish(tile, shape, gate * (up + beta), out, descales, bounds, RULE, HIGH, WIDE, DOWN, ACROSS)


@triton.jit
def _finish(
    tile: Tile, shape: tl.tuple, values: tl.tensor, out: tl.tensor, descales: tl.tensor,
    bounds: tl.tuple, RULE: tl.constexpr,
    HIGH: tl.constexpr, WIDE: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    """With no `descales`, the values are stored as they are, for a cast that needs two passes."""
    if descales is None:
        _store(out, tile, shape, values)
    else:
        cast_tile(
            tile, shape, values, (out, None), descales, bounds, RULE, HIGH, WIDE, DOWN, ACROSS
        )


@triton.jit
def _store(target: tl.tensor, tile: Tile, shape: tl.tuple, values: tl.tensor) -> None:
    tl.store(target + (tile.rows[:, None] * shape[2] + tile.columns[None, :]), values, tile.mask)
