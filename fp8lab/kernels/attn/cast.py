"""Bring q, k, v or dout to the padded layouts that the dots read, with one descale for each
sequence and head."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ...reference.numerics.formats import E4M3
from ...reference.numerics.rounding import InputCast
from ..scales import INF_BITS, magnitude_bits, rule_for, scales_of
from .padding import PAD, Tokens, operand_order, padded_dim, sequence_at, span, tile_pointers
from .rounding import mx_rounded
from .scheme import PER_HEAD, TRITON_DTYPES, is_mx


class Codes(NamedTuple):
    """An FP8 operand needs its summed axis contiguous, so a tensor may be kept both ways."""

    descale: torch.Tensor  # (sequence, head)
    by_token: torch.Tensor | None  # (head * padded token, width)
    by_channel: torch.Tensor | None  # (head * width, padded token); FP8 in operand order


def tiles_of(codes: torch.Tensor | None, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(codes, [rows, columns])


@triton.jit
def _stored(
    x: tl.tensor, TYPE: tl.constexpr, ADDEND: tl.constexpr, BLOCK: tl.constexpr, AS: tl.constexpr
) -> tl.tensor:
    """BLOCK is 0, or `64 * tokens + channels` of an MX block."""
    if BLOCK:
        x = mx_rounded(x, TYPE, ADDEND, BLOCK // 64, BLOCK % 64)
    elif TYPE is not None and not AS.is_fp8():
        x = x.to(TYPE).to(tl.float32)
    return x.to(AS)


@triton.jit(do_not_specialize=["count", "sequences", "padded", "dim", "slots", "sharing"])
def _cast_kernel(
    x: tl.tensor,
    strides: tl.tuple,
    descale: tl.tensor,
    by_token: tl.tensor,
    by_channel: tl.tensor,
    amax: tl.tensor,
    given: tl.tensor,
    cu_seqlens: tl.tensor,
    count: tl.tensor,
    sequences: tl.tensor,
    padded: tl.tensor,
    dim: tl.tensor,
    slots: tl.tensor,
    sharing: tl.tensor,
    FLOOR_BITS: tl.constexpr,
    RULE: tl.constexpr,
    ADDEND: tl.constexpr,
    ARE_CODES: tl.constexpr,
    TYPE: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    DIM_DIVISOR: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """With no `descale` to write, this is the first pass, which gathers the amax. A sequence has
    `slots` amaxes or `given` descales, each for `sharing` heads.

    Hazard: the ptxas of Triton 3.6 (CUDA 12.8) gives wrong bytes when the result of an FP8 cast is
    packed into a word and also has a second use. So each copy has a load and a cast of its own, and
    `dim` is never a constant, which would fold the padding's casts into one.
    """
    row, head = tl.program_id(0) * PAD, tl.program_id(1)
    if descale is None:  # backwards, so that the second pass starts with what L2 still holds
        head = tl.num_programs(1) - 1 - head
    sequence = sequence_at(cu_seqlens, count, sequences, row)
    first, length, start = span(cu_seqlens, count, sequence)
    tokens = row - start + tl.arange(0, PAD)
    channels = tl.arange(0, WIDTH)
    dim = dim // DIM_DIVISOR * DIM_DIVISOR  # tells the compiler that loads may be wide
    source = tile_pointers(x, strides, sequence, first + tokens, head, channels)
    mask = ((tokens >= 0) & (tokens < length))[:, None] & (channels < dim)[None, :]
    slot = sequence * slots + head // sharing
    if descale is None:
        bits = magnitude_bits(tl.load(source, mask, 0.0))
        tl.atomic_max(amax + slot, tl.max(bits), sem="relaxed")
    else:
        if given is None:
            bounds = (FLOOR_BITS, INF_BITS)
            scale, own = scales_of(tl.load(amax + slot), bounds, RULE)
        else:  # the dots' callers take a descale to be positive
            signed = tl.load(given + slot)
            own = tl.where(signed == 0, 1.0, tl.abs(signed))
            scale = tl.div_rn(signed, own) if ARE_CODES else tl.div_rn(1.0, signed)
        if row == start:
            tl.store(descale + sequence * tl.num_programs(1) + head, own)
        rows = row + tl.arange(0, PAD)
        stride = (padded // PAD).to(tl.int64) * PAD  # tells the compiler that it is aligned
        if by_token is not None:
            values = tl.load(source, mask, 0.0).to(tl.float32) * scale
            codes = _stored(values, TYPE, ADDEND, TOKEN_BLOCK, by_token.dtype.element_ty)
            tl.store(by_token + (head * stride + rows)[:, None] * WIDTH + channels[None, :], codes)
        if by_channel is not None:
            values = tl.load(source, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
            AS: tl.constexpr = by_channel.dtype.element_ty
            codes = tl.trans(_stored(values * scale, TYPE, ADDEND, CHANNEL_BLOCK, AS))
            lines = (head * WIDTH + channels) * stride
            codes = operand_order(codes) if AS.is_fp8() else codes
            tl.store(by_channel + lines[:, None] + rows[None, :], codes)


def cast(
    x: torch.Tensor,
    tokens: Tokens,
    casts: dict[str, InputCast | None],
    dtype: torch.dtype,
    given: torch.Tensor | None = None,
    group: int = 1,
    dry: bool = False,
) -> Codes:
    """`x` is (batch, token, head, dim), with any strides. `group` of its heads read one KV head.

    `casts` has "by_token", "by_channel" or both, which differ at most in their MX blocks. With a
    cast of None, `x` is on its grid already: codes if `given`, one descale or one for each sequence
    and head, is there to go with it.
    """
    heads, dim = x.shape[2:]
    width, padded = padded_dim(dim), tokens.padded
    codes = Codes(
        x.new_empty((tokens.sequences, heads), dtype=torch.float32),
        x.new_empty((heads * padded, width), dtype=dtype) if "by_token" in casts else None,
        x.new_empty((heads * width, padded), dtype=dtype) if "by_channel" in casts else None,
    )
    if dry:
        return codes
    first = next(iter(casts.values()))
    # MX blocks, and values that have been restored, get a power of two that rounds nothing.
    of_head = first if first and not is_mx(first) else InputCast(E4M3, PER_HEAD, "pow2")
    whole = of_head.block is None if given is None else given.numel() == 1
    sharing = heads if whole else group if of_head.per_kv_head else 1
    slots = 0 if whole else heads // sharing
    amax = x.new_zeros(tokens.sequences * slots or 1, dtype=torch.int32) if given is None else None
    rule = rule_for((first or of_head).element, of_head.rule)
    constants: dict[str, Any] = {
        "FLOOR_BITS": int(np.float32(of_head.amax_floor).view(np.int32)),
        "RULE": rule,
        "ADDEND": rule.addend,
        "ARE_CODES": first is None,
        "TYPE": first and TRITON_DTYPES[first.element],
        "TOKEN_BLOCK": _block(casts.get("by_token")),
        "CHANNEL_BLOCK": _block(casts.get("by_channel")),
    }
    for outputs in ((None, None, None), codes)[given is not None :]:
        _cast_kernel[padded // PAD.value, heads](
            x, x.stride(), *outputs, amax, given, tokens.cu_seqlens, tokens.count,
            tokens.sequences, padded, dim, slots, sharing,
            **constants if outputs is codes else dict.fromkeys(constants),
            DIM_DIVISOR=math.gcd(dim, 16), WIDTH=width, num_warps=8, enable_fp_fusion=False,
        )  # fmt: skip
    return codes


def _block(cast: InputCast | None) -> int:
    return 64 * cast.block[0] + cast.block[2] if cast and cast.block and is_mx(cast) else 0
