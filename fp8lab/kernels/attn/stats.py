"""The numbers for each query that one kernel leaves for the next.

The forward leaves `row_stats`. The dQ kernel leaves `query_stats`, scaled so that
`exp2(logit + first)` is P and `P * (dP * dp_scale + second)` is dS, each ready to cast. Both are
(head, 2, padded query). For each of its jobs it also leaves `tile_stats`: dV's descale, dK's
descale, `dp_scale`, and the least amax of dS. `lanes` numbers a job's rows from 0.
"""

import triton
import triton.language as tl

from ..scales import magnitude_bits
from .arguments import Descales, DqArguments, ForwardArguments, descale_at
from .jobs import Job, Sizes
from .padding import row_pointers
from .rounding import LEAST_AMAX

TILE_STATS = tl.constexpr(4)


@triton.jit
def _offsets(job: Job, sizes: Sizes, lanes: tl.tensor) -> tl.tensor:
    return 2 * job.head.to(tl.int64) * sizes.rows.padded + job.padded_row + lanes


@triton.jit
def _lse_pointers(lse: tl.tensor, job: Job, sizes: Sizes, lanes: tl.tensor) -> tl.tensor:
    tokens = job.first_token + job.row + lanes
    return row_pointers(lse, sizes.lse_strides, job.sequence, tokens, job.head)


@triton.jit
def store_row_stats(
    job: Job,
    sizes: Sizes,
    given: ForwardArguments,
    lanes: tl.tensor,
    rows: tl.tuple,
    gain: tl.tensor,
) -> None:
    """`rows` has each row's sum of the scaled P, the log2 of that scale, and its largest term."""
    total, shift, peak = rows
    exists, sees_none = job.row + lanes < job.length, total == 0
    total = tl.where(sees_none, 1.0, total)
    lse2 = tl.log2(total) - shift
    lse = tl.where(sees_none, given.empty_lse, lse2 * given.lse_factor)
    tl.store(_lse_pointers(given.lse, job, sizes, lanes), lse, exists)
    skipped = sees_none | ~exists
    peak = tl.where(skipped, 0.0, peak / total)
    if given.p_amax is not None:
        tl.atomic_max(given.p_amax, tl.max(magnitude_bits(peak * gain), 0), sem="relaxed")
    if given.row_stats is not None:
        # With an LSE of +inf the backward finds P = 0 on these rows, and needs no mask.
        stats, inside = given.row_stats + _offsets(job, sizes, lanes), job.row < job.length
        tl.store(stats, tl.where(skipped, float("inf"), lse2), inside)
        tl.store(stats + sizes.rows.padded, peak, inside)


@triton.jit
def load_row_stats(job: Job, sizes: Sizes, given: DqArguments, lanes: tl.tensor) -> tl.tuple:
    """Each row's base-2 LSE, and its largest P, which is 0 if only the caller's LSE is given."""
    rows = job.row + lanes
    exists = rows < job.length
    if given.row_stats is None:
        sees = tl.maximum(rows + job.low, 0) <= tl.minimum(rows + job.high, job.columns - 1)
        lse = tl.load(_lse_pointers(given.lse, job, sizes, lanes), exists & sees, float("inf"))
        lse2, peak = lse.to(tl.float32) * given.lse_factor, (0 * lanes).to(tl.float32)
    else:  # the forward's last job may end before this one
        stats = given.row_stats + _offsets(job, sizes, lanes)
        lse2 = tl.load(stats, exists, float("inf"))
        peak = tl.load(stats + sizes.rows.padded, exists, 0.0)
    return lse2, peak


@triton.jit
def strip_scale(amax: tl.tensor, floor: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    return TOP / tl.maximum(amax, tl.maximum(floor, LEAST_AMAX))


@triton.jit
def store_query_stats(
    job: Job,
    sizes: Sizes,
    given: DqArguments,
    descales: Descales,
    lanes: tl.tensor,
    rows: tl.tuple,
    scales: tl.tuple,
) -> None:
    """`rows` has each row's base-2 LSE and delta. `scales` are those for the casts of P and dS, the
    descales of v and dout, dropout's gain, the factor of dP, and the least amax of dS."""
    lse2, delta = rows
    for_p, for_ds, v_descale, do_descale, gain, dp_factor, ds_floor = scales
    stats = given.query_stats + _offsets(job, sizes, lanes)
    tl.store(stats, tl.log2(for_p + (0 * lanes).to(tl.float32)) - lse2)
    tl.store(stats + sizes.rows.padded, -delta * (for_ds / for_p))
    tile = (job.head * sizes.rows.padded + job.padded_row) // lanes.shape[0]
    stats = given.tile_stats + tile * TILE_STATS
    tl.store(stats, gain / for_p * descale_at(descales.dout_for_dv, job.slot))
    tl.store(stats + 1, v_descale / for_ds * descale_at(descales.q_for_dk, job.slot) * do_descale)
    tl.store(stats + 2, dp_factor * (for_ds / for_p))
    tl.store(stats + 3, ds_floor)
