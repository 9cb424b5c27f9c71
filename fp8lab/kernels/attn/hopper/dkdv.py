"""A warpgroup's share of a dK/dV job, on the transposed scores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ...hopper.ring import ROWS, Ring, acquire, release, skip
from ..jobs import Sizes
from ..scores import logit_scale
from ..stats import TILE_STATS
from . import tiles as t
from .queues import step_tile


@gluon.jit
def _by_query(steps: Ring, count: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    stats = step_tile(steps, count, WHICH).reshape([ROWS])
    return stats.load(gl.SliceLayout(0, t.mma_layout(ROWS)))[None, :]


@gluon.jit
def _sum_over(codes: gl.tuple, steps: Ring, count: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    started = t.start_sum(codes[0], step_tile(steps, count, WHICH))
    for i in gl.static_range(1, len(codes)):
        started = t.start_sum(codes[i], step_tile(steps, count + i, WHICH), started)
    return started


@gluon.jit
def dkdv_job(share: t.Share, sizes: Sizes, arguments: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
    own, steps, count, job, tiles = share
    scores, descales, given = arguments
    # A tile of queries comes in steps of 64, as registers hold the scores of no more.
    STEPS: gl.constexpr = CONFIG.columns // ROWS
    dk_acc, dv_acc = t.zeros(CONFIG.width), t.zeros(CONFIG.width)
    for head in range(job.head * sizes.group, (job.head + 1) * sizes.group):
        slot = job.sequence * sizes.heads * sizes.group + head
        factor, negate = t.size_and_sign(logit_scale(scores, descales, slot, sizes.group))
        first_strip = (head * sizes.columns.padded + job.padded_column) // ROWS
        count = skip(steps, count, STEPS * tiles.skip_before)
        acquire(steps, count, tiles.first < tiles.stop)
        for tile in range(tiles.first, tiles.stop):
            scales = given.tile_stats + (first_strip + STEPS * tile) * TILE_STATS
            p_codes: gl.tuple = ()
            ds_codes: gl.tuple = ()
            for i in gl.static_range(STEPS):
                if i > 0:
                    t.fence(count)
                s = t.start_dot(own[0], step_tile(steps, count + i, 0))
                dp_scale = gl.load(scales + 2)
                dp = t.start_dot(own[1], step_tile(steps, count + i, 1))
                if i == 0:
                    release(steps, count - STEPS, tile > tiles.first, STEPS)
                if i + 1 < STEPS:
                    acquire(steps, count + i + 1)
                s, dp = warpgroup_mma_wait(0, deps=[s, dp])
                s = t.masked(s, job, tiles, tile, (tile * STEPS + i) * ROWS, negate)
                p = gl.exp2(gl.fma(s, factor, _by_query(steps, count + i, 4)))
                ds = p * gl.fma(dp, dp_scale, _by_query(steps, count + i, 5))
                p_codes += (t.as_operand(p, CONFIG.width, STEPS > 1),)
                ds_codes += (t.as_operand(ds, CONFIG.width, STEPS > 1),)
            dv_acc = t.promoted(dv_acc, _sum_over(p_codes, steps, count, 2), gl.load(scales))
            t.fence(count)
            part = _sum_over(ds_codes, steps, count, 3)
            dk_descale = gl.load(scales + 1)
            count += STEPS
            acquire(steps, count, tile + 1 < tiles.stop)
            dk_acc = t.promoted(dk_acc, part, dk_descale)
        release(steps, count - STEPS, tiles.first < tiles.stop, STEPS)
        count = skip(steps, count, STEPS * tiles.skip_after)
    t.store(dv_acc, given.dv, job)
    t.store(dk_acc * scores.softmax_scale, given.dk, job)
    return count
