"""A warpgroup's share of a dK/dV job, on the transposed scores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ..dq import TILE_STATS
from .jobs import Share, Sizes, descale_of
from .ring import ROWS, acquire, pass_over, release, step_tile
from .tiles import (
    as_operand,
    fence,
    logit_factor,
    masked,
    mma_layout,
    promoted,
    start_dot,
    start_sum,
    store,
    zeros,
)


@gluon.jit
def _by_query(steps: gl.tuple, turn: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    stats = step_tile(steps, turn, WHICH).reshape([ROWS])
    return stats.load(gl.SliceLayout(0, mma_layout(ROWS)))[None, :]


@gluon.jit
def _sum_over(codes: gl.tuple, steps: gl.tuple, turn: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    started = start_sum(codes[0], step_tile(steps, turn, WHICH))
    for i in gl.static_range(1, len(codes)):
        started = start_sum(codes[i], step_tile(steps, turn + i, WHICH), started)
    return started


@gluon.jit
def dkdv_job(
    own: gl.tuple,
    steps: gl.tuple,
    turn: gl.tensor,
    share: Share,
    sizes: Sizes,
    arguments: gl.tuple,
    PARTS: gl.constexpr,
) -> gl.tensor:
    """A tile of queries comes in `PARTS` steps of 64, as registers hold the scores of no more."""
    softmax_scale, descales, dk, dv, tile_stats = arguments
    WIDTH: gl.constexpr = own[0].shape[1]
    first, stop = share.bounds[0], share.bounds[3]
    dk_acc, dv_acc = zeros(WIDTH), zeros(WIDTH)
    for head in range(share.head * sizes.group, (share.head + 1) * sizes.group):
        slot = share.sequence * sizes.heads * sizes.group + head
        q_descale = descale_of(descales, sizes, 0, slot)
        k_descale = descale_of(descales, sizes, 1, slot // sizes.group)
        factor, negate = logit_factor(softmax_scale, q_descale, k_descale)
        at = (head * sizes.columns.padded + share.start) // ROWS
        turn = pass_over(steps, turn, PARTS * share.before)
        acquire(steps, turn, first < stop)
        for tile in range(first, stop):
            scales = tile_stats + (at + PARTS * tile) * TILE_STATS
            p_codes: gl.tuple = ()
            ds_codes: gl.tuple = ()
            for i in gl.static_range(PARTS):
                if i > 0:
                    fence(turn)
                s = start_dot(own[0], step_tile(steps, turn + i, 0))
                dp_scale = gl.load(scales + 2)
                dp = start_dot(own[1], step_tile(steps, turn + i, 1))
                if i == 0:
                    release(steps, turn - PARTS, tile > first, PARTS)
                if i + 1 < PARTS:
                    acquire(steps, turn + i + 1)
                s, dp = warpgroup_mma_wait(0, deps=[s, dp])
                s = masked(s, share, tile, negate, i, PARTS)
                p = gl.exp2(gl.fma(s, factor, _by_query(steps, turn + i, 4)))
                ds = p * gl.fma(dp, dp_scale, _by_query(steps, turn + i, 5))
                p_codes += (as_operand(p, WIDTH, PARTS > 1),)
                ds_codes += (as_operand(ds, WIDTH, PARTS > 1),)
            part = _sum_over(p_codes, steps, turn, 2)
            dv_acc = promoted(dv_acc, part, gl.load(scales))
            fence(turn)
            part = _sum_over(ds_codes, steps, turn, 3)
            dk_descale = gl.load(scales + 1)
            turn += PARTS
            acquire(steps, turn, tile + 1 < stop)
            dk_acc = promoted(dk_acc, part, dk_descale)
        release(steps, turn - PARTS, first < stop, PARTS)
        turn = pass_over(steps, turn, PARTS * share.after)
    store(dv_acc, dv, share)
    store(dk_acc * softmax_scale, dk, share)
    return turn
