"""Pack a caller's mask into a bit for each query and key, in one read of it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launching import launch
from .padding import PAD

# A bias under this, such as the least float, hides its key as -inf does: float32 would have no bit
# left for the score.
HIDING = tl.constexpr(-(2.0**24))
SEES, HIDES = tl.constexpr(1), tl.constexpr(2)
_WORDS = tl.constexpr(PAD.value // 32)


class Bits(NamedTuple):
    """A word has 32 columns of one row. An axis that the mask broadcasts is as short as can be."""

    words: torch.Tensor  # as (sequence, head, row // PAD, column // 32, row % PAD)
    summary: torch.Tensor  # for each 32 of those words, whether a row SEES or HIDES any column


def packed_bits(x: torch.Tensor, transposed: bool) -> tuple[Bits, ...]:
    """The `Bits` of a (sequence, head, query, key) mask or bias, and if asked, its transpose's."""
    shared = [n == 1 or stride == 0 for n, stride in zip(x.shape, x.stride(), strict=True)]
    least = 1, 1, PAD.value, PAD.value
    sizes = [few if s else n for s, few, n in zip(shared, least, x.shape, strict=True)]
    if x.dtype == torch.bool:
        offsets = x.data_ptr(), x.storage_offset(), x.shape[3], *x.stride()[:3]
        in_fours = x.stride(3) == 1 and all(n % 4 == 0 for n in offsets)
        x = x.view(torch.int32 if in_fours else torch.uint8)
    each = 4 if x.dtype == torch.int32 else 1
    strides = tuple(stride * (not s) for s, stride in zip(shared, x.stride(), strict=True))
    down, across = (triton.cdiv(n, PAD.value) for n in sizes[2:])

    def new_bits(down: int, across: int) -> Bits:
        shapes = [(*sizes[:2], down, across * _WORDS.value, PAD.value // n) for n in (1, 32)]
        return Bits(*(x.new_empty(shape, dtype=torch.int32) for shape in shapes))

    by_query, by_key = new_bits(down, across), new_bits(across, down) if transposed else None
    launch(
        _pack_kernel, (sizes[0] * sizes[1] * down * across,), x, strides, by_query, by_key,
        sizes[1], sizes[2], sizes[3] // each, num_warps=4 if each == 4 else 8,
    )  # fmt: skip
    return (by_query, by_key) if by_key else (by_query,)


@triton.jit(do_not_specialize=["heads"])
def _pack_kernel(
    x: tl.tensor, strides: tl.tuple, by_query: Bits, by_key: Bits, heads: tl.tensor,
    queries: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    """A program takes a square tile. An `x` of int32 has four bools in each element."""
    EACH: tl.constexpr = 4 if x.dtype.element_ty == tl.int32 else 1
    keys = width * EACH
    down, across, number = tl.cdiv(queries, PAD), tl.cdiv(keys, PAD), tl.program_id(0)
    slot, row, column = (
        (number // across // down).to(tl.int64),
        number // across % down,
        number % across,
    )
    rows = (row * PAD + tl.arange(0, PAD)).to(tl.int64)[:, None]
    lanes = tl.arange(0, PAD // EACH)[None, :]
    columns = (column * (PAD // EACH) + lanes).to(tl.int64)
    x += slot // heads * strides[0] + slot % heads * strides[1]
    inside = (rows < queries) & (columns < width)
    values = tl.load(x + rows * strides[2] + columns * strides[3], inside, 0)
    if EACH == 4:  # set the top bit of each byte that is not 0, and gather those by a product
        fours = values.to(tl.uint32)
        bits = ((fours & 0x7F7F7F7F) + 0x7F7F7F7F | fours) & 0x80808080
        bits = bits * 0x00204081 >> 28
    else:
        hidden = values == 0 if values.dtype.is_int() else values.to(tl.float32) < HIDING
        bits = (inside & ~hidden).to(tl.uint32)
    bits <<= (lanes * EACH & 31).to(tl.uint32)
    words = tl.sum(bits.reshape(PAD, _WORDS, 32 // EACH), 2).T.reshape(_WORDS, _WORDS, 32)

    # `words` now has blocks of 32 by 32 bits, as (block of keys, block of queries, query).
    of_keys, of_queries = tl.arange(0, _WORDS)[:, None], tl.arange(0, _WORDS)[None, :]
    missing = tl.minimum(tl.maximum(column * PAD + 32 * (of_keys + 1) - keys, 0), 31)
    exist = (tl.full((), 2**32 - 1, tl.uint32) >> missing.to(tl.uint32))[:, :, None]
    is_query = (row * PAD + 32 * of_queries)[:, :, None] + tl.arange(0, 32) < queries
    hides = (~words & exist != 0) & is_query & (column * PAD + 32 * of_keys < keys)[:, :, None]
    summary = tl.reduce_or(tl.where(words != 0, SEES, 0) | tl.where(hides, HIDES, 0), 2)
    tile = (slot * down + row) * across + column
    _store_blocks(by_query, (tile * _WORDS + of_keys) * _WORDS + of_queries, words, summary)
    if by_key is not None:
        tile = (slot * across + column) * down + row
        blocks = (tile * _WORDS + of_queries) * _WORDS + of_keys
        is_partial = ((row + 1) * PAD > queries) | ((column + 1) * PAD > keys)
        if is_partial | (tl.max(summary) == SEES + HIDES):  # or else each block is all 0s or all 1s
            words = _transposed(words)
        _store_blocks(by_key, blocks, words, summary)


@triton.jit
def _store_blocks(bits: Bits, blocks: tl.tensor, words: tl.tensor, summary: tl.tensor) -> None:
    tl.store(bits.words + blocks[:, :, None] * 32 + tl.arange(0, 32), words)
    tl.store(bits.summary + blocks, summary)


@triton.jit
def _transposed(words: tl.tensor) -> tl.tensor:
    """Each block's bits. Rows that lie 16 apart exchange runs of 16 bits, then those 8 apart runs
    of 8, and so on."""
    for level in tl.static_range(4, -1, -1):
        pairs = words.reshape(_WORDS * PAD >> level + 1, 2, 1 << level)
        others = pairs ^ tl.xor_sum(pairs, 1, keep_dims=True)
        low_runs = tl.full((), (2**32 - 1) // (2 ** (1 << level) + 1), tl.uint32)
        upper = pairs & low_runs | (others & low_runs) << (1 << level)
        lower = pairs & ~low_runs | others >> (1 << level) & low_runs
        is_upper = tl.arange(0, 2)[None, :, None] == 0
        words = tl.where(is_upper, upper, lower).reshape(_WORDS, _WORDS, 32)
    return words
