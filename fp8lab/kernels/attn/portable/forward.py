"""The forward kernel: online softmax."""

import triton
import triton.language as tl

from ..arguments import descale_at
from ..jobs import Job, Sizes, tile_bounds
from ..masks import list_of, listed_tile
from ..results import scale_and_descale, store_result
from ..rounding import rounded
from ..scores import (
    capped_and_biased,
    distances,
    kept,
    logit_scale,
    visible,
    with_bias,
    with_mask,
    with_sinks,
)
from ..stats import sink_logits, store_row_stats

_BELOW_ANY_DOT = tl.constexpr(-(2.0**44))  # finite, as -inf times a scale of 0 would be NaN


@triton.jit
def forward_job(
    tiles: tl.tuple, job: Job, sizes: Sizes, arguments: tl.tuple, CONFIG: tl.constexpr
) -> None:
    q_tiles, k_tiles, v_transposed = tiles
    scores, descales, given = arguments
    ROWS: tl.constexpr = CONFIG.rows
    FIRST_PART: tl.constexpr = CONFIG.first_part
    PARTS: tl.constexpr = CONFIG.parts
    V_CHANNELS: tl.constexpr = CONFIG.v_channels
    CAST: tl.constexpr = CONFIG.scheme.p_forward
    channel, lanes = tl.program_id(2) * V_CHANNELS, tl.arange(0, ROWS)
    kv_head, slot = job.head // sizes.group, job.slot
    to_logit = logit_scale(scores, descales, slot, sizes.group)
    log2_scale = CAST.log2_scale
    if given.p_scale.scale is not None or given.p_scale.descale is not None:
        log2_scale = tl.log2(scale_and_descale(given.p_scale, CAST)[0])
    bounds = tile_bounds(job, job.columns, ROWS, CONFIG.columns)
    if scores.mask is not None:
        listed = list_of(scores.mask, sizes, job, CONFIG)
        bounds = 0, 0, tl.load(listed), 0

    q = q_tiles.load([job.head * sizes.rows.padded + job.padded_row, 0])
    shift = tl.full([ROWS], 1e38, tl.float32)  # log2 of P's scale, less the largest logit so far
    total = tl.zeros([ROWS], tl.float32)
    peak = tl.zeros([ROWS], tl.float32)  # the largest P that dropout has left
    acc = tl.zeros([ROWS, V_CHANNELS], tl.float32)
    for part in tl.static_range(FIRST_PART, PARTS):
        for tile in range(bounds[part], bounds[part + 1]):
            key = tile * CONFIG.columns
            if scores.mask is not None:
                key, flags = listed_tile(listed, tile)
            padded_key = job.padded_column + key
            s = tl.dot(q, k_tiles.load([kv_head * sizes.columns.padded + padded_key, 0]).T)
            s, factor, _ = capped_and_biased(s, to_logit, scores, slot, distances(job, key, CONFIG))
            if scores.bias is not None:
                s, factor = with_bias(s, factor, scores.bias, job, (job.head, key), CONFIG)
            if scores.mask is not None:
                s, factor = with_mask(s, factor, scores.mask, job, (job.head, key, flags), CONFIG)
            if part != 1:
                mask = visible(job, key, CONFIG, True)
                s = tl.where(mask, s, _BELOW_ANY_DOT)
            new_shift = tl.minimum(shift, tl.fma(tl.max(s, 1), -factor, log2_scale))
            p = tl.exp2(tl.fma(s, factor, new_shift[:, None]))
            if part != 1:
                p = tl.where(mask, p, 0.0)
            rescale = tl.exp2(new_shift - shift)
            shift = new_shift
            total = tl.fma(total, rescale, tl.sum(p, 1))
            if scores.seed is not None:
                keep = kept(scores, (job.sequence, job.head, job.row, key), ROWS, CONFIG.columns)
                p = tl.where(keep, p, 0.0)
                peak = tl.maximum(peak * rescale, tl.max(p, 1))
            if CAST.kind == "tile":  # the padding has no say in the scale
                p = tl.where((job.row + lanes < job.length)[:, None], p, 0.0)
            v = v_transposed.load([kv_head * CONFIG.v_width + channel, padded_key])
            codes, descale = rounded(p, CAST.floor, v.dtype, CAST)
            # A sum that stays in the tensor core is cut toward zero at every step, and so loses a
            # third of itself over 32,768 keys.
            if not CONFIG.promotes:
                acc = tl.dot(codes, v.T, acc * rescale[:, None])
            elif CAST.kind == "row" or CAST.kind == "tile":
                acc = tl.fma(tl.dot(codes, v.T), descale, acc * rescale[:, None])
            else:
                acc = tl.fma(acc, rescale[:, None], tl.dot(codes, v.T))

    if scores.sinks is not None:
        total, shift, of_keys = with_sinks(total, shift, sink_logits(job, sizes, scores, lanes))
        acc *= of_keys[:, None]
    acc *= (scores.dropout_gain / tl.where(total == 0, 1.0, total))[:, None]
    acc *= descale_at(descales.v_for_out, slot // sizes.group)
    store_result(acc, given.out, job, lanes, channel + tl.arange(0, V_CHANNELS))
    if channel == 0:
        if scores.seed is None:
            peak = tl.exp2(log2_scale + peak)
        if scores.sinks is not None:
            peak *= of_keys
        store_row_stats(job, sizes, arguments, lanes, (total, shift, peak))
