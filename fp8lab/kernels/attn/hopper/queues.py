"""What the loading warp and the warpgroups hand to one another in shared memory.

There are two rings. A slot of `jobs` holds where a job is, and the tiles of its own rows. A slot of
`steps` holds one tile of each operand that streams past those rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...hopper.ring import Ring, acquire, barrier, phase_of, release, slot_of

_POOL_SLOTS = gl.constexpr(2)
JOB_WORDS = gl.constexpr(3)  # the head, the sequence and the first row
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def step_tile(steps: Ring, step_count: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    return _matrix(steps.buffers[WHICH].index(slot_of(steps, step_count)))


@gluon.jit
def own_tiles(jobs: Ring, job_count: gl.tensor, WARPGROUP: gl.constexpr) -> gl.tuple:
    tiles: gl.tuple = ()
    for i in gl.static_range(len(jobs.buffers[1])):
        slot = WARPGROUP * jobs.loaded.shape[0] + slot_of(jobs, job_count)
        tiles += (_matrix(jobs.buffers[1][i].index(slot)),)
    return tiles


@gluon.jit
def _matrix(tile: gl.tensor) -> gl.tensor:
    """A tile of a user's tensor comes with an axis for the batch and one for the head."""
    if len(tile.shape) == 4:
        tile = tile.reshape([tile.shape[2], tile.shape[3]])
    return tile


@gluon.jit
def _write(words: gl.tensor, at: gl.tensor, value: gl.tensor) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    words.index(at).store(gl.full([1], value, words.dtype, LAYOUT))


@gluon.jit
def _read(words: gl.tensor, at: gl.tensor) -> gl.tensor:
    return gl.max(words.index(at).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def write_job(jobs: Ring, slot: gl.tensor, words: gl.tuple) -> None:
    for i in gl.static_range(JOB_WORDS):
        _write(jobs.buffers[0], slot * JOB_WORDS + i, words[i])
    barrier()


@gluon.jit
def next_job(jobs: Ring, job_count: gl.tensor) -> gl.tuple:
    """Wait for a job, and read its words. A head of -1 says that there are no more."""
    slot = acquire(jobs, job_count)
    words: gl.tuple = ()
    for i in gl.static_range(JOB_WORDS):
        words += (_uniform(_read(jobs.buffers[0], slot * JOB_WORDS + i)),)
    return words


@gluon.jit
def _uniform(x: gl.tensor) -> gl.tensor:
    """Tells ptxas that a warp's threads agree on `x`, which can then live in a uniform register."""
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def new_pool(WARPGROUPS: gl.constexpr) -> Ring:
    """Where the warpgroups of a job meet, each with two numbers: a ring with one barrier a slot.

    Triton would put scratch values over a barrier that is never used, and the GPU may write that
    barrier back on top of them when it switches between processes.
    """
    numbers = gl.allocate_shared_memory(gl.float32, [_POOL_SLOTS * WARPGROUPS * 2, 1], PLAIN)
    met = gl.allocate_shared_memory(gl.int64, [_POOL_SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(_POOL_SLOTS):
        mbarrier.init(met.index(slot), count=WARPGROUPS)
    return Ring((numbers,), met, met)


@gluon.jit
def pooled_max(pool: Ring, job_count: gl.tensor, warpgroup: gl.tensor, own: gl.tuple) -> gl.tuple:
    """The largest of all warpgroups' numbers, for each of the two. No warpgroup gets back to a slot
    before the others have read it, as they all meet in the next job first."""
    numbers, slot = pool.buffers[0], slot_of(pool, job_count)
    WARPGROUPS: gl.constexpr = numbers.shape[0] // _POOL_SLOTS // 2
    for i in gl.static_range(2):
        _write(numbers, (slot * WARPGROUPS + warpgroup) * 2 + i, own[i])
    release(pool, job_count)
    mbarrier.wait(pool.free.index(slot), phase_of(pool, job_count))
    for other in gl.static_range(WARPGROUPS):
        at = (slot * WARPGROUPS + other) * 2
        own = gl.maximum(own[0], _read(numbers, at)), gl.maximum(own[1], _read(numbers, at + 1))
    return own
