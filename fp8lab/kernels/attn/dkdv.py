"""The second backward kernel: dK and dV.

It works on the transposed scores, (key, query), so that P and dS stay in registers.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl

from .cast import tiles_of
from .dq import TILE_STATS
from .padding import PAD, sequence_at, span, tile_pointers
from .plan import SIZES, Plan
from .rounding import rounded
from .scores import band, kept, logit_scale, shaped, tile_bounds, visible


@triton.jit(do_not_specialize=SIZES)
def _dkdv_kernel(
    q_tiles: tl.tensor_descriptor,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    do_tiles: tl.tensor_descriptor,
    q_transposed: tl.tensor_descriptor,
    do_transposed: tl.tensor_descriptor,
    descales: tl.tuple,
    dk: tl.tensor,
    dv: tl.tensor,
    strides: tl.tuple,
    query_stats: tl.tensor,
    tile_stats: tl.tensor,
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
    P_KIND: tl.constexpr,
    P_TYPE: tl.constexpr,
    P_TOP: tl.constexpr,
    P_ADDEND: tl.constexpr,
    P_FLOOR: tl.constexpr,
    DS_KIND: tl.constexpr,
    DS_TYPE: tl.constexpr,
    DS_TOP: tl.constexpr,
    DS_ADDEND: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    V_CHANNELS: tl.constexpr,
    DQ_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS
    kv_head = tl.program_id(1)
    sequence = sequence_at(cu_seqlens_k, k_count, sequences, row)
    _, q_length, q_start = span(cu_seqlens_q, q_count, sequence)
    k_first, k_length, k_start = span(cu_seqlens_k, k_count, sequence)
    key = row - k_start
    if (key < 0) | (key >= k_length):
        return

    channel = tl.program_id(2) * CHANNELS
    v_channel = tl.program_id(2) * V_CHANNELS
    k_descale = tl.load(descales[1] + sequence * tl.num_programs(1) + kv_head)
    keys = key + tl.arange(0, ROWS)
    exists = (keys < k_length)[:, None]
    diagonal, low, high = band(q_length, k_length, left, right, TOP_LEFT)
    # Queries past the end have P = 0, so a last partial tile needs no mask.
    length = tl.cdiv(q_length, COLUMNS) * COLUMNS
    bounds = tile_bounds(key, length, -high, -low, ROWS, COLUMNS)
    line = (q_padded // PAD).to(tl.int64) * PAD  # tells the compiler that it is aligned

    k = k_tiles.load([kv_head * k_padded + row, 0])
    v = v_tiles.load([kv_head * k_padded + row, 0])
    dk_acc = tl.zeros([ROWS, CHANNELS], tl.float32)
    dv_acc = tl.zeros([ROWS, V_CHANNELS], tl.float32)
    dk_unit, dv_unit = 1.0, 1.0
    for head in range(kv_head * group, (kv_head + 1) * group):
        slot = sequence * tl.num_programs(1) * group + head
        to_logit = logit_scale(softmax_scale, tl.load(descales[0] + slot), k_descale)
        if FAST:  # the sums stay in units of this head's codes
            units = tile_stats + (head * q_padded + q_start) // DQ_ROWS * TILE_STATS
            dv_own, dk_own = tl.load(units, length > 0, 1.0), tl.load(units + 1, length > 0, 1.0)
            dv_acc *= tl.div_rn(dv_unit, dv_own)
            dk_acc *= tl.div_rn(dk_unit, dk_own)
            dv_unit, dk_unit = dv_own, dk_own
        for part in tl.static_range(1 if right is None else 0, 2 if left is None else 3):
            for tile in range(bounds[part], bounds[part + 1]):
                query = tile * COLUMNS
                q_row = head * q_padded + q_start + query
                stats = query_stats + 2 * head * line + q_start + query + tl.arange(0, COLUMNS)
                scales = tile_stats + q_row // DQ_ROWS * TILE_STATS
                dv_descale = tl.load(scales)
                dk_descale = tl.load(scales + 1)
                dp_scale = tl.load(scales + 2)

                s = tl.dot(k, q_tiles.load([q_row, 0]).T)
                dp = tl.dot(v, do_tiles.load([q_row, 0]).T)
                own = keys - diagonal - query
                s, factor, slope = shaped(s, to_logit, softcap, slopes, slot, own)
                p = tl.exp2(tl.fma(s, factor, tl.load(stats)[None, :]))
                if part != 1:
                    mask = visible(
                        keys, query, length, -high, -low, COLUMNS,
                        right is not None, left is not None,
                    )  # fmt: skip
                    p = tl.where(mask, p, 0.0)
                if P_KIND == "tile" or DS_KIND == "tile":  # the padding has no say in a scale
                    p = tl.where(exists, p, 0.0)
                if seed is not None:
                    keep = kept(seed, dropout_threshold, sequence, head, query, key, COLUMNS, ROWS)
                    dp = tl.where(tl.trans(keep), dp, 0.0)
                ds = p * tl.fma(dp, dp_scale, tl.load(stats + line)[None, :])
                if softcap is not None:
                    ds *= slope
                if seed is not None:
                    p = tl.where(tl.trans(keep), p, 0.0)
                floor = tl.load(scales + 3)
                p_codes, p_descale = rounded(p, P_FLOOR, k.dtype, P_KIND, P_TYPE, P_TOP, P_ADDEND)
                codes, descale = rounded(ds, floor, k.dtype, DS_KIND, DS_TYPE, DS_TOP, DS_ADDEND)
                do = do_transposed.load([head * V_WIDTH + v_channel, q_start + query])
                if FAST:
                    dv_acc = tl.dot(p_codes, do.T, dv_acc)
                else:
                    dv_acc = tl.fma(tl.dot(p_codes, do.T), dv_descale * p_descale, dv_acc)
                q = q_transposed.load([head * WIDTH + channel, q_start + query])
                if FAST:
                    dk_acc = tl.dot(codes, q.T, dk_acc)
                else:
                    dk_acc = tl.fma(tl.dot(codes, q.T), dk_descale * descale, dk_acc)

    channels = channel + tl.arange(0, CHANNELS)
    target = tile_pointers(dk, strides[0], sequence, k_first + keys, kv_head, channels)
    tl.store(target, dk_acc * (softmax_scale * dk_unit), exists & (channels < DIM)[None, :])
    v_channels = v_channel + tl.arange(0, V_CHANNELS)
    v_target = tile_pointers(dv, strides[1], sequence, k_first + keys, kv_head, v_channels)
    tl.store(v_target, dv_acc * dv_unit, exists & (v_channels < V_DIM)[None, :])


def backward_dkdv(
    plan: Plan,
    operands: Mapping[str, torch.Tensor],
    stats: tuple[torch.Tensor, torch.Tensor],
    dk: torch.Tensor,
    dv: torch.Tensor,
) -> None:
    """Fill `dk` and `dv`, from the `stats` that the dQ kernel left."""
    shape, scheme, tuning = plan.call.shape, plan.scheme, plan.tuning("dkdv")
    (width, v_width), (channels, v_channels) = plan.widths, plan.channels
    rows, queries, dk, dv = tuning["ROWS"], tuning["COLUMNS"], plan.view(dk), plan.view(dv)
    constants = scheme.p_backward.constants("P") | scheme.ds_for_dk.constants("DS")
    del constants["DS_FLOOR"]  # it comes in units of codes, with the stats
    shares = max(width // channels, v_width // v_channels)
    _dkdv_kernel[plan.keys.padded // rows, shape.kv_heads, shares](
        tiles_of(operands["q"], queries, width),
        tiles_of(operands["k"], rows, width),
        tiles_of(operands["v"], rows, v_width),
        tiles_of(operands["dout"], queries, v_width),
        tiles_of(operands["q_for_dk"], channels, queries),
        tiles_of(operands["dout_for_dv"], v_channels, queries),
        (operands["q.descale"], operands["k.descale"]), dk, dv, (dk.stride(), dv.stride()), *stats,
        DIM=shape.dim, WIDTH=width, CHANNELS=channels,
        V_DIM=shape.v_dim, V_WIDTH=v_width, V_CHANNELS=v_channels, DQ_ROWS=scheme.dq_tile[0],
        **constants, **plan.arguments(), **tuning,
    )  # fmt: skip
