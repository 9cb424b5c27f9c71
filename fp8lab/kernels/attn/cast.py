"""Quantize q, k, v or dout to e4m3, with one power-of-two scale for each sequence and head."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..scales import e4m3_scales, magnitude_bits
from .padding import PAD, Tokens, operand_order, sequence_at, span, tile_pointers


class Codes(NamedTuple):
    """An FP8 operand needs its summed axis contiguous, so a tensor may be kept both ways."""

    amax: torch.Tensor  # (sequence, head), the bits of a float32
    by_token: torch.Tensor | None  # (head * padded token, width)
    by_channel: torch.Tensor | None  # (head * width, padded token), tokens in operand order


def padded_dim(dim: int) -> int:
    return max(32, 1 << (dim - 1).bit_length())


def tiles_of(codes: torch.Tensor | None, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(codes, [rows, columns])


@triton.jit(do_not_specialize=["count", "sequences", "padded", "dim"])
def _cast_kernel(
    x: tl.tensor,
    strides: tl.tuple,
    amax: tl.tensor,
    by_token: tl.tensor,
    by_channel: tl.tensor,
    cu_seqlens: tl.tensor,
    count: tl.tensor,
    sequences: tl.tensor,
    padded: tl.tensor,
    dim: tl.tensor,
    DIM_DIVISOR: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """With nowhere to write codes, this is the first pass, which gathers the amax.

    Hazard: the ptxas of Triton 3.6 (CUDA 12.8) gives wrong bytes when the result of an FP8 cast is
    packed into a word and also has a second use. So each copy has a load and a cast of its own, and
    `dim` is never a constant, which would fold the padding's casts into one.
    """
    row = tl.program_id(0) * PAD
    head = tl.program_id(1)
    sequence = sequence_at(cu_seqlens, count, sequences, row)
    first, length, start = span(cu_seqlens, count, sequence)
    tokens = row - start + tl.arange(0, PAD)
    channels = tl.arange(0, WIDTH)
    dim = dim // DIM_DIVISOR * DIM_DIVISOR  # tells the compiler that loads may be wide
    source = tile_pointers(x, strides, sequence, first + tokens, head, channels)
    mask = ((tokens >= 0) & (tokens < length))[:, None] & (channels < dim)[None, :]
    amax += sequence * tl.num_programs(1) + head
    if by_token is None and by_channel is None:
        tl.atomic_max(amax, tl.max(magnitude_bits(tl.load(source, mask, 0.0))), sem="relaxed")
    else:
        scale, _ = e4m3_scales(tl.load(amax))
        rows = row + tl.arange(0, PAD)
        stride = (padded // PAD).to(tl.int64) * PAD  # tells the compiler that it is aligned
        if by_token is not None:
            codes = (tl.load(source, mask, 0.0).to(tl.float32) * scale).to(tl.float8e4nv)
            tl.store(by_token + (head * stride + rows)[:, None] * WIDTH + channels[None, :], codes)
        if by_channel is not None:
            values = tl.load(source, mask, 0.0, eviction_policy="evict_first")
            codes = operand_order(tl.trans((values.to(tl.float32) * scale).to(tl.float8e4nv)))
            lines = (head * WIDTH + channels) * stride
            tl.store(by_channel + lines[:, None] + rows[None, :], codes)


def cast(x: torch.Tensor, tokens: Tokens, *, by_token: bool, by_channel: bool) -> Codes:
    """`x` is (batch, token, head, dim), with any strides."""
    heads, dim = x.shape[2:]
    width, padded = padded_dim(dim), tokens.padded

    def buffer(*shape: int) -> torch.Tensor:
        return x.new_empty(shape, dtype=torch.float8_e4m3fn)

    codes = Codes(
        x.new_zeros((tokens.sequences, heads), dtype=torch.int32),
        buffer(heads * padded, width) if by_token else None,
        buffer(heads * width, padded) if by_channel else None,
    )
    for outputs in ((codes.amax, None, None), codes):
        _cast_kernel[padded // PAD.value, heads](
            x, x.stride(), *outputs, tokens.cu_seqlens, tokens.count, tokens.sequences, padded,
            dim, DIM_DIVISOR=math.gcd(dim, 16), WIDTH=width,
            num_warps=8, enable_fp_fusion=False,
        )  # fmt: skip
    return codes
