"""A warpgroup's share of a job of the backward whose rows are queries. The kernels "delta", "amax"
and "stats" each do a part of what "dq" does. All leave the same stats as the portable kernels."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...hopper.ring import ROWS, acquire, release, skip
from ..arguments import Descales, descale_at
from ..jobs import Job, Sizes
from ..rounding import LEAST_AMAX
from ..stats import (
    ds_to_cast,
    load_delta,
    load_dlse,
    load_row_stats,
    sink_shares,
    store_query_stats,
)
from . import tiles as t
from .queues import pooled_max, step_tile
from .scores import dropout_words, dropped, logit_factor, masked, with_features, with_mask


@gluon.jit
def _units(descales: Descales, job: Job, group: gl.tensor) -> gl.tuple:
    """The descales of v and dout, as sizes and signs. The cast splits a user's in the same way."""
    v, dout = descale_at(descales.v, job.slot // group), descale_at(descales.dout, job.slot)
    sizes = gl.where(v == 0, 1.0, gl.abs(v)), gl.where(dout == 0, 1.0, gl.abs(dout))
    return sizes, (_sign(v), _sign(dout))


@gluon.jit
def _sign(x: gl.tensor) -> gl.tensor:
    return gl.where(x == 0, 0.0, gl.where(x < 0, -1.0, 1.0))


@gluon.jit
def _largest_p(p: gl.tensor) -> gl.tensor:
    """The bits of the largest P that each of a row's four threads holds. Hopper compares three
    integers in one instruction, but only two floats."""
    return gl.max(gl.max(p.to(gl.int32, bitcast=True).reshape(ROWS, p.shape[1] // 8, 4, 2), 1), 2)


@gluon.jit
def dq_job(
    share: t.Share, sizes: Sizes, arguments: gl.tuple, meeting: gl.tuple, CONFIG: gl.constexpr
) -> gl.tensor:
    """`meeting` has the first three arguments of `pooled_max`. Its pool is empty unless the
    warpgroups share dK's and dV's scales."""
    own, count, job = share.own, share.count, share.job
    scores, descales, given = arguments
    CAST: gl.constexpr = CONFIG.scheme.ds_for_dq
    lanes = gl.arange(0, ROWS, t.row_layout(CONFIG.columns))
    units, signs = _units(descales, job, sizes.group)
    lse2, p_amax = load_row_stats(job, sizes, arguments, lanes)
    rows, channels = t.wide_indices(CONFIG.width)
    weights = own[0].load(t.wide_layout(CONFIG.width)).to(gl.float32) * signs[1], rows, channels
    delta = load_delta(job, sizes, given, weights, units, CONFIG)
    delta = gl.convert_layout(delta, lanes.type.layout)
    if given.dlse.base is not None and CONFIG.kernel != "delta":
        delta -= load_dlse(job, given, lanes, lse2) / units[0] / units[1]
    dp_sign, ds_amax = signs[0] * signs[1], gl.zeros_like(lse2)
    if CONFIG.kernel != "stats":
        found = _over_keys(share, sizes, arguments, (lse2, delta, p_amax), units, dp_sign, CONFIG)
        count, acc, delta, p_amax, ds_amax = found

    units, _signs = _units(descales, job, sizes.group)  # again, as the loop has no spare registers
    if CONFIG.kernel == "dq":
        k_descale = descale_at(descales.k_for_dq, job.slot // sizes.group)
        to_dq = scores.softmax_scale * k_descale * units[0]
        if CAST.kind != "row" and CAST.kind != "tile":
            to_dq /= ds_to_cast(given, units, CONFIG)
        t.store(acc * to_dq * units[1], given.dq, job)
    amaxes = gl.max(p_amax, 0), gl.max(ds_amax, 0)
    if len(meeting[0]) > 0:
        amaxes = pooled_max(*meeting, amaxes)
    found = amaxes[0], amaxes[1], units[0], units[1], dp_sign
    store_query_stats(job, sizes, arguments, (lanes, lse2, delta), found, CONFIG)
    return count


@gluon.jit
def _over_keys(
    share: t.Share,
    sizes: Sizes,
    arguments: gl.tuple,
    rows: gl.tuple,
    units: gl.tuple,
    dp_sign: gl.tensor,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Returns the new count of steps, dQ's sum, and each row's delta and amaxes of P and dS."""
    own, steps, count, job, tiles, listed = share
    scores, descales, given = arguments
    lse2, delta, p_amax = rows
    CAST: gl.constexpr = CONFIG.scheme.ds_for_dq
    KEYS: gl.constexpr = CONFIG.columns
    FINDS_P_AMAX: gl.constexpr = (
        given.row_stats is None and CONFIG.scheme.p_backward.kind == "strip"
    )
    to_logit, negate = logit_factor(scores, descales, job.slot, sizes.group)
    to_cast, floor = ds_to_cast(given, units, CONFIG), LEAST_AMAX
    if CAST.floor > 0:
        floor = gl.maximum(CAST.floor * (1.0 / units[0] / units[1]) / given.ds_factor, floor)
    dp_factor = dp_sign if scores.seed is None else dp_sign * scores.dropout_gain

    acc, ds_amax, p_bits = t.zeros(CONFIG.width), gl.zeros_like(lse2), _largest_p(t.zeros(KEYS))
    p_sums, dp_sums = t.thread_sums(t.zeros(KEYS)), t.thread_sums(t.zeros(KEYS))
    count = skip(steps, count, tiles.skip_before)
    acquire(steps, count, tiles.first < tiles.stop)
    for step in range(tiles.first, tiles.stop):
        tile, flag = t.tile_at(listed, step, CONFIG)
        if scores.seed is not None:
            words = dropout_words(scores, (job.sequence, job.head, job.row, tile * KEYS), KEYS)
        s = t.start_dot(own[1], step_tile(steps, count, 0))
        dp = t.start_dot(own[0], step_tile(steps, count, 1))
        release(steps, count - 1, step > tiles.first)
        s, dp = t.wait_for_both(s, dp)
        s, factor, derivative = with_features(s, to_logit, scores, job.slot, job, tile * KEYS)
        if scores.seed is not None:
            dp = dropped(dp, words)
        if CONFIG.kernel != "delta" and scores.softcap is not None:
            dp = gl.fma(dp, dp_factor, -delta[:, None]) * derivative
        s = masked(s, job, tiles, tile, tile * KEYS, negate)
        if scores.mask is not None:
            s = with_mask(s, scores.mask, job, (job.head, tile * KEYS, flag))
        p = gl.exp2(gl.fma(s, factor, -lse2[:, None]))
        if FINDS_P_AMAX:
            p_bits = gl.maximum(p_bits, _largest_p(p if scores.seed is None else dropped(p, words)))
        if CONFIG.kernel == "delta":
            p_sums, dp_sums = p_sums + t.thread_sums(p), _add_products(dp_sums, p, dp)
        else:
            ds = p * (gl.fma(dp, dp_factor, -delta[:, None]) if scores.softcap is None else dp)
            if CAST.kind == "row" or given.ds_amax is not None:
                amax = t.row_max(gl.abs(ds))
                ds_amax = gl.maximum(ds_amax, amax)
        if CONFIG.kernel == "dq":
            if CAST.kind == "row":
                amax = gl.maximum(amax, floor)
                scale = (CAST.top * t.reciprocal(amax))[:, None]
                descale = t.by_row(amax * (1.0 / CAST.top), acc)
            elif CAST.kind == "tile":
                whole = gl.maximum(t.amax_of(t.thread_amaxes(ds)), floor)
                scale, descale = CAST.top * t.reciprocal(whole), whole * (1.0 / CAST.top)
            else:
                scale, descale = to_cast, 1.0
            operand = t.as_operand(ds * scale, CAST, CONFIG)
            part = t.start_sum(acc, (operand,), (step_tile(steps, count, 2),), CAST, CONFIG)
        count += 1
        acquire(steps, count, step + 1 < tiles.stop)
        if CONFIG.kernel == "dq":
            acc = t.add_to(acc, part, descale, CONFIG)
    release(steps, count - 1, tiles.first < tiles.stop)
    count = skip(steps, count, tiles.skip_after)

    if CONFIG.kernel == "delta":
        p_sum = gl.sum(p_sums, 1)
        if scores.sinks is not None:
            p_sum += sink_shares(job, sizes, arguments, gl.arange(0, ROWS, p_sum.type.layout))
        mean = gl.sum(dp_sums, 1) * dp_factor / gl.where(p_sum == 0, 1.0, p_sum)
        delta = gl.convert_layout(mean, delta.type.layout)
    if FINDS_P_AMAX:
        largest = gl.max(p_bits, 1).to(gl.float32, bitcast=True)
        p_amax = gl.convert_layout(largest, p_amax.type.layout)
    return count, acc, delta, p_amax, ds_amax


@gluon.jit
def _add_products(sums: gl.tensor, a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """`sums + thread_sums(a * b)`, with half of the products in FMAs."""
    a_even, a_odd = gl.split(a.reshape(ROWS, a.shape[1] // 8, 4, 2))
    b_even, b_odd = gl.split(b.reshape(ROWS, a.shape[1] // 8, 4, 2))
    found = gl.sum(gl.fma(a_even, b_even, a_odd * b_odd), 1)
    return sums + gl.convert_layout(found, sums.type.layout, assert_trivial=True)
