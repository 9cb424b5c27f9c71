"""Blocks that fit in a tile: read once, reduce in registers, and cast."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..scales import magnitude_bits
from .tile import elements, scales_of, store_codes, tile_at

_MOST_ELEMENTS = 1 << 15
_TILE_ELEMENTS = 1 << 12


@triton.jit
def _one_pass_kernel(
    x: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    codes: tl.tensor,
    transposed: tl.tensor,
    descales: tl.tensor,
    bounds: tl.tuple,
    TOP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    MX: tl.constexpr,
    ADDEND: tl.constexpr,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """A tile is DOWN by ACROSS blocks, each of HIGH by WIDE elements."""
    batch, row, column = tile_at(shape, DOWN * HIGH, ACROSS * WIDE)
    rows = row * (DOWN * HIGH) + tl.arange(0, DOWN * HIGH)
    columns = column * (ACROSS * WIDE) + tl.arange(0, ACROSS * WIDE)
    offsets, mask = elements(shape, strides, batch, rows, columns)
    values = tl.load(x + offsets, mask, 0.0)

    amax = tl.max(tl.max(magnitude_bits(values).reshape(DOWN, HIGH, ACROSS, WIDE), 3), 1)
    scale, descale = scales_of(amax, bounds, TOP, POWER_OF_TWO, MX, ADDEND)
    scale = tl.broadcast_to(scale[:, None, :, None], DOWN, HIGH, ACROSS, WIDE).reshape(values.shape)
    store_codes(x + offsets, values, scale, codes, transposed, shape, batch, rows, columns, mask)

    counts = (shape[0], tl.cdiv(shape[1], HIGH), tl.cdiv(shape[2], WIDE))
    blocks, exist = elements(
        counts,
        (counts[1] * counts[2], counts[2], 1),
        batch,
        row * DOWN + tl.arange(0, DOWN),
        column * ACROSS + tl.arange(0, ACROSS),
    )
    tl.store(descales + blocks, descale, exist)


def fits(shape: tuple[int, ...], block: tuple[int, ...]) -> bool:
    """Whether a block of a (batch, row, column) tensor can be held in one tile."""
    high, wide = padded = [triton.next_power_of_2(n) for n in block[1:]]
    whole = all(n in (size, p) for n, size, p in zip(block[1:], shape[1:], padded, strict=True))
    return block[0] == 1 and whole and high * wide <= _MOST_ELEMENTS


def one_pass(x: torch.Tensor, block: tuple[int, ...], arguments: dict[str, Any]) -> None:
    batch, rows, columns = x.shape
    high, wide = (triton.next_power_of_2(n) for n in block[1:])
    most_down, most_across = (
        triton.next_power_of_2(triton.cdiv(*pair)) for pair in ((rows, high), (columns, wide))
    )
    room = max(_TILE_ELEMENTS // (high * wide), 1)  # blocks in a tile
    if arguments["transposed"] is None:  # as wide as can be, so that the descales are contiguous
        across = min(max(room, 64 // wide if high * 64 <= _MOST_ELEMENTS else 1), most_across)
        down = min(max(room // across, 1), most_down)
    else:  # nearly square, so that both copies are written in whole sectors
        across = min(max(64 // wide, 1), most_across, max(_MOST_ELEMENTS // (high * wide), 1))
        down = min(max(64 // high, 1), most_down, max(_MOST_ELEMENTS // (high * wide * across), 1))
    tiles = batch * triton.cdiv(rows, down * high) * triton.cdiv(columns, across * wide)
    warps = min(max(down * high * across * wide // 1024, 1), 16)
    _one_pass_kernel[tiles,](
        x, tuple(x.shape), x.stride(), **arguments,
        HIGH=high, WIDE=wide, DOWN=down, ACROSS=across, num_warps=warps,
    )  # fmt: skip
