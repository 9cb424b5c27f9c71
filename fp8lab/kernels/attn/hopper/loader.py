"""The loading warp. It draws jobs from a counter, and fills both rings by TMA.

Which program does a job changes no bit of its results.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...hopper.ring import ROWS, Ring, claim, tma_load
from ..jobs import Chunk, Job, Sizes, job_at, tile_bounds
from ..masks import list_of, listed_tile
from ..padding import Axis, sequence_at, span
from .queues import write_job
from .stored import first_row


@gluon.jit
def load_jobs(
    jobs: Ring,
    steps: Ring,
    own: gl.tuple,
    streamed: gl.tuple,
    sizes: Sizes,
    order: gl.tuple,
    masks: gl.tuple,
    CONFIG: gl.constexpr,
) -> None:
    """Some of a head's jobs are empty. Several heads are worked through side by side, and under a
    causal mask their longest jobs come first. `masks` holds the caller's mask, if there is one."""
    counter, per_head, together, chunk = order
    ROWS_ARE_KEYS: gl.constexpr = CONFIG.kernel == "dkdv"
    number, job_count, step_count = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    while number < per_head * (sizes.heads if chunk.heads is None else chunk.heads):
        head = number // (together * per_head) * together + number % together
        tile = number // together % per_head
        tile = tile if ROWS_ARE_KEYS else per_head - 1 - tile
        if chunk.heads is not None:
            head += chunk.first_head
            tile += chunk.first_sequence * gl.cdiv(sizes.rows.tokens, CONFIG.rows)
        row = tile * CONFIG.rows
        sequence = sequence_at(sizes.rows, sizes.sequences, row, CONFIG.rows)
        _, length, start = span(sizes.rows, sequence, CONFIG.rows)
        row -= start
        if (row >= 0) & (row < length):
            slot, loaded = claim(jobs, job_count)
            write_job(jobs, slot, (head, sequence, row))
            if len(own) == 0:
                mbarrier.arrive(loaded)
            else:
                mbarrier.expect(loaded, CONFIG.rows // ROWS * _bytes_in(own))
            for warpgroup in gl.static_range(CONFIG.rows // ROWS):
                for i in gl.static_range(len(own)):
                    at = _corner(own[i], sizes.rows, sequence, head, row + warpgroup * ROWS)
                    target = jobs.buffers[1][i].index(warpgroup * jobs.loaded.shape[0] + slot)
                    tma_load(own[i], at, loaded, target)
            job_count += 1
            if len(streamed) > 0:
                job = job_at(sizes, head, sequence, row)
                step_count = _load_steps(
                    steps, step_count, streamed, job, sizes, chunk, masks, CONFIG
                )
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
def _load_steps(
    steps: Ring,
    count: gl.tensor,
    streamed: gl.tuple,
    job: Job,
    sizes: Sizes,
    chunk: Chunk,
    masks: gl.tuple,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """Load all that streams past a job's rows, and return the new count of steps. First come the
    copies by token, then those by channel, and then the queries' stats or the stored dS."""
    ROWS_ARE_KEYS: gl.constexpr = CONFIG.kernel == "dkdv"
    STEP: gl.constexpr = ROWS if ROWS_ARE_KEYS else CONFIG.columns
    BY_TOKEN: gl.constexpr = (
        0 if CONFIG.kernel == "stored_dq" else 1 if CONFIG.kernel == "forward" else 2
    )
    bounds = tile_bounds(job, job.columns, CONFIG.rows, CONFIG.columns)
    if len(masks) > 0:
        listed = list_of(masks[0], sizes, job, CONFIG)
        bounds = 0, 0, 0, gl.load(listed)
    first = job.head * sizes.group if ROWS_ARE_KEYS else job.head // sizes.group
    for head in range(first, first + (sizes.group if ROWS_ARE_KEYS else 1)):
        corner = _corner(streamed[0], sizes.columns, job.sequence, head, 0)
        for at_step in range(bounds[0] * CONFIG.columns, bounds[3] * CONFIG.columns, STEP):
            column = at_step
            if len(masks) > 0:
                column = listed_tile(listed, at_step // CONFIG.columns)[0] + column % CONFIG.columns
            slot, loaded = claim(steps, count)
            mbarrier.expect(loaded, _bytes_in(streamed))
            for i in gl.static_range(len(streamed)):
                if i < BY_TOKEN:  # Triton has no * in a tuple
                    at = corner[:-2] + (corner[len(corner) - 2] + column, 0)  # noqa: RUF005
                elif streamed[i].dtype.is_fp32():
                    at = (2 * head + i % 2, job.padded_column + column)
                elif streamed[i].dtype.is_int16():
                    row = first_row(chunk, job.head - chunk.first_head, job, column, False)
                    at = (row + job.row + (i - 1) * ROWS, 0)
                else:
                    at = (head * CONFIG.width, job.padded_column + column)
                tma_load(streamed[i], at, loaded, steps.buffers[i].index(slot))
            count += 1
    return count


@gluon.constexpr_function
def _bytes_in(descriptors: gl.tuple) -> int:
    return sum(tiles.block_type.nbytes for tiles in descriptors)
