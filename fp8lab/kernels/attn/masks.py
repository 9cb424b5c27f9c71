"""A caller's mask, as the kernels of both families read it.

Before a kernel runs, the mask is packed into a bit for each row and column, and each job gets a
list of the tiles in which its rows see anything. The job walks that list in place of a range of
tiles, and reads the bits only where an entry is flagged. The host reads none of this.

A list begins with its length, and for each strip of 64 rows the range of steps that the strip
needs. An entry is a tile's first column, plus bit `i` if strip `i` needs the mask.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launching import launch
from .jobs import Job, Sizes, job_at, tile_bounds
from .padding import PAD, sequence_at, span

# A bias under this, such as the least float, hides its key as -inf does: float32 would have no bit
# left for the score.
HIDING = tl.constexpr(-(2.0**24))
HEADER = tl.constexpr(8)
_STRIP = tl.constexpr(64)
_TILES_AT_ONCE = tl.constexpr(16)
_PACKED_ROWS, _PACKED_WORDS = tl.constexpr(32), tl.constexpr(16)  # by one program


class Mask(NamedTuple):
    """Every number is a multiple of 16, so that no length makes Triton compile a kernel anew."""

    words: tl.tensor  # as (sequence, head, row, column // 32)
    strides: tl.tuple  # by sequence, head and row
    rows: tl.tensor  # a multiple of PAD. The last rows and words stand for any after them
    lists: tl.tensor  # as (head, job, entry)
    list_strides: tl.tuple


@triton.jit(do_not_specialize=["heads", "row_tiles"])
def _pack_kernel(
    x: tl.tensor,
    strides: tl.tuple,
    words: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_tiles: tl.tensor,
) -> None:
    slot, row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * _PACKED_ROWS
    row += tl.arange(0, _PACKED_ROWS).to(tl.int64)[:, None]
    column = tl.program_id(1) * 32 * _PACKED_WORDS + tl.arange(0, 32 * _PACKED_WORDS)[None, :]
    x += (slot // heads).to(tl.int64) * strides[0] + (slot % heads).to(tl.int64) * strides[1]
    inside = (row < rows) & (column < columns)
    values = tl.load(x + row * strides[2] + column.to(tl.int64) * strides[3], inside)
    hidden = values == 0 if values.dtype.is_int() else values.to(tl.float32) < HIDING
    bits = tl.where(inside & ~hidden, 1 << (column & 31), 0)
    found = tl.sum(bits.reshape(_PACKED_ROWS, _PACKED_WORDS, 32), 2)
    at = (slot.to(tl.int64) * row_tiles * _PACKED_ROWS + row) * tl.num_programs(1) + tl.program_id(
        1
    )
    tl.store(words + at * _PACKED_WORDS + tl.arange(0, _PACKED_WORDS)[None, :], found)


def packed_bits(x: torch.Tensor) -> torch.Tensor:
    """`Mask.words` of a mask or a bias of (sequence, head, row, column). An axis that is broadcast
    stays short."""
    x = x.view(torch.uint8) if x.dtype == torch.bool else x
    height, width = _PACKED_ROWS.value, 32 * _PACKED_WORDS.value
    shared = [n == 1 or stride == 0 for n, stride in zip(x.shape, x.stride(), strict=True)]
    sizes = [
        few if s else n for s, few, n in zip(shared, (1, 1, PAD.value, width), x.shape, strict=True)
    ]
    strides = tuple(stride * (not s) for s, stride in zip(shared, x.stride(), strict=True))
    down, across = (
        triton.cdiv(sizes[2], PAD.value) * PAD.value // height,
        triton.cdiv(sizes[3], width),
    )
    words = x.new_empty((*sizes[:2], down * height, across * width // 32), dtype=torch.int32)
    grid = sizes[0] * sizes[1] * down, across
    launch(_pack_kernel, grid, x, strides, words, *sizes[1:], down, num_warps=8)
    return words


def new_mask(words: torch.Tensor, heads: int, jobs: int, tiles: int) -> Mask:
    """With room for the lists of `jobs` jobs of each head, which `list_tiles` fills."""
    heads = heads if words.shape[1] > 1 else 1
    lists = words.new_empty((heads, jobs, triton.cdiv(HEADER.value + tiles, 16) * 16))
    strides = tuple(words.stride(i) * (words.shape[i] > 1) for i in range(3))
    return Mask(
        words, strides, words.shape[2], lists, (lists.stride(0) * (heads > 1), lists.stride(1))
    )


@triton.jit
def _words_at(mask: Mask, job: Job, head: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The first word of a job's ROWS rows, in one of the mask's heads."""
    row = tl.minimum(job.row, mask.rows - ROWS).to(tl.int64)
    offset = job.sequence.to(tl.int64) * mask.strides[0] + head.to(tl.int64) * mask.strides[1]
    return mask.words + offset + row * mask.strides[2]


@triton.jit
def list_of(mask: Mask, sizes: Sizes, job: Job, CONFIG: tl.constexpr) -> tl.tensor:
    number = (span(sizes.rows, job.sequence, CONFIG.rows)[2] + job.row) // CONFIG.rows
    strides = mask.list_strides
    return mask.lists + job.head.to(tl.int64) * strides[0] + number.to(tl.int64) * strides[1]


