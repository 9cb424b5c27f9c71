"""Make the padded copies that the dots read, with one descale for each sequence and head."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
import triton
import triton.language as tl

from ...reference.numerics.formats import E4M3
from ...reference.numerics.rounding import InputCast
from ...reference.ops.attention.problem import of_keys
from ..scales import INF_BITS, Rule, magnitude_bits, rule_for, scales_of
from .call import Scaled, Tensors
from .padding import PAD, Axis, Strided, operand_order, padded_dim, sequence_at, span, tile_pointers
from .plan import Plan
from .rounding import mx_rounded
from .scheme import PER_HEAD, TRITON_DTYPES, is_mx


@dataclass(frozen=True)
class _Config:
    rule: Rule  # of the descale of a head
    floor_bits: int  # the least amax
    dtype: tl.dtype | None  # that of the cast, or None if the input has been rounded already
    blocks: tuple[tuple[int, int] | None, ...]  # each copy's MX block: tokens and channels


@triton.jit
def _stored(x: tl.tensor, AS: tl.constexpr, CONFIG: tl.constexpr, COPY: tl.constexpr) -> tl.tensor:
    if CONFIG.blocks[COPY] is not None:
        HIGH: tl.constexpr = CONFIG.blocks[COPY][0]
        x = mx_rounded(x, CONFIG.dtype, CONFIG.rule.addend, HIGH, CONFIG.blocks[COPY][1])
    elif CONFIG.dtype is not None and not AS.is_fp8():
        x = x.to(CONFIG.dtype).to(tl.float32)
    return x.to(AS)


@triton.jit(do_not_specialize=["count", "sequences", "padded", "dim", "slots", "sharing"])
def _cast_kernel(
    x: tl.tensor,
    strides: tl.tuple,
    by_token: tl.tuple,
    by_channel: tl.tuple,
    amax: tl.tensor,
    given: tl.tensor,
    cu_seqlens: tl.tensor,
    count: tl.tensor,
    sequences: tl.tensor,
    padded: tl.tensor,
    dim: tl.tensor,
    slots: tl.tensor,
    sharing: tl.tensor,
    CONFIG: tl.constexpr,
    DIM_DIVISOR: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """With no CONFIG this is the first pass, which gathers the amax. A sequence has `slots` amaxes
    or `given` descales, each for `sharing` heads.

    Hazard: the ptxas of Triton 3.6 (CUDA 12.8) gives wrong bytes when the result of an FP8 cast is
    packed into a word and also has a second use. So each copy has a load and a cast of its own, and
    `dim` is never a constant, which would fold the padding's casts into one.
    """
    row, head = tl.program_id(0) * PAD, tl.program_id(1)
    if CONFIG is None:  # backwards, so that the second pass starts with what L2 still holds
        head = tl.num_programs(1) - 1 - head
    axis = Axis(cu_seqlens, count, padded)
    sequence = sequence_at(axis, sequences, row)
    first, length, start = span(axis, sequence)
    tokens, channels = row - start + tl.arange(0, PAD), tl.arange(0, WIDTH)
    dim = dim // DIM_DIVISOR * DIM_DIVISOR  # tells the compiler that loads may be wide
    source = tile_pointers(Strided(x, strides, dim), sequence, first + tokens, head, channels)
    mask = ((tokens >= 0) & (tokens < length))[:, None] & (channels < dim)[None, :]
    slot = sequence * slots + head // sharing
    if CONFIG is None:
        bits = magnitude_bits(tl.load(source, mask, 0.0))
        tl.atomic_max(amax + slot, tl.max(bits), sem="relaxed")
    else:
        if given is None:
            RULE: tl.constexpr = CONFIG.rule
            bounds = CONFIG.floor_bits, INF_BITS
            scale, descale = scales_of(tl.load(amax + slot), bounds, RULE)
        else:  # the dots' callers take a descale to be positive
            signed = tl.load(given + slot)
            descale = tl.where(signed == 0, 1.0, tl.abs(signed))
            scale = tl.div_rn(signed, descale) if CONFIG.dtype is None else tl.div_rn(1.0, signed)
        rows, own_slot = row + tl.arange(0, PAD), sequence * tl.num_programs(1) + head
        stride = (padded // PAD).to(tl.int64) * PAD  # tells the compiler that it is aligned
        if by_token is not None:
            tl.store(by_token.descale + own_slot, descale, row == start)
            values = tl.load(source, mask, 0.0).to(tl.float32) * scale
            codes = _stored(values, by_token.data.dtype.element_ty, CONFIG, 0)
            lines = (head * stride + rows) * WIDTH
            tl.store(by_token.data + lines[:, None] + channels[None, :], codes)
        if by_channel is not None:
            tl.store(by_channel.descale + own_slot, descale, row == start)
            values = tl.load(source, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
            AS: tl.constexpr = by_channel.data.dtype.element_ty
            codes = tl.trans(_stored(values * scale, AS, CONFIG, 1))
            lines = (head * WIDTH + channels) * stride
            codes = operand_order(codes) if AS.is_fp8() else codes
            tl.store(by_channel.data + lines[:, None] + rows[None, :], codes)


def make_copies(
    plan: Plan, tensors: Tensors, uses: Iterable[str], rooms: Mapping[str, Scaled]
) -> dict[str, Scaled]:
    """New copies for `uses`, and copies in the given `rooms`, which go by use too. Two that differ
    at most in their MX blocks share a launch."""
    copies, like = dict(rooms), tensors.first
    for use in (use for use in uses if use not in rooms):
        descale = like.new_empty((plan.shape.sequences, plan.heads(use)), dtype=torch.float32)
        copies[use] = Scaled(
            like.new_empty(plan.copy(use).shape, dtype=plan.copy(use).dtype), descale
        )
    launches: dict[tuple[str, InputCast | None], list[str]] = {}
    for use in copies:
        source, cast, _, _ = plan.copy(use)
        shared = replace(cast, block=None) if cast and is_mx(cast) else cast
        launches.setdefault((source, shared), ["", ""])["_for_" in use] = use
    for (source, _), pair in launches.items():
        casts = [plan.copy(use).cast if use else None for use in pair]
        _launch(plan, tensors, source, casts, [copies.get(use) for use in pair])
    return copies


def _launch(
    plan: Plan,
    tensors: Tensors,
    source: str,
    casts: list[InputCast | None],
    targets: list[Scaled | None],
) -> None:
    (x, given), cast, shape = tensors.inputs[source], casts[0] or casts[1], plan.shape
    if given is None and cast and cast.descale:
        given = x.new_full((1,), cast.descale, dtype=torch.float32)
    if x.dtype.itemsize == 1 and plan.wide:
        x = x.bfloat16()  # Triton reads only the device's own FP8
    # MX blocks, and values that have been restored, get a power of two that rounds nothing.
    of_head = cast if cast and not is_mx(cast) else InputCast(E4M3, PER_HEAD, "pow2")
    heads, padded, dim = plan.heads(source), plan.padded(source), x.shape[-1]
    whole = of_head.block is None if given is None else given.numel() == 1
    sharing = heads if whole else heads // shape.kv_heads if of_head.per_kv_head else 1
    slots = 0 if whole else heads // sharing
    amax = x.new_zeros(shape.sequences * slots or 1, dtype=torch.int32) if given is None else None
    config = _Config(
        rule_for((cast or of_head).element, of_head.rule),
        int(np.float32(of_head.amax_floor).view(np.int32)),
        cast and TRITON_DTYPES[cast.element],
        tuple(c.block[::2] if c and c.block and is_mx(c) else None for c in casts),
    )
    cu_seqlens = tensors.cu_seqlens_k if of_keys(source) else tensors.cu_seqlens_q
    for constants in (None, config)[given is not None :]:
        _cast_kernel[padded // PAD.value, heads](
            x, plan.view(x).stride(), *(targets if constants else (None, None)), amax, given,
            cu_seqlens, plan.tokens(source), shape.sequences, padded, dim, slots, sharing,
            constants, math.gcd(dim, 16), padded_dim(dim), num_warps=8, enable_fp_fusion=False,
        )  # fmt: skip
