"""How a warpgroup finishes its sums and stores them."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ...hopper.ring import ROWS, barrier, tma_store
from ..epilogue import finish, load_bias, load_descales, row_amax, row_descales
from ..plan import Problem
from ..schedule import Job, first_row


class Output(NamedTuple):
    """The output, its TMA descriptor or None, and the shared memory that its pieces go through."""

    pointer: gl.tensor
    tiles: gl.tensor
    staging: gl.tensor


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def load_factors(problem: Problem, job: Job, PLAN: gl.constexpr, STAGED: gl.constexpr) -> gl.tuple:
    """a's descales, the output's scale, and b's descales and the bias for each `STAGED` columns.

    They are loaded before the tile's products, which hide the wait, and one column to a thread,
    which leaves the registers to the sums.
    """
    rows = job.row + gl.arange(0, ROWS, gl.SliceLayout(1, mma_layout(STAGED)))
    across = gl.arange(0, STAGED, gl.BlockedLayout([1], [32], [4], [0]))
    a_at = row_descales(problem.a_descales, job.group, rows, problem.rows, PLAN.a_rows)
    a_descale = load_descales(a_at, problem.a_descales, 0, PLAN.a_depth)
    b_descale: gl.tuple = ()
    biases: gl.tuple = ()
    for piece in gl.static_range(PLAN.tiles.columns // STAGED):
        columns = job.column + piece * STAGED + across
        b_at = row_descales(problem.b_descales, job.group, columns, problem.columns, PLAN.b_rows)
        b_descale += (load_descales(b_at, problem.b_descales, 0, PLAN.b_depth),)
        biases += (load_bias(problem.bias, columns, problem.columns),)
    scale = 1.0 if problem.out_scale is None else gl.load(problem.out_scale).to(gl.float32)
    return a_descale, scale, b_descale, biases


@gluon.jit
def store_tile(
    sums: gl.tuple,
    factors: gl.tuple,
    amaxes: gl.tensor,
    output: Output,
    problem: Problem,
    job: Job,
    PLAN: gl.constexpr,
) -> gl.tensor:
    """Returns `amaxes`, raised to those of the tile's rows."""
    BUFFERS: gl.constexpr = output.staging.shape[0]
    STAGED: gl.constexpr = output.staging.shape[2]
    MMA: gl.constexpr = mma_layout(STAGED)
    a_descale, scale, b_descale, biases = factors
    top = first_row(job, problem, PLAN) + job.row
    pieces = _cut(sums, STAGED)
    for piece in gl.static_range(len(pieces)):
        left = job.column + piece * STAGED
        y = gl.convert_layout(pieces[piece], MMA, assert_trivial=True)
        y = finish(y, a_descale, spread(b_descale[piece], MMA), spread(biases[piece], MMA), PLAN)
        if problem.amax is not None:
            amaxes = gl.maximum(amaxes, _row_amax(y, job.height, problem.columns - left))
        if problem.out_scale is not None:
            y *= scale
        y, staged = y.to(output.staging.dtype), output.staging.index(piece % BUFFERS)
        tma.store_wait(BUFFERS - 1)
        barrier()  # only the threads that began the buffer's last store have waited for it
        staged.store(y)
        fence_async_shared()
        barrier()
        if output.tiles is None:
            _store_masked(staged, output.pointer, (top, left), job.height, problem.columns)
        elif PLAN.form == "dense" or job.height >= ROWS:
            tma_store(output.tiles, [top, left], staged)
        else:  # a descriptor would write into the next group's rows
            _store_masked(staged, output.pointer, (top, left), job.height, problem.columns)
            tma.store_wait(0)  # the wait above counts on one store for each buffer
    return amaxes


@gluon.jit
def _row_amax(y: gl.tensor, rows: gl.tensor, columns: gl.tensor) -> gl.tensor:
    """Where every column exists, a float maximum takes half the instructions of `row_amax`."""
    rows_exist = gl.arange(0, ROWS, gl.SliceLayout(1, y.type.layout)) < rows
    if columns >= y.shape[1]:
        found = gl.where(rows_exist, gl.reduce(y, 1, _larger).to(gl.int32, bitcast=True), 0)
    else:
        across = gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))
        found = row_amax(y, rows_exist, across < columns)
    return found


@gluon.jit
def _larger(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.maximum(gl.abs(x), gl.abs(y), propagate_nan=tl.PropagateNan.ALL)


@gluon.jit
def spread(values: gl.tensor, MMA: gl.constexpr) -> gl.tensor:
    """Hand each column's value to the threads that hold its sums. A scalar stays one."""
    if len(values.shape) == 1:
        values = gl.convert_layout(values, gl.SliceLayout(0, MMA))
    return values


@gluon.jit
def _cut(pieces: gl.tuple, COLUMNS: gl.constexpr) -> gl.tuple:
    """Into pieces of `COLUMNS`. Every value stays in its register."""
    for _ in gl.static_range(3):
        if pieces[0].shape[1] > COLUMNS:
            halves = ()
            for i in gl.static_range(len(pieces)):
                both = pieces[i].reshape(ROWS, 2, pieces[i].shape[1] // 2)
                halves += both.permute(0, 2, 1).split()
            pieces = halves
    return pieces


@gluon.jit
def _store_masked(
    staged: gl.tensor, out: gl.tensor, corner: gl.tuple, count: gl.tensor, columns: gl.tensor
) -> None:
    """Sixteen rows at a time: the rest of the tile's sums still hold most registers."""
    EACH: gl.constexpr = 128 // staged.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, EACH], [4, 8], [4, 1], [1, 0])
    across = corner[1] + gl.arange(0, staged.shape[1], gl.SliceLayout(0, LAYOUT))
    for first in gl.static_range(0, ROWS, 16):
        down = first + gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))
        pointers = out + (corner[0] + down).to(gl.int64)[:, None] * columns + across[None, :]
        exist = (down < count)[:, None] & (across < columns)[None, :]
        gl.store(pointers, staged.slice(first, 16).load(LAYOUT), exist)
