"""Matrices of differing shapes in one launch, from a table of their addresses."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ..device import launching_on, uploaded
from ..launching import launch
from ..registry import custom_op
from .operands import Operand
from .plan import Descales, Plan, Problem, portable_tiles
from .portable import compute_tile
from .schedule import Job, tile_place

_FIELDS = tl.constexpr(14)


@triton.jit(do_not_specialize=["groups"])
def _lists_kernel(
    table: tl.tensor,
    groups: tl.tensor,
    like: tl.tuple,
    PLAN: tl.constexpr,
    LANES: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """The table holds each group's first tile, and then each one's row of `_FIELDS`. `like` lends
    the types of a, b, the output and the descales. `ALIGNED` divides every N."""
    lanes = tl.arange(0, LANES)
    tile = tl.program_id(0)
    group = tl.sum((tl.load(table + lanes, lanes < groups, tile + 1) <= tile).to(tl.int32), 0) - 1
    tile -= tl.load(table + group).to(tl.int32)
    fields = table + groups + group * _FIELDS
    rows = tl.load(fields).to(tl.int32)
    columns = tl.multiple_of(tl.load(fields + 1).to(tl.int32), ALIGNED)
    depth = tl.multiple_of(tl.load(fields + 2).to(tl.int32), 16)
    strides = (tl.multiple_of(tl.load(fields + 3), 16), tl.multiple_of(tl.load(fields + 4), 16))
    a = tl.multiple_of(tl.load(fields + 5).to(like[0].dtype), 16)
    b = tl.multiple_of(tl.load(fields + 6).to(like[1].dtype), 16)
    out = tl.multiple_of(tl.load(fields + 7).to(like[2].dtype), 16)
    a_descales, b_descales = _descales(fields + 8, like[3]), _descales(fields + 11, like[4])
    problem = Problem(a_descales, b_descales, None, None, None, None, groups, rows, columns, depth)
    row, column = tile_place(tile, rows, columns, PLAN)
    compute_tile((a, b, out), strides, problem, Job(group, row, rows - row, column), PLAN)


@triton.jit
def _descales(fields: tl.tensor, like: tl.tensor) -> Descales:
    pointer = tl.load(fields).to(like.dtype)
    return Descales(pointer, tl.cast(0, tl.int32), tl.load(fields + 1), tl.load(fields + 2))


def _results(*arguments: Any) -> list[Tensor]:
    a, _, _, b, _, _, dtype, _ = arguments
    return [x.new_empty((x.shape[0], y.shape[0]), dtype=dtype) for x, y in zip(a, b, strict=True)]


@custom_op("grouped_matmul_lists", _results)
def matmul_lists(
    a: Sequence[Tensor], a_descale: Sequence[Tensor], a_block: Sequence[int],
    b: Sequence[Tensor], b_descale: Sequence[Tensor], b_block: Sequence[int],
    dtype: torch.dtype, fast: bool,
) -> list[Tensor]:  # fmt: skip
    """The operands of each list have one dtype and block."""
    with launching_on(a[0].device, "fp8lab.kernels.grouped_matmul"):
        outs = _results(a, a_descale, a_block, b, b_descale, b_block, dtype, fast)
        if filled := [g for g, out in enumerate(outs) if out.numel()]:
            lefts = [Operand(a[g], a_descale[g], a_block) for g in filled]
            rights = [Operand(b[g], b_descale[g], b_block) for g in filled]
            _launch(lefts, rights, [outs[g] for g in filled], fast)
    return outs


def _launch(a: list[Operand], b: list[Operand], outs: list[Tensor], fast: bool) -> None:
    tiles = portable_tiles(*(max(out.shape[axis] for out in outs) for axis in (0, 1)))
    (a_rows, a_depth), (b_rows, b_depth) = a[0].block, b[0].block
    plan = Plan("dense", a_rows, a_depth, b_rows, b_depth, fast, None, tiles)
    counts = [cdiv(len(out), tiles.rows) * cdiv(out.shape[1], tiles.columns) for out in outs]
    # Held until the launch: the table has only the addresses of any copies made here.
    held = [(x.matrix(), y.matrix(), x.descales(), y.descales()) for x, y in zip(a, b, strict=True)]
    table = [0, *accumulate(counts[:-1])]
    for out, (left, right, *descales) in zip(outs, held, strict=True):
        table += [*out.shape, left.shape[1], left.stride(0), right.stride(0)]
        table += [left.data_ptr(), right.data_ptr(), out.data_ptr()]
        for x in descales:
            table += [x.tensor.data_ptr(), x.row_stride, x.depth_stride]
    left, right, a_descales, b_descales = held[0]
    like = (left, right, outs[0], a_descales.tensor, b_descales.tensor)
    lanes = max(triton.next_power_of_2(len(outs)), 32)
    aligned = 1 if any(out.shape[1] % 16 for out in outs) else 16
    arguments = (uploaded(table, left.device), len(outs), like, plan, lanes, aligned)
    launch(_lists_kernel, (sum(counts),), *arguments, **tiles.portable_options())
