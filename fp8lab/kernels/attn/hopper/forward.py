"""A warpgroup's share of a forward job: online softmax.

It waits for each of its products, and meanwhile minds the queue. The other two warpgroups keep the
tensor cores busy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ..padding import PAD, row_pointers
from .jobs import Share, Sizes, descale_of
from .ring import ROWS, acquire, pass_over, release, step_tile
from .tiles import (
    as_operand,
    by_row,
    logit_factor,
    masked,
    row_layout,
    row_max,
    start_dot,
    start_sum,
    store,
    zeros,
)

_P_SCALE = gl.constexpr(256.0)
_LOG2_P_SCALE = gl.constexpr(8.0)


@gluon.jit
def _thread_sums(p: gl.tensor) -> gl.tensor:
    """What each of a row's four threads holds of its sum."""
    return gl.sum(gl.sum(p.reshape(ROWS, PAD // 8, 4, 2), 1), 2)


@gluon.jit
def forward_job(
    own: gl.tuple,
    steps: gl.tuple,
    turn: gl.tensor,
    share: Share,
    sizes: Sizes,
    arguments: gl.tuple,
) -> gl.tensor:
    softmax_scale, descales, out, lse, lse_factor, empty_lse, row_stats = arguments
    WIDTH: gl.constexpr = own[0].shape[1]
    slot = share.sequence * sizes.heads + share.head
    kv_slot = slot // sizes.group
    q_descale, k_descale = (
        descale_of(descales, sizes, 0, slot),
        descale_of(descales, sizes, 1, kv_slot),
    )
    factor, negate = logit_factor(softmax_scale, q_descale, k_descale)

    shift = gl.full([ROWS], 1e38, gl.float32, row_layout(PAD))  # as in the portable kernel
    totals, acc = _thread_sums(zeros(PAD)), zeros(WIDTH)
    first, stop = share.bounds[0], share.bounds[3]
    turn = pass_over(steps, turn, share.before)
    acquire(steps, turn, first < stop)
    for tile in range(first, stop):
        s = start_dot(own[0], step_tile(steps, turn, 0))
        release(steps, turn - 1, tile > first)
        s = masked(warpgroup_mma_wait(0, deps=[s]), share, tile, negate)
        new_shift = gl.minimum(shift, gl.fma(row_max(s), -factor, _LOG2_P_SCALE))
        p = gl.exp2(gl.fma(s, factor, new_shift[:, None]))
        rescale = gl.exp2(new_shift - shift)
        shift = new_shift
        totals = gl.fma(totals, by_row(rescale, totals), _thread_sums(p))
        part = start_sum(as_operand(p, WIDTH), step_tile(steps, turn, 1))
        turn += 1
        acquire(steps, turn, tile + 1 < stop)
        acc = gl.fma(acc, by_row(rescale, acc), warpgroup_mma_wait(0, deps=[part]))
    release(steps, turn - 1, first < stop)
    turn = pass_over(steps, turn, share.after)

    total = gl.convert_layout(gl.sum(totals, 1), row_layout(PAD))
    blind = total == 0
    total = gl.where(blind, 1.0, total)
    store(acc * by_row(1.0 / total, acc) * gl.load(descales[2] + kv_slot), out, share)
    rows = gl.arange(0, ROWS, row_layout(PAD))
    exists = share.row + rows < share.length
    lse2 = gl.log2(total) - shift
    tokens = share.first + share.row + rows
    target = row_pointers(lse, sizes.lse_strides, share.sequence, tokens, share.head)
    gl.store(target, gl.where(blind, empty_lse, lse2 * lse_factor), exists)
    if row_stats is not None:
        skipped, inside = blind | ~exists, share.row < share.length
        stats = row_stats + 2 * share.head.to(gl.int64) * sizes.rows.padded + share.padded + rows
        gl.store(stats, gl.where(skipped, float("inf"), lse2), inside)
        gl.store(stats + sizes.rows.padded, gl.where(skipped, 0.0, _P_SCALE / total), inside)
    return turn
