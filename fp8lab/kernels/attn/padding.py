"""The padded token axis that the attention kernels work on.

Quantized copies keep each sequence at a multiple of PAD, filled up with zeros, so that tiles load
with no mask and no tile spans two sequences. Packed sequence `s` starts at
`(cu_seqlens[s] // PAD + s) * PAD`, which the host bounds without reading `cu_seqlens`.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

PAD = tl.constexpr(128)


@dataclass(frozen=True)
class Tokens:
    """The queries or the keys: `count` in each dense sequence, or in all packed ones together."""

    cu_seqlens: torch.Tensor | None
    count: int
    sequences: int

    @property
    def padded(self) -> int:
        return self.padded_to(PAD.value)

    def padded_to(self, pad: int) -> int:
        if self.cu_seqlens is None:
            return self.sequences * -(-self.count // pad) * pad
        return (self.count // pad + self.sequences) * pad


def padded_dim(dim: int) -> int:
    return max(32, 1 << (int(dim) - 1).bit_length())


@triton.jit
def sequence_at(
    cu_seqlens: tl.tensor,
    count: tl.tensor,
    sequences: tl.tensor,
    padded_row: tl.tensor,
    UNIT: tl.constexpr = PAD,
) -> tl.tensor:
    """The last sequence that starts at or before a row of the padded axis."""
    if cu_seqlens is None:
        low = padded_row // (tl.cdiv(count, UNIT) * UNIT)
    else:
        low = 0
        high = sequences - 1
        while low < high:
            middle = (low + high + 1) // 2
            _, _, start = span(cu_seqlens, count, middle, UNIT)
            low = tl.where(start <= padded_row, middle, low)
            high = tl.where(start <= padded_row, high, middle - 1)
    return low


@triton.jit
def span(
    cu_seqlens: tl.tensor, count: tl.tensor, sequence: tl.tensor, UNIT: tl.constexpr = PAD
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's first token in the user's tensor, its length, and its first padded row."""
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
def query_tile(
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    q_count: tl.tensor,
    k_count: tl.tensor,
    q_padded: tl.tensor,
    sequences: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's first padded row, its sequence, and its first query within that. Then the
    queries' first token and length, and the keys' length and first padded row."""
    row = q_padded - (tl.program_id(0) + 1) * ROWS  # causal: the longest rows start first
    sequence = sequence_at(cu_seqlens_q, q_count, sequences, row)
    q_first, q_length, q_start = span(cu_seqlens_q, q_count, sequence)
    _, k_length, k_start = span(cu_seqlens_k, k_count, sequence)
    return row, sequence, row - q_start, q_first, q_length, k_length, k_start


@triton.jit
def row_pointers(
    base: tl.tensor, strides: tl.tuple, sequence: tl.tensor, tokens: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """Into a user's (batch, token, head) tensor. Every product is taken in 64 bits."""
    base += sequence.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[2]
    return base + tokens.to(tl.int64) * strides[1]


@triton.jit
def tile_pointers(
    base: tl.tensor,
    strides: tl.tuple,
    sequence: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    """Into a user's (batch, token, head, dim) tensor."""
    rows = row_pointers(base, strides, sequence, tokens, head)
    return rows[:, None] + channels.to(tl.int64)[None, :] * strides[3]


@triton.jit
def operand_order(x: tl.tensor) -> tl.tensor:
    """Reorder each 16 columns as 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15.

    In this order a wgmma's result is already laid out as the next one's FP8 operand, and needs no
    shuffles between threads. The transposed copies hold their tokens in the same order.
    """
    rows: tl.constexpr = x.shape[0]
    columns: tl.constexpr = x.shape[1]
    return x.reshape(rows, columns // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, columns)
