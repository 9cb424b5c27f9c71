"""What both quantization kernels do to a tile of a (batch, row, column) tensor."""

import triton
import triton.language as tl


@triton.jit
def tile_at(
    shape: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's batch, and the row and column of its tile among the tiles, in 64 bits."""
    across = tl.cdiv(shape[2], COLUMNS)
    down = tl.cdiv(shape[1], ROWS)
    tile = tl.program_id(0)
    return (
        (tile // across // down).to(tl.int64),
        (tile // across % down).to(tl.int64),
        (tile % across).to(tl.int64),
    )


@triton.jit
def elements(
    shape: tl.tuple, strides: tl.tuple, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a tile's elements, and which of them exist."""
    offsets = batch * strides[0] + rows[:, None] * strides[1] + columns[None, :] * strides[2]
    return offsets, (rows < shape[1])[:, None] & (columns < shape[2])[None, :]


@triton.jit
def store_codes(
    source: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    codes: tl.tensor,
    transposed: tl.tensor,
    shape: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
) -> None:
    """The transposed copy has a load and a cast of its own: see the hazard in attn/cast.py."""
    start = batch * shape[1] * shape[2]
    offsets = start + rows[:, None] * shape[2] + columns[None, :]
    tl.store(codes + offsets, _scaled(values, scale), mask)
    if transposed is not None:
        again = tl.load(source, mask, 0.0, eviction_policy="evict_first")
        offsets = start + rows[:, None] + columns[None, :] * shape[1]
        tl.store(transposed + offsets, _scaled(again, scale), mask)


@triton.jit
def _scaled(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(scale == 0, 0.0, values.to(tl.float32) * scale)
