"""The first backward kernel: dQ. No atomics add to a gradient, so every run gives the same bits.

The backward works in units of the inputs' codes and descales last, so tiny gradients keep their
precision. This kernel sees all of dS, and leaves the dK/dV kernel what it needs of each query.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..scales import magnitude_bits, rule_for
from .cast import tiles_of
from .padding import query_tile, row_pointers, tile_pointers
from .plan import SIZES, Plan
from .rounding import LEAST_AMAX, mx_rounded, rounded
from .scheme import TRITON_DTYPES, is_mx
from .scores import band, kept, logit_scale, shaped, tile_bounds, visible

# Floats for each tile of queries: dV's descale, dK's, dP's scale, and the floor of dS's amax.
TILE_STATS = tl.constexpr(4)


class Handed(NamedTuple):
    """What the forward, or the caller, has worked out. Either `row_stats` or `lse` is there, and
    either `out` or `delta`. `dout` is there if delta takes it uncast."""

    row_stats: torch.Tensor | None
    lse: torch.Tensor | None
    out: torch.Tensor | None
    out_descale: torch.Tensor | None
    dout: torch.Tensor | None
    delta: torch.Tensor | None


@triton.jit
def _cast_scale(
    fixed: tl.tensor, amax: tl.tensor, floor: tl.tensor, KIND: tl.constexpr, TOP: tl.constexpr
) -> tl.tensor:
    """What the dK/dV kernel multiplies P or dS by before it casts them."""
    return (
        TOP / tl.maximum(tl.max(amax), tl.maximum(floor, LEAST_AMAX)) if KIND == "strip" else fixed
    )


@triton.jit(do_not_specialize=SIZES)
def _dq_kernel(
    q_tiles: tl.tensor_descriptor,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    do_tiles: tl.tensor_descriptor,
    k_transposed: tl.tensor_descriptor,
    descales: tl.tuple,
    p_scale: tl.tensor,
    ds_scale: tl.tensor,
    row_stats: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    out_descale: tl.tensor,
    dout: tl.tensor,
    given_delta: tl.tensor,
    dq: tl.tensor,
    strides: tl.tuple,
    query_stats: tl.tensor,
    tile_stats: tl.tensor,
    ds_amax: tl.tensor,
    lse_factor: tl.tensor,
    ds_factor: tl.tensor,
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
    O_TYPE: tl.constexpr,
    O_ADDEND: tl.constexpr,
    DS_KIND: tl.constexpr,
    DS_TYPE: tl.constexpr,
    DS_TOP: tl.constexpr,
    DS_ADDEND: tl.constexpr,
    DS_FLOOR: tl.constexpr,
    P_SCALE: tl.constexpr,
    P_KIND: tl.constexpr,
    P_TOP: tl.constexpr,
    P_FLOOR: tl.constexpr,
    DK_KIND: tl.constexpr,
    DK_TOP: tl.constexpr,
    DK_FLOOR: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    V_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, sequence, query, q_first, q_length, k_length, k_start = query_tile(
        cu_seqlens_q, cu_seqlens_k, q_count, k_count, q_padded, sequences, ROWS
    )
    if (query < 0) | (query >= q_length):
        return

    head = tl.program_id(1)
    channel = tl.program_id(2) * CHANNELS
    kv_head = head // group
    slot = sequence * tl.num_programs(1) + head
    kv_slot = slot // group
    to_logit = logit_scale(
        softmax_scale, tl.load(descales[0] + slot), tl.load(descales[1] + kv_slot)
    )
    v_descale = tl.load(descales[2] + kv_slot)
    do_descale = tl.load(descales[3] + slot)
    # dS in units of codes, times `to_cast`, is what the recipe casts.
    to_cast = (
        ds_factor if ds_scale is None else tl.load(ds_scale) * ds_factor * v_descale * do_descale
    )
    to_floor = 1.0 / v_descale / do_descale
    queries = query + tl.arange(0, ROWS)
    tokens = q_first + queries
    exists = queries < q_length
    diagonal, low, high = band(q_length, k_length, left, right, TOP_LEFT)
    bounds = tile_bounds(query, k_length, low, high, ROWS, COLUMNS)

    q = q_tiles.load([head * q_padded + row, 0])
    do = do_tiles.load([head * q_padded + row, 0])
    if given_delta is None:
        lanes = tl.arange(0, do.shape[1])
        inside = exists[:, None] & (lanes < V_DIM)[None, :]
        o = tl.load(tile_pointers(out, strides[0], sequence, tokens, head, lanes), inside, 0.0)
        o = o.to(tl.float32) if out_descale is None else o.to(tl.float32) * tl.load(out_descale)
        if O_TYPE is not None:
            o = mx_rounded(o, O_TYPE, O_ADDEND, 1, 32)
        if dout is None:
            weights = do.to(tl.float32)
        else:
            source = tile_pointers(dout, strides[1], sequence, tokens, head, lanes)
            weights = tl.load(source, inside, 0.0).to(tl.float32) * (1.0 / do_descale)
        delta = tl.sum(o * (1.0 / v_descale) * weights, 1)
    else:
        delta = tl.load(row_pointers(given_delta, strides[2], sequence, tokens, head), exists, 0.0)
        delta = delta.to(tl.float32) / v_descale / do_descale
    stats = 2 * head.to(tl.int64) * q_padded + row + tl.arange(0, ROWS)
    if row_stats is None:
        sees = exists & (tl.maximum(queries + low, 0) <= tl.minimum(queries + high, k_length - 1))
        lse2 = tl.load(row_pointers(lse, strides[3], sequence, tokens, head), sees, float("inf"))
        lse2 = lse2.to(tl.float32) * lse_factor
        p_tops = tl.zeros([ROWS], tl.float32)
    else:  # the forward's last tile may end before this one
        lse2 = tl.load(row_stats + stats, exists, float("inf"))
        p_tops = tl.load(row_stats + stats + q_padded, exists, 0.0)

    ds_tops = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, CHANNELS], tl.float32)
    for part in tl.static_range(1 if left is None else 0, 3):
        for tile in range(bounds[part], bounds[part + 1]):
            key = tile * COLUMNS
            k_row = kv_head * k_padded + k_start + key
            s = tl.dot(q, k_tiles.load([k_row, 0]).T)
            dp = tl.dot(do, v_tiles.load([k_row, 0]).T)
            s, factor, slope = shaped(s, to_logit, softcap, slopes, slot, queries + diagonal - key)
            p = tl.exp2(tl.fma(s, factor, -lse2[:, None]))
            if part != 1:
                mask = visible(queries, key, k_length, low, high, COLUMNS, left is not None, True)
                p = tl.where(mask, p, 0.0)
            if seed is not None:
                keep = kept(seed, dropout_threshold, sequence, head, query, key, ROWS, COLUMNS)
                dp = tl.where(keep, dp * boost, 0.0)
            if row_stats is None and P_KIND == "strip":
                p_tops = tl.maximum(
                    p_tops, tl.max(p if seed is None else tl.where(keep, p, 0.0), 1)
                )
            ds = p * (dp - delta[:, None])
            if softcap is not None:
                ds *= slope
            if DK_KIND == "strip" or ds_amax is not None:
                ds_tops = tl.maximum(ds_tops, tl.max(tl.abs(ds), 1))
            k = k_transposed.load([kv_head * WIDTH + channel, k_start + key])
            if DS_KIND == "row" or DS_KIND == "tile":
                floor = DS_FLOOR * to_floor / ds_factor if DS_FLOOR > 0 else 0.0
                codes, descale = rounded(ds, floor, k.dtype, DS_KIND, DS_TYPE, DS_TOP, DS_ADDEND)
                acc = tl.fma(tl.dot(codes, k.T), descale, acc)
            else:
                codes, _ = rounded(ds * to_cast, 0.0, k.dtype, DS_KIND, DS_TYPE, DS_TOP, DS_ADDEND)
                # An FMA, as the compiler may fold a plain addition into the dot.
                acc = tl.dot(codes, k.T, acc) if FAST else tl.fma(tl.dot(codes, k.T), 1.0, acc)

    to_dq = softmax_scale * tl.load(descales[4] + kv_slot) * v_descale
    if DS_KIND != "row" and DS_KIND != "tile":
        to_dq /= to_cast
    channels = channel + tl.arange(0, CHANNELS)
    tl.store(
        tile_pointers(dq, strides[4], sequence, tokens, head, channels),
        acc * to_dq * do_descale,
        mask=exists[:, None] & (channels < DIM)[None, :],
    )
    if channel == 0:
        if ds_amax is not None:
            largest = ds_tops * v_descale * do_descale
            tl.atomic_max(ds_amax, tl.max(magnitude_bits(largest)), sem="relaxed")
        ds_floor = DK_FLOOR * to_floor if DK_FLOOR > 0 else 0.0
        for_p = _cast_scale(
            P_SCALE if p_scale is None else tl.load(p_scale), p_tops, P_FLOOR, P_KIND, P_TOP
        )
        for_ds = _cast_scale(to_cast, ds_tops, ds_floor / ds_factor, DK_KIND, DK_TOP)
        # Scaled so that exp2 gives P, and P * (dP - delta) gives dS, each ready to cast.
        tl.store(query_stats + stats, tl.log2(for_p + tl.zeros([ROWS], tl.float32)) - lse2)
        tl.store(query_stats + stats + q_padded, -delta * (for_ds / for_p))
        tile_stats += (head * q_padded + row) // ROWS * TILE_STATS
        tl.store(tile_stats, boost / for_p * tl.load(descales[6] + slot))
        tl.store(tile_stats + 1, v_descale / for_ds * tl.load(descales[5] + slot) * do_descale)
        tl.store(tile_stats + 2, boost * (for_ds / for_p))
        tl.store(tile_stats + 3, ds_floor)


def backward_dq(
    plan: Plan,
    operands: Mapping[str, torch.Tensor],
    handed: Handed,
    scales: tuple[torch.Tensor | None, torch.Tensor | None],
    dq: torch.Tensor,
    ds_amax: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Fill `dq`, and `ds_amax` with that of dS before the softmax scale. `scales` are those of P
    and dS, if they are tensors. Returns the stats of each query and of each tile of them."""
    shape, scheme, padded = plan.call.shape, plan.scheme, plan.queries.padded
    tuning, (width, v_width), channels = plan.tuning("dq"), plan.widths, plan.channels[0]
    rows, keys = tuning["ROWS"], tuning["COLUMNS"]
    query_stats = dq.new_empty((shape.heads, 2, padded), dtype=torch.float32)
    tile_stats = query_stats.new_empty((shape.heads, padded // rows, TILE_STATS.value))
    views = [None if x is None else plan.view(x) for x in (handed.out, handed.dout, dq)]
    of_out, of_dout, of_dq = ((0,) if x is None else x.stride() for x in views)
    uses = ("q", "k", "v", "dout", "k_for_dq", "q_for_dk", "dout_for_dv")
    o_cast = scheme.recipe.cast_of("out_for_delta")
    o_format = o_cast.element if o_cast and is_mx(o_cast) and handed.out_descale is None else None
    for_dkdv = scheme.p_backward.constants("P") | scheme.ds_for_dk.constants("DK")
    _dq_kernel[padded // rows, shape.heads, width // channels](
        tiles_of(operands["q"], rows, width),
        tiles_of(operands["k"], keys, width),
        tiles_of(operands["v"], keys, v_width),
        tiles_of(operands["dout"], rows, v_width),
        tiles_of(operands["k_for_dq"], channels, keys),
        tuple(operands[f"{use}.descale"] for use in uses), *scales,
        *handed._replace(out=views[0], dout=views[1]), views[2],
        (of_out, of_dout, plan.row_strides(handed.delta), plan.row_strides(handed.lse), of_dq),
        query_stats, tile_stats, None if ds_amax is None else ds_amax.view(torch.int32),
        1 / (math.log(2) * plan.call.options.lse_unit), plan.ds_factor,
        O_TYPE=o_format and TRITON_DTYPES[o_format],
        O_ADDEND=o_format and rule_for(o_format, "mx_rceil").addend,
        P_SCALE=float(scheme.p_backward.rounding.scale or 1), **scheme.ds_for_dq.constants("DS"),
        **{name: x for name, x in for_dkdv.items() if name.endswith(("KIND", "TOP", "FLOOR"))},
        DIM=shape.dim, WIDTH=width, CHANNELS=channels, V_DIM=shape.v_dim,
        **plan.arguments(), **tuning,
    )  # fmt: skip
    return query_stats, tile_stats
