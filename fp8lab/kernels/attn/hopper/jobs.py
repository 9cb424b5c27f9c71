"""A job is 64 rows for each warpgroup, of one sequence and head. Its rows are queries and its
columns keys, or the other way round in the dK/dV kernel. Its columns come in tiles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..padding import span
from ..scores import tile_bounds
from .ring import ROWS


class Axis(NamedTuple):
    """The rows or the columns, as `Tokens` has them."""

    cu_seqlens: gl.tensor
    size: gl.tensor
    padded: gl.tensor


class Sizes(NamedTuple):
    """`heads` are those of the rows. Row `m` sees from `before` columns before its own to `after`
    columns after it. Its own is column `m`, counted from the sequence's end if `from_end`.
    The `spacings` of the inputs' descales are 0 where one serves the whole tensor."""

    rows: Axis
    columns: Axis
    sequences: gl.tensor
    heads: gl.tensor
    group: gl.tensor
    before: gl.tensor
    after: gl.tensor
    from_end: gl.tensor
    lse_strides: gl.tuple
    spacings: gl.tuple


class Share(NamedTuple):
    """A warpgroup's rows of a job. They start at `row` of a sequence that has `length` rows from
    token `first`, and at `padded` in the copies. The sequence's `columns` start at padded row
    `start`. `low` and `high` are as `band` gives them, and `bounds` as `tile_bounds` does. The job
    has `before` tiles before those bounds, and `after` tiles after them."""

    head: gl.tensor
    sequence: gl.tensor
    row: gl.tensor
    padded: gl.tensor
    first: gl.tensor
    length: gl.tensor
    start: gl.tensor
    columns: gl.tensor
    low: gl.tensor
    high: gl.tensor
    bounds: gl.tuple
    before: gl.tensor
    after: gl.tensor


@gluon.jit
def descale_of(descales: gl.tuple, sizes: Sizes, WHICH: gl.constexpr, slot: gl.tensor) -> gl.tensor:
    """That of q, k, v or dout. One that is read in place is the user's, and may be 0 or less."""
    return gl.load(descales[WHICH] + slot * sizes.spacings[WHICH])


@gluon.jit
def band_of(sizes: Sizes, length: gl.tensor, columns: gl.tensor) -> gl.tuple:
    diagonal = (columns - length) * sizes.from_end
    return diagonal - sizes.before, diagonal + sizes.after


@gluon.jit
def share_of(sizes: Sizes, ticket: gl.tuple, SIDE: gl.constexpr, TUNE: gl.constexpr) -> Share:
    head, top, sequence = ticket
    first, length, own_start = span(sizes.rows.cu_seqlens, sizes.rows.size, sequence)
    _, columns, start = span(sizes.columns.cu_seqlens, sizes.columns.size, sequence)
    low, high = band_of(sizes, length, columns)
    row = top + SIDE * ROWS
    whole = tile_bounds(top, columns, low, high, TUNE.groups * ROWS, TUNE.columns)
    own = tile_bounds(row, columns, low, high, ROWS, TUNE.columns)
    count = gl.where(row < length, gl.maximum(own[3] - own[0], 0), 0)
    before = gl.where(count > 0, own[0] - whole[0], 0)
    after = whole[3] - whole[0] - before - count
    return Share(
        head, sequence, row, own_start + row, gl.to_tensor(first), length, start, columns,
        low, high, (own[0], own[1], own[2], own[0] + count), before, after,
    )  # fmt: skip
