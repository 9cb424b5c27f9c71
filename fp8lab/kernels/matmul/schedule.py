"""Which outputs a program computes next. Both kernels walk their tiles with these functions.

A piece of work is `(group, row, count, column)`: `count` rows from `row`, all of one group, and a
tile's columns from `column`. There is none left when `group` reaches the number of groups. Sizes
and ids are clamped here, so that no value of theirs leads outside a tensor.
"""

import triton
import triton.language as tl


@triton.jit
def first_work(shape: tl.tuple, index: tl.tensor, lanes: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """The work, and the cursor for `next_work`. `shape` is (G, M, N, K), `index` the sizes or
    ids, and `lanes` counts a tile's rows."""
    tile = tl.program_id(0)
    return next_work((tile, tile * 0, tile * 0, tile * 0), shape, index, lanes, PLAN)


@triton.jit
def next_work(
    cursor: tl.tuple, shape: tl.tuple, index: tl.tensor, lanes: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    if PLAN.form == "dense":
        tile = cursor[0]
        row, column = tile_place(tile, shape[1], shape[2], PLAN)
        done = (tile >= _tile_count(shape[1], shape[2], PLAN)).to(tl.int32)
        work = (done, row, tl.minimum(shape[1] - row, PLAN.tiles.rows), column)
        cursor = (tile + tl.num_programs(0), cursor[1], cursor[2], cursor[3])
    elif PLAN.form == "group_ids":
        work, cursor = _next_run(cursor, shape, index, lanes, PLAN)
    else:
        work, cursor = _next_of_sizes(cursor, shape, index, PLAN)
    return work, cursor


@triton.jit
def first_row(group: tl.tensor, shape: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    """Where the group's `row` 0 lies in a and the output, with their leading axes merged."""
    return group * (shape[1] if PLAN.form == "valid_rows" else 0)


@triton.jit
def _tile_count(rows: tl.tensor, columns: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return tl.cdiv(rows, PLAN.tiles.rows) * tl.cdiv(columns, PLAN.tiles.columns)


@triton.jit
def tile_place(
    tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """The first row and column of a matrix's tile."""
    in_band = PLAN.tiles.band * tl.cdiv(columns, PLAN.tiles.columns)
    top = tile // in_band * PLAN.tiles.band
    height = tl.maximum(tl.minimum(tl.cdiv(rows, PLAN.tiles.rows) - top, PLAN.tiles.band), 1)
    within = tile % in_band
    return (top + within % height) * PLAN.tiles.rows, within // height * PLAN.tiles.columns


@triton.jit
def _size(sizes: tl.tensor, group: tl.tensor, start: tl.tensor, shape: tl.tuple) -> tl.tensor:
    size = tl.load(sizes + group, group < shape[0], 0)
    return tl.minimum(tl.maximum(size, 0), shape[1] - start).to(tl.int32)


@triton.jit
def _next_of_sizes(
    cursor: tl.tuple, shape: tl.tuple, sizes: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """Tiles are numbered through the groups: `before` tiles and `start` rows precede `group`."""
    tile, group, before, start = cursor
    size = _size(sizes, group, start, shape)
    while (group < shape[0]) & (tile >= before + _tile_count(size, shape[2], PLAN)):
        before += _tile_count(size, shape[2], PLAN)
        if PLAN.form == "group_sizes":
            start += size
        group += 1
        size = _size(sizes, group, start, shape)
    row, column = tile_place(tile - before, size, shape[2], PLAN)
    work = (group, start + row, tl.minimum(size - row, PLAN.tiles.rows), column)
    return work, (tile + tl.num_programs(0), group, before, start)


@triton.jit
def _next_run(
    cursor: tl.tuple, shape: tl.tuple, ids: tl.tensor, lanes: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """Tiles are those of a dense matrix, and each run of equal ids in one is a piece of work."""
    ROWS: tl.constexpr = PLAN.tiles.rows
    tile, end = cursor[0], cursor[1]
    group, row, count, column = tile * 0 + shape[0], tile * 0, tile * 0, tile * 0
    while (count == 0) & (tile < _tile_count(shape[1], shape[2], PLAN)):
        top, column = tile_place(tile, shape[1], shape[2], PLAN)
        found = tl.load(ids + top + lanes, top + lanes < shape[1], -1)
        found = tl.where((found >= 0) & (found < shape[0]), found, shape[0]).to(tl.int32)
        begin = tl.min(tl.where((lanes >= end) & (found < shape[0]), lanes, ROWS), 0)
        group = tl.min(tl.where(lanes == begin, found, shape[0]), 0)
        end = tl.min(tl.where((lanes > begin) & (found != group), lanes, ROWS), 0)
        row, count = top + begin, end - begin
        if end == ROWS:
            tile += tl.num_programs(0)
            end = tile * 0
    return (group, row, count, column), (tile, end, cursor[2], cursor[3])
