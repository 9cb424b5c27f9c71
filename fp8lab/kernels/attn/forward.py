"""The forward kernel: online softmax, with each tile's P·V promoted to float32."""

import math

import torch
import triton
import triton.language as tl

from ...reference.recipes import FP8LAB
from ..scales import load_descale
from .cast import Codes, tiles_of
from .padding import operand_order, sequence_at, span, tile_pointers
from .plan import KEY_TILE, SIZES, Plan, diagonal, key_bounds, logit_scale, visible

_P_SCALE = tl.constexpr(float(FP8LAB.p_forward.scale or 1))
_LOG2_P_SCALE = tl.constexpr(math.log2(_P_SCALE.value))
_BELOW_ANY_DOT = tl.constexpr(-(2.0**30))  # finite, as -inf times a scale of 0 would be NaN


@triton.jit(do_not_specialize=SIZES)
def _forward_kernel(
    q_tiles: tl.tensor_descriptor,
    k_tiles: tl.tensor_descriptor,
    v_transposed: tl.tensor_descriptor,
    q_amax: tl.tensor,
    k_amax: tl.tensor,
    v_amax: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    lse: tl.tensor,
    row_stats: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    q_count: tl.tensor,
    k_count: tl.tensor,
    q_padded: tl.tensor,
    k_padded: tl.tensor,
    sequences: tl.tensor,
    group: tl.tensor,
    softmax_scale: tl.tensor,
    CAUSAL: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = q_padded - (tl.program_id(0) + 1) * ROWS  # causal: the longest rows start first
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    channel = tl.program_id(2) * CHANNELS
    sequence = sequence_at(cu_seqlens_q, q_count, sequences, row)
    q_first, q_length, q_start = span(cu_seqlens_q, q_count, sequence)
    _, k_length, k_start = span(cu_seqlens_k, k_count, sequence)
    if (row < q_start) | (row - q_start >= q_length):
        return

    kv_head = head // group
    kv_scales = sequence * (heads // group) + kv_head
    q_descale = load_descale(q_amax + sequence * heads + head)
    to_logit = logit_scale(softmax_scale, q_descale, load_descale(k_amax + kv_scales))
    queries = row - q_start + tl.arange(0, ROWS)
    offset = diagonal(q_length, k_length, CAUSAL)
    bounds = key_bounds(row - q_start, ROWS, k_length, offset)

    q = q_tiles.load([head * q_padded + row, 0])
    shift = tl.full([ROWS], 1e38, tl.float32)  # log2 of P's scale, less the largest logit so far
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, CHANNELS], tl.float32)
    for masked in tl.static_range(2):
        for key in range(bounds[masked], bounds[masked + 1], KEY_TILE):
            s = tl.dot(q, k_tiles.load([kv_head * k_padded + k_start + key, 0]).T)
            if masked:
                mask = visible(queries, key, k_length, offset)
                s = tl.where(mask, s, _BELOW_ANY_DOT)
            new_shift = tl.minimum(shift, tl.fma(tl.max(s, 1), -to_logit, _LOG2_P_SCALE))
            p = tl.exp2(tl.fma(s, to_logit, new_shift[:, None]))
            if masked:
                p = tl.where(mask, p, 0.0)
            rescale = tl.exp2(new_shift - shift)
            shift = new_shift
            total = tl.fma(total, rescale, tl.sum(p, 1))
            v = v_transposed.load([kv_head * WIDTH + channel, k_start + key])
            # Handing `acc` to the dot would keep it in the tensor core, which cuts every partial
            # sum toward zero and so loses a third of a sum over 32,768 keys.
            acc = tl.fma(acc, rescale[:, None], tl.dot(operand_order(p.to(tl.float8e4nv)), v.T))

    blind = total == 0
    total = tl.where(blind, 1.0, total)
    channels = channel + tl.arange(0, CHANNELS)
    exists = queries < q_length
    tl.store(
        tile_pointers(out, out_strides, sequence, q_first + queries, head, channels),
        acc * (1.0 / total)[:, None] * load_descale(v_amax + kv_scales),
        mask=exists[:, None] & (channels < DIM)[None, :],
    )
    if channel == 0:
        lse2 = tl.log2(total) - shift
        line = head if cu_seqlens_q is not None else sequence * heads + head
        tl.store(
            lse + line.to(tl.int64) * q_count + q_first + queries,
            tl.where(blind, -float("inf"), lse2 * 0.6931471805599453),
            mask=exists,
        )
        if row_stats is not None:
            # With an LSE of +inf the backward finds P = 0 on these rows, and needs no mask.
            skipped = blind | ~exists
            stats = row_stats + 2 * head.to(tl.int64) * q_padded + row + tl.arange(0, ROWS)
            tl.store(stats, tl.where(skipped, float("inf"), lse2))
            tl.store(stats + q_padded, tl.where(skipped, 0.0, _P_SCALE / total))


def forward(
    plan: Plan, q: Codes, k: Codes, v: Codes, out: torch.Tensor, lse: torch.Tensor, training: bool
) -> torch.Tensor | None:
    """Fill `out` and `lse`. When `training`, return each row's base-2 LSE and its largest P."""
    tuning = plan.tuning("forward")
    rows, keys = tuning["ROWS"], KEY_TILE.value
    row_stats = lse.new_empty((plan.heads, 2, plan.queries.padded)) if training else None
    _forward_kernel[plan.grid(plan.queries, rows, plan.heads)](
        tiles_of(q.by_token, rows, plan.width),
        tiles_of(k.by_token, keys, plan.width),
        tiles_of(v.by_channel, plan.channels, keys),
        q.amax, k.amax, v.amax, out, out.stride(), lse, row_stats,
        **plan.arguments(), **tuning,
    )  # fmt: skip
    return row_stats