@triton.jit
def list_tiles(
    own: tl.tuple,
    streamed: tl.tuple,
    sizes: Sizes,
    arguments: tl.tuple,
    _: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """A BODY of `entry`: fill one job's list. The job's rows meet `heads` of the mask's heads."""
    mask, heads = arguments[0].mask, arguments[2]
    TILE: tl.constexpr = CONFIG.columns
    STRIPS: tl.constexpr = CONFIG.rows // _STRIP
    row = tl.program_id(0) * CONFIG.rows
    sequence = sequence_at(sizes.rows, sizes.sequences, row, CONFIG.rows)
    _first, length, start = span(sizes.rows, sequence, CONFIG.rows)
    if (row < start) | (row >= start + length):
        return
    job = job_at(sizes, tl.program_id(1), sequence, row - start)
    target, bounds = (
        list_of(mask, sizes, job, CONFIG),
        tile_bounds(job, job.columns, CONFIG.rows, TILE),
    )
    strips, count = tl.arange(0, 4), 0
    firsts, stops = tl.full([4], 2**30, tl.int32), tl.zeros([4], tl.int32)
    for first_tile in range(bounds[0], bounds[3], _TILES_AT_ONCE):
        tiles = first_tile + tl.arange(0, _TILES_AT_ONCE)
        words = first_tile * (TILE // 32) + tl.arange(0, _TILES_AT_ONCE * TILE // 32)
        words = tl.minimum(words, mask.strides[2] - 1)[None, :]
        entries, needed = tiles * TILE, tl.zeros([4, _TILES_AT_ONCE], tl.int32)
        for i in tl.static_range(STRIPS):
            strip = job_at(sizes, job.head, sequence, job.row + i * _STRIP)
            rows = tl.minimum(tl.arange(0, _STRIP), tl.maximum(length - 1 - strip.row, 0))[:, None]
            found = tl.zeros([_STRIP, words.shape[1]], tl.int32)
            seen, hidden = found, found
            for head in range(job.head * heads, (job.head + 1) * heads):
                found = tl.load(
                    _words_at(mask, strip, head, _STRIP) + rows * mask.strides[2] + words
                )
                seen, hidden = seen | found, hidden | ~found
            first, whole, ragged, stop = tile_bounds(strip, job.columns, _STRIP, TILE)
            sees = _any_by_tile(seen) & (tiles >= first) & (tiles < stop) & (strip.row < length)
            hides = _any_by_tile(hidden) | (tiles < whole) | (tiles >= ragged)
            entries += (hides & (strip.row < length)).to(tl.int32) << i
            needed |= ((strips == i)[:, None] & sees[None, :]).to(tl.int32)
        listed = tl.max(needed, 0)
        steps = count + tl.cumsum(listed, 0) - 1
        tl.store(target + HEADER + steps, entries, listed > 0)
        firsts = tl.minimum(firsts, tl.min(tl.where(needed > 0, steps[None, :], 2**30), 1))
        stops = tl.maximum(stops, tl.max(needed * (steps + 1)[None, :], 1))
        count += tl.sum(listed)
    tl.store(target, count)
    tl.store(target + 1 + 2 * strips, tl.minimum(firsts, stops), strips < STRIPS)
    tl.store(target + 2 + 2 * strips, stops, strips < STRIPS)


@triton.jit
def _any_by_tile(words: tl.tensor) -> tl.tensor:
    of_columns = tl.max((words != 0).to(tl.int32), 0)
    return tl.max(of_columns.reshape(_TILES_AT_ONCE, words.shape[1] // _TILES_AT_ONCE), 1) > 0


@triton.jit
def steps_of_strip(listed: tl.tensor, STRIP: tl.constexpr) -> tl.tuple:
    """The first step of a list that a strip needs, and the one after its last."""
    return tl.load(listed + 1 + 2 * STRIP), tl.load(listed + 2 + 2 * STRIP)


@triton.jit
def listed_tile(listed: tl.tensor, step: tl.tensor) -> tl.tuple:
    """A step's first column, and its flags."""
    entry = tl.load(listed + HEADER + step)
    return entry >> 5 << 5, entry & 31


@triton.jit
def hide(s: tl.tensor, mask: Mask, job: Job, place: tl.tuple, indices: tl.tuple) -> tl.tensor:
    """A tile with -inf where the mask is false. `place` has the queries' head and the first column.

    `indices` are a vector of the tile's rows, and a row of its columns in two parts. The second is
    under 32, and if it is all that differs between threads, every test is against a constant.
    """
    rows, columns, own = indices
    WORDS: tl.constexpr = s.shape[1] // 32
    words = _words_at(mask, job, place[0], s.shape[0])
    words += tl.minimum(place[1] >> 5, mask.strides[2] - WORDS) + rows * mask.strides[2]
    for i in tl.static_range(WORDS):
        bits = tl.load(words + i)[:, None] >> own & 1 << (columns & 31)
        s = tl.where((columns >> 5 == i) & (bits == 0), float("-inf"), s)
    return s
