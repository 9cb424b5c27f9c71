"""The forward kernel: online softmax."""

import math
from collections.abc import Mapping

import torch
import triton
import triton.language as tl

from ..scales import magnitude_bits
from .cast import tiles_of
from .padding import query_tile, row_pointers, tile_pointers
from .plan import SIZES, Plan
from .rounding import rounded
from .scores import band, kept, logit_scale, shaped, tile_bounds, visible

_BELOW_ANY_DOT = tl.constexpr(-(2.0**44))  # finite, as -inf times a scale of 0 would be NaN


@triton.jit(do_not_specialize=SIZES)
def _forward_kernel(
    q_tiles: tl.tensor_descriptor,
    k_tiles: tl.tensor_descriptor,
    v_transposed: tl.tensor_descriptor,
    descales: tl.tuple,
    p_scale: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    lse: tl.tensor,
    lse_strides: tl.tuple,
    lse_factor: tl.tensor,
    empty_lse: tl.tensor,
    row_stats: tl.tensor,
    p_amax: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    q_count: tl.tensor,
    k_count: tl.tensor,
    q_padded: tl.tensor,
    k_padded: tl.tensor,
    sequences: tl.tensor,
    group: tl.tensor,
    softmax_scale: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    softcap: tl.tensor,
    slopes: tl.tensor,
    seed: tl.tensor,
    dropout_threshold: tl.tensor,
    boost: tl.tensor,
    TOP_LEFT: tl.constexpr,
    FAST: tl.constexpr,
    LOG2_P_SCALE: tl.constexpr,
    P_KIND: tl.constexpr,
    P_TYPE: tl.constexpr,
    P_TOP: tl.constexpr,
    P_ADDEND: tl.constexpr,
    P_FLOOR: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    V_CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, sequence, query, q_first, q_length, k_length, k_start = query_tile(
        cu_seqlens_q, cu_seqlens_k, q_count, k_count, q_padded, sequences, ROWS
    )
    if (query < 0) | (query >= q_length):
        return

    head = tl.program_id(1)
    channel = tl.program_id(2) * V_CHANNELS
    kv_head = head // group
    slot = sequence * tl.num_programs(1) + head
    kv_slot = slot // group
    to_logit = logit_scale(
        softmax_scale, tl.load(descales[0] + slot), tl.load(descales[1] + kv_slot)
    )
    log2_scale = LOG2_P_SCALE if p_scale is None else tl.log2(tl.load(p_scale))
    queries = query + tl.arange(0, ROWS)
    exists = queries < q_length
    diagonal, low, high = band(q_length, k_length, left, right, TOP_LEFT)
    bounds = tile_bounds(query, k_length, low, high, ROWS, COLUMNS)

    q = q_tiles.load([head * q_padded + row, 0])
    shift = tl.full([ROWS], 1e38, tl.float32)  # log2 of P's scale, less the largest logit so far
    total = tl.zeros([ROWS], tl.float32)
    peak = tl.zeros([ROWS], tl.float32)  # the largest P that dropout has left
    acc = tl.zeros([ROWS, V_CHANNELS], tl.float32)
    for part in tl.static_range(1 if left is None else 0, 3):
        for tile in range(bounds[part], bounds[part + 1]):
            key = tile * COLUMNS
            s = tl.dot(q, k_tiles.load([kv_head * k_padded + k_start + key, 0]).T)
            s, factor, _ = shaped(s, to_logit, softcap, slopes, slot, queries + diagonal - key)
            if part != 1:
                mask = visible(queries, key, k_length, low, high, COLUMNS, left is not None, True)
                s = tl.where(mask, s, _BELOW_ANY_DOT)
            new_shift = tl.minimum(shift, tl.fma(tl.max(s, 1), -factor, log2_scale))
            p = tl.exp2(tl.fma(s, factor, new_shift[:, None]))
            if part != 1:
                p = tl.where(mask, p, 0.0)
            rescale = tl.exp2(new_shift - shift)
            shift = new_shift
            total = tl.fma(total, rescale, tl.sum(p, 1))
            if seed is not None:
                keep = kept(seed, dropout_threshold, sequence, head, query, key, ROWS, COLUMNS)
                p = tl.where(keep, p, 0.0)
                peak = tl.maximum(peak * rescale, tl.max(p, 1))
            if P_KIND == "tile":  # the padding has no say in the scale
                p = tl.where(exists[:, None], p, 0.0)
            v = v_transposed.load([kv_head * V_WIDTH + channel, k_start + key])
            codes, descale = rounded(p, P_FLOOR, v.dtype, P_KIND, P_TYPE, P_TOP, P_ADDEND)
            # A sum that stays in the tensor core is cut toward zero at every step, and so loses a
            # third of itself over 32,768 keys.
            if FAST:
                acc = tl.dot(codes, v.T, acc * rescale[:, None])
            elif P_KIND == "row" or P_KIND == "tile":
                acc = tl.fma(tl.dot(codes, v.T), descale, acc * rescale[:, None])
            else:
                acc = tl.fma(acc, rescale[:, None], tl.dot(codes, v.T))

    blind = total == 0
    total = tl.where(blind, 1.0, total)
    channels = channel + tl.arange(0, V_CHANNELS)
    tl.store(
        tile_pointers(out, out_strides, sequence, q_first + queries, head, channels),
        acc * (boost / total)[:, None] * tl.load(descales[2] + kv_slot),
        mask=exists[:, None] & (channels < V_DIM)[None, :],
    )
    if channel == 0:
        lse2 = tl.log2(total) - shift
        tl.store(
            row_pointers(lse, lse_strides, sequence, q_first + queries, head),
            tl.where(blind, empty_lse, lse2 * lse_factor),
            mask=exists,
        )
        skipped = blind | ~exists
        peak = tl.where(
            skipped, 0.0, (tl.exp2(log2_scale + peak) if seed is None else peak) / total
        )
        if p_amax is not None:
            tl.atomic_max(p_amax, tl.max(magnitude_bits(peak * boost)), sem="relaxed")
        if row_stats is not None:
            # With an LSE of +inf the backward finds P = 0 on these rows, and needs no mask.
            stats = row_stats + 2 * head.to(tl.int64) * q_padded + row + tl.arange(0, ROWS)
            tl.store(stats, tl.where(skipped, float("inf"), lse2))
            tl.store(stats + q_padded, peak)


def forward(
    plan: Plan,
    operands: Mapping[str, torch.Tensor],
    p_scale: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
    row_stats: torch.Tensor | None,
    p_amax: torch.Tensor | None,
) -> None:
    """Fill `out` and `lse`, and `row_stats` with each row's base-2 LSE and its largest P."""
    shape, options, site = plan.call.shape, plan.call.options, plan.scheme.p_forward
    tuning, (width, v_width), channels = plan.tuning("forward"), plan.widths, plan.channels[1]
    rows, keys, out = tuning["ROWS"], tuning["COLUMNS"], plan.view(out)
    _forward_kernel[plan.queries.padded // rows, shape.heads, v_width // channels](
        tiles_of(operands["q"], rows, width),
        tiles_of(operands["k"], keys, width),
        tiles_of(operands["v_for_out"], channels, keys),
        tuple(operands[f"{use}.descale"] for use in ("q", "k", "v_for_out")),
        p_scale, out, out.stride(), lse, plan.row_strides(lse),
        math.log(2) * options.lse_unit, options.empty_lse, row_stats,
        None if p_amax is None else p_amax.view(torch.int32),
        LOG2_P_SCALE=math.log2(site.rounding.scale or 1), **site.constants("P"),
        V_DIM=shape.v_dim, V_WIDTH=v_width, V_CHANNELS=channels, **plan.arguments(), **tuning,
    )  # fmt: skip
