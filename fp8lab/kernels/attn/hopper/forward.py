"""A warpgroup's share of a forward job: online softmax.

It waits for each of its products, and uses the wait to release and acquire slots. The other two
warpgroups keep the tensor cores busy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...hopper.ring import ROWS, acquire, release, skip
from ..arguments import descale_at
from ..jobs import Sizes
from ..results import scale_and_descale
from ..scores import with_sinks
from ..stats import sink_logits, store_row_stats
from . import tiles as t
from .queues import step_tile
from .scores import dropout_words, dropped, logit_factor, masked, with_features, with_mask


@gluon.jit
def forward_job(
    share: t.Share, sizes: Sizes, arguments: gl.tuple, CONFIG: gl.constexpr
) -> gl.tensor:
    own, steps, count, job, tiles, listed = share
    scores, descales, given = arguments
    CAST: gl.constexpr = CONFIG.scheme.p_forward
    KEYS: gl.constexpr = CONFIG.columns
    to_logit, negate = logit_factor(scores, descales, job.slot, sizes.group)
    log2_scale = CAST.log2_scale
    if given.p_scale.scale is not None or given.p_scale.descale is not None:
        log2_scale = gl.log2(scale_and_descale(given.p_scale, CAST)[0])

    shift = gl.full([ROWS], 1e38, gl.float32, t.row_layout(KEYS))  # as in the portable kernel
    peak, totals, acc = gl.zeros_like(shift), t.thread_sums(t.zeros(KEYS)), t.zeros(CONFIG.width)
    count = skip(steps, count, tiles.skip_before)
    acquire(steps, count, tiles.first < tiles.stop)
    for step in range(tiles.first, tiles.stop):
        tile, flag = t.tile_at(listed, step, CONFIG)
        if scores.seed is not None:
            words = dropout_words(scores, (job.sequence, job.head, job.row, tile * KEYS), KEYS)
        started = t.start_dot(own[0], step_tile(steps, count, 0))
        release(steps, count - 1, step > tiles.first)
        s, factor, _ = with_features(t.wait(started), to_logit, scores, job.slot, job, tile * KEYS)
        s = masked(s, job, tiles, tile, tile * KEYS, negate)
        if scores.mask is not None:
            s = with_mask(s, scores.mask, job, (job.head, tile * KEYS, flag))
        new_shift = gl.minimum(shift, gl.fma(t.row_max(s), -factor, log2_scale))
        p = gl.exp2(gl.fma(s, factor, new_shift[:, None]))
        rescale = gl.exp2(new_shift - shift)
        shift = new_shift
        totals = gl.fma(totals, t.by_row(rescale, totals), t.thread_sums(p))
        if scores.seed is not None:
            p = dropped(p, words)
            peak = gl.maximum(peak * rescale, t.row_max(p))
        operand = t.as_operand(p, CAST, CONFIG)
        if not CONFIG.promotes:
            acc *= t.by_row(rescale, acc)
            t.finish_here(operand, count, 0)
        part = t.start_sum(acc, (operand,), (step_tile(steps, count, 1),), CAST, CONFIG)
        count += 1
        acquire(steps, count, step + 1 < tiles.stop)
        acc = gl.fma(acc, t.by_row(rescale, acc), t.wait(part)) if CONFIG.promotes else t.wait(part)
    release(steps, count - 1, tiles.first < tiles.stop)
    count = skip(steps, count, tiles.skip_after)

    total = gl.convert_layout(gl.sum(totals, 1), t.row_layout(KEYS))
    if scores.sinks is not None:
        sinks = sink_logits(job, sizes, scores, gl.arange(0, ROWS, t.row_layout(KEYS)))
        total, shift, of_keys = with_sinks(total, shift, sinks)
        acc *= t.by_row(of_keys, acc)
    acc *= t.by_row(scores.dropout_gain / gl.where(total == 0, 1.0, total), acc)
    t.store(acc * descale_at(descales.v_for_out, job.slot // sizes.group), given.out, job)
    if scores.seed is None:
        peak = gl.exp2(log2_scale + peak)
    if scores.sinks is not None:
        peak *= of_keys
    lanes = gl.arange(0, ROWS, t.row_layout(KEYS))
    store_row_stats(job, sizes, arguments, lanes, (total, shift, peak))
    return count
