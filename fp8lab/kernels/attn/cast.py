"""Make the padded copies that the dots read, with one descale for each sequence and head."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl

from ...reference.numerics.formats import E4M3
from ...reference.numerics.rounding import InputCast
from ...reference.ops.attention.precondition import rotation_size
from ...reference.ops.attention.problem import of_keys
from ..device import is_simulated, processor_count
from ..launching import launch
from ..scales import INF_BITS, Rule, magnitude_bits, rule_for, scales_of
from .call import Scaled, Tensors
from .padding import PAD, Axis, Strided, operand_order, padded_dim, sequence_at, span, tile_pointers
from .plan import Plan
from .precondition import Change, changed, store_offsets
from .rounding import mx_rounded
from .scheme import PER_HEAD, TRITON_DTYPES, bits_of, is_mx

_SIZES = ["count", "sequences", "padded", "group", "dim", "slots", "sharing", "lead"]
_MOST_WAITING = tl.constexpr(128)  # programs that may have to wait for one another
_LEAD_PROGRAMS = 200  # nearly as many as run at once. With more, L2 loses what they have read


@dataclass(frozen=True)
class _Config:
    step: str  # "amax", "cast", "both" or "ahead"
    rule: Rule  # of the descale of a head
    floor_bits: int  # the least amax
    dtype: tl.dtype | None  # that of the cast, or None if the input has been rounded already
    blocks: tuple[tuple[int, int] | None, ...]  # each copy's MX block: tokens and channels
    width: int
    dim_divisor: int
    rotation: int


@triton.jit
def _post_amax(words: tl.tensor, values: tl.tensor) -> None:
    """Each program has a word for its amax. The sign bit says that it has been written."""
    words += tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(words, tl.max(magnitude_bits(values)) | -(2**31), cache_modifier=".cg")


@triton.jit
def _await_amax(words: tl.tensor, head: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The largest of the amaxes of a head's `count` tiles from `first` on, once all are posted.

    A GPU starts programs in order. Those that are awaited have started before this one, or are so
    few that there is room for all of them.
    """
    words += head * tl.num_programs(0)
    stop, largest = tl.minimum(first + count, tl.num_programs(0)), 0
    for at in range(first, stop, _MOST_WAITING):
        others, found = words + tl.minimum(at + tl.arange(0, _MOST_WAITING), stop - 1), 0
        while found >= 0:  # a word that is still 0 is larger than any that has been written
            found = tl.max(tl.load(others, volatile=True))
        largest = tl.maximum(largest, found & (2**31 - 1))
    return largest


@triton.jit
def _stored(x: tl.tensor, AS: tl.constexpr, CONFIG: tl.constexpr, COPY: tl.constexpr) -> tl.tensor:
    if CONFIG.blocks[COPY] is not None:
        HIGH: tl.constexpr = CONFIG.blocks[COPY][0]
        x = mx_rounded(x, CONFIG.dtype, CONFIG.rule.addend, HIGH, CONFIG.blocks[COPY][1])
    elif CONFIG.dtype is not None and not AS.is_fp8():
        x = x.to(CONFIG.dtype).to(tl.float32)
    return x.to(AS)


