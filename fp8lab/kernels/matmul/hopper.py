"""The matmul kernel for Hopper, in Gluon.

One warp loads tiles of a and b into a ring of stages. Two warpgroups each multiply 64 of a tile's
rows, and neither waits for the other: while one adds its partial sum in float32, the tensor cores
work for the other. Plain Triton keeps all warps in step, and so loses a third when it promotes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .epilogue import along, load_descales, row_descales
from .hopper_store import HALF, barrier, load_factors, mma_layout, spread, store_tile
from .schedule import first_row, first_work, next_work

_tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)  # renamed after 3.6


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
    STAGES: gl.constexpr = PLAN.tiles.stages
    shape = (groups, rows, columns, depth)
    a_ring = gl.allocate_shared_memory(a.dtype, [2 * STAGES, HALF, PLAN.depth], a.layout)
    b_ring = gl.allocate_shared_memory(b.dtype, [STAGES, PLAN.tiles.columns, PLAN.depth], b.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(loaded.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    BUFFERS: gl.constexpr = min(PLAN.tiles.store_buffers, PLAN.tiles.columns // STAGED)
    DTYPE: gl.constexpr = out.dtype.element_ty
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([HALF, STAGED], DTYPE)
    upper = gl.allocate_shared_memory(DTYPE, [BUFFERS, HALF, STAGED], LAYOUT)
    lower = gl.allocate_shared_memory(DTYPE, [BUFFERS, HALF, STAGED], LAYOUT)
    hopper.fence_async_shared()

    ring = (a_ring, b_ring, loaded, free)
    gl.warp_specialize(
        [
            (_multiply, (ring, upper, out, out_tiles, a_descales, b_descales, index, bias,
                         out_scale, amax, shape, PLAN, 0)),
            (_multiply, (ring, lower, out, out_tiles, a_descales, b_descales, index, bias,
                         out_scale, amax, shape, PLAN, 1)),
            (_load, (ring, a, b, index, shape, PLAN)),
        ],
        [4, 1],
        [240, 24],
    )  # fmt: skip


@gluon.jit
def _lanes(PLAN: gl.constexpr) -> gl.tensor:
    """A tile's rows, whole in each warp, so that the schedule needs no shared memory."""
    return gl.arange(0, PLAN.tiles.rows, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))


@gluon.jit
def _advanced(stage: gl.tensor, phase: gl.tensor, PLAN: gl.constexpr) -> gl.tuple:
    wraps = stage == PLAN.tiles.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _previous(stage: gl.tensor, PLAN: gl.constexpr) -> gl.tensor:
    """Not kept in a variable: Triton 3.6 does not carry `before = stage` round a loop if the two
    start out as one value."""
    return gl.where(stage == 0, PLAN.tiles.stages, stage) - 1


@gluon.jit
def _release(free: gl.tensor, pred: gl.tensor = True) -> None:
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(free, pred=pred)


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
    a_ring, b_ring, loaded, free = ring
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    work, cursor = first_work(shape, index, _lanes(PLAN), PLAN)
    while work[0] < shape[0]:
        group, row, count, column = work
        row += first_row(group, shape, PLAN)
        column += group * shape[2]
        both = count > HALF
        for at in range(0, shape[3], PLAN.depth):
            mbarrier.wait(free.index(stage), phase ^ 1)
            done = loaded.index(stage)
            mbarrier.expect(done, (PLAN.tiles.columns + 2 * HALF) * PLAN.depth, both)
            mbarrier.expect(done, (PLAN.tiles.columns + HALF) * PLAN.depth, count <= HALF)
            _tma_load(b, [column, at], done, b_ring.index(stage))
            _tma_load(a, [row, at], done, a_ring.index(2 * stage))
            _tma_load(a, [row + HALF, at], done, a_ring.index(2 * stage + 1), both)
            stage, phase = _advanced(stage, phase, PLAN)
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
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    largest = gl.zeros([HALF], gl.int32, gl.SliceLayout(1, mma_layout(staging.shape[2])))
    work, cursor = first_work(shape, index, _lanes(PLAN), PLAN)
    while work[0] < shape[0]:
        half = (work[0], work[1] + WHICH * HALF, work[2] - WHICH * HALF, work[3])
        if WHICH == 0 or half[2] > 0:
            factors = load_factors(
                a_descales, b_descales, bias, out_scale, shape, half, PLAN, staging.shape[2]
            )
            if PLAN.promoted:
                parts, stage, phase = _promoted_sums(
                    ring, stage, phase, a_descales, b_descales, shape, half, PLAN, WHICH
                )
            else:
                parts, stage, phase = _fast_sums(ring, stage, phase, shape, PLAN, WHICH)
            largest = store_tile(
                parts, factors, largest, staging, out, out_tiles, out_scale, amax, shape, half, PLAN
            )
        else:
            for _ in range(0, shape[3], PLAN.depth):
                mbarrier.wait(ring[2].index(stage), phase)
                _release(ring[3].index(stage))
                stage, phase = _advanced(stage, phase, PLAN)
        work, cursor = next_work(cursor, shape, index, _lanes(PLAN), PLAN)
    if amax is not None:
        gl.atomic_max(amax, gl.max(largest, 0), sem="relaxed")
    tma.store_wait(0)


