"""The frame of all three kernels: one warp loads, and two or three warpgroups share what it loads.

There is one program for each processor, which stays until no job is left.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .dkdv import dkdv_job
from .dq import dq_job
from .forward import forward_job
from .jobs import Axis, Sizes, share_of
from .loader import load_jobs
from .ring import (
    JOBS,
    ROWS,
    TICKET,
    buffers_for,
    new_pool,
    new_queue,
    next_ticket,
    own_tile,
    release,
)

_SIZES = ["row_count", "column_count", "rows_padded", "columns_padded", "sequences", "heads"]
_SIZES += ["group", "before", "after", "from_end", "tiles", "together"]
_SIZES += ["lse_batch", "lse_token", "lse_head", "q_spacing", "k_spacing"]
_SIZES += ["v_spacing", "dout_spacing"]


def _name(specialization: Any) -> str:
    """What a profiler calls it."""
    return f"hopper_{specialization.constants['TUNE'].kernel}"


@gluon.jit(do_not_specialize=_SIZES, repr=_name)
def hopper_kernel(
    own_0: gl.tensor,
    own_1: gl.tensor,
    streamed_0: gl.tensor,
    streamed_1: gl.tensor,
    streamed_2: gl.tensor,
    streamed_3: gl.tensor,
    stats: gl.tensor,
    arguments: gl.tuple,
    counter: gl.tensor,
    row_offsets: gl.tensor,
    column_offsets: gl.tensor,
    row_count: gl.tensor,
    column_count: gl.tensor,
    rows_padded: gl.tensor,
    columns_padded: gl.tensor,
    sequences: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    before: gl.tensor,
    after: gl.tensor,
    from_end: gl.tensor,
    tiles: gl.tensor,
    together: gl.tensor,
    lse_batch: gl.tensor,
    lse_token: gl.tensor,
    lse_head: gl.tensor,
    q_spacing: gl.tensor,
    k_spacing: gl.tensor,
    v_spacing: gl.tensor,
    dout_spacing: gl.tensor,
    TUNE: gl.constexpr,
) -> None:
    """The first seven are descriptors, or None. `arguments` are those of the kernel's job."""
    if TUNE.kernel == "forward":
        own: gl.tuple = (own_0,)
        streamed: gl.tuple = (streamed_0, streamed_1)
    elif TUNE.kernel == "dq":
        own, streamed = (own_0, own_1), (streamed_0, streamed_1, streamed_2)
    else:
        own = (own_0, own_1)
        streamed = (streamed_0, streamed_1, streamed_2, streamed_3, stats, stats)
    arguments = arguments  # Triton 3.6 mistypes constants in nested tuples until they are assigned
    rows = Axis(row_offsets, row_count, rows_padded)
    columns = Axis(column_offsets, column_count, columns_padded)
    sizes = Sizes(
        rows, columns, sequences, heads, group, before, after, from_end,
        (lse_batch, lse_token, lse_head), (q_spacing, k_spacing, v_spacing, dout_spacing),
    )  # fmt: skip
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    tickets = gl.allocate_shared_memory(gl.int32, [JOBS * TICKET, 1], PLAIN)
    jobs = new_queue((tickets, buffers_for(own, TUNE.groups * JOBS)), JOBS, TUNE.groups)
    steps = new_queue(buffers_for(streamed, TUNE.stages), TUNE.stages, TUNE.groups)
    pool = new_pool(TUNE.groups) if TUNE.strip > ROWS else ()
    hopper.fence_async_shared()
    # The two short lists are the warps and the registers of every partition but the first.
    if TUNE.groups == 2:
        gl.warp_specialize(
            [
                (_work, (jobs, steps, pool, sizes, arguments, 0, TUNE)),
                (_work, (jobs, steps, pool, sizes, arguments, 1, TUNE)),
                (load_jobs, (jobs, steps, own, streamed, sizes, counter, tiles, together, TUNE)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_work, (jobs, steps, pool, sizes, arguments, 0, TUNE)),
                (_work, (jobs, steps, pool, sizes, arguments, 1, TUNE)),
                (_work, (jobs, steps, pool, sizes, arguments, 2, TUNE)),
                (load_jobs, (jobs, steps, own, streamed, sizes, counter, tiles, together, TUNE)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


@gluon.jit
def _work(
    jobs: gl.tuple,
    steps: gl.tuple,
    pool: gl.tuple,
    sizes: Sizes,
    arguments: gl.tuple,
    SIDE: gl.constexpr,
    TUNE: gl.constexpr,
) -> None:
    """Warpgroup number `SIDE`. Each kind of job returns the next turn in the queue of steps."""
    turn, step = gl.to_tensor(0), gl.to_tensor(0)
    ticket = next_ticket(jobs, turn)
    while ticket[0] >= 0:
        share = share_of(sizes, ticket, SIDE, TUNE)
        own: gl.tuple = ()
        for i in gl.static_range(len(jobs[0][1])):
            own += (own_tile(jobs, turn, i, SIDE),)
        if TUNE.kernel == "forward":
            step = forward_job(own, steps, step, share, sizes, arguments)
        elif TUNE.kernel == "dq":
            step = dq_job(own, steps, step, share, sizes, arguments, pool, turn, SIDE)
        else:
            step = dkdv_job(own, steps, step, share, sizes, arguments, TUNE.columns // ROWS)
        release(jobs, turn)
        turn += 1
        ticket = next_ticket(jobs, turn)
