"""What the loading warp and the warpgroups hand to one another in shared memory.

A queue is its buffers, the barriers that say a slot is loaded, and those that say it is free. A
turn counts the slots that have gone through it. One queue holds jobs: a ticket, and the tiles of
the job's own rows. The other holds steps: the tiles of the columns that stream past those rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

ROWS = gl.constexpr(64)  # a warpgroup's rows
JOBS = gl.constexpr(2)
TICKET = gl.constexpr(3)  # its words: the head, the first row and the sequence


@gluon.jit
def buffers_for(descriptors: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    buffers: gl.tuple = ()
    for i in gl.static_range(len(descriptors)):
        tiles = descriptors[i]
        buffers += (
            gl.allocate_shared_memory(
                tiles.dtype, _stacked(COUNT, tiles.block_shape), tiles.layout
            ),
        )
    return buffers


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def new_queue(buffers: gl.tuple, SLOTS: gl.constexpr, GROUPS: gl.constexpr) -> gl.tuple:
    loaded = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(loaded.index(slot), count=1)
        mbarrier.init(free.index(slot), count=GROUPS)
    return buffers, loaded, free


@gluon.jit
def slot_of(queue: gl.tuple, turn: gl.tensor) -> gl.tensor:
    return (turn.to(gl.uint32) % queue[1].shape[0]).to(gl.int32)


@gluon.jit
def _phase(queue: gl.tuple, turn: gl.tensor) -> gl.tensor:
    return (turn.to(gl.uint32) // queue[1].shape[0] & 1).to(gl.int32)


@gluon.jit
def claim(queue: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """Wait until the slot is free. Returns it, and the barrier that its loads signal."""
    slot = slot_of(queue, turn)
    mbarrier.wait(queue[2].index(slot), _phase(queue, turn) ^ 1)
    return slot, queue[1].index(slot)


@gluon.jit
def acquire(queue: gl.tuple, turn: gl.tensor, wanted: gl.tensor = True) -> None:
    mbarrier.wait(queue[1].index(slot_of(queue, turn)), _phase(queue, turn), wanted)


@gluon.jit
def release(
    queue: gl.tuple, turn: gl.tensor, held: gl.tensor = True, COUNT: gl.constexpr = 1
) -> None:
    gl.thread_barrier()  # one thread arrives for all four warps
    for i in gl.static_range(COUNT):
        mbarrier.arrive(queue[2].index(slot_of(queue, turn + i)), pred=held)


@gluon.jit
def pass_over(steps: gl.tuple, turn: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Let go of steps that only other warpgroups need. Returns the next turn."""
    for _ in range(count):
        acquire(steps, turn)
        release(steps, turn)
        turn += 1
    return turn


@gluon.jit
def step_tile(steps: gl.tuple, turn: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    return _matrix(steps[0][WHICH].index(slot_of(steps, turn)))


@gluon.jit
def own_tile(jobs: gl.tuple, turn: gl.tensor, WHICH: gl.constexpr, SIDE: gl.constexpr) -> gl.tensor:
    return _matrix(jobs[0][1][WHICH].index(SIDE * JOBS + slot_of(jobs, turn)))


@gluon.jit
def _matrix(tile: gl.tensor) -> gl.tensor:
    """A tile of a user's tensor comes with an axis for the batch and one for the head."""
    if len(tile.shape) == 4:
        tile = tile.reshape([tile.shape[2], tile.shape[3]])
    return tile


@gluon.constexpr_function
def _word_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def write_ticket(jobs: gl.tuple, slot: gl.tensor, words: gl.tuple) -> None:
    for i in gl.static_range(TICKET):
        word = gl.full([1], words[i], gl.int32, _word_layout(gl.num_warps()))
        jobs[0][0].index(slot * TICKET + i).store(word)
    gl.thread_barrier()


@gluon.jit
def next_ticket(jobs: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """Wait for a job. A head of -1 says that there are no more."""
    acquire(jobs, turn)
    words: gl.tuple = ()
    for i in gl.static_range(TICKET):
        held = jobs[0][0].index(slot_of(jobs, turn) * TICKET + i)
        words += (_uniform(gl.max(held.load(_word_layout(gl.num_warps())), 0)),)
    return words


@gluon.jit
def new_pool(GROUPS: gl.constexpr) -> gl.tuple:
    """Where the warpgroups of a job meet, each with two numbers: a queue with one barrier a slot.

    Triton would put scratch values over a barrier that is never used, and the GPU may write that
    barrier back on top of them when it switches between processes.
    """
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    numbers = gl.allocate_shared_memory(gl.float32, [JOBS * GROUPS * 2, 1], PLAIN)
    met = gl.allocate_shared_memory(gl.int64, [JOBS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(JOBS):
        mbarrier.init(met.index(slot), count=GROUPS)
    return (numbers,), met, met


@gluon.jit
def pooled_max(pool: gl.tuple, turn: gl.tensor, SIDE: gl.constexpr, own: gl.tuple) -> gl.tuple:
    """The larger of two warpgroups' numbers. Neither gets back to a slot before the other has read
    it, as they meet in the next job first."""
    LAYOUT: gl.constexpr = _word_layout(gl.num_warps())
    slot = slot_of(pool, turn)
    for i in gl.static_range(2):
        pool[0][0].index(4 * slot + 2 * SIDE + i).store(gl.full([1], own[i], gl.float32, LAYOUT))
    release(pool, turn)
    mbarrier.wait(pool[2].index(slot), _phase(pool, turn))
    found: gl.tuple = ()
    for i in gl.static_range(2):
        other = pool[0][0].index(4 * slot + 2 * (1 - SIDE) + i).load(LAYOUT)
        found += (gl.maximum(own[i], gl.max(other, 0)),)
    return found


@gluon.jit
def _uniform(x: gl.tensor) -> gl.tensor:
    """Tells ptxas that a warp's threads agree on `x`, which can then live in a uniform register."""
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32, is_pure=False, pack=1
    )
