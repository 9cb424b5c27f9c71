"""A job is some rows of one sequence and head, and the tiles of columns that they see.

Rows are queries and columns keys, or the other way round in the dK/dV kernel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...reference.ops.attention.options import Options
from .padding import Axis, Strided, span, tile_pointers

_FAR = 2**30  # a window's side that hides nothing


class Sizes(NamedTuple):
    """A row sees from `before` columns before its own to `after` columns after it. The own column
    of row `m` is `m`, with both counted from the sequence's end if `from_end` is 1."""

    rows: Axis
    columns: Axis
    sequences: tl.tensor
    heads: tl.tensor  # of the rows
    group: tl.tensor  # query heads for each KV head
    before: tl.tensor
    after: tl.tensor
    from_end: tl.tensor
    lse_strides: tl.tuple


class Chunk(NamedTuple):
    """The heads and sequences that one launch works on. All are None if it works on all."""

    first_head: tl.tensor
    heads: tl.tensor
    first_sequence: tl.tensor
    sequences: tl.tensor


class Job(NamedTuple):
    head: tl.tensor
    sequence: tl.tensor
    slot: tl.tensor  # `sequence * heads + head`, where its descales are
    row: tl.tensor  # its first, within the sequence
    padded_row: tl.tensor  # the same, in the padded copies
    first_token: tl.tensor  # of the sequence, in the user's tensor
    length: tl.tensor  # the sequence's rows
    padded_column: tl.tensor  # the sequence's first
    columns: tl.tensor  # the sequence's columns
    diagonal: tl.tensor  # the own column of row `m` is `m + diagonal`
    low: tl.tensor  # and it sees the columns from `m + low` to `m + high`
    high: tl.tensor


def window_sides(options: Options) -> list[int]:
    """`before` and `after`, for rows that are queries."""
    return [_FAR if side < 0 else side for side in (options.left, options.right)]


@triton.jit
def job_at(sizes: Sizes, head: tl.tensor, sequence: tl.tensor, row: tl.tensor) -> Job:
    first, length, start = span(sizes.rows, sequence)
    _, columns, column = span(sizes.columns, sequence)
    diagonal = (columns - length) * sizes.from_end
    low, high = diagonal - sizes.before, diagonal + sizes.after
    place = head, sequence, sequence * sizes.heads + head, row, start + row
    return Job(*place, first, length, column, columns, diagonal, low, high)


@triton.jit
def tile_bounds(job: Job, columns: tl.tensor, ROWS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The numbers of the tiles that the job's rows see, as three ranges that follow one another.
    The middle one needs no mask."""
    low, high = job.row + job.low, job.row + job.high
    stop = tl.cdiv(tl.maximum(tl.minimum(high + ROWS, columns), 0), TILE)
    whole = tl.minimum(tl.cdiv(tl.maximum(low + ROWS - 1, 0), TILE), stop)
    ragged = tl.maximum(tl.minimum(high + 1, columns), 0) // TILE
    return tl.maximum(low, 0) // TILE, whole, tl.maximum(ragged, whole), stop


@triton.jit
def job_pointers(x: Strided, job: Job, lanes: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """To the rows `lanes` of a job in a user's tensor, and the mask of those that exist."""
    rows = job.row + lanes
    pointers = tile_pointers(x, job.sequence, job.first_token + rows, job.head, channels)
    return pointers, (rows < job.length)[:, None] & (channels < x.dim)[None, :]
