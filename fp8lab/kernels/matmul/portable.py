"""The matmul kernel in plain Triton, for every GPU with FP8 and for the simulator."""

import triton
import triton.language as tl

from .epilogue import along, finish, load_bias, load_descales, row_amax, row_descales
from .plan import Problem
from .schedule import Job, first_job, first_row, lane_count, next_job


@triton.jit(do_not_specialize=["groups", "rows"])
def portable_kernel(
    matrices: tl.tuple,
    strides: tl.tuple,
    tensors: tl.tuple,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """`matrices` are a, b and out, their leading axes merged, and `strides` those of a's and b's
    rows. The rest make up the `Problem`: Triton specialises on every number inside a tuple."""
    a, b, out = matrices
    tensors = tensors  # Triton 3.6 mistypes constants in nested tuples until they are assigned
    problem = Problem(*tensors, groups, rows, columns, depth)  # type: ignore[call-arg]
    lanes = tl.arange(0, lane_count(PLAN))
    job, cursor = first_job(problem, lanes, PLAN)
    while job.group < groups:
        top = first_row(job, problem, PLAN).to(tl.int64)
        b_top = job.group.to(tl.int64) * columns
        of_group = (a + top * strides[0], b + b_top * strides[1], out + top * columns)
        compute_tile(of_group, strides, problem, job, PLAN)
        job, cursor = next_job(cursor, problem, lanes, PLAN)


@triton.jit
def compute_tile(
    matrices: tl.tuple, strides: tl.tuple, problem: Problem, job: Job, PLAN: tl.constexpr
) -> None:
    a, b, out = matrices
    down, steps = tl.arange(0, PLAN.tiles.rows), tl.arange(0, PLAN.step)
    rows, columns = job.row + down, job.column + tl.arange(0, PLAN.tiles.columns)
    # Rows and columns past the end repeat the last, so that only K needs a mask.
    a_rows = (job.row + tl.minimum(down, job.height - 1)).to(tl.int64)
    b_rows = tl.minimum(columns, problem.columns - 1).to(tl.int64)
    a += a_rows[:, None] * strides[0] + steps[None, :]
    b += b_rows[None, :] * strides[1] + steps[:, None]
    scaled = job.column if PLAN.b_rows % PLAN.tiles.columns == 0 else columns
    a_at = row_descales(problem.a_descales, job.group, rows, problem.rows, PLAN.a_rows)
    b_at = row_descales(problem.b_descales, job.group, scaled, problem.columns, PLAN.b_rows)

    sums = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    tl.assume(problem.depth > 0)
    for at in range(0, problem.depth, PLAN.step):
        left = tl.load(a + at, (at + steps < problem.depth)[None, :], 0.0)
        right = tl.load(b + at, (at + steps < problem.depth)[:, None], 0.0)
        if PLAN.blockwise:
            a_descale = along(load_descales(a_at, problem.a_descales, at, PLAN.a_depth), 0)
            b_descale = along(load_descales(b_at, problem.b_descales, at, PLAN.b_depth), 1)
            part, factor = tl.broadcast(tl.dot(left, right), a_descale * b_descale)
            sums = tl.fma(part, factor, sums)
        elif PLAN.promoted:
            # Not `+=`, which Triton folds into the dot on Ada, so that nothing is promoted.
            sums = tl.fma(tl.dot(left, right), 1.0, sums)
        else:
            sums = tl.dot(left, right, sums)

    a_descale = load_descales(a_at, problem.a_descales, 0, PLAN.a_depth)
    b_descale = load_descales(b_at, problem.b_descales, 0, PLAN.b_depth)
    y = finish(sums, a_descale, b_descale, load_bias(problem.bias, columns, problem.columns), PLAN)
    rows_exist, columns_exist = down < job.height, columns < problem.columns
    if problem.amax is not None:
        amax = tl.max(row_amax(y, rows_exist, columns_exist), 0)
        tl.atomic_max(problem.amax, amax, sem="relaxed")
    if problem.out_scale is not None:
        y *= tl.load(problem.out_scale).to(tl.float32)
    out += rows.to(tl.int64)[:, None] * problem.columns + columns[None, :]
    tl.store(out, y, rows_exist[:, None] & columns_exist[None, :])
