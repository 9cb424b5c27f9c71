"""The ring of stages in shared memory that the Hopper kernel's warps hand to one another.

A ring is a's stages, b's stages, the barriers that say a stage is `loaded`, those that say it is
`free`, and the barrier that says the upper warpgroup is `ahead`. A turn is a stage and its phase.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

HALF = gl.constexpr(64)  # a warpgroup's rows
# Both were renamed after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.jit
def new_ring(a: gl.tensor, b: gl.tensor, PLAN: gl.constexpr) -> gl.tuple:
    STAGES: gl.constexpr = PLAN.tiles.stages
    a_ring = gl.allocate_shared_memory(a.dtype, [2 * STAGES, HALF, PLAN.depth], a.layout)
    b_ring = gl.allocate_shared_memory(b.dtype, [STAGES, PLAN.tiles.columns, PLAN.depth], b.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    ahead = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(loaded.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    mbarrier.init(ahead, count=1)
    hopper.fence_async_shared()
    return a_ring, b_ring, loaded, free, ahead


@gluon.jit
def first_turn() -> gl.tuple:
    return gl.to_tensor(0), gl.to_tensor(0)


@gluon.jit
def next_turn(turn: gl.tuple, PLAN: gl.constexpr) -> gl.tuple:
    wraps = turn[0] == PLAN.tiles.stages - 1
    return gl.where(wraps, 0, turn[0] + 1), turn[1] ^ wraps.to(gl.int32)


@gluon.jit
def previous_stage(turn: gl.tuple, PLAN: gl.constexpr) -> gl.tensor:
    """Not kept in a variable: Triton 3.6 does not carry `before = stage` round a loop if the two
    start out as one value."""
    return gl.where(turn[0] == 0, PLAN.tiles.stages, turn[0]) - 1


@gluon.jit
def fill(
    ring: gl.tuple,
    turn: gl.tuple,
    a: gl.tensor,
    b: gl.tensor,
    corner: gl.tuple,
    both: gl.tensor,
    PLAN: gl.constexpr,
) -> None:
    """Load a stage from a's row, b's row and the value of K in `corner`; the lower half of a only
    if `both` are needed."""
    a_ring, b_ring, loaded, free, _ = ring
    row, column, at = corner
    mbarrier.wait(free.index(turn[0]), turn[1] ^ 1)
    done = loaded.index(turn[0])
    mbarrier.expect(done, (PLAN.tiles.columns + 2 * HALF) * PLAN.depth, both)
    mbarrier.expect(done, (PLAN.tiles.columns + HALF) * PLAN.depth, both == 0)
    _tma_load(b, [column, at], done, b_ring.index(turn[0]))
    _tma_load(a, [row, at], done, a_ring.index(2 * turn[0]))
    _tma_load(a, [row + HALF, at], done, a_ring.index(2 * turn[0] + 1), both)


@gluon.jit
def acquire(ring: gl.tuple, turn: gl.tuple, WHICH: gl.constexpr) -> gl.tuple:
    """Wait for the stage. Returns this warpgroup's half of a, and b."""
    mbarrier.wait(ring[2].index(turn[0]), turn[1])
    return ring[0].index(2 * turn[0] + WHICH), ring[1].index(turn[0])


@gluon.jit
def release(ring: gl.tuple, stage: gl.tensor, pred: gl.tensor = True) -> None:
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring[3].index(stage), pred=pred)


@gluon.jit
def _staggered(depth: gl.tensor, PLAN: gl.constexpr) -> gl.tensor:
    """Only if a tile fills the ring, or the upper warpgroup could get a whole phase ahead."""
    return depth >= PLAN.tiles.stages * PLAN.depth


@gluon.jit
def lead(
    ring: gl.tuple, at: gl.tensor, depth: gl.tensor, PLAN: gl.constexpr, WHICH: gl.constexpr
) -> None:
    """The upper warpgroup lets the lower one start, once it is `lead` steps into the tile."""
    if WHICH == 0 and PLAN.tiles.lead > 0:
        due = gl.where(_staggered(depth, PLAN), PLAN.tiles.lead * PLAN.depth, -1)
        mbarrier.arrive(ring[4], pred=at == due)


@gluon.jit
def follow(
    ring: gl.tuple, tiles: gl.tensor, depth: gl.tensor, PLAN: gl.constexpr, WHICH: gl.constexpr
) -> None:
    """The lower warpgroup waits for that, having done so many `tiles`."""
    if WHICH == 1 and PLAN.tiles.lead > 0:
        mbarrier.wait(ring[4], tiles & 1, pred=_staggered(depth, PLAN))
