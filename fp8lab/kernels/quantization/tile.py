"""What both quantization kernels do to a tile of a (batch, row, column) tensor."""

from typing import NamedTuple

import triton
import triton.language as tl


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
    number, down, across = tl.program_id(0), tl.cdiv(shape[1], ROWS), tl.cdiv(shape[2], COLUMNS)
    batch = (number // across // down).to(tl.int64)
    row, column = (number // across % down).to(tl.int64), (number % across).to(tl.int64)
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
def scaled(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(scale == 0, 0.0, values.to(tl.float32) * scale)
