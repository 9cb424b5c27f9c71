"""dS in global memory, and the kernel that makes dQ of it.

A tile has a row for each of its 64 keys, and that row holds the codes of 64 queries in the order in
which the dK/dV kernel's threads hold them, so that each stores 16 bytes at once. dQ's matmul needs
the transpose, which shared memory can give only of 16-bit values. So it loads pairs of queries, and
splits them in registers. Tiles go by head, sequence, key and query.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...hopper.ring import ROWS, acquire, release, skip
from .. import stats
from ..arguments import StoredDqArguments, StoredDs
from ..jobs import Chunk, Job, Sizes
from ..padding import PAD, operand_order
from . import tiles as t
from .queues import step_tile

# (pair of queries, key). A warp has 8 pairs, and a thread the keys that a matmul's result gives it.
_PAIRS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 8], [0, 16], [0, 32]],
        lane_bases=[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[8, 0], [16, 0]],
        block_bases=[],
        shape=[32, 64],
    )
)


@gluon.jit
def first_row(
    chunk: Chunk, head: gl.tensor, job: Job, key: gl.tensor, ROWS_ARE_KEYS: gl.constexpr
) -> gl.tensor:
    """Of the tiles of the 64 keys from `key`. `head` is a query head, counted within the chunk."""
    keys = job.length if ROWS_ARE_KEYS else job.columns
    queries = job.columns if ROWS_ARE_KEYS else job.length
    unit = head * chunk.sequences + job.sequence - chunk.first_sequence
    return (unit * gl.cdiv(keys, PAD) * PAD + key) // ROWS * (gl.cdiv(queries, PAD) * PAD)


@gluon.jit
def store_ds(
    stored: StoredDs, row: gl.tensor, operand: gl.tensor, descale: gl.tensor, CAST: gl.constexpr
) -> None:
    """`operand` is from `as_operand`: word `4 * j + t` of a row is in the row's thread `t`."""
    words = gl.split(gl.split(operand.reshape(ROWS, 16, 2, 2))[0])[0]
    words = words.reshape(ROWS, 4, 4).permute((0, 2, 1)).reshape(ROWS, 16)
    LAYOUT: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0]],
        [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [64, 16],
    )
    words = gl.convert_layout(words, LAYOUT, assert_trivial=True)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(stored.words + row * 16 + (rows * 16 + columns), words, cache_modifier=".cs")
    if CAST.kind == "tile":
        gl.store(stored.descales + row // ROWS, descale)


@gluon.jit
def _queries(rows: gl.tensor) -> gl.tensor:
    """The query in each row of `_transposed`.

    Byte `16 t + 4 j + 2 c + b` of a stored row is query `16 j + 8 c + 2 t + b`. It is half `b` of
    pair `8 t + 2 j + c`, and so goes to row `16 t + 8 b + 2 j + c`.
    """
    return (rows >> 1 & 3) * 16 + (rows & 1) * 8 + (rows >> 4) * 2 + (rows >> 3 & 1)


@gluon.jit
def _transposed(tile: gl.tensor, CAST: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    pairs = tile.permute((1, 0)).load(_PAIRS)
    halves = gl.join(pairs.to(gl.int8), (pairs >> 8).to(gl.int8))
    codes = halves.reshape(4, 8, ROWS, 2).permute((0, 3, 1, 2)).reshape(ROWS, ROWS)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, t.mma_layout(WIDTH), 4)
    return gl.convert_layout(operand_order(codes), LAYOUT, assert_trivial=True).to(
        CAST.dtype, bitcast=True
    )


@gluon.jit
def stored_dq_job(
    share: t.Share,
    sizes: Sizes,
    given: StoredDqArguments,
    chunk: Chunk,
    WARPGROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """It reads just the tiles that the dK/dV kernel has stored, as both find them by one rule."""
    steps, count, job, tiles = share.steps, share.count, share.job, share.tiles
    CAST: gl.constexpr = CONFIG.scheme.ds_for_dq
    row = first_row(chunk, job.head - chunk.first_head, job, 0, False) + job.row
    descales, spacing = (
        given.stored.descales + row // ROWS,
        gl.cdiv(job.length, PAD) * (PAD // ROWS),
    )
    strip = (job.head * sizes.rows.padded + job.padded_row) // ROWS
    to_dq = gl.load(
        given.tile_stats + strip * stats.TILE_STATS + stats.DQ_DESCALE, job.row < job.length
    )

    acc, ahead = t.zeros(CONFIG.width), 1.0
    if CAST.kind == "tile":  # each is loaded a step before it is needed
        ahead = gl.load(descales + tiles.first * spacing, tiles.first < tiles.stop)
    count = skip(steps, count, tiles.skip_before)
    acquire(steps, count, tiles.first < tiles.stop)
    for tile in range(tiles.first, tiles.stop):
        descale = ahead
        if CAST.kind == "tile":
            ahead = gl.load(descales + (tile + 1) * spacing, tile + 1 < tiles.stop)
        codes = _transposed(step_tile(steps, count, 1 + WARPGROUP), CAST, CONFIG.width)
        part = t.start_sum(acc, (codes,), (step_tile(steps, count, 0),), CAST, CONFIG)
        release(steps, count - 1, tile > tiles.first)
        count += 1
        acquire(steps, count, tile + 1 < tiles.stop)
        acc = t.add_to(acc, part, descale, CONFIG)
    release(steps, count - 1, tiles.first < tiles.stop)
    count = skip(steps, count, tiles.skip_after)
    t.store(acc * to_dq, given.dq, job, _queries(t.wide_indices(CONFIG.width)[0]))
    return count
