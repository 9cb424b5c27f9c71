"""A warpgroup's share of a forward job: online softmax.

It waits for each of its products, and uses the wait to release and acquire slots. The other two
warpgroups keep the tensor cores busy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ...hopper.ring import ROWS, acquire, release, skip
from ..arguments import descale_at
from ..jobs import Sizes
from ..padding import PAD
from ..scores import logit_scale
from ..stats import store_row_stats
from . import tiles as t
from .queues import step_tile


@gluon.jit
def _thread_sums(p: gl.tensor) -> gl.tensor:
    """What each of a row's four threads holds of its sum."""
    return gl.sum(gl.sum(p.reshape(ROWS, PAD // 8, 4, 2), 1), 2)


@gluon.jit
def forward_job(
    share: t.Share, sizes: Sizes, arguments: gl.tuple, CONFIG: gl.constexpr
) -> gl.tensor:
    own, steps, count, job, tiles = share
    scores, descales, given = arguments
    CAST: gl.constexpr = CONFIG.scheme.p_forward
    factor, negate = t.size_and_sign(logit_scale(scores, descales, job.slot, sizes.group))

    shift = gl.full([ROWS], 1e38, gl.float32, t.row_layout(PAD))  # as in the portable kernel
    totals, acc = _thread_sums(t.zeros(PAD)), t.zeros(CONFIG.width)
    count = skip(steps, count, tiles.skip_before)
    acquire(steps, count, tiles.first < tiles.stop)
    for tile in range(tiles.first, tiles.stop):
        s = t.start_dot(own[0], step_tile(steps, count, 0))
        release(steps, count - 1, tile > tiles.first)
        s = t.masked(warpgroup_mma_wait(0, deps=[s]), job, tiles, tile, tile * PAD, negate)
        new_shift = gl.minimum(shift, gl.fma(t.row_max(s), -factor, CAST.log2_scale))
        p = gl.exp2(gl.fma(s, factor, new_shift[:, None]))
        rescale = gl.exp2(new_shift - shift)
        shift = new_shift
        totals = gl.fma(totals, t.by_row(rescale, totals), _thread_sums(p))
        part = t.start_sum(t.as_operand(p, CONFIG.width), step_tile(steps, count, 1))
        count += 1
        acquire(steps, count, tile + 1 < tiles.stop)
        acc = gl.fma(acc, t.by_row(rescale, acc), warpgroup_mma_wait(0, deps=[part]))
    release(steps, count - 1, tiles.first < tiles.stop)
    count = skip(steps, count, tiles.skip_after)

    total = gl.convert_layout(gl.sum(totals, 1), t.row_layout(PAD))
    acc *= t.by_row(1.0 / gl.where(total == 0, 1.0, total), acc)
    t.store(acc * descale_at(descales.v_for_out, job.slot // sizes.group), given.out, job)
    lanes = gl.arange(0, ROWS, t.row_layout(PAD))
    rows = total, shift, CAST.scale
    store_row_stats(job, sizes, given, lanes, rows, 1.0)
    return count
