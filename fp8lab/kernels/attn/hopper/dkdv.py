"""A warpgroup's share of a dK/dV job, on the transposed scores. It may store dS for dQ."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...hopper.ring import ROWS, Ring, acquire, release, skip
from .. import stats
from ..jobs import Chunk, Sizes
from ..rounding import LEAST_AMAX
from . import tiles as t
from .queues import step_tile
from .scores import dropout_words, dropped, logit_factor, masked, with_features, with_mask
from .stored import first_row, store_ds


@gluon.jit
def _by_query(steps: Ring, count: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    row = step_tile(steps, count, WHICH).reshape([ROWS])
    return row.load(gl.SliceLayout(0, t.mma_layout(ROWS)))[None, :]


@gluon.jit
def _tiles(steps: Ring, count: gl.tensor, WHICH: gl.constexpr, STEPS: gl.constexpr) -> gl.tuple:
    found: gl.tuple = ()
    for i in gl.static_range(STEPS):
        found += (step_tile(steps, count + i, WHICH),)
    return found


@gluon.jit
def dkdv_job(
    share: t.Share, sizes: Sizes, arguments: gl.tuple, chunk: Chunk, CONFIG: gl.constexpr
) -> gl.tensor:
    own, steps, count, job, tiles, listed = share
    scores, descales, given = arguments
    P_CAST: gl.constexpr = CONFIG.scheme.p_backward
    DS_CAST: gl.constexpr = CONFIG.scheme.ds_for_dk
    # A tile of queries comes in steps of 64, as registers hold the scores of no more.
    STEPS: gl.constexpr = CONFIG.columns // ROWS
    # Keys past the end must have no say in an amax, and must be zeros in what is stored.
    PADDING: gl.constexpr = DS_CAST.kind == "tile" or given.stored is not None
    dk_acc, dv_acc = t.zeros(CONFIG.width), t.zeros(CONFIG.width)
    dk_unit, dv_unit = 1.0, 1.0
    for head in range(job.head * sizes.group, (job.head + 1) * sizes.group):
        slot = job.sequence * sizes.heads * sizes.group + head
        to_logit, negate = logit_factor(scores, descales, slot, sizes.group)
        first_strip = (head * sizes.columns.padded + job.padded_column) // ROWS
        of_head = given.tile_stats + first_strip * stats.TILE_STATS
        if not CONFIG.promotes:  # the sums stay in units of this head's codes
            dv_own = gl.load(of_head + stats.DV_DESCALE, job.columns > 0, 1.0)
            dk_own = gl.load(of_head + stats.DK_DESCALE, job.columns > 0, 1.0)
            if head > job.head * sizes.group:
                dv_acc *= gl.where(dv_own == dv_unit, 1.0, gl.div_rn(dv_unit, dv_own))
                dk_acc *= gl.where(dk_own == dk_unit, 1.0, gl.div_rn(dk_unit, dk_own))
            dv_unit, dk_unit = dv_own, dk_own
        if given.stored is not None:
            stored_row = first_row(chunk, head - chunk.first_head * sizes.group, job, job.row, True)
        amax_bits = t.thread_amaxes(t.zeros(ROWS))
        count = skip(steps, count, STEPS * tiles.skip_before)
        acquire(steps, count, tiles.first < tiles.stop)
        for step in range(tiles.first, tiles.stop):
            tile, flag = t.tile_at(listed, step, CONFIG)
            scales = of_head + STEPS * tile * stats.TILE_STATS
            p_codes: gl.tuple = ()
            ds_codes: gl.tuple = ()
            for i in gl.static_range(STEPS):
                query = (tile * STEPS + i) * ROWS
                if scores.seed is not None:
                    words = dropout_words(scores, (job.sequence, head, query, job.row), ROWS)
                s = t.start_dot(own[0], step_tile(steps, count + i, 0))
                dp_scale = gl.load(scales + stats.DP_SCALE)
                floor = gl.load(scales + stats.DS_FLOOR) if DS_CAST.floor > 0 else 0.0
                dp = t.start_dot(own[1], step_tile(steps, count + i, 1))
                if i == 0:
                    release(steps, count - STEPS, step > tiles.first, STEPS)
                if i + 1 < STEPS:
                    acquire(steps, count + i + 1)
                s, dp = t.wait_for_both(s, dp)
                s, factor, derivative = with_features(s, to_logit, scores, slot, job, query)
                if scores.seed is not None:
                    dp = dropped(dp, words, True)
                if scores.softcap is not None:  # now, so that it need not be held past the mask
                    dp = gl.fma(dp, dp_scale, _by_query(steps, count + i, 5)) * derivative
                s = masked(s, job, tiles, tile, query, negate, PADDING)
                if scores.mask is not None:
                    s = with_mask(s, scores.mask, job, (head, query, flag))
                p = gl.exp2(gl.fma(s, factor, _by_query(steps, count + i, 4)))
                if scores.softcap is None:
                    dp = gl.fma(dp, dp_scale, _by_query(steps, count + i, 5))
                ds, ds_descale = p * dp, 1.0
                p = p if scores.seed is None else dropped(p, words, True)
                p_codes += (t.as_operand(p, P_CAST, CONFIG),)
                if given.ds_amax is not None:
                    amax_bits = gl.maximum(amax_bits, t.thread_amaxes(ds))
                if DS_CAST.kind == "tile":
                    amax = gl.maximum(t.amax_of(t.thread_amaxes(ds)), gl.maximum(floor, LEAST_AMAX))
                    ds *= DS_CAST.top * t.reciprocal(amax)
                    ds_descale = amax * (1.0 / DS_CAST.top)
                ds_codes += (t.as_operand(ds, DS_CAST, CONFIG),)
                if STEPS > 1 or PADDING:
                    t.finish_here(p_codes[i], count, 2 * i)
                    t.finish_here(ds_codes[i], count, 2 * i + 1)
            if given.stored is not None:
                store_ds(given.stored, stored_row + query, ds_codes[0], ds_descale, DS_CAST)
            part = t.start_sum(dv_acc, p_codes, _tiles(steps, count, 2, STEPS), P_CAST, CONFIG)
            dv_acc = t.add_to(dv_acc, part, gl.load(scales + stats.DV_DESCALE), CONFIG)
            if CONFIG.promotes:
                t.finish_here(dv_acc, count, 2 * STEPS)
            part = t.start_sum(dk_acc, ds_codes, _tiles(steps, count, 3, STEPS), DS_CAST, CONFIG)
            dk_descale = gl.load(scales + stats.DK_DESCALE) * ds_descale
            count += STEPS
            acquire(steps, count, step + 1 < tiles.stop)
            dk_acc = t.add_to(dk_acc, part, dk_descale, CONFIG)
        release(steps, count - STEPS, tiles.first < tiles.stop, STEPS)
        count = skip(steps, count, STEPS * tiles.skip_after)
        if given.ds_amax is not None:  # a stored dS has one descale for its head
            amax = t.amax_of(amax_bits) * gl.load(of_head + stats.DS_DESCALE)
            stats.note_amax(given.ds_amax, amax)
    t.store(dv_acc * dv_unit, given.dv, job)
    t.store(dk_acc * (scores.softmax_scale * dk_unit), given.dk, job)
    return count
