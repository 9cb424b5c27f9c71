"""How a warpgroup of the Hopper kernel finishes its sums and stores them."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from .epilogue import finish, load_bias, load_descales, row_amax, row_descales
from .hopper_ring import HALF, barrier
from .schedule import first_row

_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global  # the 3.6 name


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def load_factors(
    a_descales: gl.tuple,
    b_descales: gl.tuple,
    bias: gl.tensor,
    out_scale: gl.tensor,
    shape: gl.tuple,
    work: gl.tuple,
    PLAN: gl.constexpr,
    STAGED: gl.constexpr,
) -> gl.tuple:
    """a's descales, the output's scale, and b's descales and the bias for each `STAGED` columns.

    They are loaded before the tile's products, which hide the wait, and one column to a thread,
    which leaves the registers to the sums.
    """
    group, row, _, column = work
    down = gl.arange(0, HALF, gl.SliceLayout(1, mma_layout(STAGED)))
    across = gl.arange(0, STAGED, gl.BlockedLayout([1], [32], [4], [0]))
    a_descale = 1.0
    b_descale: gl.tuple = ()
    biases: gl.tuple = ()
    if not PLAN.blockwise:
        a_at = row_descales(a_descales, group, row, down, shape[1], PLAN.a_high, False)
        a_descale = load_descales(a_at, a_descales, 0, 0)
    for piece in gl.static_range(PLAN.tiles.columns // STAGED):
        left = column + piece * STAGED
        b_at = row_descales(b_descales, group, left, across, shape[2], PLAN.b_high, False)
        b_descale += (a_descale if PLAN.blockwise else load_descales(b_at, b_descales, 0, 0),)
        biases += (load_bias(bias, left + across, shape[2]),)
    scale = 1.0 if out_scale is None else gl.load(out_scale).to(gl.float32)
    return a_descale, scale, b_descale, biases


@gluon.jit
def store_tile(
    parts: gl.tuple,
    factors: gl.tuple,
    largest: gl.tensor,
    staging: gl.tensor,
    out: gl.tensor,
    out_tiles: gl.tensor,
    out_scale: gl.tensor,
    amax: gl.tensor,
    shape: gl.tuple,
    work: gl.tuple,
    PLAN: gl.constexpr,
) -> gl.tensor:
    """`parts` are the sums, side by side. Returns `largest`, raised to each row's amax."""
    BUFFERS: gl.constexpr = staging.shape[0]
    STAGED: gl.constexpr = staging.shape[2]
    MMA: gl.constexpr = mma_layout(STAGED)
    group, row, count, column = work
    a_descale, scale, b_descale, biases = factors
    top = first_row(group, shape, PLAN) + row
    pieces = _cut(parts, STAGED)
    for piece in gl.static_range(len(pieces)):
        left = column + piece * STAGED
        y = gl.convert_layout(pieces[piece], MMA, assert_trivial=True)
        y = finish(y, a_descale, spread(b_descale[piece], MMA), spread(biases[piece], MMA), PLAN)
        if amax is not None:
            largest = gl.maximum(largest, _row_amax(y, count, shape[2] - left))
        if out_scale is not None:
            y *= scale
        y, staged = y.to(staging.dtype), staging.index(piece % BUFFERS)
        tma.store_wait(BUFFERS - 1)
        barrier()  # only the threads that began the buffer's last store have waited for it
        staged.store(y)
        hopper.fence_async_shared()
        barrier()
        if out_tiles is None:
            _store_masked(staged, out, top, count, left, shape[2])
        elif PLAN.form == "dense" or count >= HALF:
            _tma_store(out_tiles, [top, left], staged)
        else:  # a descriptor would write into the next group's rows
            _store_masked(staged, out, top, count, left, shape[2])
            tma.store_wait(0)  # the wait above counts on one store for each buffer
    return largest


@gluon.jit
def _row_amax(y: gl.tensor, rows: gl.tensor, columns: gl.tensor) -> gl.tensor:
    """Where every column exists, a float maximum takes half the instructions of `row_amax`."""
    rows_exist = gl.arange(0, HALF, gl.SliceLayout(1, y.type.layout)) < rows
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
                both = pieces[i].reshape(HALF, 2, pieces[i].shape[1] // 2)
                halves += both.permute(0, 2, 1).split()
            pieces = halves
    return pieces


@gluon.jit
def _store_masked(
    staging: gl.tensor,
    out: gl.tensor,
    top: gl.tensor,
    count: gl.tensor,
    left: gl.tensor,
    columns: gl.tensor,
) -> None:
    """Sixteen rows at a time: the rest of the tile's sums still hold most registers."""
    EACH: gl.constexpr = 128 // staging.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, EACH], [4, 8], [4, 1], [1, 0])
    across = left + gl.arange(0, staging.shape[1], gl.SliceLayout(0, LAYOUT))
    for first in gl.static_range(0, HALF, 16):
        down = first + gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))
        pointers = out + (top + down).to(gl.int64)[:, None] * columns + across[None, :]
        exist = (down < count)[:, None] & (across < columns)[None, :]
        gl.store(pointers, staging.slice(first, 16).load(LAYOUT), exist)
