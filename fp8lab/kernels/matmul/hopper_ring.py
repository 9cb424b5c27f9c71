"""The ring of stages in shared memory that the Hopper kernel's warps hand to one another.

A ring is a's stages, b's stages, the barriers that say a stage is `loaded`, and those that say
it is `free`. A turn is a stage and its phase.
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
    for stage in gl.static_range(STAGES):
        mbarrier.init(loaded.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    hopper.fence_async_shared()
    return a_ring, b_ring, loaded, free


@gluon.jit
def first_turn() -> gl.tuple:
    return gl.to_tensor(0), gl.to_tensor(0)


@gluon.jit
def next_turn(turn: gl.tuple, PLAN: gl.constexpr) -> gl.tuple:
    wraps = turn[0] == PLAN.tiles.stages - 1
    return gl.where(wraps, 0, turn[0] + 1), turn[1] ^ wraps.to(gl.int32)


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
    a_ring, b_ring, loaded, free = ring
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
def release(ring: gl.tuple, turn: gl.tuple) -> None:
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring[3].index(turn[0]))
