"""A warpgroup's 64 rows in registers: their layouts, products and stores."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...hopper.ring import ROWS, Ring
from ..jobs import Job, tile_bounds
from ..masks import listed_tile, steps_of_strip
from ..padding import Strided, operand_order
from ..results import store_result
from ..rounding import rounded

_CAST_FOUR = """{
.reg .b16 low, high;
cvt.rn.satfinite.FORMATx2.f32 low, $5, $4;
cvt.rn.satfinite.FORMATx2.f32 high, $7, $6;
mov.b32 $0, {low, high};
}"""
_TO_E4M3, _TO_E5M2 = (gl.constexpr(_CAST_FOUR.replace("FORMAT", x)) for x in ("e4m3", "e5m2"))


class TileRange(NamedTuple):
    """A warpgroup reads the tiles from `first` to `stop`, and masks all but `whole` to `ragged`.
    It skips those before and after them, which are loaded for the job's other warpgroups.
    With a caller's mask, `first` and `stop` count the steps of the job's list of tiles."""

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
    listed: gl.tuple  # with a caller's mask: the job's list of tiles, and the warpgroup's flag


@gluon.jit
def tile_range(whole_job: Job, job: Job, CONFIG: gl.constexpr) -> TileRange:
    loaded = tile_bounds(whole_job, job.columns, CONFIG.rows, CONFIG.columns)
    first, whole, ragged, stop = tile_bounds(job, job.columns, ROWS, CONFIG.columns)
    count = gl.where(job.row < job.length, gl.maximum(stop - first, 0), 0)
    before = gl.where(count > 0, first - loaded[0], 0)
    after = loaded[3] - loaded[0] - before - count
    return TileRange(first, whole, ragged, first + count, before, after)


@gluon.jit
def listed_range(tiles: TileRange, listed: gl.tensor, WARPGROUP: gl.constexpr) -> TileRange:
    """The loader reads the same length of the list, so every step is either read or skipped."""
    first, stop = steps_of_strip(listed, WARPGROUP)
    return TileRange(first, tiles.whole, tiles.ragged, stop, first, gl.load(listed) - stop)


@gluon.jit
def tile_at(listed: gl.tuple, step: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """The number of a step's tile, and whether the warpgroup needs the caller's mask there."""
    flag = 0
    if len(listed) > 0:
        column, flags = listed_tile(listed[0], step)
        step, flag = column // CONFIG.columns, flags & listed[1]
    return step, flag


@gluon.constexpr_function
def mma_layout(columns: int, bits: int = 8) -> gl.NVMMADistributedLayout:
    """The `bits` of the operands choose the instruction, and move no value."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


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
def start_dot(a: gl.tensor, b: gl.tensor, total: gl.tensor = None) -> gl.tensor:
    """`a @ b.T`, which the tensor core adds to `total` if there is one. `wait` gives the result."""
    LAYOUT: gl.constexpr = mma_layout(b.shape[0], b.dtype.primitive_bitwidth)
    start = gl.convert_layout(zeros(b.shape[0]) if total is None else total, LAYOUT)
    return hopper.warpgroup_mma(
        a, b.permute((1, 0)), start, use_acc=total is not None, is_async=True
    )


@gluon.jit
def wait(started: gl.tensor) -> gl.tensor:
    x = hopper.warpgroup_mma_wait(0, deps=[started])
    return gl.convert_layout(x, mma_layout(x.shape[1]))


@gluon.jit
def wait_for_both(first: gl.tensor, second: gl.tensor) -> gl.tuple:
    x, y = hopper.warpgroup_mma_wait(0, deps=[first, second])
    return gl.convert_layout(x, mma_layout(x.shape[1])), gl.convert_layout(
        y, mma_layout(y.shape[1])
    )


@gluon.jit
def as_operand(x: gl.tensor, CAST: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    """Cast a tile that is scaled already, for `start_sum`. Every value stays in its thread.

    FP8 comes as int32, of each four of which the first holds all four codes. Triton would carry
    FP8 round a loop as single bytes, and spend more on packing them than on the cast."""
    if CONFIG.scheme.block_scaled:
        WIDE: gl.constexpr = gl.DotOperandLayout(0, mma_layout(CONFIG.width, 16), 2)
        operand = gl.convert_layout(
            rounded(x, 0.0, gl.bfloat16, CAST)[0], WIDE, assert_trivial=True
        )
    else:
        LAYOUT: gl.constexpr = gl.DotOperandLayout(0, mma_layout(CONFIG.width), 4)
        CODE: gl.constexpr = _TO_E4M3 if CAST.dtype.is_fp8e4nv() else _TO_E5M2
        ordered = gl.convert_layout(operand_order(x), LAYOUT, assert_trivial=True)
        operand = gl.inline_asm_elementwise(
            CODE, "=r,=r,=r,=r,f,f,f,f", [ordered], gl.int32, is_pure=True, pack=4
        )
    return operand


@gluon.jit
def _codes(operand: gl.tensor, CAST: gl.constexpr) -> gl.tensor:
    if operand.dtype.is_int32():
        operand = gl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r,r,r,r", [operand], gl.int8, is_pure=False, pack=4
        ).to(CAST.dtype, bitcast=True)
    return operand


