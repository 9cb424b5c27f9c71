"""Launch the split-KV kernel: choose its tiles, and how many programs share a sequence's keys."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...reference.ops.attention.options import Options
from ..device import processor_count
from ..launching import launch
from .arguments import Scores
from .call import Forward, Scaled, Tensors
from .jobs import window_sides
from .padding import PAD, Strided, padded_count, padded_dim
from .passes import new_forward
from .plan import Plan
from .portable.split import Operand, Results, SplitConfig, merge_kernel, split_kernel
from .scheme import PER_HEAD, TileCast, is_foreign

MOST_SPLITS = 1024
_MOST_ROWS = 32  # of tokens times heads, for `attention` to take this kernel
_LEAST_KEYS = 256  # of a split, when the cache is full
_WARPS_AT_ONCE = 8  # on one processor: its registers hold that many with 255 for each thread
_P_SCALE = 2.0**14  # keeps a small P out of fp16's subnormals
_MERGE_TILE = 4096
_USES = "q", "k", "v_for_out"


class Pages(NamedTuple):
    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor | None


class Casts(NamedTuple):
    """What a recipe casts to FP8 in the kernel. See `SplitConfig`."""

    p: TileCast | None = None
    q: TileCast | None = None


def decode_casts(plan: Plan, tensors: Tensors) -> Casts | None:
    """The recipe's casts, if this kernel can stand in for a forward pass of `attention`: a few
    queries meet more than a tile of keys, which need no cast, and no gradient will follow."""
    call, shape, recipe = plan.call, plan.shape, plan.recipe
    few = shape.q_tokens == 1 or shape.q_tokens * shape.group <= _MOST_ROWS
    others = tensors.alibi_slopes, tensors.dropout_seed, tensors.mask, tensors.bias
    if not few or shape.k_tokens <= PAD.value or shape.packed or plan.is_empty or call.training:
        return None
    if call.return_amax or tensors.params or any(x is not None for x in others):
        return None
    if any(is_foreign(x.dtype, plan.device) for x, _ in tensors.inputs.values()):
        return None
    q, k, v = (plan.copy(use).cast for use in _USES)
    if k or v or recipe.cast_of("out") or recipe.fast_accumulator:
        return None
    if recipe.operand_format and not q:
        return Casts()
    if plan.wide or plan.scheme.p_forward.kind != "fixed":
        return None
    if q and (q.block != PER_HEAD or q.per_kv_head):
        return None
    return Casts(plan.scheme.p_forward, TileCast.of_result(q) if q else None)


def decode(plan: Plan, tensors: Tensors, casts: Casts) -> Forward:
    """The forward pass of a call for which `decode_casts` has found `casts`."""
    results = new_forward(plan, tensors)

    def by_head(descale: Tensor) -> Tensor:
        return descale.view(1, 1, 1) if descale.numel() == 1 else descale[:, None]

    inputs = (tensors.inputs[plan.copy(use).source] for use in _USES)
    q, k, v = (Scaled(plan.view(x), None if d is None else by_head(d)) for x, d in inputs)
    lse = results.lse.transpose(1, 2) if plan.options.lse_layout == "bhs" else results.lse
    launch_splits(
        (q, k, v), (plan.view(results.out), lse), plan.options, tensors.sinks, None, casts
    )
    return results


def launch_splits(
    inputs: tuple[Scaled, Scaled, Scaled],
    results: tuple[Tensor, Tensor],
    options: Options,
    sinks: Tensor | None,
    pages: Pages | None,
    casts: Casts,
    splits: int | None = None,
) -> None:
    """Fill `results`, which are out and the LSE.

    Every tensor begins with the axes (sequence, token, head), or a cache with (page, slot, head),
    and descales broadcast to those. A packed q has one sequence of all the tokens.
    """
    (q, _), (k, _), (v, _) = inputs
    block_table, seq_lens, cu_seqlens_q = pages or (None, None, None)
    batch, q_count, heads, _ = q.shape
    sequences = batch if seq_lens is None else len(seq_lens)
    k_count = k.shape[1] * (1 if block_table is None else block_table.shape[1])
    k_count *= len(k) > 0  # with no page at all, only a length of 0 is right
    config, warps, stages = _config(inputs, sequences, pages is not None, options, casts)
    tiles_of_heads = k.shape[2] * triton.cdiv(config.group, config.heads)
    tiles = padded_count(q_count, sequences, cu_seqlens_q is not None, config.tokens)
    tiles //= config.tokens
    if splits is None:  # as many as run at once, since a second wave would leave the memory idle
        busy = min(tiles, batch * q_count) * tiles_of_heads
        room = processor_count(q.device) * _WARPS_AT_ONCE // warps
        seen = k_count if options.left < 0 else min(k_count, options.left + q_count)
        splits = max(min(room // busy, seen // _LEAST_KEYS, MOST_SPLITS), 1)

    out, lse = map(_strided, results)
    final = target = Results(out, lse, math.log(2) * options.lse_unit, options.empty_lse)
    if splits > 1:
        lses = q.new_empty((batch, q_count, heads * splits), dtype=torch.float32)
        outs = lses.new_empty((*lses.shape, v.shape[-1]))
        target = Results(_strided(outs), _strided(lses), 1.0, -math.inf)
    operands = tuple(Operand(*map(_strided, pair)) for pair in inputs)
    scores = Scores(options.softmax_scale, options.softcap or None, sinks=sinks)
    launch(
        split_kernel, (tiles * tiles_of_heads, splits), operands, scores, target, cu_seqlens_q,
        block_table, seq_lens, q_count, k_count, sequences, len(k),
        0 if block_table is None else block_table.stride(0), *window_sides(options),
        int(options.causal_align != "top_left"), tiles_of_heads, config, num_warps=warps,
        num_stages=stages, enable_fp_fusion=False,
    )  # fmt: skip
    if splits > 1:
        height = max(triton.next_power_of_2(splits), 8)
        channels = min(max(_MERGE_TILE // height, 8), config.v_width)
        launch(
            merge_kernel, (batch * q_count * heads, triton.cdiv(v.shape[-1], channels)), outs, lses,
            final, q_count, heads, splits, height, channels,
            num_warps=1 if height * channels <= _MERGE_TILE // 4 else 4, enable_fp_fusion=False,
        )  # fmt: skip


def _config(
    inputs: tuple[Scaled, Scaled, Scaled],
    sequences: int,
    paged: bool,
    options: Options,
    casts: Casts,
) -> tuple[SplitConfig, int, int]:
    """The kernel's constants, warps and pipeline stages.

    For decode at dim 128, one warp takes 16 rows and 32 keys a step: it needs no barrier, and the
    other programs on its processor hide its waits. More rows or channels take more warps.
    """
    (q, _), (k, _), (v, _) = inputs
    dim, group = q.shape[-1], q.shape[2] // k.shape[2]
    # One instruction widens two FP8 codes to fp16, and bf16 would take two more.
    dtype = tl.bfloat16 if {k.dtype, v.dtype} & {torch.bfloat16, torch.float32} else tl.float16
    width, v_width = padded_dim(dim), padded_dim(v.shape[-1])
    widths = (width,) if dim <= 256 or dim == width else (width // 2, padded_dim(dim - width // 2))
    wanted, size = triton.cdiv(q.shape[0] * q.shape[1], sequences) * group, max(width, v_width)
    rows = min(max(triton.next_power_of_2(wanted), 16), 64, 8192 // size)
    warps = rows // 16 if size <= 128 else 4
    keys = 16 if k.itemsize > 1 and warps == 1 else 32
    # Two steps are in flight, and as many page numbers ahead of them, if shared memory has room.
    ahead = 2 if size * max(k.itemsize, v.itemsize) <= 512 else 1
    stages = 1 + ahead * (2 if paged else 1)
    heads, page_size = min(group, rows), k.shape[1] if paged else 0
    by_key = [d is not None and (d.shape[1] > 1 or (paged and len(d) > 1)) for _, d in inputs]
    # Triton does not pipeline the load of an FP8 tile that feeds both dots, so that is read twice.
    v_is_k = (v.data_ptr(), v.stride(), v.dtype) == (k.data_ptr(), k.stride(), k.dtype)
    v_is_k &= v.itemsize > 1 and v_width == widths[0] and v.shape[-1] <= dim
    config = SplitConfig(
        rows=rows, tokens=rows // heads, heads=heads, group=group, keys=keys,
        page_size=page_size, run=math.gcd(page_size, keys), windowed=options.left >= 0,
        dim=dim, v_dim=v.shape[-1], widths=widths,
        v_width=v_width, v_is_k=v_is_k, by_key=(by_key[1], by_key[2]), dtype=dtype,
        p_scale=casts.p.scale if casts.p else _P_SCALE, p_cast=casts.p, q_cast=casts.q,
    )  # fmt: skip
    return config, warps, stages


def _strided(x: Tensor | None) -> Strided:
    """An axis of one element has a stride of 0, which broadcasts it."""
    if x is None:
        return Strided(None, (0,), None)
    strides = [stride * (n > 1) for n, stride in zip(x.shape, x.stride(), strict=True)]
    return Strided(x, tuple(strides[: 3 if x.stride(-1) == 1 else 4]), x.shape[-1])
