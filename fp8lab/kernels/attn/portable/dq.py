"""The first backward kernel: dQ. No atomics add to a gradient, so every run gives the same bits.

The backward works in units of the inputs' codes and descales last, so tiny gradients keep their
precision. This kernel sees all of dS, and leaves the dK/dV kernel what it needs of each query.
"""

import triton
import triton.language as tl

from ...scales import magnitude_bits
from ..arguments import DqArguments, descale_at
from ..jobs import Job, Sizes, job_pointers, tile_bounds
from ..padding import row_pointers
from ..rounding import mx_rounded, rounded
from ..scores import capped_and_biased, kept, logit_scale, visible
from ..stats import load_row_stats, store_query_stats, strip_scale


@triton.jit
def _delta(
    job: Job, given: DqArguments, do: tl.tensor, descales: tl.tuple, O_CAST: tl.constexpr
) -> tl.tensor:
    """`rowsum(out * dout)` in units of the codes of v and dout, whose `descales` these are."""
    v_descale, do_descale = descales
    lanes, channels = tl.arange(0, do.shape[0]), tl.arange(0, do.shape[1])
    if given.delta is not None:
        tokens = job.first_token + job.row + lanes
        source = row_pointers(given.delta.base, given.delta.strides, job.sequence, tokens, job.head)
        delta = tl.load(source, job.row + lanes < job.length, 0.0).to(tl.float32)
        delta = delta / v_descale / do_descale
    else:
        source, inside = job_pointers(given.out, job, lanes, channels)
        o = tl.load(source, inside, 0.0).to(tl.float32)
        if given.out_descale is not None:
            o *= tl.load(given.out_descale)
        elif O_CAST is not None:
            o = mx_rounded(o, O_CAST.dtype, O_CAST.addend, 1, 32)
        weights = do.to(tl.float32)
        if given.dout is not None:
            uncast, inside = job_pointers(given.dout, job, lanes, channels)
            weights = tl.load(uncast, inside, 0.0).to(tl.float32) * (1.0 / do_descale)
        delta = tl.sum(o * (1.0 / v_descale) * weights, 1)
    return delta


@triton.jit
def dq_job(
    tiles: tl.tuple, job: Job, sizes: Sizes, arguments: tl.tuple, CONFIG: tl.constexpr
) -> None:
    q_tiles, do_tiles, k_tiles, v_tiles, k_transposed = tiles
    scores, descales, given = arguments
    ROWS: tl.constexpr = CONFIG.rows
    CHANNELS: tl.constexpr = CONFIG.channels
    CAST: tl.constexpr = CONFIG.scheme.ds_for_dq
    P_CAST: tl.constexpr = CONFIG.scheme.p_backward
    DK_CAST: tl.constexpr = CONFIG.scheme.ds_for_dk
    O_CAST: tl.constexpr = CONFIG.scheme.out_for_delta
    OWN_SCALES: tl.constexpr = CAST.kind == "row" or CAST.kind == "tile"
    channel, lanes = tl.program_id(2) * CHANNELS, tl.arange(0, ROWS)
    kv_head, slot = job.head // sizes.group, job.slot
    to_logit = logit_scale(scores, descales, slot, sizes.group)
    v_descale = descale_at(descales.v, slot // sizes.group)
    do_descale = descale_at(descales.dout, slot)
    to_cast = given.ds_factor  # dS in units of codes, times this, is what the recipe casts
    if given.ds_scale is not None:
        to_cast = tl.load(given.ds_scale) * to_cast * v_descale * do_descale
    to_codes = 1.0 / v_descale / do_descale
    bounds = tile_bounds(job, job.columns, ROWS, CONFIG.columns)

    q = q_tiles.load([job.head * sizes.rows.padded + job.padded_row, 0])
    do = do_tiles.load([job.head * sizes.rows.padded + job.padded_row, 0])
    delta = _delta(job, given, do, (v_descale, do_descale), O_CAST)
    lse2, p_amax = load_row_stats(job, sizes, given, lanes)
    ds_amax = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, CHANNELS], tl.float32)
    for part in tl.static_range(0 if CONFIG.masks_before else 1, 3):
        for tile in range(bounds[part], bounds[part + 1]):
            key = tile * CONFIG.columns
            k_row = kv_head * sizes.columns.padded + job.padded_column + key
            s = tl.dot(q, k_tiles.load([k_row, 0]).T)
            dp = tl.dot(do, v_tiles.load([k_row, 0]).T)
            s, factor, derivative = capped_and_biased(s, to_logit, scores, slot, job, key)
            p = tl.exp2(tl.fma(s, factor, -lse2[:, None]))
            if part != 1:
                p = tl.where(visible(job, key, CONFIG, True), p, 0.0)
            kept_p = p
            if scores.seed is not None:
                keep = kept(scores, (job.sequence, job.head, job.row, key), ROWS, CONFIG.columns)
                dp, kept_p = tl.where(keep, dp * scores.dropout_gain, 0.0), tl.where(keep, p, 0.0)
            if given.row_stats is None and P_CAST.kind == "strip":
                p_amax = tl.maximum(p_amax, tl.max(kept_p, 1))
            ds = p * (dp - delta[:, None])
            if scores.softcap is not None:
                ds *= derivative
            if DK_CAST.kind == "strip" or given.ds_amax is not None:
                ds_amax = tl.maximum(ds_amax, tl.max(tl.abs(ds), 1))
            k = k_transposed.load([kv_head * CONFIG.width + channel, job.padded_column + key])
            if OWN_SCALES:
                floor = CAST.floor * to_codes / given.ds_factor if CAST.floor > 0 else 0.0
                codes, descale = rounded(ds, floor, k.dtype, CAST)
            else:
                codes, descale = rounded(ds * to_cast, 0.0, k.dtype, CAST)
            if CONFIG.scheme.promotes:  # an FMA even by 1, or the compiler may fold it into the dot
                acc = tl.fma(tl.dot(codes, k.T), descale, acc)
            else:
                acc = tl.dot(codes, k.T, acc)

    to_dq = scores.softmax_scale * descale_at(descales.k_for_dq, slot // sizes.group) * v_descale
    if not OWN_SCALES:
        to_dq /= to_cast
    target, inside = job_pointers(given.dq, job, lanes, channel + tl.arange(0, CHANNELS))
    tl.store(target, acc * to_dq * do_descale, inside)
    if channel == 0:
        if given.ds_amax is not None:
            largest = ds_amax * v_descale * do_descale
            tl.atomic_max(given.ds_amax, tl.max(magnitude_bits(largest)), sem="relaxed")
        ds_floor = DK_CAST.floor * to_codes if DK_CAST.floor > 0 else 0.0
        for_p, for_ds = P_CAST.scale if given.p_scale is None else tl.load(given.p_scale), to_cast
        if P_CAST.kind == "strip":
            for_p = strip_scale(tl.max(p_amax), P_CAST.floor, P_CAST.top)
        if DK_CAST.kind == "strip":
            for_ds = strip_scale(tl.max(ds_amax), ds_floor / given.ds_factor, DK_CAST.top)
        gain = scores.dropout_gain
        scales = for_p, for_ds, v_descale, do_descale, gain, gain, ds_floor
        store_query_stats(job, sizes, given, descales, lanes, (lse2, delta), scales)
