"""The matmul kernel in plain Triton, for every GPU with FP8 and for the simulator."""

import triton
import triton.language as tl

from .epilogue import along, finish, load_bias, load_descales, row_amax, row_descales
from .schedule import first_row, first_work, next_work


@triton.jit(do_not_specialize=["groups", "rows"])
def portable_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    a_descales: tl.tuple,
    b_descales: tl.tuple,
    index: tl.tensor,
    bias: tl.tensor,
    out_scale: tl.tensor,
    amax: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """a, b and out are matrices, their leading axes merged; `strides` are those of a's and b's
    rows."""
    shape = (groups, rows, columns, depth)
    lanes = tl.arange(0, PLAN.tiles.rows)
    work, cursor = first_work(shape, index, lanes, PLAN)
    while work[0] < groups:
        top = first_row(work[0], shape, PLAN).to(tl.int64)
        b_top = work[0].to(tl.int64) * columns
        compute_tile(
            a + top * strides[0], b + b_top * strides[1], out + top * columns, strides,
            a_descales, b_descales, bias, out_scale, amax, shape, work, PLAN,
        )  # fmt: skip
        work, cursor = next_work(cursor, shape, index, lanes, PLAN)


@triton.jit
def compute_tile(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    a_descales: tl.tuple,
    b_descales: tl.tuple,
    bias: tl.tensor,
    out_scale: tl.tensor,
    amax: tl.tensor,
    shape: tl.tuple,
    work: tl.tuple,
    PLAN: tl.constexpr,
) -> None:
    group, row, count, column = work
    down, across = tl.arange(0, PLAN.tiles.rows), tl.arange(0, PLAN.tiles.columns)
    steps = tl.arange(0, PLAN.depth)
    # Rows and columns past the end repeat the last, so that only K needs a mask.
    a += (row + tl.minimum(down, count - 1)).to(tl.int64)[:, None] * strides[0] + steps[None, :]
    b_rows = tl.minimum(column + across, shape[2] - 1).to(tl.int64)
    b += b_rows[None, :] * strides[1] + steps[:, None]
    SHARED: tl.constexpr = PLAN.b_high % PLAN.tiles.columns == 0
    a_at = row_descales(a_descales, group, row, down, shape[1], PLAN.a_high, False)
    b_at = row_descales(b_descales, group, column, across, shape[2], PLAN.b_high, SHARED)

    sums = tl.zeros((down.shape[0], across.shape[0]), tl.float32)
    tl.assume(shape[3] > 0)
    for at in range(0, shape[3], PLAN.depth):
        left = tl.load(a + at, (at + steps < shape[3])[None, :], 0.0)
        right = tl.load(b + at, (at + steps < shape[3])[:, None], 0.0)
        if PLAN.blockwise:
            a_descale = along(load_descales(a_at, a_descales, at, PLAN.a_deep), 0)
            b_descale = along(load_descales(b_at, b_descales, at, PLAN.b_deep), 1)
            part, factor = tl.broadcast(tl.dot(left, right), a_descale * b_descale)
            sums = tl.fma(part, factor, sums)
        elif PLAN.promoted:
            sums += tl.dot(left, right)
        else:
            sums = tl.dot(left, right, sums)

    a_descale = load_descales(a_at, a_descales, 0, PLAN.a_deep)
    b_descale = load_descales(b_at, b_descales, 0, PLAN.b_deep)
    y = finish(sums, a_descale, b_descale, load_bias(bias, column + across, shape[2]), PLAN)
    rows_exist, columns_exist = down < count, column + across < shape[2]
    if amax is not None:
        tl.atomic_max(amax, tl.max(row_amax(y, rows_exist, columns_exist), 0), sem="relaxed")
    if out_scale is not None:
        y *= tl.load(out_scale).to(tl.float32)
    out += (row + down).to(tl.int64)[:, None] * shape[2] + (column + across)[None, :]
    tl.store(out, y, rows_exist[:, None] & columns_exist[None, :])
