"""The gradient of the bias: dS before the softcap's derivative, and before any cast.

A program owns a tile of the result, and sums over the axes along which the bias is broadcast. So
it needs no atomics and no room for all of dS, and computes S and dP once more.
"""

import triton
import triton.language as tl

from ..jobs import Sizes, job_at, tile_bounds
from ..scores import capped_and_biased, distances, kept, logit_scale, with_bias, with_mask
from ..stats import DP_SCALE, DS_DESCALE, TILE_STATS


@triton.jit
def dbias_tile(
    own: tl.tuple,
    streamed: tl.tuple,
    sizes: Sizes,
    arguments: tl.tuple,
    _: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """A BODY of `entry`."""
    do_tiles, q_tiles = own
    k_tiles, v_tiles = streamed
    scores, descales, given = arguments
    ROWS: tl.constexpr = CONFIG.rows
    KEYS: tl.constexpr = CONFIG.columns
    heads, queries, keys = given.sizes
    sequences = _range(tl.program_id(0) // heads, 0, sizes.sequences, CONFIG.summed[0])
    of_heads = _range(tl.program_id(0) % heads, 0, sizes.heads, CONFIG.summed[1])
    lanes = tl.arange(0, ROWS)
    acc = tl.zeros([ROWS, KEYS], tl.float32)
    for sequence in range(sequences[0], sequences[1]):
        row_tiles = tl.cdiv(job_at(sizes, sequence, sequence, 0).length, ROWS)
        of_rows = _range(tl.program_id(1), 0, row_tiles, CONFIG.summed[2])
        for head in range(of_heads[0], of_heads[1]):
            for row in range(of_rows[0] * ROWS, of_rows[1] * ROWS, ROWS):
                job = job_at(sizes, head, sequence, row)
                bounds = tile_bounds(job, job.columns, ROWS, KEYS)
                of_keys = _range(tl.program_id(2), bounds[0], bounds[3], CONFIG.summed[3])
                q_row = head * sizes.rows.padded + job.padded_row
                stats = given.query_stats + 2 * tl.cast(head, tl.int64) * sizes.rows.padded
                stats += job.padded_row + lanes[:, None]
                scales = given.tile_stats + q_row // CONFIG.scheme.dq_tile[0] * TILE_STATS
                to_logit = logit_scale(scores, descales, job.slot, sizes.group)
                for key in range(of_keys[0] * KEYS, of_keys[1] * KEYS, KEYS):
                    k_row = head // sizes.group * sizes.columns.padded + job.padded_column + key
                    s = tl.dot(q_tiles.load([q_row, 0]), k_tiles.load([k_row, 0]).T)
                    dp = tl.dot(do_tiles.load([q_row, 0]), v_tiles.load([k_row, 0]).T)
                    distance = distances(job, key, CONFIG)
                    s, factor, _cap = capped_and_biased(s, to_logit, scores, job.slot, distance)
                    s, factor = with_bias(s, factor, scores.bias, job, (head, key), CONFIG)
                    s, factor = with_mask(s, factor, scores.mask, job, (head, key, 1), CONFIG)
                    if scores.seed is not None:
                        dp = tl.where(kept(scores, (sequence, head, row, key), ROWS, KEYS), dp, 0.0)
                    ds = tl.fma(dp, tl.load(scales + DP_SCALE), tl.load(stats + sizes.rows.padded))
                    ds *= tl.exp2(tl.fma(s, factor, tl.load(stats)))
                    acc = tl.fma(ds, tl.load(scales + DS_DESCALE), acc)

    rows, columns = tl.program_id(1) * ROWS + lanes, tl.program_id(2) * KEYS + tl.arange(0, KEYS)
    if CONFIG.summed[2]:
        acc, rows = tl.sum(acc, 0, keep_dims=True), tl.arange(0, 1)
    if CONFIG.summed[3]:
        acc, columns = tl.sum(acc, 1, keep_dims=True), tl.arange(0, 1)
    lines = (tl.program_id(0).to(tl.int64) * queries + rows) * keys
    inside = (rows < queries)[:, None] & (columns < keys)[None, :]
    tl.store(given.dbias + lines[:, None] + columns[None, :], acc, inside)


@triton.jit
def _range(own: tl.tensor, first: tl.tensor, stop: tl.tensor, SUMMED: tl.constexpr) -> tl.tuple:
    """All of a range, or what it has of the program's `own` index."""
    if not SUMMED:
        first, stop = tl.maximum(own, first), tl.minimum(own + 1, stop)
    return first, stop
