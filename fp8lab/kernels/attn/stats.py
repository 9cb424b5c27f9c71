"""The numbers for each query that one kernel leaves for the next.

The forward leaves `row_stats`. The backward's kernels whose rows are queries leave `query_stats`,
scaled so that `exp2(logit + first)` is P and `P * (dP * dp_scale + second)` is dS, each ready to
cast. Both are (head, 2, padded query). For each job those kernels also leave `tile_stats`, in
the order of the constants below. `lanes` numbers a job's rows from 0.
"""

import triton
import triton.language as tl

from ..scales import magnitude_bits
from .arguments import RowArguments, Scores, descale_at
from .jobs import Job, Sizes, job_pointers
from .padding import row_pointers
from .results import scale_and_descale
from .rounding import LEAST_AMAX, mx_rounded
from .scores import LOG2_E

DV_DESCALE, DK_DESCALE, DQ_DESCALE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
DP_SCALE = tl.constexpr(3)
DS_FLOOR = tl.constexpr(4)  # the least amax of a tile of dS
DS_DESCALE = tl.constexpr(5)
TILE_STATS = tl.constexpr(6)


@triton.jit
def _stats_at(job: Job, sizes: Sizes, lanes: tl.tensor, LINES: tl.constexpr = 2) -> tl.tensor:
    return LINES * job.head.to(tl.int64) * sizes.rows.padded + job.padded_row + lanes


@triton.jit
def _lse_pointers(lse: tl.tensor, job: Job, sizes: Sizes, lanes: tl.tensor) -> tl.tensor:
    tokens = job.first_token + job.row + lanes
    return row_pointers(lse, sizes.lse_strides, job.sequence, tokens, job.head)


@triton.jit
def _logit_offset(job: Job, sizes: Sizes, scores: Scores, lanes: tl.tensor) -> tl.tensor:
    """What the caller's base-2 LSE has more than that of the centred keys."""
    dots = tl.load(scores.offsets + _stats_at(job, sizes, lanes, 1), job.row + lanes < job.length)
    return dots * (scores.softmax_scale * LOG2_E)


@triton.jit
def sink_logits(job: Job, sizes: Sizes, scores: Scores, lanes: tl.tensor) -> tl.tensor:
    """The sink of each row, in base 2, beside the logits of the centred keys."""
    sinks = tl.load(scores.sinks + job.head + 0 * lanes).to(tl.float32) * LOG2_E
    if scores.offsets is not None:
        sinks -= tl.where(
            job.row + lanes < job.length, _logit_offset(job, sizes, scores, lanes), 0.0
        )
    return sinks


@triton.jit
def sink_shares(job: Job, sizes: Sizes, arguments: tl.tuple, lanes: tl.tensor) -> tl.tensor:
    """The P of each row's sink, from the caller's LSE."""
    scores, _, given = arguments
    sink, exists = tl.load(scores.sinks + job.head).to(tl.float32), job.row + lanes < job.length
    pointers = _lse_pointers(given.lse, job, sizes, lanes)
    lse = tl.load(pointers, exists & (sink != float("-inf")), float("inf")).to(tl.float32)
    return tl.exp2(tl.fma(lse, -given.lse_factor, sink * LOG2_E))


@triton.jit
def store_row_stats(
    job: Job, sizes: Sizes, arguments: tl.tuple, lanes: tl.tensor, rows: tl.tuple
) -> None:
    """`rows` has each row's sum of the scaled P, the log2 of that scale, and its largest term."""
    scores, _, given = arguments
    total, shift, peak = rows
    exists, sees_none = job.row + lanes < job.length, total == 0
    total = tl.where(sees_none, 1.0, total)
    lse2 = tl.log2(total) - shift
    lse = lse2 if scores.offsets is None else lse2 + _logit_offset(job, sizes, scores, lanes)
    lse = tl.where(sees_none, given.empty_lse, lse * given.lse_factor)
    tl.store(_lse_pointers(given.lse, job, sizes, lanes), lse, exists)
    skipped = sees_none | ~exists
    peak = tl.where(skipped, 0.0, peak / total)
    if given.p_amax is not None:
        bits = magnitude_bits(peak * scores.dropout_gain)
        tl.atomic_max(given.p_amax, tl.max(bits, 0), sem="relaxed")
    if given.row_stats is not None:
        # With an LSE of +inf the backward finds P = 0 on these rows, and needs no mask.
        stats, inside = given.row_stats + _stats_at(job, sizes, lanes), job.row < job.length
        tl.store(stats, tl.where(skipped, float("inf"), lse2), inside)
        tl.store(stats + sizes.rows.padded, peak, inside)


