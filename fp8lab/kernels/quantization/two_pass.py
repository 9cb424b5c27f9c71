"""Blocks of any size: gather each amax with atomics, then cast."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from ..launching import launch
from ..scales import magnitude_bits, scales_of
from .nvfp4 import gather_largest, two_level_scales
from .tile import own_tile, store_rounded

_TILE_ELEMENTS = 1 << 12
_USUAL_ROWS = 32


@triton.jit
def _two_pass_kernel(
    x: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    amax: tl.tensor,
    lengths: tl.tuple,
    block: tl.tuple,
    copies: tl.tuple,
    descales: tl.tensor,
    bounds: tl.tuple,
    RULE: tl.constexpr,
    seed: tl.tensor,
    whole: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ONE_BLOCK_DOWN: tl.constexpr,
    ONE_BLOCK_ACROSS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`lengths` and `block` are those of the user's tensor, last axis first. `STEP` is "blocks" to
    gather their amaxes, "whole" to gather NVFP4's largest of those, or "cast"."""
    tile = own_tile(x, shape, strides, ROWS, COLUMNS)
    rows = tile.row * ROWS + tl.arange(0, 1 if ONE_BLOCK_DOWN else ROWS)
    columns, left = tile.columns, tile.column * COLUMNS
    values = tl.load(tile.pointers, tile.mask, 0.0)

    # An element's block is `by_row + by_column`. Rows and columns past the end repeat the last.
    by_column = tl.minimum(columns, shape[2] - 1) // block[0]
    index = tile.batch * shape[1] + tl.minimum(rows, shape[1] - 1)
    by_row = tl.zeros_like(index)
    leading = rows < shape[1]  # the rows that are the first of their blocks
    stride = tl.full((), 1, tl.int64) * tl.cdiv(lengths[0], block[0])
    for axis in tl.static_range(1, len(lengths)):
        by_row += index % lengths[axis] // block[axis] * stride
        leading &= index % lengths[axis] % block[axis] == 0
        index //= lengths[axis]
        stride *= tl.cdiv(lengths[axis], block[axis])
    if ONE_BLOCK_ACROSS:
        blocks = by_row[:, None] + left // block[0]
        first = leading[:, None] & (left % block[0] == 0)
    else:
        blocks = by_row[:, None] + by_column[None, :]
        first = leading[:, None] & ((columns % block[0] == 0) & (columns < shape[2]))[None, :]

    if STEP == "blocks":
        bits = magnitude_bits(values)
        if ONE_BLOCK_ACROSS:
            bits = tl.max(bits, 1, keep_dims=True)
        if ONE_BLOCK_DOWN:
            bits = tl.max(bits, 0, keep_dims=True)
        if tl.min(by_row) == tl.max(by_row):
            tl.atomic_max(amax + tl.min(blocks, 0), tl.max(bits, 0), sem="relaxed")
        else:
            tl.atomic_max(amax + blocks, bits, sem="relaxed")
    elif STEP == "whole":
        gather_largest(whole, tl.load(amax + blocks), bounds)
    else:
        if RULE.nvfp4:
            scale, descale = two_level_scales(tl.load(amax + blocks), whole, bounds, RULE)
        else:
            scale, descale = scales_of(tl.load(amax + blocks), bounds, RULE)
        tl.store(descales + blocks, descale, first)
        store_rounded(tile, shape, values, scale, copies, seed, RULE)


def two_pass(x: torch.Tensor, block: tuple[int, ...], *cast: Any) -> None:
    """`x` has at least two axes, and `block` a size for each. `cast` is the kernel's arguments from
    `copies` to `whole`."""
    matrices = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    batch, rows, columns = matrices.shape
    shape, high, wide = tuple(matrices.shape), *map(triton.next_power_of_2, (rows, columns))
    across = min(wide, _TILE_ELEMENTS // min(high, _USUAL_ROWS))
    down = min(high, _TILE_ELEMENTS // across)
    amax = torch.zeros_like(cast[1], dtype=torch.int32)
    for step in ("blocks", "cast") if cast[-1] is None else ("blocks", "whole", "cast"):
        launch(
            _two_pass_kernel, (batch * triton.cdiv(rows, down) * triton.cdiv(columns, across),),
            matrices, shape, matrices.stride(), amax, tuple(x.shape)[::-1], block[::-1],
            *cast, ROWS=down, COLUMNS=across, enable_fp_fusion=False,
            ONE_BLOCK_DOWN=block[-2] == rows or block[-2] % down == 0,
            ONE_BLOCK_ACROSS=block[-1] == columns or block[-1] % across == 0, STEP=step,
        )  # fmt: skip
