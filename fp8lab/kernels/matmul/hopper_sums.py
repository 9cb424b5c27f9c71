"""How a warpgroup of the Hopper kernel sums its half of a tile, with either accumulator."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .epilogue import along, load_descales, row_descales
from .hopper_ring import HALF, acquire, next_turn, release
from .hopper_store import mma_layout, spread


@gluon.jit
def fast_sums(
    ring: gl.tuple, turn: gl.tuple, depth: gl.tensor, PLAN: gl.constexpr, WHICH: gl.constexpr
) -> gl.tuple:
    """The sum stays in the tensor core."""
    COLUMNS: gl.constexpr = PLAN.tiles.columns
    sums = gl.zeros([HALF, COLUMNS], gl.float32, mma_layout(COLUMNS))
    gl.assume(depth > 0)  # or ptxas serialises the tensor core's instructions
    for _ in range(0, depth, PLAN.depth):
        left, right = acquire(ring, turn, WHICH)
        running = hopper.warpgroup_mma(left, right.permute((1, 0)), sums, is_async=True)
        sums = hopper.warpgroup_mma_wait(0, deps=[running])
        release(ring, turn)
        turn = next_turn(turn, PLAN)
    return (sums,), turn


@gluon.jit
def promoted_sums(
    ring: gl.tuple,
    turn: gl.tuple,
    a_descales: gl.tuple,
    b_descales: gl.tuple,
    shape: gl.tuple,
    work: gl.tuple,
    PLAN: gl.constexpr,
    WHICH: gl.constexpr,
) -> gl.tuple:
    """Each step is added in float32. Block descales are loaded a batch of steps early, as they may
    come all the way from DRAM."""
    WIDTH: gl.constexpr = PLAN.tiles.width
    BATCH: gl.constexpr = PLAN.tiles.batch
    sums = (gl.zeros([HALF, WIDTH], gl.float32, mma_layout(WIDTH)),) * (PLAN.tiles.columns // WIDTH)
    gl.assume(shape[3] > 0)
    if PLAN.blockwise:
        coming = _batch_descales(a_descales, b_descales, 0, shape, work, PLAN)
        for first in range(0, shape[3], BATCH * PLAN.depth):
            descales, following = coming, first + BATCH * PLAN.depth
            coming = _batch_descales(a_descales, b_descales, following, shape, work, PLAN)
            for step in gl.static_range(BATCH):
                if step == 0 or first + step * PLAN.depth < shape[3]:
                    sums, turn = _add_step(ring, turn, sums, descales[step], PLAN, WHICH)
    else:
        for _ in range(0, shape[3], PLAN.depth):
            sums, turn = _add_step(ring, turn, sums, None, PLAN, WHICH)
    return sums, turn


@gluon.jit
def _add_step(
    ring: gl.tuple,
    turn: gl.tuple,
    sums: gl.tuple,
    descales: gl.tuple,
    PLAN: gl.constexpr,
    WHICH: gl.constexpr,
) -> gl.tuple:
    """The step's own sum needs registers too, so a wide tile is multiplied in parts."""
    WIDTH: gl.constexpr = PLAN.tiles.width
    MMA: gl.constexpr = mma_layout(WIDTH)
    added: gl.tuple = ()
    for part in gl.static_range(len(sums)):
        # After the first part this returns at once. It is a branch, so ptxas cannot start a part
        # before the last is added, for which it has too few registers.
        left, right = acquire(ring, turn, WHICH)
        right = right.slice(part * WIDTH, WIDTH).permute((1, 0))
        unused = gl.zeros([HALF, WIDTH], gl.float32, MMA)
        step = hopper.warpgroup_mma(left, right, unused, use_acc=False, is_async=True)
        if PLAN.blockwise:
            b_descale = along(spread(descales[1 + part], MMA), 1)
        step = hopper.warpgroup_mma_wait(0, deps=[step])
        if part == len(sums) - 1:
            release(ring, turn)
        if PLAN.blockwise:
            factor = gl.broadcast(descales[0] * b_descale, step)[0]
            added += (_ordered_fma(step, factor, sums[part]),)
        else:
            added += (sums[part] + step,)
    return added, next_turn(turn, PLAN)


@gluon.jit
def _ordered_fma(x: gl.tensor, y: gl.tensor, z: gl.tensor) -> gl.tensor:
    """LLVM would move a plain one past the next part's products, and spill registers."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [x, y, z], gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def _batch_descales(
    a_descales: gl.tuple,
    b_descales: gl.tuple,
    first: gl.tensor,
    shape: gl.tuple,
    work: gl.tuple,
    PLAN: gl.constexpr,
) -> gl.tuple:
    """For each step a's, and then b's for each part: a scalar, or one column to a thread."""
    WIDTH: gl.constexpr = PLAN.tiles.width
    SHARED: gl.constexpr = PLAN.b_high % WIDTH == 0
    down = gl.arange(0, HALF, gl.SliceLayout(1, mma_layout(WIDTH)))
    across = gl.arange(0, WIDTH, gl.BlockedLayout([1], [32], [4], [0]))
    a_at = row_descales(a_descales, work[0], work[1], down, shape[1], PLAN.a_high, False)
    BATCH: gl.constexpr = PLAN.tiles.batch
    batch: gl.tuple = ()
    for step in gl.static_range(BATCH):
        # K is padded to 16, and blocks are multiples of 32, so its last value has a descale.
        at = gl.minimum(first + step * PLAN.depth, shape[3] - 1)
        found: gl.tuple = (along(load_descales(a_at, a_descales, at, PLAN.a_deep), 0),)
        for part in gl.static_range(PLAN.tiles.columns // WIDTH):
            left = work[3] + part * WIDTH
            b_at = row_descales(b_descales, work[0], left, across, shape[2], PLAN.b_high, SHARED)
            found += (load_descales(b_at, b_descales, at, PLAN.b_deep),)
        batch += (found,)
    return batch
