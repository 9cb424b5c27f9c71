"""A warpgroup's share of a dQ job. It leaves the same stats as the portable kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ..dq import TILE_STATS
from ..padding import PAD, row_pointers
from ..rounding import LEAST_AMAX
from .jobs import Share, Sizes, descale_of
from .ring import ROWS, acquire, pass_over, pooled_max, release, step_tile
from .tiles import (
    as_operand,
    by_row,
    logit_factor,
    masked,
    promoted,
    row_layout,
    row_max,
    start_dot,
    start_sum,
    store,
    wide_layout,
    wide_pointers,
    zeros,
)

_TOP = gl.constexpr(448.0)  # of e4m3


@gluon.jit
def _thread_max(p: gl.tensor) -> gl.tensor:
    """The bits of the largest P that each of a row's four threads holds. Hopper compares three
    integers in one instruction, but only two floats."""
    return gl.max(gl.max(p.to(gl.int32, bitcast=True).reshape(ROWS, PAD // 8, 4, 2), 1), 2)


@gluon.jit
def _reciprocal(x: gl.tensor) -> gl.tensor:
    """What a division would use, without its care for subnormals."""
    return gl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1
    )


@gluon.jit
def _size_and_sign(descale: gl.tensor) -> gl.tuple:
    """As the cast splits a descale, where it makes a copy."""
    size = gl.where(descale == 0, 1.0, gl.abs(descale))
    return size, gl.where(descale == 0, 0.0, gl.where(descale < 0, -1.0, 1.0))


@gluon.jit
def dq_job(
    own: gl.tuple,
    steps: gl.tuple,
    turn: gl.tensor,
    share: Share,
    sizes: Sizes,
    arguments: gl.tuple,
    pool: gl.tuple,
    job: gl.tensor,
    SIDE: gl.constexpr,
) -> gl.tensor:
    """The `pool` is empty unless the job's warpgroups share dK's and dV's scales."""
    softmax_scale, descales, out, dq, row_stats, lse, lse_factor, query_stats, tile_stats = (
        arguments
    )
    WIDTH: gl.constexpr = own[0].shape[1]
    slot = share.sequence * sizes.heads + share.head
    kv_slot = slot // sizes.group
    pointers, inside = wide_pointers(out, share, WIDTH)
    o = gl.load(pointers, inside, 0.0)
    q_descale, k_descale = (
        descale_of(descales, sizes, 0, slot),
        descale_of(descales, sizes, 1, kv_slot),
    )
    factor, negate = logit_factor(softmax_scale, q_descale, k_descale)
    v_descale, v_sign = _size_and_sign(descale_of(descales, sizes, 2, kv_slot))
    _, do_sign = _size_and_sign(descale_of(descales, sizes, 3, slot))
    dp_sign = v_sign * do_sign
    lanes = gl.arange(0, ROWS, row_layout(PAD))
    queries = share.row + lanes
    exists = queries < share.length
    stats = 2 * share.head.to(gl.int64) * sizes.rows.padded + share.padded + lanes
    if row_stats is None:
        last = gl.minimum(queries + share.high, share.columns - 1)
        sees = exists & (gl.maximum(queries + share.low, 0) <= last)
        tokens = share.first + queries
        source = row_pointers(lse, sizes.lse_strides, share.sequence, tokens, share.head)
        lse2 = gl.load(source, sees, float("inf")).to(gl.float32) * lse_factor
        p_tops = _thread_max(zeros(PAD))
    else:
        lse2 = gl.load(row_stats + stats, exists, float("inf"))
        p_tops = gl.load(row_stats + stats + sizes.rows.padded, exists, 0.0)
    weights = own[1].load(wide_layout(WIDTH)).to(gl.float32)
    delta = gl.sum(o.to(gl.float32) * (1.0 / v_descale) * weights, 1)
    delta = gl.convert_layout(delta * do_sign, row_layout(PAD))

    acc, ds_tops = zeros(WIDTH), gl.zeros_like(lse2)
    first, stop = share.bounds[0], share.bounds[3]
    turn = pass_over(steps, turn, share.before)
    acquire(steps, turn, first < stop)
    for tile in range(first, stop):
        s = start_dot(own[0], step_tile(steps, turn, 0))
        dp = start_dot(own[1], step_tile(steps, turn, 1))
        release(steps, turn - 1, tile > first)
        s, dp = warpgroup_mma_wait(0, deps=[s, dp])
        p = gl.exp2(gl.fma(masked(s, share, tile, negate), factor, -lse2[:, None]))
        if row_stats is None:
            p_tops = gl.maximum(p_tops, _thread_max(p))
        ds = p * gl.fma(dp, dp_sign, -delta[:, None])
        amax = gl.maximum(row_max(gl.abs(ds)), LEAST_AMAX)
        ds_tops = gl.maximum(ds_tops, amax)
        codes = as_operand(ds * (_TOP * _reciprocal(amax))[:, None], WIDTH)
        part = start_sum(codes, step_tile(steps, turn, 2))
        turn += 1
        acquire(steps, turn, tile + 1 < stop)
        acc = promoted(acc, part, by_row(amax * (1.0 / _TOP), acc))
    release(steps, turn - 1, first < stop)
    turn = pass_over(steps, turn, share.after)

    v_descale, _ = _size_and_sign(descale_of(descales, sizes, 2, kv_slot))
    do_descale, _ = _size_and_sign(descale_of(descales, sizes, 3, slot))
    to_dq = softmax_scale * gl.load(descales[4] + kv_slot) * v_descale
    for_dk, for_dv = gl.load(descales[5] + slot), gl.load(descales[6] + slot)
    store(acc * to_dq * do_descale, dq, share)
    if row_stats is None:
        p_tops = gl.max(p_tops, 1).to(gl.float32, bitcast=True)
    tops = gl.max(p_tops, 0), gl.max(ds_tops, 0)
    if len(pool) > 0:
        tops = pooled_max(pool, job, SIDE, tops)
    for_p, for_ds = _TOP / gl.maximum(tops[0], LEAST_AMAX), _TOP / gl.maximum(tops[1], LEAST_AMAX)
    gl.store(query_stats + stats, gl.log2(for_p + gl.zeros_like(lse2)) - lse2)
    gl.store(query_stats + stats + sizes.rows.padded, -delta * (for_ds / for_p))
    tile_stats += (share.head * sizes.rows.padded + share.padded) // ROWS * TILE_STATS
    gl.store(tile_stats, 1.0 / for_p * for_dv)
    gl.store(tile_stats + 1, v_descale / for_ds * for_dk * do_descale)
    gl.store(tile_stats + 2, for_ds / for_p * dp_sign)
    return turn
