"""A warpgroup's share of a dQ job. It leaves the same stats as the portable kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ...hopper.ring import ROWS, acquire, release, skip
from ..arguments import descale_at
from ..jobs import Sizes
from ..padding import PAD
from ..rounding import LEAST_AMAX
from ..scores import logit_scale
from ..stats import load_row_stats, store_query_stats, strip_scale
from . import tiles as t
from .queues import pooled_max, step_tile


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
def _split(descale: gl.tensor) -> gl.tuple:
    """The size and the sign of a user's descale, as the cast splits it where it makes a copy."""
    size = gl.where(descale == 0, 1.0, gl.abs(descale))
    return size, gl.where(descale == 0, 0.0, gl.where(descale < 0, -1.0, 1.0))


@gluon.jit
def dq_job(
    share: t.Share, sizes: Sizes, arguments: gl.tuple, meeting: gl.tuple, CONFIG: gl.constexpr
) -> gl.tensor:
    """`meeting` has the first three arguments of `pooled_max`. Its pool is empty unless the
    warpgroups share dK's and dV's scales."""
    own, steps, count, job, tiles = share
    scores, descales, given = arguments
    TOP: gl.constexpr = CONFIG.scheme.ds_for_dq.top
    slot, lanes = job.slot, gl.arange(0, ROWS, t.row_layout(PAD))
    pointers, inside = t.wide_pointers(given.out, job, CONFIG.width)
    o = gl.load(pointers, inside, 0.0)
    factor, negate = t.size_and_sign(logit_scale(scores, descales, slot, sizes.group))
    v_descale, v_sign = _split(descale_at(descales.v, slot // sizes.group))
    _, do_sign = _split(descale_at(descales.dout, slot))
    dp_sign = v_sign * do_sign
    lse2, p_amax = load_row_stats(job, sizes, given, lanes)
    p_bits = _thread_max(t.zeros(PAD))
    weights = own[1].load(t.wide_layout(CONFIG.width)).to(gl.float32)
    delta = gl.sum(o.to(gl.float32) * (1.0 / v_descale) * weights, 1)
    delta = gl.convert_layout(delta * do_sign, t.row_layout(PAD))

    acc, ds_amax = t.zeros(CONFIG.width), gl.zeros_like(lse2)
    count = skip(steps, count, tiles.skip_before)
    acquire(steps, count, tiles.first < tiles.stop)
    for tile in range(tiles.first, tiles.stop):
        s = t.start_dot(own[0], step_tile(steps, count, 0))
        dp = t.start_dot(own[1], step_tile(steps, count, 1))
        release(steps, count - 1, tile > tiles.first)
        s, dp = warpgroup_mma_wait(0, deps=[s, dp])
        s = t.masked(s, job, tiles, tile, tile * PAD, negate)
        p = gl.exp2(gl.fma(s, factor, -lse2[:, None]))
        if given.row_stats is None:
            p_bits = gl.maximum(p_bits, _thread_max(p))
        ds = p * gl.fma(dp, dp_sign, -delta[:, None])
        amax = gl.maximum(t.row_max(gl.abs(ds)), LEAST_AMAX)
        ds_amax = gl.maximum(ds_amax, amax)
        codes = t.as_operand(ds * (TOP * _reciprocal(amax))[:, None], CONFIG.width)
        part = t.start_sum(codes, step_tile(steps, count, 2))
        count += 1
        acquire(steps, count, tile + 1 < tiles.stop)
        acc = t.promoted(acc, part, t.by_row(amax * (1.0 / TOP), acc))
    release(steps, count - 1, tiles.first < tiles.stop)
    count = skip(steps, count, tiles.skip_after)

    # The descales are loaded again, as the loop has no registers to hold them.
    v_descale, _ = _split(descale_at(descales.v, slot // sizes.group))
    do_descale, _ = _split(descale_at(descales.dout, slot))
    to_dq = scores.softmax_scale * descale_at(descales.k_for_dq, slot // sizes.group) * v_descale
    t.store(acc * to_dq * do_descale, given.dq, job)
    if given.row_stats is None:
        p_amax = gl.max(p_bits, 1).to(gl.float32, bitcast=True)
    amaxes = gl.max(p_amax, 0), gl.max(ds_amax, 0)
    if len(meeting[0]) > 0:
        amaxes = pooled_max(*meeting, amaxes)
    for_p, for_ds = strip_scale(amaxes[0], 0.0, TOP), strip_scale(amaxes[1], 0.0, TOP)
    scales = for_p, for_ds, v_descale, do_descale, 1.0, dp_sign, 0.0
    store_query_stats(job, sizes, given, descales, lanes, (lse2, delta), scales)
    return count
