"""The second backward kernel: dK and dV.

It works on the transposed scores, (key, query), so that P and dS stay in registers.
"""

import triton
import triton.language as tl

from ..jobs import Job, Sizes, tile_bounds
from ..masks import list_of, listed_tile
from ..padding import PAD
from ..results import store_result
from ..rounding import rounded
from ..scores import capped_and_biased, distances, kept, logit_scale, visible, with_bias, with_mask
from ..stats import DK_DESCALE, DP_SCALE, DS_FLOOR, DV_DESCALE, TILE_STATS


@triton.jit
def dkdv_job(
    tiles: tl.tuple, job: Job, sizes: Sizes, arguments: tl.tuple, CONFIG: tl.constexpr
) -> None:
    k_tiles, v_tiles, q_tiles, do_tiles, do_transposed, q_transposed = tiles
    scores, descales, given = arguments
    ROWS: tl.constexpr = CONFIG.rows
    FIRST_PART: tl.constexpr = CONFIG.first_part
    PARTS: tl.constexpr = CONFIG.parts
    CHANNELS: tl.constexpr = CONFIG.channels
    V_CHANNELS: tl.constexpr = CONFIG.v_channels
    COLUMNS: tl.constexpr = CONFIG.columns
    STRIP: tl.constexpr = CONFIG.scheme.dq_tile[0]
    P_CAST: tl.constexpr = CONFIG.scheme.p_backward
    DS_CAST: tl.constexpr = CONFIG.scheme.ds_for_dk
    channel, v_channel = tl.program_id(2) * CHANNELS, tl.program_id(2) * V_CHANNELS
    lanes = tl.arange(0, ROWS)
    # Queries past the end have P = 0, so a last partial tile needs no mask.
    bounds = tile_bounds(job, tl.cdiv(job.columns, COLUMNS) * COLUMNS, ROWS, COLUMNS)
    if scores.mask is not None:
        listed = list_of(scores.mask, sizes, job, CONFIG)
        bounds = 0, 0, tl.load(listed), 0
    line = (sizes.columns.padded // PAD).to(tl.int64) * PAD  # tells the compiler that it is aligned

    k = k_tiles.load([job.head * sizes.rows.padded + job.padded_row, 0])
    v = v_tiles.load([job.head * sizes.rows.padded + job.padded_row, 0])
    dk_acc = tl.zeros([ROWS, CHANNELS], tl.float32)
    dv_acc = tl.zeros([ROWS, V_CHANNELS], tl.float32)
    dk_unit, dv_unit = 1.0, 1.0
    for head in range(job.head * sizes.group, (job.head + 1) * sizes.group):
        slot = job.sequence * sizes.heads * sizes.group + head
        to_logit = logit_scale(scores, descales, slot, sizes.group)
        first_row = head * sizes.columns.padded + job.padded_column
        if not CONFIG.promotes:  # the sums stay in units of this head's codes
            units, exist = given.tile_stats + first_row // STRIP * TILE_STATS, job.columns > 0
            dv_own = tl.load(units + DV_DESCALE, exist, 1.0)
            dk_own = tl.load(units + DK_DESCALE, exist, 1.0)
            dv_acc *= tl.div_rn(dv_unit, dv_own)
            dk_acc *= tl.div_rn(dk_unit, dk_own)
            dv_unit, dk_unit = dv_own, dk_own
        for part in tl.static_range(FIRST_PART, PARTS):
            for tile in range(bounds[part], bounds[part + 1]):
                query = tile * COLUMNS
                if scores.mask is not None:
                    query, flags = listed_tile(listed, tile)
                padded_query = job.padded_column + query
                stats = given.query_stats + 2 * head * line + padded_query + tl.arange(0, COLUMNS)
                scales = given.tile_stats + (first_row + query) // STRIP * TILE_STATS
                dv_descale, dk_descale = tl.load(scales + DV_DESCALE), tl.load(scales + DK_DESCALE)
                dp_scale = tl.load(scales + DP_SCALE)

                s = tl.dot(k, q_tiles.load([first_row + query, 0]).T)
                dp = tl.dot(v, do_tiles.load([first_row + query, 0]).T)
                distance = distances(job, query, CONFIG)
                s, factor, derivative = capped_and_biased(s, to_logit, scores, slot, distance)
                if scores.bias is not None:
                    s, factor = with_bias(s, factor, scores.bias, job, (head, query), CONFIG)
                if scores.mask is not None:
                    s, factor = with_mask(s, factor, scores.mask, job, (head, query, flags), CONFIG)
                p = tl.exp2(tl.fma(s, factor, tl.load(stats)[None, :]))
                if part != 1:
                    p = tl.where(visible(job, query, CONFIG, CONFIG.masks_after), p, 0.0)
                if P_CAST.kind == "tile" or DS_CAST.kind == "tile":  # no say for the padding
                    p = tl.where((job.row + lanes < job.length)[:, None], p, 0.0)
                if scores.seed is not None:
                    keep = kept(scores, (job.sequence, head, query, job.row), COLUMNS, ROWS)
                    dp = tl.where(tl.trans(keep), dp, 0.0)
                ds = p * tl.fma(dp, dp_scale, tl.load(stats + line)[None, :])
                if scores.softcap is not None:
                    ds *= derivative
                if scores.seed is not None:
                    p = tl.where(tl.trans(keep), p, 0.0)
                p_codes, p_descale = rounded(p, P_CAST.floor, k.dtype, P_CAST)
                ds_codes, ds_descale = rounded(ds, tl.load(scales + DS_FLOOR), k.dtype, DS_CAST)
                do = do_transposed.load([head * CONFIG.v_width + v_channel, padded_query])
                dv_acc = _add_product(dv_acc, p_codes, do, dv_descale * p_descale, CONFIG)
                q = q_transposed.load([head * CONFIG.width + channel, padded_query])
                dk_acc = _add_product(dk_acc, ds_codes, q, dk_descale * ds_descale, CONFIG)

    dk_acc *= scores.softmax_scale * dk_unit
    store_result(dk_acc, given.dk, job, lanes, channel + tl.arange(0, CHANNELS))
    store_result(dv_acc * dv_unit, given.dv, job, lanes, v_channel + tl.arange(0, V_CHANNELS))


@triton.jit
def _add_product(
    acc: tl.tensor, a: tl.tensor, b: tl.tensor, descale: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    return tl.fma(tl.dot(a, b.T), descale, acc) if CONFIG.promotes else tl.dot(a, b.T, acc)
