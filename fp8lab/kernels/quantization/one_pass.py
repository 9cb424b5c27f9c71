"""Blocks that fit in a tile: read once, reduce in registers, and cast."""

import triton
import triton.language as tl

from ..scales import magnitude_bits, scales_of
from .nvfp4 import gather_largest, two_level_scales
from .tile import Tile, own_tile, store_rounded

_MOST_ELEMENTS = 1 << 15
# Elements in a tile, and for each warp. Blocks that are short columns do best on few warps.
_SIZES = (4096, 1024)
_COLUMN_SIZES = (4096, 4096)
_RUN = 64  # contiguous codes, at the least


@triton.jit
def one_pass_kernel(
    x: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    copies: tl.tuple,
    descales: tl.tensor,
    bounds: tl.tuple,
    RULE: tl.constexpr,
    seed: tl.tensor,
    whole: tl.tuple,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    GATHER: tl.constexpr = False,
) -> None:
    """A tile is DOWN by ACROSS blocks, each of HIGH by WIDE elements. NVFP4 needs the `whole`
    tensor's amax, so it first has a launch that only gathers that."""
    tile = own_tile(x, shape, strides, DOWN * HIGH, ACROSS * WIDE)
    values = tl.load(tile.pointers, tile.mask, 0.0)
    cast_tile(
        tile, shape, values, copies, descales, bounds, RULE, HIGH, WIDE, DOWN, ACROSS,
        seed, whole, GATHER,
    )  # fmt: skip


@triton.jit
def cast_tile(
    tile: Tile, shape: tl.tuple, values: tl.tensor, copies: tl.tuple, descales: tl.tensor,
    bounds: tl.tuple, RULE: tl.constexpr,
    HIGH: tl.constexpr, WIDE: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    seed: tl.tensor = None, whole: tl.tuple = None, GATHER: tl.constexpr = False,
) -> None:  # fmt: skip
    """Store the codes and the descales of a tile's `values`, which are 0 outside its mask."""
    amax = tl.max(tl.max(magnitude_bits(values).reshape(DOWN, HIGH, ACROSS, WIDE), 3), 1)
    if GATHER:
        gather_largest(whole, amax, bounds)
        return
    if RULE.nvfp4:
        scale, descale = two_level_scales(amax, whole, bounds, RULE)
    else:
        scale, descale = scales_of(amax, bounds, RULE)
    scale = tl.broadcast_to(scale[:, None, :, None], DOWN, HIGH, ACROSS, WIDE).reshape(values.shape)
    store_rounded(tile, shape, values, scale, copies, seed, RULE)

    block_rows, block_columns = tl.cdiv(shape[1], HIGH), tl.cdiv(shape[2], WIDE)
    rows = tile.row * DOWN + tl.arange(0, DOWN)[:, None]
    columns = tile.column * ACROSS + tl.arange(0, ACROSS)[None, :]
    descales += (tile.batch * block_rows + rows) * block_columns + columns
    tl.store(descales, descale, (rows < block_rows) & (columns < block_columns))


def tiling(
    shape: tuple[int, ...], block: tuple[int, ...], transposed: bool, packed: bool = False
) -> tuple[int, dict[str, int]] | None:
    """The tile count and launch options for a (batch, row, column) tensor; None if a block does not
    fit in a tile."""
    if len(shape) != 3 or block[0] != 1:
        return None
    batch, rows, columns = shape
    high, wide = (triton.next_power_of_2(n) for n in block[1:])
    if block[1] not in (rows, high) or block[2] not in (columns, wide):
        return None
    most = _MOST_ELEMENTS // (high * wide)  # blocks in a tile
    if not most:
        return None

    def blocks(wanted: int, length: int, size: int, room: int) -> int:
        return min(max(wanted, 1), triton.next_power_of_2(triton.cdiv(length, size)), room)

    in_tile, each = _COLUMN_SIZES if wide == 1 and high <= 32 else _SIZES
    usual = in_tile // (high * wide)
    if transposed:  # nearly square, so that both copies are written in whole sectors
        across = blocks(_RUN // wide, columns, wide, most)
        down = blocks(_RUN // high, rows, high, most // across)
    else:  # wide, so that the descales are contiguous too
        across = blocks(max(usual, _RUN // wide), columns, wide, most)
        down = blocks(usual // across, rows, high, most // across)
    if packed and (across * wide < 2 or (transposed and down * high < 2)):
        return None  # a pair of codes must lie in one tile
    tiles = batch * triton.cdiv(rows, down * high) * triton.cdiv(columns, across * wide)
    elements = down * high * across * wide
    warps = min(max(elements // each, 1), 8 if transposed and elements < _MOST_ELEMENTS else 16)
    sizes = {"HIGH": high, "WIDE": wide, "DOWN": down, "ACROSS": across}
    return tiles, sizes | {"num_warps": warps, "enable_fp_fusion": False}
