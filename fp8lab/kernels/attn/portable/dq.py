"""The backward's kernels whose rows are queries: "dq", and "delta" and "amax", which may go first.

No atomics add to a gradient, so every run gives the same bits. The backward works in units of the
inputs' codes and descales last, so tiny gradients keep their precision.
"""

import triton
import triton.language as tl

from ..arguments import descale_at
from ..jobs import Job, Sizes, tile_bounds
from ..masks import list_of, listed_tile
from ..results import store_result
from ..rounding import rounded
from ..scores import capped_and_biased, distances, kept, logit_scale, visible, with_bias, with_mask
from ..stats import (
    ds_to_cast,
    load_delta,
    load_dlse,
    load_row_stats,
    sink_shares,
    store_query_stats,
)


@triton.jit
def dq_job(
    tiles: tl.tuple, job: Job, sizes: Sizes, arguments: tl.tuple, CONFIG: tl.constexpr
) -> None:
    do_tiles, q_tiles, k_tiles, v_tiles = tiles[:4]
    scores, descales, given = arguments
    ROWS: tl.constexpr = CONFIG.rows
    FIRST_PART: tl.constexpr = CONFIG.first_part
    PARTS: tl.constexpr = CONFIG.parts
    CHANNELS: tl.constexpr = CONFIG.channels
    CAST: tl.constexpr = CONFIG.scheme.ds_for_dq
    OWN_SCALES: tl.constexpr = CAST.kind == "row" or CAST.kind == "tile"
    channel, lanes = tl.program_id(2) * CHANNELS, tl.arange(0, ROWS)
    kv_head, slot = job.head // sizes.group, job.slot
    to_logit = logit_scale(scores, descales, slot, sizes.group)
    v_descale = descale_at(descales.v, slot // sizes.group)
    do_descale = descale_at(descales.dout, slot)
    to_cast = ds_to_cast(given, (v_descale, do_descale), CONFIG)
    to_codes = 1.0 / v_descale / do_descale
    bounds = tile_bounds(job, job.columns, ROWS, CONFIG.columns)
    if scores.mask is not None:
        listed = list_of(scores.mask, sizes, job, CONFIG)
        bounds = 0, 0, tl.load(listed), 0

    q = q_tiles.load([job.head * sizes.rows.padded + job.padded_row, 0])
    do = do_tiles.load([job.head * sizes.rows.padded + job.padded_row, 0])
    weights = do.to(tl.float32), lanes, tl.arange(0, do.shape[1])
    delta = load_delta(job, sizes, given, weights, (v_descale, do_descale), CONFIG)
    lse2, p_amax = load_row_stats(job, sizes, arguments, lanes)
    if given.dlse.base is not None and CONFIG.kernel != "delta":
        delta -= load_dlse(job, given, lanes, lse2) / v_descale / do_descale
    ds_amax, p_sum = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, CHANNELS], tl.float32)
    for part in tl.static_range(FIRST_PART, PARTS):
        for tile in range(bounds[part], bounds[part + 1]):
            key = tile * CONFIG.columns
            if scores.mask is not None:
                key, flags = listed_tile(listed, tile)
            k_row = kv_head * sizes.columns.padded + job.padded_column + key
            s = tl.dot(q, k_tiles.load([k_row, 0]).T)
            dp = tl.dot(do, v_tiles.load([k_row, 0]).T)
            distance = distances(job, key, CONFIG)
            s, factor, derivative = capped_and_biased(s, to_logit, scores, slot, distance)
            if scores.bias is not None:
                s, factor = with_bias(s, factor, scores.bias, job, (job.head, key), CONFIG)
            if scores.mask is not None:
                s, factor = with_mask(s, factor, scores.mask, job, (job.head, key, flags), CONFIG)
            p = tl.exp2(tl.fma(s, factor, -lse2[:, None]))
            if part != 1:
                p = tl.where(visible(job, key, CONFIG, True), p, 0.0)
            kept_p = p
            if scores.seed is not None:
                keep = kept(scores, (job.sequence, job.head, job.row, key), ROWS, CONFIG.columns)
                dp, kept_p = tl.where(keep, dp * scores.dropout_gain, 0.0), tl.where(keep, p, 0.0)
            if given.row_stats is None and CONFIG.scheme.p_backward.kind == "strip":
                p_amax = tl.maximum(p_amax, tl.max(kept_p, 1))
            if CONFIG.kernel == "delta":
                delta, p_sum = delta + tl.sum(p * dp, 1), p_sum + tl.sum(p, 1)
            ds = p * (dp - delta[:, None])
            if scores.softcap is not None:
                ds *= derivative
            if CONFIG.scheme.ds_for_dk.kind == "strip" or given.ds_amax is not None:
                ds_amax = tl.maximum(ds_amax, tl.max(tl.abs(ds), 1))
            if CONFIG.kernel == "dq":
                k = tiles[4].load([kv_head * CONFIG.width + channel, job.padded_column + key])
                if OWN_SCALES:
                    floor = CAST.floor * to_codes / given.ds_factor if CAST.floor > 0 else 0.0
                    codes, descale = rounded(ds, floor, k.dtype, CAST)
                else:
                    codes, descale = rounded(ds * to_cast, 0.0, k.dtype, CAST)
                if CONFIG.promotes:  # an FMA even by 1, or the compiler may fold it into the dot
                    acc = tl.fma(tl.dot(codes, k.T), descale, acc)
                else:
                    acc = tl.dot(codes, k.T, acc)

    if CONFIG.kernel == "delta":
        if scores.sinks is not None:
            p_sum += sink_shares(job, sizes, arguments, lanes)
        delta /= tl.where(p_sum == 0, 1.0, p_sum)
    if CONFIG.kernel == "dq":
        to_dq = (
            scores.softmax_scale * descale_at(descales.k_for_dq, slot // sizes.group) * v_descale
        )
        if not OWN_SCALES:
            to_dq /= to_cast
        store_result(
            acc * to_dq * do_descale, given.dq, job, lanes, channel + tl.arange(0, CHANNELS)
        )
    if channel == 0:
        found = tl.max(p_amax), tl.max(ds_amax), v_descale, do_descale, 1.0
        store_query_stats(job, sizes, arguments, (lanes, lse2, delta), found, CONFIG)
