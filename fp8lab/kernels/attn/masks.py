"""A caller's mask, as the kernels of both families read it.

Before a kernel runs, the mask is packed into a bit for each row and column, and each job gets a
list of the tiles in which its rows see anything. The job walks that list in place of a range of
tiles, and reads the bits only where an entry is flagged. The host reads none of this.

A list begins with its length, and for each strip of 64 rows the range of steps that the strip
needs. An entry is a tile's first column, plus bit `i` if strip `i` needs the mask.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from .jobs import Job, Sizes, job_at, tile_bounds
from .mask_bits import HIDES, SEES, Bits
from .padding import PAD, sequence_at, span

HEADER = tl.constexpr(8)
_STRIP = tl.constexpr(64)
_TILES_AT_ONCE = tl.constexpr(32)


class Mask(NamedTuple):
    """Every number is a multiple of 16, so that no length makes Triton compile a kernel anew."""

    words: tl.tensor  # these two are those of `Bits`
    summary: tl.tensor
    strides: tl.tuple  # of `words`, by sequence, head and PAD rows
    rows: tl.tensor  # a multiple of PAD. The last rows and words stand for any after them
    lists: tl.tensor  # as (head, job, entry)
    list_strides: tl.tuple


def new_mask(bits: Bits, heads: int, jobs: int, tiles: int) -> Mask:
    """With room for the lists of `jobs` jobs of each head, which `list_tiles` fills."""
    words, rows = bits.words, bits.words.shape[2] * PAD.value
    heads = heads if words.shape[1] > 1 else 1
    lists = words.new_empty((heads, jobs, triton.cdiv(HEADER.value + tiles, 16) * 16))
    strides = *(words.stride(i) * (words.shape[i] > 1) for i in range(2)), words.stride(2)
    return Mask(*bits, strides, rows, lists, (lists.stride(0) * (heads > 1), lists.stride(1)))


@triton.jit
def _first_word(mask: Mask, job: Job, head: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The offset of a job's ROWS rows, in one of the mask's heads."""
    row = tl.minimum(job.row, mask.rows - ROWS).to(tl.uint32)
    offset = job.sequence.to(tl.int64) * mask.strides[0] + head.to(tl.int64) * mask.strides[1]
    return offset + (row // PAD).to(tl.int64) * mask.strides[2] + row % PAD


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
        blocks = tl.arange(0, TILE // 16)[None, :]  # a strip has two summaries for each 32 columns
        words = tl.minimum(tiles[:, None] * (TILE // 32) + blocks // 2, mask.strides[2] // PAD - 1)
        summaries = mask.summary + words * (PAD // 32) + blocks % 2
        entries, needed = tiles * TILE, tl.zeros([4, _TILES_AT_ONCE], tl.int32)
        for i in tl.static_range(STRIPS):
            strip = job_at(sizes, job.head, sequence, job.row + i * _STRIP)
            found = tl.zeros(words.shape, tl.int32)
            for head in range(job.head * heads, (job.head + 1) * heads):
                found |= tl.load(summaries + _first_word(mask, strip, head, _STRIP) // 32)
            flags = tl.reduce_or(found, 1)
            first, whole, ragged, stop = tile_bounds(strip, job.columns, _STRIP, TILE)
            sees = (flags & SEES != 0) & (tiles >= first) & (tiles < stop) & (strip.row < length)
            hides = (flags & HIDES != 0) | (tiles < whole) | (tiles >= ragged)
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
def steps_of_strip(listed: tl.tensor, WHICH: tl.constexpr) -> tl.tuple:
    """The first step of a list that a strip needs, and the one after its last."""
    return tl.load(listed + 1 + 2 * WHICH), tl.load(listed + 2 + 2 * WHICH)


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
    words = mask.words + _first_word(mask, job, place[0], s.shape[0])
    words += tl.minimum((place[1] >> 5) * PAD, mask.strides[2] - WORDS * PAD)
    for i in tl.static_range(WORDS):
        bits = tl.load(words + rows + i * PAD)[:, None] >> own & 1 << (columns & 31)
        s = tl.where((columns >> 5 == i) & (bits == 0), float("-inf"), s)
    return s