@gluon.jit
def start_sum(
    total: gl.tensor, operands: gl.tuple, b: gl.tuple, CAST: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """Start the products of what `as_operand` gave with the tiles `b`, for `add_to`."""
    started = start_dot(_codes(operands[0], CAST), b[0], None if CONFIG.promotes else total)
    for i in gl.static_range(1, len(b)):
        codes = _codes(operands[i], CAST)
        started = hopper.warpgroup_mma(codes, b[i].permute((1, 0)), started, is_async=True)
    return started


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """One value for each row, spread over the columns of `like`."""
    return gl.broadcast(gl.convert_layout(x, gl.SliceLayout(1, like.type.layout))[:, None], like)[0]


@gluon.jit
def add_to(
    total: gl.tensor, started: gl.tensor, descale: gl.tensor, CONFIG: gl.constexpr
) -> gl.tensor:
    """Wait for a `start_sum`. If the recipe promotes, add it times `descale` in float32, by an FMA
    that LLVM cannot move past the next one. Otherwise it has been added already."""
    part = wait(started)
    if CONFIG.promotes:
        terms = [part, gl.broadcast(descale, part)[0], total]
        part = gl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", terms, gl.float32, is_pure=False, pack=1
        )
    return part


@gluon.constexpr_function
def _reading(count: int, spacing: int, never: int) -> str:
    """PTX that never takes a branch, in which it would read some of a thread's `count` values."""
    reads = "".join(f"xor.b32 seen, seen, ${count + i};\n" for i in range(0, count, spacing))
    return f"""{{
.reg .pred taken;
.reg .b32 seen;
setp.eq.s32 taken, ${2 * count}, {never};
@!taken bra.uni ONWARD;
mov.b32 seen, 0;
{reads}AGAIN: nanosleep.u32 seen;
bra.uni AGAIN;
ONWARD:
}}"""


@gluon.constexpr_function
def _registers(count: int) -> str:
    return ",".join(["=r"] * count + ["r"] * 2 * count)


@gluon.jit
def finish_here(x: gl.tensor, step_count: gl.tensor, SITE: gl.constexpr) -> None:
    """Have `x` computed before what follows: a sum, or what `as_operand` gave. ptxas would put that
    off until the next product has started, for which it has too few registers. Each call in a
    loop needs a SITE number of its own, or ptxas would see that the second cannot branch."""
    COUNT: gl.constexpr = x.shape[0] * x.shape[1] // 128
    if x.dtype.primitive_bitwidth == 32:
        CODE: gl.constexpr = _reading(COUNT, 4 if x.dtype.is_int32() else 1, -1 - SITE)
        values = [x.to(gl.int32, bitcast=True), step_count]
        gl.inline_asm_elementwise(
            CODE, _registers(COUNT), values, gl.int32, is_pure=False, pack=COUNT
        )


@gluon.jit
def row_max(x: gl.tensor) -> gl.tensor:
    """In two rounds, so that few of the comparisons wait for one another."""
    largest = gl.max(gl.max(x.reshape(ROWS, x.shape[1] // 16, 16), 1), 1)
    return gl.convert_layout(largest, row_layout(x.shape[1]))


@gluon.jit
def thread_sums(x: gl.tensor) -> gl.tensor:
    """What each of a row's four threads holds of its sum."""
    return gl.sum(gl.sum(x.reshape(ROWS, x.shape[1] // 8, 4, 2), 1), 2)


@gluon.jit
def thread_amaxes(x: gl.tensor) -> gl.tensor:
    """The bits of each thread's amax, as (warp, lane). Hopper compares three integers in one
    instruction, and two floats whatever their signs."""
    pairs = gl.max(gl.abs(x).reshape(4, 2, 8, x.shape[1] // 8, 4, 2), 5)
    return gl.max(gl.max(pairs.to(gl.int32, bitcast=True), 3), 1).reshape(4, 32)


@gluon.jit
def amax_of(bits: gl.tensor) -> gl.tensor:
    """The largest of `thread_amaxes`, with one barrier."""
    of_warps = gl.convert_layout(gl.max(bits, 1), gl.BlockedLayout([4], [32], [4], [0]))
    return gl.max(of_warps, 0).to(gl.float32, bitcast=True)


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    """What a division would use, without its care for subnormals."""
    return gl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1
    )


@gluon.jit
def wide_indices(WIDTH: gl.constexpr) -> gl.tuple:
    """The numbers of a tile's rows and channels, in `wide_layout`."""
    LAYOUT: gl.constexpr = wide_layout(WIDTH)
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(
        0, WIDTH, gl.SliceLayout(0, LAYOUT)
    )


@gluon.jit
def store(x: gl.tensor, target: Strided, job: Job, lanes: gl.tensor = None) -> None:
    """`lanes` are the numbers of the rows, if they are not in order."""
    if target.copy is None:  # fewer bytes change threads
        x = x.to(target.base.dtype.element_ty)
    rows, channels = wide_indices(x.shape[1])
    x = gl.convert_layout(x, wide_layout(x.shape[1]))
    store_result(x, target, job, rows if lanes is None else lanes, channels)
