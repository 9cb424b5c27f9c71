"""A warpgroup's share of a dK/dV job, on the transposed scores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ..dq import TILE_STATS
from ..scores import logit_scale
from .jobs import Share, Sizes
from .ring import ROWS, acquire, pass_over, release, step_tile
from .tiles import (
    above_zero,
    as_operand,
    fence,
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
def dkdv_job(
    own: gl.tuple,
    steps: gl.tuple,
    turn: gl.tensor,
    share: Share,
    sizes: Sizes,
    arguments: gl.tuple,
) -> gl.tensor:
    softmax_scale, descales, dk, dv, tile_stats = arguments
    WIDTH: gl.constexpr = own[0].shape[1]
    k_descale = gl.load(descales[1] + share.sequence * sizes.heads + share.head)
    first, stop = share.bounds[0], share.bounds[3]
    dk_acc, dv_acc = zeros(WIDTH), zeros(WIDTH)
    for head in range(share.head * sizes.group, (share.head + 1) * sizes.group):
        q_descale = gl.load(descales[0] + share.sequence * sizes.heads * sizes.group + head)
        factor = above_zero(logit_scale(softmax_scale, q_descale, k_descale))
        at = (head * sizes.columns.padded + share.start) // ROWS
        turn = pass_over(steps, turn, share.before)
        acquire(steps, turn, first < stop)
        for tile in range(first, stop):
            s = start_dot(own[0], step_tile(steps, turn, 0))
            scales = tile_stats + (at + tile) * TILE_STATS
            dv_descale, dk_descale = gl.load(scales), gl.load(scales + 1)
            dp_scale = gl.load(scales + 2)
            dp = start_dot(own[1], step_tile(steps, turn, 1))
            shift = _by_query(steps, turn, 4)
            s, dp = warpgroup_mma_wait(0, deps=[s, dp])
            p = gl.exp2(gl.fma(masked(s, share, tile), factor, shift))
            ds = p * gl.fma(dp, dp_scale, _by_query(steps, turn, 5))
            p_codes, ds_codes = as_operand(p, WIDTH), as_operand(ds, WIDTH)
            part = start_sum(p_codes, step_tile(steps, turn, 2))
            release(steps, turn - 1, tile > first)
            dv_acc = promoted(dv_acc, part, dv_descale)
            fence(turn)
            part = start_sum(ds_codes, step_tile(steps, turn, 3))
            turn += 1
            acquire(steps, turn, tile + 1 < stop)
            dk_acc = promoted(dk_acc, part, dk_descale)
        release(steps, turn - 1, first < stop)
        turn = pass_over(steps, turn, share.after)
    store(dv_acc, dv, share)
    store(dk_acc * softmax_scale, dk, share)
    return turn
