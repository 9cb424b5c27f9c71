"""The backward kernels: dQ, then dK and dV. No atomics, so every run gives the same bits.

Both work in units of the inputs' codes and descale last, so tiny gradients keep their precision.
The dQ kernel sees all of dS, and leaves the dK/dV kernel the scales for each tile of queries.
"""

import torch
import triton
import triton.language as tl

from ...reference.formats import E4M3
from ..scales import load_descale
from .cast import Codes, tiles_of
from .padding import operand_order, sequence_at, span, tile_pointers
from .plan import (
    KEY_TILE,
    QUERY_TILE,
    SIZES,
    Plan,
    diagonal,
    key_bounds,
    logit_scale,
    visible,
)

_TOP = tl.constexpr(E4M3.max)
_LEAST_AMAX = tl.constexpr(2.0**-60)  # keeps the scale of an all-zero tile finite
_TILE_STATS = tl.constexpr(4)  # floats for each tile: dV's descale, dK's, dP's scale, one spare


@triton.jit(do_not_specialize=SIZES)
def _dq_kernel(
    q_tiles: tl.tensor_descriptor,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    do_tiles: tl.tensor_descriptor,
    k_transposed: tl.tensor_descriptor,
    amaxes: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    dq: tl.tensor,
    dq_strides: tl.tuple,
    row_stats: tl.tensor,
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
    CAUSAL: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row = q_padded - (tl.program_id(0) + 1) * QUERY_TILE
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    channel = tl.program_id(2) * CHANNELS
    sequence = sequence_at(cu_seqlens_q, q_count, sequences, row)
    q_first, q_length, q_start = span(cu_seqlens_q, q_count, sequence)
    _, k_length, k_start = span(cu_seqlens_k, k_count, sequence)
    if (row < q_start) | (row - q_start >= q_length):
        return

    kv_head = head // group
    q_descale = load_descale(amaxes[0] + sequence * heads + head)
    k_descale = load_descale(amaxes[1] + sequence * (heads // group) + kv_head)
    v_descale = load_descale(amaxes[2] + sequence * (heads // group) + kv_head)
    do_descale = load_descale(amaxes[3] + sequence * heads + head)
    to_logit = logit_scale(softmax_scale, q_descale, k_descale)
    queries = row - q_start + tl.arange(0, QUERY_TILE)
    exists = (queries < q_length)[:, None]
    offset = diagonal(q_length, k_length, CAUSAL)
    bounds = key_bounds(row - q_start, QUERY_TILE, k_length, offset)

    q = q_tiles.load([head * q_padded + row, 0])
    do = do_tiles.load([head * q_padded + row, 0])
    o = tl.load(
        tile_pointers(out, out_strides, sequence, q_first + queries, head, tl.arange(0, WIDTH)),
        mask=exists & (tl.arange(0, WIDTH) < DIM)[None, :],
        other=0.0,
    )
    delta = tl.sum(o.to(tl.float32) * (1.0 / v_descale) * do.to(tl.float32), 1)
    stats = 2 * head.to(tl.int64) * q_padded + row + tl.arange(0, QUERY_TILE)
    lse2 = tl.load(row_stats + stats)

    ds_amax = tl.zeros([QUERY_TILE], tl.float32)
    acc = tl.zeros([QUERY_TILE, CHANNELS], tl.float32)
    for masked in tl.static_range(2):
        for key in range(bounds[masked], bounds[masked + 1], KEY_TILE):
            k_row = kv_head * k_padded + k_start + key
            s = tl.dot(q, k_tiles.load([k_row, 0]).T)
            dp = tl.dot(do, v_tiles.load([k_row, 0]).T)
            p = tl.exp2(tl.fma(s, to_logit, -lse2[:, None]))
            if masked:
                p = tl.where(visible(queries, key, k_length, offset), p, 0.0)
            ds = p * (dp - delta[:, None])
            amax = tl.maximum(tl.max(tl.abs(ds), 1), _LEAST_AMAX)
            ds_amax = tl.maximum(ds_amax, amax)
            codes = operand_order((ds * (_TOP / amax)[:, None]).to(tl.float8e4nv))
            k = k_transposed.load([kv_head * WIDTH + channel, k_start + key])
            acc = tl.fma(tl.dot(codes, k.T), amax[:, None], acc)

    channels = channel + tl.arange(0, CHANNELS)
    tl.store(
        tile_pointers(dq, dq_strides, sequence, q_first + queries, head, channels),
        acc * (softmax_scale * (1.0 / _TOP) * k_descale * v_descale) * do_descale,
        mask=exists & (channels < DIM)[None, :],
    )
    if channel == 0:
        p_top = tl.maximum(tl.max(tl.load(row_stats + stats + q_padded)), _LEAST_AMAX)
        ds_top = tl.maximum(tl.max(ds_amax), _LEAST_AMAX)
        # Scaled so that exp2 gives P, and P * (dP - delta) gives dS, each ready to cast.
        tl.store(query_stats + stats, tl.log2(_TOP / p_top) - lse2)
        tl.store(query_stats + stats + q_padded, -delta * (p_top / ds_top))
        tile_stats += (head * q_padded + row) // QUERY_TILE * _TILE_STATS
        tl.store(tile_stats, p_top * do_descale)
        tl.store(tile_stats + 1, ds_top * v_descale * q_descale * do_descale)
        tl.store(tile_stats + 2, p_top / ds_top)


@triton.jit(do_not_specialize=SIZES)
def _dkdv_kernel(
    q_tiles: tl.tensor_descriptor,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    do_tiles: tl.tensor_descriptor,
    q_transposed: tl.tensor_descriptor,
    do_transposed: tl.tensor_descriptor,
    amaxes: tl.tuple,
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
    CAUSAL: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Works on the transposed scores, (key, query), so that P and dS stay in registers."""
    row = tl.program_id(0) * ROWS
    kv_head = tl.program_id(1)
    kv_heads = tl.num_programs(1)
    channel = tl.program_id(2) * CHANNELS
    sequence = sequence_at(cu_seqlens_k, k_count, sequences, row)
    _, q_length, q_start = span(cu_seqlens_q, q_count, sequence)
    k_first, k_length, k_start = span(cu_seqlens_k, k_count, sequence)
    if (row < k_start) | (row - k_start >= k_length):
        return

    k_descale = load_descale(amaxes[1] + sequence * kv_heads + kv_head)
    keys = row - k_start + tl.arange(0, ROWS)
    offset = diagonal(q_length, k_length, CAUSAL)
    first_to_see = row - k_start - offset
    first_to_see_all = tl.cdiv(tl.maximum(first_to_see + ROWS - 1, 0), QUERY_TILE) * QUERY_TILE
    bounds = (
        tl.maximum(first_to_see, 0) // QUERY_TILE * QUERY_TILE,
        tl.minimum(first_to_see_all, q_length),
        q_length,
    )
    line = (q_padded // QUERY_TILE).to(tl.int64) * QUERY_TILE  # tells the compiler it is aligned

    k = k_tiles.load([kv_head * k_padded + row, 0])
    v = v_tiles.load([kv_head * k_padded + row, 0])
    dk_acc = tl.zeros([ROWS, CHANNELS], tl.float32)
    dv_acc = tl.zeros([ROWS, CHANNELS], tl.float32)
    for head in range(kv_head * group, (kv_head + 1) * group):
        q_descale = load_descale(amaxes[0] + sequence * kv_heads * group + head)
        to_logit = logit_scale(softmax_scale, q_descale, k_descale)
        for past_diagonal in tl.static_range(1 if CAUSAL is None else 0, 2):
            first_tile = tl.cdiv(bounds[past_diagonal], QUERY_TILE)
            for tile in range(first_tile, tl.cdiv(bounds[past_diagonal + 1], QUERY_TILE)):
                query = q_start + tile * QUERY_TILE
                q_row = head * q_padded + query
                stats = query_stats + 2 * head * line + query + tl.arange(0, QUERY_TILE)
                scales = tile_stats + q_row // QUERY_TILE * _TILE_STATS
                dv_descale = tl.load(scales)
                dk_descale = tl.load(scales + 1)
                dp_scale = tl.load(scales + 2)

                s = tl.dot(k, q_tiles.load([q_row, 0]).T)
                dp = tl.dot(v, do_tiles.load([q_row, 0]).T)
                p = tl.exp2(tl.fma(s, to_logit, tl.load(stats)[None, :]))
                if not past_diagonal:
                    first = keys - offset - tile * QUERY_TILE
                    p = tl.where(tl.arange(0, QUERY_TILE)[None, :] >= first[:, None], p, 0.0)
                ds = p * tl.fma(dp, dp_scale, tl.load(stats + line)[None, :])
                p_codes = operand_order(p.to(tl.float8e4nv))
                ds_codes = operand_order(ds.to(tl.float8e4nv))
                do = do_transposed.load([head * WIDTH + channel, query])
                dv_acc = tl.fma(tl.dot(p_codes, do.T), dv_descale, dv_acc)
                q = q_transposed.load([head * WIDTH + channel, query])
                dk_acc = tl.fma(tl.dot(ds_codes, q.T), dk_descale, dk_acc)

    channels = channel + tl.arange(0, CHANNELS)
    mask = (keys < k_length)[:, None] & (channels < DIM)[None, :]
    offsets = tile_pointers(0, strides, sequence, k_first + keys, kv_head, channels)
    tl.store(dk + offsets, dk_acc * (softmax_scale * (1.0 / _TOP)), mask=mask)
    tl.store(dv + offsets, dv_acc * (1.0 / _TOP), mask=mask)


def backward(
    plan: Plan,
    inputs: tuple[Codes, Codes, Codes, Codes],
    out: torch.Tensor,
    row_stats: torch.Tensor,
    grads: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
) -> None:
    """Fill `grads`, dq, dk and dv, from the codes of q, k, v and dout. dk and dv share strides."""
    q, k, _, do = inputs
    dq, dk, dv = grads
    amaxes = tuple(codes.amax for codes in inputs)
    queries = QUERY_TILE.value
    query_stats = torch.empty_like(row_stats)
    tile_stats = row_stats.new_empty(
        (plan.heads, plan.queries.padded // queries, _TILE_STATS.value)
    )

    def tiles(keys: int) -> list[object]:
        rows = (queries, keys, keys, queries)
        return [tiles_of(x.by_token, n, plan.width) for x, n in zip(inputs, rows, strict=True)]

    _dq_kernel[plan.grid(plan.queries, queries, plan.heads)](
        *tiles(KEY_TILE.value), tiles_of(k.by_channel, plan.channels, KEY_TILE.value),
        amaxes, out, out.stride(), dq, dq.stride(), row_stats, query_stats, tile_stats,
        **plan.arguments(), **plan.tuning("dq"),
    )  # fmt: skip
    tuning = plan.tuning("dkdv")
    _dkdv_kernel[plan.grid(plan.keys, tuning["ROWS"], plan.kv_heads)](
        *tiles(tuning["ROWS"]),
        tiles_of(q.by_channel, plan.channels, queries),
        tiles_of(do.by_channel, plan.channels, queries),
        amaxes, dk, dv, dk.stride(), query_stats, tile_stats,
        **plan.arguments(), **tuning,
    )  # fmt: skip
