"""Move tokens to their experts' rows, and the experts' results back.

A slot is one element of `topk_ids`. Each gets a row in a matrix that is sorted by expert, or the
row -1 if its id is no expert's. No kernel here uses an id as an address, or adds atomically.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launching import launch
from ..matmul.operands import Operand

_MOST_SLOTS, _MOST_CODES, _MOST_COLUMNS = 4096, 4096, 1024  # that a program takes at a time


def _fitted(length: int, most: int) -> int:
    return min(triton.next_power_of_2(max(length, 128)), most)


def sort_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each slot's row, in the shape of `ids`, and each expert's number of rows."""
    rows, sizes = (ids.new_empty(shape, dtype=torch.int32) for shape in (ids.shape, experts))
    lanes = _fitted(ids.numel(), _MOST_SLOTS)
    arguments = ids, ids.stride(), rows, sizes, ids.numel(), ids.shape[1], lanes
    launch(_sort_kernel, (experts,), *arguments, num_warps=max(lanes // 512, 1))
    return rows, sizes


@triton.jit(do_not_specialize=["slots"])
def _sort_kernel(
    ids: tl.tensor, strides: tl.tuple, rows: tl.tensor, sizes: tl.tensor, slots: tl.tensor,
    TOP_K: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A program counts the slots of the experts before its own, and then numbers its own slots."""
    expert, lanes = tl.program_id(0), tl.arange(0, LANES)
    before = tl.zeros((LANES,), tl.int32)
    for at in range(0, slots, LANES):
        found = _load_slots(ids, strides, at + lanes, slots, TOP_K)
        before += ((found >= 0) & (found < expert)).to(tl.int32)
    first = tl.sum(before, 0)
    end = first
    for at in range(0, slots, LANES):
        found = _load_slots(ids, strides, at + lanes, slots, TOP_K)
        own = (found == expert).to(tl.int32)
        row = tl.where(own == 1, end + tl.cumsum(own, 0) - 1, -1)
        skipped = (expert == 0) & ((found < 0) | (found >= tl.num_programs(0)))
        tl.store(rows + at + lanes, row, ((own == 1) | skipped) & (at + lanes < slots))
        end += tl.sum(own, 0)
    tl.store(sizes + expert, end - first)


@triton.jit
def _load_slots(
    ids: tl.tensor, strides: tl.tuple, index: tl.tensor, slots: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    offsets = (index // TOP_K).to(tl.int64) * strides[0] + (index % TOP_K).to(tl.int64) * strides[1]
    return tl.load(ids + offsets, index < slots, -1)


def to_rows(x: Operand, rows: Tensor) -> Operand:
    """Each token's codes and descales, copied to its slots' rows. The rest are left unwritten."""
    (tokens, width), depth = x.codes.shape, x.block[1]
    blocks = triton.cdiv(width, depth) if depth else 1
    codes = x.codes.new_empty((rows.numel(), width))
    # The matmul reads one descale of many rows at a time, so those lie together.
    descales = x.descale.new_empty((blocks, rows.numel())).T
    launch(
        _scatter_kernel, (tokens,),
        x.codes, x.codes.stride(), x.descales(), rows,
        codes, descales, rows.numel(), width, blocks,
        x.block[0], rows.shape[1], _fitted(width, _MOST_CODES),
    )  # fmt: skip
    return Operand(codes, descales, (1, depth))


@triton.jit(do_not_specialize=["slots"])
def _scatter_kernel(
    codes: tl.tensor, strides: tl.tuple, descales: tl.tuple, rows: tl.tensor,
    new_codes: tl.tensor, new_descales: tl.tensor, slots: tl.tensor, width: tl.tensor,
    blocks: tl.tensor, SHARING: tl.constexpr, TOP_K: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token. `SHARING` tokens share a descale, or with 0, all do."""
    token = tl.program_id(0).to(tl.int64)
    codes += token * strides[0]
    rows += token * TOP_K
    _copy_row(codes, strides[1], new_codes, (width, 1), width, rows, TOP_K, LANES)
    source = descales[0] + (token // SHARING * descales[2] if SHARING else 0)
    _copy_row(source, descales[3], new_descales, (1, slots), blocks, rows, TOP_K, 128)


@triton.jit
def _copy_row(
    source: tl.tensor, stride: tl.tensor, target: tl.tensor, strides: tl.tuple, length: tl.tensor,
    rows: tl.tensor, TOP_K: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    for at in range(0, length, LANES):
        columns = (at + tl.arange(0, LANES)).to(tl.int64)
        values = tl.load(source + columns * stride, columns < length)
        for slot in tl.static_range(TOP_K):
            row = tl.load(rows + slot).to(tl.int64)
            offsets = row * strides[0] + columns * strides[1]
            tl.store(target + offsets, values, (columns < length) & (row >= 0))


def weighted_sum(y: Tensor, rows: Tensor, weights: Tensor, out: Tensor) -> None:
    """Fill `out` with each token's rows of y, times their weights, added in the slots' order."""
    (tokens, width), lanes = out.shape, _fitted(out.shape[1], _MOST_COLUMNS)
    arguments = y, rows, weights, weights.stride(), out, width, rows.shape[1], lanes
    launch(_sum_kernel, (tokens, triton.cdiv(width, lanes)), *arguments)


@triton.jit
def _sum_kernel(
    y: tl.tensor, rows: tl.tensor, weights: tl.tensor, strides: tl.tuple, out: tl.tensor,
    width: tl.tensor, TOP_K: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    total = tl.zeros((LANES,), tl.float32)
    for slot in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + slot).to(tl.int64)
        weight = tl.load(weights + token * strides[0] + slot * strides[1], row >= 0, 0.0)
        term = tl.load(y + row * width + columns, (columns < width) & (row >= 0), 0.0)
        total += term.to(tl.float32) * weight.to(tl.float32)
    tl.store(out + token * width + columns, total, columns < width)