@triton.jit
def load_row_stats(job: Job, sizes: Sizes, arguments: tl.tuple, lanes: tl.tensor) -> tl.tuple:
    """Each row's base-2 LSE, and its largest P, which is 0 if only the caller's LSE is given."""
    scores, _, given = arguments
    rows = job.row + lanes
    exists = rows < job.length
    if given.row_stats is None:
        sees = tl.maximum(rows + job.low, 0) <= tl.minimum(rows + job.high, job.columns - 1)
        if scores.sinks is not None:
            sees = exists
        lse = tl.load(_lse_pointers(given.lse, job, sizes, lanes), exists & sees, float("inf"))
        if scores.mask is not None or scores.sinks is not None:  # a row may yet see nothing
            lse = tl.where(lse > float("-inf"), lse, float("inf"))
        lse2, peak = lse.to(tl.float32) * given.lse_factor, (0 * lanes).to(tl.float32)
        if scores.offsets is not None:
            lse2 -= tl.where(exists, _logit_offset(job, sizes, scores, lanes), 0.0)
    else:  # the forward's last job may end before this one
        stats = given.row_stats + _stats_at(job, sizes, lanes)
        lse2 = tl.load(stats, exists, float("inf"))
        peak = tl.load(stats + sizes.rows.padded, exists, 0.0)
    return lse2, peak


@triton.jit
def load_delta(
    job: Job, sizes: Sizes, given: RowArguments, do: tl.tuple, units: tl.tuple, CONFIG: tl.constexpr
) -> tl.tensor:
    """Delta in units of the codes of v and dout, whose descales are the `units`. `do` has dout's
    codes as floats, and the numbers of their rows and of their channels."""
    weights, lanes, channels = do
    v_descale, do_descale = units
    O_CAST: tl.constexpr = CONFIG.scheme.out_for_delta
    if CONFIG.kernel == "delta":  # it has yet to be found
        delta = (0 * lanes).to(tl.float32)
    elif given.own_delta is not None:
        delta = tl.load(given.own_delta + _stats_at(job, sizes, lanes, 1))
    elif given.delta.base is not None:
        tokens = job.first_token + job.row + lanes
        source = row_pointers(given.delta.base, given.delta.strides, job.sequence, tokens, job.head)
        delta = tl.load(source, job.row + lanes < job.length, 0.0).to(tl.float32)
        delta = delta / v_descale / do_descale
    else:
        source, inside = job_pointers(given.out, job, lanes, channels)
        o = tl.load(source, inside, 0.0).to(tl.float32)
        if given.out_descale is not None:
            o *= tl.load(given.out_descale)
        elif O_CAST is not None:
            o = mx_rounded(o, O_CAST.dtype, O_CAST.rule.addend, 1, 32)
        if given.dout.base is not None:
            uncast, inside = job_pointers(given.dout, job, lanes, channels)
            weights = tl.load(uncast, inside, 0.0).to(tl.float32) * (1.0 / do_descale)
        delta = tl.sum(o * (1.0 / v_descale) * weights, 1)
    return delta


@triton.jit
def load_dlse(job: Job, given: RowArguments, lanes: tl.tensor, lse2: tl.tensor) -> tl.tensor:
    """The gradient of the natural LSE, which counts as that much less delta. That of a row which
    sees nothing is often NaN, and is not read."""
    tokens = job.first_token + job.row + lanes
    source = row_pointers(given.dlse.base, given.dlse.strides, job.sequence, tokens, job.head)
    return tl.load(source, lse2 != float("inf"), 0.0).to(tl.float32) * (LOG2_E / given.lse_factor)


