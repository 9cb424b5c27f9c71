"""The padded token axis that the attention kernels work on.

Quantized copies keep each sequence at a multiple of PAD, filled up with zeros, so that tiles load
with no mask and no tile spans two sequences. Packed sequence `s` starts at
`(cu_seqlens[s] // PAD + s) * PAD`, which the host bounds without reading `cu_seqlens`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

PAD = tl.constexpr(128)


class Axis(NamedTuple):
    """The queries or the keys: `tokens` in each dense sequence, or in all packed ones together."""

    cu_seqlens: tl.tensor
    tokens: tl.tensor
    padded: tl.tensor


class Strided(NamedTuple):
    """A user's tensor, with its strides by batch, token and head, and by channel unless that is 1.
    The compiler would forget such a constant when it hands it to another warpgroup."""

    base: tl.tensor
    strides: tl.tuple
    dim: tl.tensor
    amax: tl.tensor = None  # of a result, if it is wanted
    copy: tl.tensor = None  # of a result, in float32 and with the same strides, if it is wanted


def padded_count(count: int, sequences: int, packed: bool, pad: int = PAD.value) -> int:
    return (count // pad + sequences) * pad if packed else sequences * -(-count // pad) * pad


def padded_dim(dim: int) -> int:
    return max(32, 1 << (int(dim) - 1).bit_length())


@triton.jit
def sequence_at(
    axis: Axis, sequences: tl.tensor, padded_row: tl.tensor, UNIT: tl.constexpr = PAD
) -> tl.tensor:
    """The last sequence that starts at or before a row of the padded axis."""
    if axis.cu_seqlens is None:
        low = padded_row // (tl.cdiv(axis.tokens, UNIT) * UNIT)
    else:
        low = 0
        high = sequences - 1
        while low < high:
            middle = (low + high + 1) // 2
            _, _, start = span(axis, middle, UNIT)
            low = tl.where(start <= padded_row, middle, low)
            high = tl.where(start <= padded_row, high, middle - 1)
    return low


@triton.jit
def span(axis: Axis, sequence: tl.tensor, UNIT: tl.constexpr = PAD) -> tl.tuple:
    """A sequence's first token in the user's tensor, its length, and its first padded row."""
    cu_seqlens, count, _ = axis
    if cu_seqlens is None:
        first = 0
        length = count
        start = sequence * tl.cdiv(count, UNIT) * UNIT
    else:  # clamped, so that offsets the host has not seen cannot lead out of bounds
        first = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence), 0), count)
        length = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence + 1), first), count) - first
        start = (first // UNIT + sequence) * UNIT
    return first, length, start


@triton.jit
def row_pointers(
    base: tl.tensor, strides: tl.tuple, sequence: tl.tensor, tokens: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """Into a user's (batch, token, head) tensor. Every product is taken in 64 bits."""
    base += sequence.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[2]
    return base + tokens.to(tl.int64) * strides[1]


@triton.jit
def tile_pointers(
    x: Strided, sequence: tl.tensor, tokens: tl.tensor, head: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    rows = row_pointers(x.base, x.strides, sequence, tokens, head)
    steps = channels if len(x.strides) == 3 else channels.to(tl.int64) * x.strides[3]
    return rows[:, None] + steps[None, :]


@triton.jit
def operand_order(x: tl.tensor) -> tl.tensor:
    """Reorder each 16 columns as 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15.

    In this order a wgmma's result is already laid out as the next one's FP8 operand, and needs no
    shuffles between threads. The transposed copies hold their tokens in the same order.
    """
    rows: tl.constexpr = x.shape[0]
    columns: tl.constexpr = x.shape[1]
    return x.reshape(rows, columns // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, columns)