@gluon.jit
def _fast_sums(
    ring: gl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    shape: gl.tuple,
    PLAN: gl.constexpr,
    WHICH: gl.constexpr,
) -> gl.tuple:
    """The sum stays in the tensor core. A stage is freed once the next step is under way."""
    a_ring, b_ring, loaded, free = ring
    COLUMNS: gl.constexpr = PLAN.tiles.columns
    zeros = gl.zeros([HALF, COLUMNS], gl.float32, mma_layout(COLUMNS))
    sums = hopper.warpgroup_mma_init(zeros)
    gl.assume(shape[3] > 0)
    for at in range(0, shape[3], PLAN.depth):
        mbarrier.wait(loaded.index(stage), phase)
        left, right = a_ring.index(2 * stage + WHICH), b_ring.index(stage).permute((1, 0))
        sums = hopper.warpgroup_mma(left, right, sums, is_async=True)
        sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[sums]))
        _release(free.index(_previous(stage, PLAN)), at > 0)
        stage, phase = _advanced(stage, phase, PLAN)
    total = hopper.warpgroup_mma_wait(0, deps=[sums])
    _release(free.index(_previous(stage, PLAN)))
    return (total,), stage, phase


@gluon.jit
def _promoted_sums(
    ring: gl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    a_descales: gl.tuple,
    b_descales: gl.tuple,
    shape: gl.tuple,
    work: gl.tuple,
    PLAN: gl.constexpr,
    WHICH: gl.constexpr,
) -> gl.tuple:
    """A step's partial sum needs registers too, so a wide tile is multiplied in parts."""
    WIDTH: gl.constexpr = PLAN.tiles.width
    PARTS: gl.constexpr = PLAN.tiles.columns // WIDTH
    MMA: gl.constexpr = mma_layout(WIDTH)
    a_ring, b_ring, loaded, free = ring
    zeros = gl.zeros([HALF, WIDTH], gl.float32, MMA)
    sums = (zeros,) * PARTS
    if PLAN.blockwise:
        ahead = _step_descales(a_descales, b_descales, 0, shape, work, PLAN)
    gl.assume(shape[3] > 0)
    for at in range(0, shape[3], PLAN.depth):
        if PLAN.blockwise:  # loaded a step early, as they may come all the way from DRAM
            descales = ahead
            following = gl.where(at + PLAN.depth < shape[3], at + PLAN.depth, at)
            ahead = _step_descales(a_descales, b_descales, following, shape, work, PLAN)
        mbarrier.wait(loaded.index(stage), phase)
        left = a_ring.index(2 * stage + WHICH)
        if PLAN.tiles.a_in_registers:
            left = left.load(gl.DotOperandLayout(0, MMA, 4))
        added = ()
        for part in gl.static_range(PARTS):
            right = b_ring.index(stage).slice(part * WIDTH, WIDTH).permute((1, 0))
            if part > 0 and PLAN.tiles.fenced:
                # This returns at once. It is a branch, so ptxas cannot start this part before the
                # last is added, for which it has too few registers.
                mbarrier.wait(loaded.index(stage), phase)
            step = hopper.warpgroup_mma(left, right, zeros, use_acc=False, is_async=True)
            if PLAN.blockwise:
                b_descale = along(spread(descales[1 + part], MMA), 1)
            step = hopper.warpgroup_mma_wait(0, deps=[step])
            if part == PARTS - 1:
                _release(free.index(stage))
            if PLAN.blockwise:
                factor = gl.broadcast(descales[0] * b_descale, step)[0]
                added += (_ordered_fma(step, factor, sums[part]),)
            else:
                added += (sums[part] + step,)
        sums = added
        stage, phase = _advanced(stage, phase, PLAN)
    return sums, stage, phase


@gluon.jit
def _ordered_fma(x: gl.tensor, y: gl.tensor, z: gl.tensor) -> gl.tensor:
    """LLVM would move a plain one past the next part's products, and spill registers."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [x, y, z], gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def _step_descales(
    a_descales: gl.tuple,
    b_descales: gl.tuple,
    at: gl.tensor,
    shape: gl.tuple,
    work: gl.tuple,
    PLAN: gl.constexpr,
) -> gl.tuple:
    """a's, and then b's for each part: a scalar, or one column to a thread."""
    WIDTH: gl.constexpr = PLAN.tiles.width
    SHARED: gl.constexpr = PLAN.b_high % WIDTH == 0
    down = gl.arange(0, HALF, gl.SliceLayout(1, mma_layout(WIDTH)))
    across = gl.arange(0, WIDTH, gl.BlockedLayout([1], [32], [4], [0]))
    a_at = row_descales(a_descales, work[0], work[1], down, shape[1], PLAN.a_high, False)
    found = (along(load_descales(a_at, a_descales, at, PLAN.a_deep), 0),)
    for part in gl.static_range(PLAN.tiles.columns // WIDTH):
        left = work[3] + part * WIDTH
        b_at = row_descales(b_descales, work[0], left, across, shape[2], PLAN.b_high, SHARED)
        found += (load_descales(b_at, b_descales, at, PLAN.b_deep),)
    return found