@triton.jit(do_not_specialize=_SIZES)
def _cast_kernel(
    x: tl.tensor,
    strides: tl.tuple,
    by_token: tl.tuple,
    by_channel: tl.tuple,
    change: Change,
    given: tl.tensor,
    amax: tl.tensor,
    cu_seqlens: tl.tensor,
    count: tl.tensor,
    sequences: tl.tensor,
    padded: tl.tensor,
    group: tl.tensor,
    dim: tl.tensor,
    slots: tl.tensor,
    sharing: tl.tensor,
    lead: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """A sequence has `slots` amaxes or `given` descales, each for `sharing` heads.

    With a scale for each sequence and head, one launch can do what "amax" and then "cast" do in
    two. In the step "both", a program posts the amax of its own tile and waits for the others'. In
    "ahead" it posts that of the same rows `lead` heads on, and the grid begins with that many heads
    that only post. So a program seldom waits, and unless a head is huge, its own tile is in L2.

    Hazard: the ptxas of Triton 3.6 (CUDA 12.8) gives wrong bytes when the result of an FP8 cast is
    packed into a word and also has a second use. So each copy has a load and a cast of its own, and
    `dim` is never a constant, which would fold the padding's casts into one.
    """
    WIDTH: tl.constexpr = CONFIG.width
    row, head, heads = tl.program_id(0) * PAD, tl.program_id(1) - lead, tl.num_programs(1) - lead
    if CONFIG.step == "amax":  # backwards, so that the cast starts with what L2 still holds
        head = heads - 1 - head
    axis = Axis(cu_seqlens, count, padded)
    sequence = sequence_at(axis, sequences, row)
    first, length, start = span(axis, sequence)
    tokens, channels = row - start + tl.arange(0, PAD), tl.arange(0, WIDTH)
    # These two tell the compiler that accesses may be wide.
    dim = dim // CONFIG.dim_divisor * CONFIG.dim_divisor
    stride = (padded // PAD).to(tl.int64) * PAD
    source = tile_pointers(
        Strided(x, strides, dim, None, None), sequence, first + tokens, head, channels
    )
    mask = ((tokens >= 0) & (tokens < length))[:, None] & (channels < dim)[None, :]
    slot, own_slot = sequence * slots + head // sharing, sequence * heads + head
    rows = row + tl.arange(0, PAD)

    values = tl.load(source, mask & (head >= 0), 0.0)
    if CONFIG.step == "ahead":
        if head + lead < heads:
            coming = tl.load(source + lead.to(tl.int64) * strides[2], mask, 0.0).to(tl.float32)
            _post_amax(amax, changed(coming, mask, change, (own_slot + lead) // group, 0))
        if head < 0:
            return
    values = values.to(tl.float32)
    if change.offsets is not None and CONFIG.step != "amax":
        store_offsets(values, change, own_slot // group, head * stride + rows)
    values = changed(values, mask, change, own_slot // group, CONFIG.rotation)
    if CONFIG.step == "amax":
        tl.atomic_max(amax + slot, tl.max(magnitude_bits(values)), sem="relaxed")
        return
    if given is not None:  # the dots' callers take a descale to be positive
        signed = tl.load(given + slot)
        descale = tl.where(signed == 0, 1.0, tl.abs(signed))
        scale = tl.div_rn(signed, descale) if CONFIG.dtype is None else tl.div_rn(1.0, signed)
    else:
        if CONFIG.step == "both":
            _post_amax(amax, values)
        if CONFIG.step == "cast":
            largest = tl.load(amax + slot)
        else:
            largest = _await_amax(amax, head, start // PAD, tl.cdiv(length, PAD))
        RULE: tl.constexpr = CONFIG.rule
        bounds = CONFIG.floor_bits, INF_BITS
        scale, descale = scales_of(largest, bounds, RULE)
    is_first = row == start
    if by_token is not None:
        tl.store(by_token.descale + own_slot, descale, is_first)
        codes = _stored(values * scale, by_token.data.dtype.element_ty, CONFIG, 0)
        lines = (head * stride + rows) * WIDTH
        tl.store(by_token.data + lines[:, None] + channels[None, :], codes)
    if by_channel is not None:
        if by_token is not None:
            values = tl.load(source, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
        tl.store(by_channel.descale + own_slot, descale, is_first)
        AS: tl.constexpr = by_channel.data.dtype.element_ty
        codes = tl.trans(_stored(values * scale, AS, CONFIG, 1))
        lines = (head * WIDTH + channels) * stride
        codes = operand_order(codes) if AS.is_fp8() else codes
        tl.store(by_channel.data + lines[:, None] + rows[None, :], codes)


def make_copies(
    plan: Plan,
    tensors: Tensors,
    uses: Iterable[str],
    rooms: Mapping[str, Scaled],
    changes: Mapping[str, Change],
) -> dict[str, Scaled]:
    """New copies for `uses`, and copies in the given `rooms`, which go by use too. Two that differ
    at most in their MX blocks share a launch, unless one has a change."""
    copies, like = dict(rooms), tensors.first
    for use in (use for use in uses if use not in rooms):
        _, _, dtype, shape = plan.copy(use)
        descale = like.new_empty((plan.shape.sequences, plan.heads(use)), dtype=torch.float32)
        copies[use] = Scaled(like.new_empty(shape, dtype=dtype), descale)
    launches: dict[tuple[Any, ...], list[str]] = {}
    for use in copies:
        source, cast, _, _ = plan.copy(use)
        shared = replace(cast, block=None) if cast and is_mx(cast) else cast
        key = source, use if use in changes else "", shared
        launches.setdefault(key, ["", ""])["_for_" in use] = use
    for (source, changed_use, _), pair in launches.items():
        casts = [plan.copy(use).cast if use else None for use in pair]
        targets = [copies.get(use) for use in pair]
        _launch(plan, tensors, source, casts, targets, changes.get(changed_use, Change()))
    return copies


def _steps(
    plan: Plan, tiles: int, heads: int, by_head: bool, rotated: bool
) -> tuple[list[str], int]:
    """The launches of a cast that must find its amaxes, and the `lead`. A head has `tiles`."""
    waiting = tiles if plan.shape.packed else tiles // plan.shape.sequences
    room = 1 if is_simulated() else min(processor_count(plan.device), _MOST_WAITING.value)
    if not by_head or torch.version.hip:
        return ["amax", "cast"], 0
    if not rotated:
        return ["ahead"], min(triton.cdiv(_LEAD_PROGRAMS + waiting, tiles), heads)
    # The other steps rotate each tile twice, which costs more than the waiting.
    return ["both"] if waiting <= room and not plan.shape.packed else ["amax", "cast"], 0


def _launch(
    plan: Plan,
    tensors: Tensors,
    source: str,
    casts: list[InputCast | None],
    targets: list[Scaled | None],
    change: Change,
) -> None:
    (x, given), cast, shape = tensors.inputs[source], casts[0] or casts[1], plan.shape
    if given is None and cast and cast.descale:
        given = x.new_full((1,), cast.descale, dtype=torch.float32)
    if x.dtype.itemsize == 1 and plan.wide:
        x = x.bfloat16()  # Triton reads only the device's own FP8
    # MX blocks, and values that have been restored, get a power of two that rounds nothing.
    of_head = cast if cast and not is_mx(cast) else InputCast(E4M3, PER_HEAD, "pow2")
    heads, padded, dim = plan.heads(source), plan.padded(source), x.shape[-1]
    group, tiles = heads // shape.kv_heads, padded // PAD.value
    whole = of_head.block is None if given is None else given.numel() == 1
    sharing = heads if whole else group if of_head.per_kv_head else 1
    slots = 0 if whole else heads // sharing
    steps, lead, amax = ["cast"], 0, None
    if given is None:
        steps, lead = _steps(plan, tiles, heads, slots == heads, change.balance is not None)
        words = tiles * heads if len(steps) == 1 else shape.sequences * slots or 1
        amax = x.new_zeros(words, dtype=torch.int32)
    rule, width = rule_for((cast or of_head).element, of_head.rule), padded_dim(dim)
    blocks = tuple(c.block[::2] if c and c.block and is_mx(c) else None for c in casts)
    rotation = 0 if change.balance is None else rotation_size(dim)
    # Two programs must fit on a processor, so that one loads while the other waits.
    limits = {"maxnreg": 128} if rotation and width <= 128 and not torch.version.hip else {}
    cu_seqlens = tensors.cu_seqlens_k if of_keys(source) else tensors.cu_seqlens_q
    for step in steps:
        config = _Config(
            step, rule, bits_of(of_head.amax_floor), cast and TRITON_DTYPES[cast.element], blocks,
            width, math.gcd(dim, 16), rotation,
        )  # fmt: skip
        launch(
            _cast_kernel, (tiles, heads + lead), x, plan.view(x).stride(),
            *((None, None) if step == "amax" else targets), change, given, amax, cu_seqlens,
            plan.tokens(source), shape.sequences, padded, group, dim, slots, sharing, lead, config,
            num_warps=8, enable_fp_fusion=False, **limits,
        )  # fmt: skip
