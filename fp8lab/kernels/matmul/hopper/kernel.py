"""One warp loads tiles of a and b into a ring. Two warpgroups each multiply 64 of a tile's rows.

They work out of step: while one adds its partial sum in float32, the tensor cores work for the
other. Plain Triton keeps all warps in step.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ...hopper.ring import ROWS, Ring, buffers_for, claim, descriptor, new_ring, skip, tma_load
from ...launching import launch
from ..plan import Plan, Problem
from ..schedule import Job, first_job, first_row, lane_count, next_job
from .store import Output, load_factors, mma_layout, store_tile
from .sums import fast_sums, promoted_sums

_STAGED_BYTES, _STAGED_COLUMNS = 256, 128  # of each row of the output, at a time


def launch_hopper(programs: int, matrices: Any, problem: tuple[Any, ...], plan: Plan) -> None:
    (a, b, out), tiles = matrices, plan.tiles
    staged = min(_STAGED_BYTES // out.itemsize, _STAGED_COLUMNS, tiles.width)
    aligned = out.shape[1] * out.itemsize % 16 == 0
    launch(
        hopper_kernel, (programs,),
        descriptor(a, tiles.a_loaded, plan.step), descriptor(b, tiles.columns, plan.step),
        out, descriptor(out, ROWS.value, staged) if aligned else None, *problem, plan, staged,
        num_warps=4, maxnreg=168, enable_fp_fusion=False, launch_pdl=True,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["groups", "rows"])
def hopper_kernel(
    a: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    out_tiles: gl.tensor,
    tensors: gl.tuple,
    groups: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    depth: gl.tensor,
    PLAN: gl.constexpr,
    STAGED: gl.constexpr,
) -> None:
    """a, b and `out_tiles` are TMA descriptors; the last is None if out's rows are not aligned.
    `STAGED` is how many columns of the output are stored at a time."""
    tensors = tensors  # as in the portable kernel
    problem = Problem(*tensors, groups, rows, columns, depth)  # type: ignore[call-arg]
    STAGES: gl.constexpr = PLAN.tiles.stages
    STEP: gl.constexpr = PLAN.step
    a_tiles = gl.allocate_shared_memory(a.dtype, [2 * STAGES, ROWS, STEP], a.layout)
    ring = new_ring((a_tiles, buffers_for((b,), STAGES)[0]), STAGES, 2)
    fence_async_shared()
    BUFFERS: gl.constexpr = min(PLAN.tiles.store_buffers, PLAN.tiles.columns // STAGED)
    DTYPE: gl.constexpr = out.dtype.element_ty
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, STAGED], DTYPE)
    upper = gl.allocate_shared_memory(DTYPE, [BUFFERS, ROWS, STAGED], LAYOUT)
    lower = gl.allocate_shared_memory(DTYPE, [BUFFERS, ROWS, STAGED], LAYOUT)
    _follow_previous_kernel()
    gl.warp_specialize(
        [
            (_multiply, (ring, Output(out, out_tiles, upper), problem, PLAN, 0)),
            (_multiply, (ring, Output(out, out_tiles, lower), problem, PLAN, 1)),
            (_load, (ring, a, b, problem, PLAN)),
        ],
        [4, 1],  # the warps of the last two
        [240, 24],  # and their registers
    )


@gluon.jit
def _follow_previous_kernel() -> None:
    """With `launch_pdl` this kernel may start before the one before it has ended, which hides its
    set-up. Wait for that end before touching global memory, and let the next kernel do likewise."""
    gl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; griddepcontrol.wait; // $0",
        "=r", [], gl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@gluon.jit
def _lanes(PLAN: gl.constexpr) -> gl.tensor:
    """0 to `lane_count`, whole in each warp, so that the schedule needs no shared memory."""
    COUNT: gl.constexpr = lane_count(PLAN)
    return gl.arange(0, COUNT, gl.BlockedLayout([COUNT // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def _load(ring: Ring, a: gl.tensor, b: gl.tensor, problem: Problem, PLAN: gl.constexpr) -> None:
    """A load may run into the next group's rows, or leave a slot's last rows as they were. Those
    rows reach only outputs that are not stored."""
    HIGH: gl.constexpr = PLAN.tiles.a_loaded
    a_tiles, b_tiles = ring.buffers
    slot_count = gl.to_tensor(0)
    job, cursor = first_job(problem, _lanes(PLAN), PLAN)
    while job.group < problem.groups:
        a_row = first_row(job, problem, PLAN) + job.row
        b_row = job.group * problem.columns + job.column
        both_halves = job.height > ROWS
        for at in range(0, problem.depth, PLAN.step):
            slot, loaded = claim(ring, slot_count)
            mbarrier.expect(loaded, (PLAN.tiles.columns + 2 * ROWS) * PLAN.step, both_halves)
            mbarrier.expect(loaded, (PLAN.tiles.columns + HIGH) * PLAN.step, both_halves == 0)
            tma_load(b, [b_row, at], loaded, b_tiles.index(slot))
            tma_load(a, [a_row, at], loaded, a_tiles.index(2 * slot).slice(0, HIGH))
            if HIGH == ROWS:  # or else a has too few rows for a lower half
                tma_load(a, [a_row + ROWS, at], loaded, a_tiles.index(2 * slot + 1), both_halves)
            slot_count += 1
        job, cursor = next_job(cursor, problem, _lanes(PLAN), PLAN)


@gluon.jit
def _multiply(
    ring: Ring, output: Output, problem: Problem, PLAN: gl.constexpr, HALF: gl.constexpr
) -> None:
    """One warpgroup, which takes the upper `HALF` of each tile, 0, or the lower, 1."""
    STAGED: gl.constexpr = output.staging.shape[2]
    slot_count = gl.to_tensor(0)
    amaxes = gl.zeros([ROWS], gl.int32, gl.SliceLayout(1, mma_layout(STAGED)))
    job, cursor = first_job(problem, _lanes(PLAN), PLAN)
    while job.group < problem.groups:
        half = Job(job.group, job.row + HALF * ROWS, job.height - HALF * ROWS, job.column)
        if HALF == 0 or half.height > 0:
            factors = load_factors(problem, half, PLAN, STAGED)
            if PLAN.promoted:
                sums, slot_count = promoted_sums(ring, slot_count, problem, half, PLAN, HALF)
            else:
                sums, slot_count = fast_sums(ring, slot_count, problem.depth, PLAN, HALF)
            amaxes = store_tile(sums, factors, amaxes, output, problem, half, PLAN)
        else:
            slot_count = skip(ring, slot_count, gl.cdiv(problem.depth, PLAN.step))
        job, cursor = next_job(cursor, problem, _lanes(PLAN), PLAN)
    if problem.amax is not None:
        gl.atomic_max(problem.amax, gl.max(amaxes, 0), sem="relaxed")
    tma.store_wait(0)
