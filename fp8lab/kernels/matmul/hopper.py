"""The matmul kernel for Hopper, in Gluon.

One warp loads tiles of a and b into a ring of stages. Two warpgroups each multiply 64 of a tile's
rows, out of step: while one adds its partial sum in float32, the tensor cores work for the other.
Plain Triton keeps all warps in step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from .hopper_ring import HALF, acquire, fill, first_turn, new_ring, next_turn, release
from .hopper_store import load_factors, mma_layout, store_tile
from .hopper_sums import fast_sums, promoted_sums
from .schedule import first_row, first_work, next_work


@gluon.jit(do_not_specialize=["groups", "rows"])
def hopper_kernel(
    a: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    out_tiles: gl.tensor,
    a_descales: gl.tuple,
    b_descales: gl.tuple,
    index: gl.tensor,
    bias: gl.tensor,
    out_scale: gl.tensor,
    amax: gl.tensor,
    groups: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    depth: gl.tensor,
    PLAN: gl.constexpr,
    STAGED: gl.constexpr,
) -> None:
    """a, b and `out_tiles` are descriptors of matrices; the last is None if out's rows are not
    aligned. `STAGED` is how many columns of the output are stored at a time."""
    shape, ring = (groups, rows, columns, depth), new_ring(a, b, PLAN)
    BUFFERS: gl.constexpr = min(PLAN.tiles.store_buffers, PLAN.tiles.columns // STAGED)
    DTYPE: gl.constexpr = out.dtype.element_ty
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([HALF, STAGED], DTYPE)
    upper = gl.allocate_shared_memory(DTYPE, [BUFFERS, HALF, STAGED], LAYOUT)
    lower = gl.allocate_shared_memory(DTYPE, [BUFFERS, HALF, STAGED], LAYOUT)
    gl.warp_specialize(
        [
            (_multiply, (ring, upper, out, out_tiles, a_descales, b_descales, index, bias,
                         out_scale, amax, shape, PLAN, 0)),
            (_multiply, (ring, lower, out, out_tiles, a_descales, b_descales, index, bias,
                         out_scale, amax, shape, PLAN, 1)),
            (_load, (ring, a, b, index, shape, PLAN)),
        ],
        [4, 1],  # the warps of the last two
        [240, 24],  # and their registers
    )  # fmt: skip


@gluon.jit
def _lanes(PLAN: gl.constexpr) -> gl.tensor:
    """A tile's rows, whole in each warp, so that the schedule needs no shared memory."""
    return gl.arange(0, PLAN.tiles.rows, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))


@gluon.jit
def _load(
    ring: gl.tuple,
    a: gl.tensor,
    b: gl.tensor,
    index: gl.tensor,
    shape: gl.tuple,
    PLAN: gl.constexpr,
) -> None:
    """A load may run into the next group's rows. They reach only outputs that are not stored."""
    turn = first_turn()
    work, cursor = first_work(shape, index, _lanes(PLAN), PLAN)
    while work[0] < shape[0]:
        group, row, count, column = work
        row += first_row(group, shape, PLAN)
        column += group * shape[2]
        for at in range(0, shape[3], PLAN.depth):
            fill(ring, turn, a, b, (row, column, at), count > HALF, PLAN)
            turn = next_turn(turn, PLAN)
        work, cursor = next_work(cursor, shape, index, _lanes(PLAN), PLAN)


@gluon.jit
def _multiply(
    ring: gl.tuple,
    staging: gl.tensor,
    out: gl.tensor,
    out_tiles: gl.tensor,
    a_descales: gl.tuple,
    b_descales: gl.tuple,
    index: gl.tensor,
    bias: gl.tensor,
    out_scale: gl.tensor,
    amax: gl.tensor,
    shape: gl.tuple,
    PLAN: gl.constexpr,
    WHICH: gl.constexpr,
) -> None:
    """One warpgroup: the upper or the lower half of each tile."""
    turn = first_turn()
    largest = gl.zeros([HALF], gl.int32, gl.SliceLayout(1, mma_layout(staging.shape[2])))
    work, cursor = first_work(shape, index, _lanes(PLAN), PLAN)
    while work[0] < shape[0]:
        half = (work[0], work[1] + WHICH * HALF, work[2] - WHICH * HALF, work[3])
        if WHICH == 0 or half[2] > 0:
            factors = load_factors(
                a_descales, b_descales, bias, out_scale, shape, half, PLAN, staging.shape[2]
            )
            if PLAN.promoted:
                parts, turn = promoted_sums(
                    ring, turn, a_descales, b_descales, shape, half, PLAN, WHICH
                )
            else:
                parts, turn = fast_sums(ring, turn, shape[3], PLAN, WHICH)
            largest = store_tile(
                parts, factors, largest, staging, out, out_tiles, out_scale, amax, shape, half, PLAN
            )
        else:
            for _ in range(0, shape[3], PLAN.depth):
                acquire(ring, turn, WHICH)
                release(ring, turn)
                turn = next_turn(turn, PLAN)
        work, cursor = next_work(cursor, shape, index, _lanes(PLAN), PLAN)
    if amax is not None:
        gl.atomic_max(amax, gl.max(largest, 0), sem="relaxed")
    tma.store_wait(0)
