"""The loading warp. It draws jobs from a counter, and feeds both queues by TMA.

Which program does a job changes no bit of its results.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..padding import sequence_at, span
from ..scores import tile_bounds
from .jobs import Axis, Sizes, band_of
from .ring import JOBS, ROWS, claim, write_ticket


@gluon.jit
def load_jobs(
    jobs: gl.tuple,
    steps: gl.tuple,
    own: gl.tuple,
    streamed: gl.tuple,
    sizes: Sizes,
    counter: gl.tensor,
    tiles: gl.tensor,
    together: gl.tensor,
    TUNE: gl.constexpr,
) -> None:
    """Each head has `tiles` jobs, some of them empty. `together` heads are worked through side by
    side, and under a causal mask their longest jobs come first."""
    KEYS: gl.constexpr = TUNE.kernel == "dkdv"
    HIGH: gl.constexpr = TUNE.groups * ROWS
    STEP: gl.constexpr = ROWS if KEYS else TUNE.columns
    rows = sizes.rows
    number, turn, step = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    while number < tiles * sizes.heads:
        head = number // (together * tiles) * together + number % together
        tile = number // together % tiles
        row = (tile if KEYS else tiles - 1 - tile) * HIGH
        sequence = sequence_at(rows.cu_seqlens, rows.size, sizes.sequences, row, HIGH)
        _, length, origin = span(rows.cu_seqlens, rows.size, sequence, HIGH)
        row -= origin
        if (row >= 0) & (row < length):
            slot, done = claim(jobs, turn)
            write_ticket(jobs, slot, (head, row, sequence))
            mbarrier.expect(done, TUNE.groups * _bytes_in(own))
            for side in gl.static_range(HIGH // ROWS):
                for i in gl.static_range(len(own)):
                    mine = _corner(own[i], rows, sequence, head, row + side * ROWS)
                    tma.async_copy_global_to_shared(
                        own[i], mine, done, jobs[0][1][i].index(side * JOBS + slot)
                    )
            turn += 1
            _, columns, start = span(sizes.columns.cu_seqlens, sizes.columns.size, sequence)
            low, high = band_of(sizes, length, columns)
            bounds = tile_bounds(row, columns, low, high, HIGH, TUNE.columns)
            first = head * sizes.group if KEYS else head // sizes.group
            for other in range(first, first + (sizes.group if KEYS else 1)):
                corner = _corner(streamed[0], sizes.columns, sequence, other, 0)
                for at in range(bounds[0] * TUNE.columns, bounds[3] * TUNE.columns, STEP):
                    _load_step(steps, step, streamed, corner, other, start, at, len(own))
                    step += 1
        number = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    slot, done = claim(jobs, turn)
    write_ticket(jobs, slot, (-1, 0, 0))
    mbarrier.arrive(done)


@gluon.jit
def _corner(
    tiles: gl.tensor, axis: Axis, sequence: gl.tensor, head: gl.tensor, token: gl.tensor
) -> gl.tuple:
    """Where a token is in a padded copy, or in a user's (batch, head, token, dim) tensor."""
    first, _, start = span(axis.cu_seqlens, axis.size, sequence)
    if len(tiles.block_shape) == 2:
        corner: gl.tuple = (head * axis.padded + start + token, 0)
    else:
        corner = (sequence if axis.cu_seqlens is None else 0, head, first + token, 0)
    return corner


@gluon.jit
def _load_step(
    steps: gl.tuple,
    turn: gl.tensor,
    streamed: gl.tuple,
    corner: gl.tuple,
    head: gl.tensor,
    start: gl.tensor,
    at: gl.tensor,
    BY_TOKEN: gl.constexpr,
) -> None:
    """Load the tiles of the columns from `at`. The first `BY_TOKEN` have their sequence at
    `corner`. Then come the copies by channel, and the two rows of the queries' stats."""
    slot, done = claim(steps, turn)
    mbarrier.expect(done, _bytes_in(streamed))
    for i in gl.static_range(len(streamed)):
        if i < BY_TOKEN:
            where = corner[:-2] + (corner[len(corner) - 2] + at, 0)  # noqa: RUF005 (Triton has no *)
        elif streamed[i].dtype.is_fp8():
            where = (head * streamed[i].block_shape[0], start + at)
        else:
            where = (2 * head + i % 2, start + at)
        tma.async_copy_global_to_shared(streamed[i], where, done, steps[0][i].index(slot))


@gluon.constexpr_function
def _bytes_in(descriptors: gl.tuple) -> int:
    return sum(tiles.block_type.nbytes for tiles in descriptors)
