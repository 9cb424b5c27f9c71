"""What the quantization kernels do to a tile of a (batch, row, column) tensor."""

from typing import NamedTuple

import triton
import triton.language as tl

from .rounding import codes_for, packed_pairs


class Tile(NamedTuple):
    """A program's tile. `row` and `column` are its place among the tiles, and `rows` and `columns`
    its elements' indices, all in 64 bits. `mask` says which elements exist."""

    batch: tl.tensor
    row: tl.tensor
    column: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    pointers: tl.tensor
    mask: tl.tensor


@triton.jit
def own_tile(
    x: tl.tensor, shape: tl.tuple, strides: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Tile:
    number = tl.program_id(0).to(tl.uint32)  # which divides in fewer instructions
    down = tl.cast(tl.cdiv(shape[1], ROWS), tl.uint32)
    across = tl.cast(tl.cdiv(shape[2], COLUMNS), tl.uint32)
    # The minimum changes nothing, but with a batch of 1 it folds to 0, and a division goes.
    batch = tl.minimum(number // across // down, tl.cast(shape[0] - 1, tl.uint32)).to(tl.int64)
    row, column = number // across - batch * down, (number % across).to(tl.int64)
    rows, columns = row * ROWS + tl.arange(0, ROWS), column * COLUMNS + tl.arange(0, COLUMNS)
    offsets = batch * strides[0] + rows[:, None] * strides[1] + columns[None, :] * strides[2]
    mask = (rows < shape[1])[:, None] & (columns < shape[2])[None, :]
    return Tile(batch, row, column, rows, columns, x + offsets, mask)


@triton.jit
def store_codes(
    tile: Tile, shape: tl.tuple, values: tl.tensor, scale: tl.tensor, copies: tl.tuple
) -> None:
    """`copies` are the codes, and the transposed codes or None. The second has a load and a cast of
    its own: Triton 3.6's ptxas gives wrong bytes if an FP8 cast is packed and also used again."""
    start, rows, columns = (
        tile.batch * shape[1] * shape[2],
        tile.rows[:, None],
        tile.columns[None, :],
    )
    tl.store(copies[0] + (start + rows * shape[2] + columns), scaled(values, scale), tile.mask)
    if copies[1] is not None:
        again = tl.load(tile.pointers, tile.mask, 0.0, eviction_policy="evict_first")
        tl.store(copies[1] + (start + rows + columns * shape[1]), scaled(again, scale), tile.mask)


@triton.jit
def store_rounded(
    tile: Tile, shape: tl.tuple, values: tl.tensor, scale: tl.tensor, copies: tl.tuple,
    seed: tl.tensor, RULE: tl.constexpr,
) -> None:  # fmt: skip
    """`store_codes`, also for what Hopper's cast cannot do: FP4, and with a `seed`, stochastic
    rounding. Both copies get the same draw."""
    if seed is None and not RULE.fp4:
        store_codes(tile, shape, values, scale, copies)
    else:
        start = tile.batch * shape[1] * shape[2]
        index = start + tile.rows[:, None] * shape[2] + tile.columns[None, :]
        codes = codes_for(scaled(values, scale), seed, index, RULE)
        store_matrix(copies[0], start, codes, tile.row, tile.column, shape[1], shape[2], RULE)
        if copies[1] is not None:
            again = tl.load(tile.pointers, tile.mask, 0.0, eviction_policy="evict_first")
            codes = codes_for(scaled(again, scale), seed, index, RULE).T
            store_matrix(copies[1], start, codes, tile.column, tile.row, shape[2], shape[1], RULE)


@triton.jit
def store_matrix(
    target: tl.tensor, start: tl.tensor, codes: tl.tensor, row: tl.tensor, column: tl.tensor,
    height: tl.tensor, width: tl.tensor, RULE: tl.constexpr,
) -> None:  # fmt: skip
    """Store the tile at (`row`, `column`) of a contiguous matrix that begins `start` codes into
    `target`. FP4 is packed."""
    if RULE.fp4:
        stored, start, width = packed_pairs(codes), start // 2, width // 2
    else:
        stored = codes
    rows = row * stored.shape[0] + tl.arange(0, stored.shape[0])[:, None]
    columns = column * stored.shape[1] + tl.arange(0, stored.shape[1])[None, :]
    tl.store(target + (start + rows * width + columns), stored, (rows < height) & (columns < width))


@triton.jit
def scaled(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(scale == 0, 0.0, values.to(tl.float32) * scale)
