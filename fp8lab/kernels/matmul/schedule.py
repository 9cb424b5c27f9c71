"""Which outputs a program computes next. Both kernels walk their tiles with these functions.

Sizes and ids are clamped here, so that no value of theirs leads outside a tensor.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .plan import Plan, Problem


class Job(NamedTuple):
    """`height` rows from `row`, all of one group, and a tile's columns from `column`. No job is
    left when `group` reaches the number of groups."""

    group: tl.tensor
    row: tl.tensor
    height: tl.tensor
    column: tl.tensor


@triton.constexpr_function
def lane_count(plan: Plan) -> int:
    """How many ids or sizes are read at a time."""
    return plan.tiles.rows if plan.form == "group_ids" else 32


@triton.jit
def first_job(problem: Problem, lanes: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """The job, and the cursor for `next_job`. `lanes` counts to `lane_count`."""
    tile = tl.program_id(0)
    return next_job((tile, tile * 0, tile * 0, tile * 0), problem, lanes, PLAN)


@triton.jit
def next_job(cursor: tl.tuple, problem: Problem, lanes: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    if PLAN.form == "dense":
        tile = cursor[0]
        row, column = tile_place(tile, problem.rows, problem.columns, PLAN)
        done = (tile >= _tile_count(problem.rows, problem.columns, PLAN)).to(tl.int32)
        job = Job(done, row, tl.minimum(problem.rows - row, PLAN.tiles.rows), column)
        cursor = (tile + tl.num_programs(0), cursor[1], cursor[2], cursor[3])
    elif PLAN.form == "group_ids":
        job, cursor = _next_by_ids(cursor, problem, lanes, PLAN)
    else:
        job, cursor = _next_by_sizes(cursor, problem, lanes, PLAN)
    return job, cursor


@triton.jit
def first_row(job: Job, problem: Problem, PLAN: tl.constexpr) -> tl.tensor:
    """Where the group's `row` 0 lies in a and the output, with their leading axes merged."""
    return job.group * (problem.rows if PLAN.form == "valid_rows" else 0)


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
def _group_size(problem: Problem, group: tl.tensor, start: tl.tensor) -> tl.tensor:
    size = tl.load(problem.grouping + group, group < problem.groups, 0)
    return tl.minimum(tl.maximum(size, 0), problem.rows - start).to(tl.int32)


@triton.jit
def _next_by_sizes(
    cursor: tl.tuple, problem: Problem, lanes: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """Tiles are numbered through the groups: `before` tiles and `start` rows precede `group`.
    Many groups are skipped at a time, as a program may have one tile in a hundred experts."""
    tile, group, before, start = cursor
    size = _group_size(problem, group, start)
    while (group < problem.groups) & (tile >= before + _tile_count(size, problem.columns, PLAN)):
        sizes = _group_size(problem, group + lanes, start)
        if PLAN.form == "group_sizes":
            room = problem.rows - start - (tl.cumsum(sizes.to(tl.int64), 0) - sizes)
            sizes = tl.minimum(sizes, tl.maximum(room, 0).to(tl.int32))
        counts = _tile_count(sizes, problem.columns, PLAN)
        skipped = (tl.cumsum(counts, 0) <= tile - before).to(tl.int32)
        before += tl.sum(skipped * counts, 0)
        if PLAN.form == "group_sizes":
            start += tl.sum(skipped * sizes, 0)
        group = tl.minimum(group + tl.sum(skipped, 0), problem.groups)
        size = _group_size(problem, group, start)
    row, column = tile_place(tile - before, size, problem.columns, PLAN)
    job = Job(group, start + row, tl.minimum(size - row, PLAN.tiles.rows), column)
    return job, (tile + tl.num_programs(0), group, before, start)


@triton.jit
def _next_by_ids(
    cursor: tl.tuple, problem: Problem, lanes: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """Tiles are those of a dense matrix, and each run of equal ids in one is a job."""
    ROWS: tl.constexpr = PLAN.tiles.rows
    tile, end, no_group = cursor[0], cursor[1], problem.groups
    group, row, count, column = tile * 0 + no_group, tile * 0, tile * 0, tile * 0
    while (count == 0) & (tile < _tile_count(problem.rows, problem.columns, PLAN)):
        top, column = tile_place(tile, problem.rows, problem.columns, PLAN)
        ids = tl.load(problem.grouping + top + lanes, top + lanes < problem.rows, -1)
        ids = tl.where((ids >= 0) & (ids < problem.groups), ids, no_group).to(tl.int32)
        begin = tl.min(tl.where((lanes >= end) & (ids < no_group), lanes, ROWS), 0)
        group = tl.min(tl.where(lanes == begin, ids, no_group), 0)
        end = tl.min(tl.where((lanes > begin) & (ids != group), lanes, ROWS), 0)
        row, count = top + begin, end - begin
        if end == ROWS:
            tile += tl.num_programs(0)
            end = tile * 0
    return Job(group, row, count, column), (tile, end, cursor[2], cursor[3])
