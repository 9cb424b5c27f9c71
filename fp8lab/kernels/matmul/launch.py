"""The custom op behind the dense and the grouped matmul: choose a kernel and tiles, and launch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from ...reference.ops.matmul.shapes import checked_index
from ..device import launching_on, processor_count, uploaded
from ..hopper.support import is_supported
from ..registry import custom_op
from .operands import Operand
from .plan import Plan, hopper_tiles, portable_tiles
from .portable import portable_kernel

_PORTABLE_PROGRAMS = 2  # for each processor


def _results(*arguments: Any) -> tuple[Tensor, Tensor]:
    """An op cannot return None, so an amax that is not wanted is empty."""
    a, _, _, b, _, _, dtype, return_amax, *_ = arguments
    out = a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=dtype)
    return out, a.new_zeros(() if return_amax else 0, dtype=torch.float32)


@custom_op("matmul", _results)
def matmul(
    a: Tensor, a_descale: Tensor, a_block: Sequence[int],
    b: Tensor, b_descale: Tensor, b_block: Sequence[int],
    dtype: torch.dtype, return_amax: bool, fast: bool,
    form: str, index: Tensor | None, zero_padding: bool,
    bias: Tensor | None, activation: str | None, out_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and its amax. The arguments have been checked, but for the values of `index`."""
    left, right = Operand(a, a_descale, a_block), Operand(b, b_descale, b_block)
    name = "scaled_matmul" if form == "dense" else "grouped_matmul"
    with launching_on(a.device, f"fp8lab.kernels.{name}"):
        if index is not None and index.device.type == "cpu":
            index = uploaded(checked_index(index, form, len(b), a.shape[-2]), a.device)
        out, amax = _results(*left, *right, dtype, return_amax)
        if not out.numel():
            return out, amax
        if zero_padding:
            out.view(torch.uint8).zero_()
        index, bias = (None if x is None else x.contiguous() for x in (index, bias))
        amax_bits = amax.view(torch.int32) if return_amax else None
        tensors = (left.descales(), right.descales(), index, bias, out_scale, amax_bits)
        matrices = (left.matrix(), right.matrix(), out.flatten(0, -2))
        sizes = (math.prod(b.shape[:-2]), *out.shape[-2:], matrices[0].shape[1])
        tiles = portable_tiles(*matrices[2].shape)
        plan = Plan(form, a_block[0], a_block[1], b_block[0], b_block[1], fast, activation, tiles)
        _launch(matrices, tensors, sizes, plan)
    return out, amax


def _launch(
    matrices: tuple[Tensor, ...], tensors: tuple[Any, ...], sizes: tuple[int, ...], plan: Plan
) -> None:
    """`matrices` are a, b and out. `tensors` and `sizes` are the fields of a `Problem`."""
    a, b, out = matrices
    (rows, columns), processors = out.shape, processor_count(out.device)
    if hopper := is_supported("matmul", out.device):
        plan = replace(plan, tiles=hopper_tiles(plan, rows, columns, processors))
    # Each group may end in a partial tile.
    down = cdiv(rows, plan.tiles.rows) + sizes[0] * (plan.form in ("group_sizes", "valid_rows"))
    jobs = down * cdiv(columns, plan.tiles.columns)
    if hopper:
        from .hopper.kernel import launch_hopper  # Gluon is imported only where it is used

        programs = min(jobs, processors)
        if plan.form == "dense":  # as few as take no more rounds: they compete for the L2 cache
            programs = cdiv(jobs, cdiv(jobs, programs))
        launch_hopper(programs, matrices, (tensors, *sizes), plan)
    else:
        portable_kernel[min(jobs, _PORTABLE_PROGRAMS * processors),](
            matrices, (a.stride(0), b.stride(0)), tensors, *sizes, plan,
            **plan.tiles.portable_options(),
        )  # fmt: skip
