"""The loading warp. It draws jobs from a counter, and fills both rings by TMA.

Which program does a job changes no bit of its results.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...hopper.ring import ROWS, Ring, claim, tma_load
from ..jobs import Sizes, job_at, tile_bounds
from ..padding import Axis, sequence_at, span
from .queues import JOB_SLOTS, write_job


@gluon.jit
def load_jobs(
    jobs: Ring,
    steps: Ring,
    own: gl.tuple,
    streamed: gl.tuple,
    sizes: Sizes,
    order: gl.tuple,
    CONFIG: gl.constexpr,
) -> None:
    """Some of a head's jobs are empty. Several heads are worked through side by side, and under a
    causal mask their longest jobs come first."""
    counter, per_head, together = order
    ROWS_ARE_KEYS: gl.constexpr = CONFIG.kernel == "dkdv"
    STEP: gl.constexpr = ROWS if ROWS_ARE_KEYS else CONFIG.columns
    number, job_count, step_count = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    while number < per_head * sizes.heads:
        head = number // (together * per_head) * together + number % together
        tile = number // together % per_head
        row = (tile if ROWS_ARE_KEYS else per_head - 1 - tile) * CONFIG.rows
        sequence = sequence_at(sizes.rows, sizes.sequences, row, CONFIG.rows)
        _, length, start = span(sizes.rows, sequence, CONFIG.rows)
        row -= start
        if (row >= 0) & (row < length):
            slot, loaded = claim(jobs, job_count)
            write_job(jobs, slot, (head, sequence, row))
            mbarrier.expect(loaded, CONFIG.rows // ROWS * _bytes_in(own))
            for warpgroup in gl.static_range(CONFIG.rows // ROWS):
                for i in gl.static_range(len(own)):
                    at = _corner(own[i], sizes.rows, sequence, head, row + warpgroup * ROWS)
                    target = jobs.buffers[1][i].index(warpgroup * JOB_SLOTS + slot)
                    tma_load(own[i], at, loaded, target)
            job_count += 1
            job = job_at(sizes, head, sequence, row)
            bounds = tile_bounds(job, job.columns, CONFIG.rows, CONFIG.columns)
            first = head * sizes.group if ROWS_ARE_KEYS else head // sizes.group
            for other in range(first, first + (sizes.group if ROWS_ARE_KEYS else 1)):
                corner = _corner(streamed[0], sizes.columns, sequence, other, 0)
                for column in range(bounds[0] * CONFIG.columns, bounds[3] * CONFIG.columns, STEP):
                    where = corner, other, job.padded_column, column
                    _load_step(steps, step_count, streamed, where, len(own))
                    step_count += 1
        number = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    slot, loaded = claim(jobs, job_count)
    write_job(jobs, slot, (-1, 0, 0))
    mbarrier.arrive(loaded)


@gluon.jit
def _corner(
    tiles: gl.tensor, axis: Axis, sequence: gl.tensor, head: gl.tensor, token: gl.tensor
) -> gl.tuple:
    """Where a token is in a padded copy, or in a user's (batch, head, token, dim) tensor."""
    first, _, start = span(axis, sequence)
    if len(tiles.block_shape) == 2:
        corner: gl.tuple = (head * axis.padded + start + token, 0)
    else:
        corner = (sequence if axis.cu_seqlens is None else 0, head, first + token, 0)
    return corner


@gluon.jit
def _load_step(
    steps: Ring, step_count: gl.tensor, streamed: gl.tuple, where: gl.tuple, BY_TOKEN: gl.constexpr
) -> None:
    """Load the tiles from `column` on. The first `BY_TOKEN` have their sequence at `corner`. Then
    come the copies by channel and the two rows of the queries' stats, which have it at `start`."""
    corner, head, start, column = where
    slot, loaded = claim(steps, step_count)
    mbarrier.expect(loaded, _bytes_in(streamed))
    for i in gl.static_range(len(streamed)):
        if i < BY_TOKEN:
            at = corner[:-2] + (corner[len(corner) - 2] + column, 0)  # noqa: RUF005 (no * in Triton)
        elif streamed[i].dtype.is_fp8():
            at = (head * streamed[i].block_shape[0], start + column)
        else:
            at = (2 * head + i % 2, start + column)
        tma_load(streamed[i], at, loaded, steps.buffers[i].index(slot))


@gluon.constexpr_function
def _bytes_in(descriptors: gl.tuple) -> int:
    return sum(tiles.block_type.nbytes for tiles in descriptors)
