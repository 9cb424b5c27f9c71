"""How a warpgroup sums its half of a tile, with either accumulator. Both functions return the sums,
in parts that lie side by side, and the new slot count."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...hopper.ring import ROWS, Ring, acquire, release
from ..epilogue import along, load_descales, row_descales
from ..plan import Problem
from ..schedule import Job
from .store import mma_layout, spread


@gluon.jit
def _operands(ring: Ring, slot_count: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    """Wait for a step's tiles. Returns this warpgroup's half of a, and b."""
    slot = acquire(ring, slot_count)
    return ring.buffers[0].index(2 * slot + HALF), ring.buffers[1].index(slot)


@gluon.jit
def fast_sums(
    ring: Ring, slot_count: gl.tensor, depth: gl.tensor, PLAN: gl.constexpr, HALF: gl.constexpr
) -> gl.tuple:
    """The sum stays in the tensor core."""
    COLUMNS: gl.constexpr = PLAN.tiles.columns
    sums = gl.zeros([ROWS, COLUMNS], gl.float32, mma_layout(COLUMNS))
    gl.assume(depth > 0)  # or ptxas serialises the tensor core's instructions
    for at in range(0, depth, PLAN.step):
        left, right = _operands(ring, slot_count, HALF)
        running = warpgroup_mma(left, right.permute((1, 0)), sums, is_async=True)
        if PLAN.tiles.overlap:
            sums = warpgroup_mma_wait(1, deps=[running])
            release(ring, slot_count - 1, at > 0)
        else:
            sums = warpgroup_mma_wait(0, deps=[running])
            release(ring, slot_count)
        slot_count += 1
    if PLAN.tiles.overlap:
        sums = warpgroup_mma_wait(0, deps=[sums])
        release(ring, slot_count - 1)
    return (sums,), slot_count


@gluon.jit
def promoted_sums(
    ring: Ring,
    slot_count: gl.tensor,
    problem: Problem,
    job: Job,
    PLAN: gl.constexpr,
    HALF: gl.constexpr,
) -> gl.tuple:
    """Each step is added in float32. Block descales are loaded a batch of steps early, as they may
    come all the way from DRAM."""
    WIDTH: gl.constexpr = PLAN.tiles.width
    BATCH: gl.constexpr = PLAN.tiles.batch
    sums = (gl.zeros([ROWS, WIDTH], gl.float32, mma_layout(WIDTH)),) * (PLAN.tiles.columns // WIDTH)
    gl.assume(problem.depth > 0)
    if PLAN.blockwise:
        coming = _batch_descales(problem, job, 0, PLAN)
        for first in range(0, problem.depth, BATCH * PLAN.step):
            descales = coming
            coming = _batch_descales(problem, job, first + BATCH * PLAN.step, PLAN)
            for step in gl.static_range(BATCH):
                if step == 0 or first + step * PLAN.step < problem.depth:
                    sums = _add_step(ring, slot_count, sums, descales[step], HALF)
                    slot_count += 1
    else:
        for _ in range(0, problem.depth, PLAN.step):
            sums = _add_step(ring, slot_count, sums, None, HALF)
            slot_count += 1
    return sums, slot_count


@gluon.jit
def _add_step(
    ring: Ring, slot_count: gl.tensor, sums: gl.tuple, descales: gl.tuple, HALF: gl.constexpr
) -> gl.tuple:
    """The step's own sum needs registers too, so a wide tile is multiplied in parts."""
    WIDTH: gl.constexpr = sums[0].shape[1]
    MMA: gl.constexpr = mma_layout(WIDTH)
    added: gl.tuple = ()
    for part in gl.static_range(len(sums)):
        # After the first part this returns at once. It is a branch, so ptxas cannot start a part
        # before the last is added, for which it has too few registers.
        left, right = _operands(ring, slot_count, HALF)
        right = right.slice(part * WIDTH, WIDTH).permute((1, 0))
        unused = gl.zeros([ROWS, WIDTH], gl.float32, MMA)
        step = warpgroup_mma(left, right, unused, use_acc=False, is_async=True)
        if descales is not None:
            b_descale = along(spread(descales[1 + part], MMA), 1)
        step = warpgroup_mma_wait(0, deps=[step])
        if part == len(sums) - 1:
            release(ring, slot_count)
        if descales is not None:
            factor = gl.broadcast(descales[0] * b_descale, step)[0]
            added += (_ordered_fma(step, factor, sums[part]),)
        else:
            added += (sums[part] + step,)
    return added


@gluon.jit
def _ordered_fma(x: gl.tensor, y: gl.tensor, z: gl.tensor) -> gl.tensor:
    """LLVM would move a plain one past the next part's products, and spill registers."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [x, y, z], gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def _batch_descales(problem: Problem, job: Job, first: gl.tensor, PLAN: gl.constexpr) -> gl.tuple:
    """For each step a's, and then b's for each part: a scalar, or one column to a thread."""
    WIDTH: gl.constexpr = PLAN.tiles.width
    BATCH: gl.constexpr = PLAN.tiles.batch
    a_descales, b_descales = problem.a_descales, problem.b_descales
    rows = job.row + gl.arange(0, ROWS, gl.SliceLayout(1, mma_layout(WIDTH)))
    across = gl.arange(0, WIDTH, gl.BlockedLayout([1], [32], [4], [0]))
    a_at = row_descales(a_descales, job.group, rows, problem.rows, PLAN.a_rows)
    batch: gl.tuple = ()
    for step in gl.static_range(BATCH):
        # K is padded to 16, and blocks are multiples of 32, so its last value has a descale.
        at = gl.minimum(first + step * PLAN.step, problem.depth - 1)
        found: gl.tuple = (along(load_descales(a_at, a_descales, at, PLAN.a_depth), 0),)
        for part in gl.static_range(PLAN.tiles.columns // WIDTH):
            columns = job.column + part * WIDTH + (across if PLAN.b_rows % WIDTH else 0)
            b_at = row_descales(b_descales, job.group, columns, problem.columns, PLAN.b_rows)
            found += (load_descales(b_at, b_descales, at, PLAN.b_depth),)
        batch += (found,)
    return batch
