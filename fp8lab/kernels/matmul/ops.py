"""The matmuls as torch custom ops, which `torch.compile` keeps whole. Their arguments are those
that `api.py` has checked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference.ops.matmul.shapes import checked_index
from ..device import launching_on
from ..registry import custom_op
from .host import uploaded
from .launch import launch
from .lists import launch_lists
from .operands import Operand


def _operand(codes: Tensor, descale: Tensor, block: Sequence[int]) -> Operand:
    return Operand(codes, descale, (block[0], block[1]))


def _results(a: Tensor, b: Tensor, dtype: torch.dtype, amax: bool) -> tuple[Tensor, Tensor]:
    """An op cannot return None, so an amax that is not wanted is empty."""
    out = a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=dtype)
    if amax:
        return out, a.new_zeros((), dtype=torch.float32)
    return out, a.new_empty(0, dtype=torch.float32)


def _fake_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    a, _, _, b, _, _, dtype, return_amax, *_ = arguments
    return _results(a, b, dtype, return_amax)


def _list_results(*arguments: Any) -> list[Tensor]:
    a, _, _, b, _, _, dtype, _ = arguments
    return [x.new_empty((x.shape[0], y.shape[0]), dtype=dtype) for x, y in zip(a, b, strict=True)]


def _bits(amax: Tensor) -> Tensor | None:
    return amax.view(torch.int32) if amax.numel() else None


@custom_op("scaled_matmul", _fake_results)
def scaled_matmul(
    a: Tensor, a_descale: Tensor, a_block: Sequence[int],
    b: Tensor, b_descale: Tensor, b_block: Sequence[int],
    dtype: torch.dtype, return_amax: bool, fast: bool,
    bias: Tensor | None, activation: str | None, out_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    with launching_on(a.device, "fp8lab.kernels.scaled_matmul"):
        out, amax = _results(a, b, dtype, return_amax)
        if out.numel():
            launch(
                _operand(a, a_descale, a_block), _operand(b, b_descale, b_block), out, fast=fast,
                bias=None if bias is None else bias.contiguous(), activation=activation,
                out_scale=out_scale, amax=_bits(amax),
            )  # fmt: skip
    return out, amax


@custom_op("grouped_matmul", _fake_results)
def grouped_matmul(
    a: Tensor, a_descale: Tensor, a_block: Sequence[int],
    b: Tensor, b_descale: Tensor, b_block: Sequence[int],
    dtype: torch.dtype, return_amax: bool, fast: bool,
    form: str, index: Tensor, zero_padding: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    with launching_on(a.device, "fp8lab.kernels.grouped_matmul"):
        if index.device.type == "cpu":
            index = uploaded(checked_index(index, form, len(b), a.shape[-2]), a.device)
        out, amax = _results(a, b, dtype, return_amax)
        if zero_padding and out.numel():
            out.view(torch.uint8).zero_()
        if out.numel():
            launch(
                _operand(a, a_descale, a_block), _operand(b, b_descale, b_block), out, fast=fast,
                form=form, index=index.contiguous(), amax=_bits(amax),
            )  # fmt: skip
    return out, amax


@custom_op("grouped_matmul_lists", _list_results)
def grouped_matmul_lists(
    a: Sequence[Tensor], a_descale: Sequence[Tensor], a_block: Sequence[int],
    b: Sequence[Tensor], b_descale: Sequence[Tensor], b_block: Sequence[int],
    dtype: torch.dtype, fast: bool,
) -> list[Tensor]:  # fmt: skip
    with launching_on(a[0].device, "fp8lab.kernels.grouped_matmul"):
        outs = _list_results(a, a_descale, a_block, b, b_descale, b_block, dtype, fast)
        filled = [g for g, out in enumerate(outs) if out.numel()]
        if filled:
            launch_lists(
                [_operand(a[g], a_descale[g], a_block) for g in filled],
                [_operand(b[g], b_descale[g], b_block) for g in filled],
                [outs[g] for g in filled],
                fast,
            )
    return outs