@triton.jit
def ds_to_cast(given: RowArguments, units: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """dS in the `units` of the codes of v and dout, times this, is what the recipe casts."""
    CAST: tl.constexpr = CONFIG.scheme.ds_for_dq
    factor = given.ds_factor
    if CAST.kind == "fixed":
        factor = scale_and_descale(given.ds_scale, CAST)[0] * factor * units[0] * units[1]
    return factor


@triton.jit
def _strip_scale(amax: tl.tensor, floor: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    return TOP / tl.maximum(amax, tl.maximum(floor, LEAST_AMAX))


@triton.jit
def store_query_stats(
    job: Job,
    sizes: Sizes,
    arguments: tl.tuple,
    rows: tl.tuple,
    found: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """`rows` has the lanes, and each one's base-2 LSE and delta. `found` has the job's amaxes of P
    and dS, the descales of v and dout, and the sign of their product."""
    scores, descales, given = arguments
    lanes, lse2, delta = rows
    p_amax, ds_amax, v_descale, do_descale, dp_sign = found
    P_CAST: tl.constexpr = CONFIG.scheme.p_backward
    DS_CAST: tl.constexpr = CONFIG.scheme.ds_for_dk
    if CONFIG.kernel == "delta":
        tl.store(given.own_delta + _stats_at(job, sizes, lanes, 1), delta)
    if given.dsinks is not None:  # a sink is like a key whose dP is 0
        of_rows = tl.where(
            lse2 == float("inf"), 0.0, sink_shares(job, sizes, arguments, lanes) * delta
        )
        part = (job.head * sizes.rows.padded + job.padded_row) // 64
        tl.store(given.dsinks + part, -tl.sum(of_rows, 0) * v_descale * do_descale)
    if given.ds_amax is not None:
        note_amax(given.ds_amax, ds_amax * v_descale * do_descale)
    ds_floor = DS_CAST.floor * (1.0 / v_descale / do_descale) if DS_CAST.floor > 0 else 0.0
    for_p = scale_and_descale(given.p_scale, P_CAST)[0]
    for_ds = ds_to_cast(given, (v_descale, do_descale), CONFIG)
    if P_CAST.kind == "strip":
        for_p = _strip_scale(p_amax, P_CAST.floor, P_CAST.top)
    if DS_CAST.kind == "strip":
        for_ds = _strip_scale(ds_amax, ds_floor / given.ds_factor, DS_CAST.top)

    stats = given.query_stats + _stats_at(job, sizes, lanes)
    tl.store(stats, tl.log2(for_p + (0 * lanes).to(tl.float32)) - lse2)
    tl.store(stats + sizes.rows.padded, -delta * (for_ds / for_p))
    tile = (job.head * sizes.rows.padded + job.padded_row) // lanes.shape[0]
    stats, gain, to_ds = (
        given.tile_stats + tile * TILE_STATS,
        scores.dropout_gain,
        v_descale / for_ds,
    )
    k_descale = descale_at(descales.k_for_dq, job.slot // sizes.group)
    tl.store(stats + DV_DESCALE, gain / for_p * descale_at(descales.dout_for_dv, job.slot))
    tl.store(stats + DK_DESCALE, to_ds * descale_at(descales.q_for_dk, job.slot) * do_descale)
    tl.store(stats + DQ_DESCALE, to_ds * k_descale * scores.softmax_scale * do_descale)
    tl.store(stats + DP_SCALE, gain * dp_sign * (for_ds / for_p))
    tl.store(stats + DS_FLOOR, ds_floor)
    tl.store(stats + DS_DESCALE, to_ds * do_descale)


@triton.jit
def note_amax(target: tl.tuple, amax: tl.tensor) -> None:
    """`target` is a pointer, and a factor for the amax."""
    tl.atomic_max(target[0], magnitude_bits(amax * target[1]), sem="relaxed")
