"""A warpgroup's 64 rows in registers: their layouts, products, masks and stores."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...hopper.ring import ROWS, Ring
from ..jobs import Job, job_pointers, tile_bounds
from ..padding import Strided, operand_order

_LEAST_FACTOR = gl.constexpr(2.0**-100)
_NEVER = gl.constexpr("""{
.reg .pred negative;
setp.lt.s32 negative, $1, 0;
AGAIN: @!negative bra.uni ONWARD;
nanosleep.u32 0;
bra.uni AGAIN;
ONWARD:
}""")
_CAST_FOUR = gl.constexpr("""{
.reg .b16 low, high;
cvt.rn.satfinite.e4m3x2.f32 low, $5, $4;
cvt.rn.satfinite.e4m3x2.f32 high, $7, $6;
mov.b32 $0, {low, high};
}""")


class TileRange(NamedTuple):
    """A warpgroup reads the tiles from `first` to `stop`, and masks all but `whole` to `ragged`.
    It skips those before and after them, which are loaded for the job's other warpgroups."""

    first: gl.tensor
    whole: gl.tensor
    ragged: gl.tensor
    stop: gl.tensor
    skip_before: gl.tensor
    skip_after: gl.tensor


class Share(NamedTuple):
    """A warpgroup's 64 rows of a job."""

    own: gl.tuple  # their operands, in shared memory
    steps: Ring
    count: gl.tensor  # of the steps that the warpgroup has passed before this job
    job: Job
    tiles: TileRange


@gluon.jit
def tile_range(whole_job: Job, job: Job, CONFIG: gl.constexpr) -> TileRange:
    loaded = tile_bounds(whole_job, job.columns, CONFIG.rows, CONFIG.columns)
    first, whole, ragged, stop = tile_bounds(job, job.columns, ROWS, CONFIG.columns)
    count = gl.where(job.row < job.length, gl.maximum(stop - first, 0), 0)
    before = gl.where(count > 0, first - loaded[0], 0)
    after = loaded[3] - loaded[0] - before - count
    return TileRange(first, whole, ragged, first + count, before, after)


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.constexpr_function
def row_layout(columns: int) -> gl.SliceLayout:
    return gl.SliceLayout(1, mma_layout(columns))


@gluon.constexpr_function
def wide_layout(columns: int) -> gl.DistributedLinearLayout:
    """A thread keeps its rows of `mma_layout`, but holds runs of 8 columns, for wide accesses."""
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], *([0, n] for n in (32, 64) if n < columns)]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, mma_layout(COLUMNS))


@gluon.jit
def start_dot(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """`a @ b.T`, from zero. `warpgroup_mma_wait` gives the result."""
    unused = zeros(b.shape[0])
    return hopper.warpgroup_mma(a, b.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def as_operand(x: gl.tensor, COLUMNS: gl.constexpr, NOW: gl.constexpr = False) -> gl.tensor:
    """Cast to e4m3, for a `start_sum` that has `COLUMNS`. Every value stays in its thread. `NOW`
    keeps the compiler from putting the cast off, and holding the floats until then.

    Of each four int32, the first holds all four codes. Triton would carry FP8 round a loop as
    single bytes, and spend more on packing them than on the cast."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, mma_layout(COLUMNS), 4)
    ordered = gl.convert_layout(operand_order(x), LAYOUT, assert_trivial=True)
    return gl.inline_asm_elementwise(
        _CAST_FOUR, "=r,=r,=r,=r,f,f,f,f", [ordered], gl.int32, is_pure=not NOW, pack=4
    )


@gluon.jit
def start_sum(words: gl.tensor, b: gl.tensor, started: gl.tensor = None) -> gl.tensor:
    """`start_dot`, with what `as_operand` gave. It may add to a sum that has been `started`."""
    codes = gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r,r,r", [words], gl.int8, is_pure=False, pack=4
    ).to(gl.float8e4nv, bitcast=True)
    if started is None:
        going = start_dot(codes, b)
    else:
        going = hopper.warpgroup_mma(codes, b.permute((1, 0)), started, is_async=True)
    return going


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """One value for each row, spread over the columns of `like`."""
    return gl.broadcast(gl.convert_layout(x, gl.SliceLayout(1, like.type.layout))[:, None], like)[0]


@gluon.jit
def promoted(total: gl.tensor, started: gl.tensor, descale: gl.tensor) -> gl.tensor:
    """Wait for a product, and add it in float32. LLVM would move a plain FMA past the next one."""
    part = hopper.warpgroup_mma_wait(0, deps=[started])
    terms = [part, gl.broadcast(descale, part)[0], total]
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", terms, gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def size_and_sign(factor: gl.tensor) -> gl.tuple:
    """The size of the logits' factor, and whether it is negative, as a user's descale may be.
    A size of 0 would turn a masked score into NaN."""
    return gl.where(gl.abs(factor) < _LEAST_FACTOR, _LEAST_FACTOR, gl.abs(factor)), factor < 0


@gluon.jit
def fence(count: gl.tensor) -> None:
    """A branch that is never taken. Without it ptxas starts the next product before the last is
    added, for which it has too few registers."""
    gl.inline_asm_elementwise(_NEVER, "=r,r", [count], gl.int32, is_pure=False, pack=1)


@gluon.jit
def row_max(x: gl.tensor) -> gl.tensor:
    """Of 128 columns. In two rounds, so that few of the comparisons wait for one another."""
    return gl.convert_layout(gl.max(gl.max(x.reshape(ROWS, 8, 16), 1), 1), row_layout(128))


@gluon.jit
def masked(
    s: gl.tensor, job: Job, tiles: TileRange, tile: gl.tensor, start: gl.tensor, negate: gl.tensor
) -> gl.tensor:
    """The scores of a tile from column `start` on, with -inf where a row does not see a column.
    Most tiles take one branch past all of this."""
    if (tile < tiles.whole) | (tile >= tiles.ragged) | negate:
        rows = job.row + gl.arange(0, ROWS, gl.SliceLayout(1, s.type.layout))[:, None]
        columns = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
        # Bits 1 and 2 of a column come from the thread. The rest is fixed, and takes no register.
        fixed, origin = columns & ~6, start + (columns & 6)
        if negate:
            s = -s
        if tile < tiles.whole:
            s = gl.where(fixed >= rows + job.low - origin, s, float("-inf"))
        if start + s.shape[1] > gl.minimum(job.row + job.high + 1, job.columns):
            last = gl.minimum(rows + job.high, job.columns - 1)
            s = gl.where(fixed <= last - origin, s, float("-inf"))
    return s


@gluon.jit
def wide_pointers(x: Strided, job: Job, WIDTH: gl.constexpr) -> gl.tuple:
    """Channels must be contiguous. Saying so again keeps the accesses wide, as the compiler forgets
    a constant that is handed to another warpgroup."""
    x = Strided(x.base, (x.strides[0], x.strides[1], x.strides[2], 1), x.dim)
    lanes = gl.arange(0, ROWS, gl.SliceLayout(1, wide_layout(WIDTH)))
    return job_pointers(x, job, lanes, gl.arange(0, WIDTH, gl.SliceLayout(0, wide_layout(WIDTH))))


@gluon.jit
def store(x: gl.tensor, target: Strided, job: Job) -> None:
    values = gl.convert_layout(x.to(target.base.dtype.element_ty), wide_layout(x.shape[1]))
    pointers, inside = wide_pointers(target, job, x.shape[1])
    gl.store(pointers, values, inside)
