"""In every kernel one warp loads, and two or three warpgroups share what it loads.

There is one program for each processor, which stays until no job is left.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...hopper.ring import ROWS, Ring, buffers_for, new_ring, release
from ..entry import compiled_by
from ..jobs import Chunk, Sizes, job_at
from ..masks import list_of
from .dkdv import dkdv_job
from .dq import dq_job
from .forward import forward_job
from .loader import load_jobs
from .queues import JOB_WORDS, PLAIN, new_pool, next_job, own_tiles
from .stored import stored_dq_job
from .tiles import Share, listed_range, tile_range

kernel = compiled_by(gluon.jit, "hopper")


def descriptor(x: Any, rows: int, columns: int) -> TensorDescriptor:
    """Operands are swizzled for the tensor core. Stats are read by threads, as they lie."""
    swizzle = 0 if x.itemsize == 4 else min(columns * x.itemsize, 128)
    layout = gl.NVMMASharedLayout(swizzle, 8 * x.itemsize, rank=x.ndim)
    return TensorDescriptor(x, x.shape, x.stride(), [1] * (x.ndim - 2) + [rows, columns], layout)


@gluon.jit
def body(
    own: gl.tuple,
    streamed: gl.tuple,
    sizes: Sizes,
    arguments: gl.tuple,
    order: gl.tuple,
    CONFIG: gl.constexpr,
) -> None:
    WARPGROUPS: gl.constexpr = CONFIG.rows // ROWS
    JOB_SLOTS: gl.constexpr = 1 if CONFIG.scheme.block_scaled else 2  # bf16 tiles leave less room
    words = gl.allocate_shared_memory(gl.int32, [JOB_SLOTS * JOB_WORDS, 1], PLAIN)
    jobs = new_ring((words, buffers_for(own, WARPGROUPS * JOB_SLOTS)), JOB_SLOTS, WARPGROUPS)
    steps: gl.tuple = ()  # see `new_pool` for why there must be no barrier that is never used
    if len(streamed) > 0:
        steps = new_ring(buffers_for(streamed, CONFIG.stages), CONFIG.stages, WARPGROUPS)
    POOLED: gl.constexpr = CONFIG.kernel == "dq" and CONFIG.scheme.dq_tile[0] > ROWS
    pool = new_pool(WARPGROUPS) if POOLED else ()
    masks = () if arguments[0].mask is None else (arguments[0].mask,)
    hopper.fence_async_shared()
    # The two short lists are the warps and the registers of every partition but the first.
    if WARPGROUPS == 2:
        gl.warp_specialize(
            [
                (_work, (jobs, steps, pool, sizes, arguments, order[3], 0, CONFIG)),
                (_work, (jobs, steps, pool, sizes, arguments, order[3], 1, CONFIG)),
                (load_jobs, (jobs, steps, own, streamed, sizes, order, masks, CONFIG)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_work, (jobs, steps, pool, sizes, arguments, order[3], 0, CONFIG)),
                (_work, (jobs, steps, pool, sizes, arguments, order[3], 1, CONFIG)),
                (_work, (jobs, steps, pool, sizes, arguments, order[3], 2, CONFIG)),
                (load_jobs, (jobs, steps, own, streamed, sizes, order, masks, CONFIG)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


@gluon.jit
def _work(
    jobs: Ring,
    steps: Ring,
    pool: Ring,
    sizes: Sizes,
    arguments: gl.tuple,
    chunk: Chunk,
    WARPGROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """One warpgroup does its share of each job, and counts the steps that it has passed."""
    job_count, count = gl.to_tensor(0), gl.to_tensor(0)
    head, sequence, row = next_job(jobs, job_count)
    while head >= 0:
        job = job_at(sizes, head, sequence, row + WARPGROUP * ROWS)
        tiles = tile_range(job_at(sizes, head, sequence, row), job, CONFIG)
        listed: gl.tuple = ()
        if arguments[0].mask is not None:
            listed = list_of(arguments[0].mask, sizes, job, CONFIG), 1 << WARPGROUP
            tiles = listed_range(tiles, listed[0], WARPGROUP)
        share = Share(own_tiles(jobs, job_count, WARPGROUP), steps, count, job, tiles, listed)
        if CONFIG.kernel == "forward":
            count = forward_job(share, sizes, arguments, CONFIG)
        elif CONFIG.kernel == "dkdv":
            count = dkdv_job(share, sizes, arguments, chunk, CONFIG)
        elif CONFIG.kernel == "stored_dq":
            count = stored_dq_job(share, sizes, arguments[2], chunk, WARPGROUP, CONFIG)
        else:
            count = dq_job(share, sizes, arguments, (pool, job_count, WARPGROUP), CONFIG)
        release(jobs, job_count)
        job_count += 1
        head, sequence, row = next_job(jobs, job_count)
