"""FBGEMM's row-wise grouped matmuls, by its names and with its conventions.

Its scales are descales, its output is bf16, and its accumulator is the fast one.
"""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from ..reference.ops.matmul.shapes import check_lists
from .device import check_device, check_float_tensor
from .matmul.api import multiply_groups, multiply_lists
from .matmul.operands import Operand, check_codes
from .quantization.rows import quantize_rows
from .registry import without_gradient

__all__ = [
    "f8f8bf16_rowwise_grouped",
    "f8f8bf16_rowwise_grouped_dynamic",
    "f8f8bf16_rowwise_grouped_stacked",
    "quantize_fp8_row",
]


def f8f8bf16_rowwise_grouped(
    XQ: Sequence[Tensor], WQ: Sequence[Tensor], x_scale: Sequence[Tensor], w_scale: Sequence[Tensor]
) -> list[Tensor]:
    """Lists of (M, K) and (N, K), whose sizes may differ by group, give a list of (M, N)."""
    for name, other in (("WQ", WQ), ("x_scale", x_scale), ("w_scale", w_scale)):
        check_lists(XQ, other, ("XQ", name))
    x = [_rowwise(XQ[g], x_scale[g], f"XQ[{g}]", f"x_scale[{g}]") for g in range(len(XQ))]
    w = [_rowwise(WQ[g], w_scale[g], f"WQ[{g}]", f"w_scale[{g}]") for g in range(len(XQ))]
    return multiply_lists(x, w, torch.bfloat16, True, ("XQ", "WQ"))


def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """(M, K) and (G, N, K) give (M, N). `M_sizes` counts each group's rows."""
    x, w = _rowwise(XQ, x_scale, "XQ", "x_scale"), _rowwise(WQ, w_scale, "WQ", "w_scale")
    groups = (M_sizes, "group_sizes", ("XQ", "WQ", "M_sizes"))
    return multiply_groups(x, w, *groups, torch.bfloat16, fast=True, zero_padding=False)[0]


def f8f8bf16_rowwise_grouped_dynamic(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    zero_start_index_M: Tensor,
    zeroing_output_tensor: bool = True,
) -> Tensor:
    """(G, M, K) and (G, N, K) give (G, M, N). `zero_start_index_M` counts each group's valid rows;
    the others are zeros, or unwritten without `zeroing_output_tensor`."""
    x, w = _rowwise(XQ, x_scale, "XQ", "x_scale"), _rowwise(WQ, w_scale, "WQ", "w_scale")
    groups = (zero_start_index_M, "valid_rows", ("XQ", "WQ", "zero_start_index_M"))
    zeroing = bool(zeroing_output_tensor)
    return multiply_groups(x, w, *groups, torch.bfloat16, fast=True, zero_padding=zeroing)[0]


def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | float | None = None,
    zero_start_index_M: Tensor | None = None,
    *,
    align_rows_to: int | None = None,
) -> tuple[Tensor, Tensor]:
    """e4m3 codes, and a float32 descale for each row, of shape `a.shape[:-1]`.

    Each row's amax is raised to 1e-12 and capped at `scale_ub`, so larger values saturate. Rows
    from `zero_start_index_M` on, which has one count for each matrix, are taken as zeros.
    `align_rows_to` pads the last axis with zeros to a multiple of itself.
    """
    check_float_tensor(a, "a")
    if not a.ndim:
        raise ValueError("a must have one or more axes, got none")
    if isinstance(scale_ub, Real):
        if not float(scale_ub) > 0:
            raise ValueError(f"scale_ub must be positive, got {scale_ub}")
        scale_ub = a.new_full((), float(scale_ub), dtype=torch.float32)
    elif scale_ub is not None:
        check_float_tensor(scale_ub, "scale_ub", a.device)
        assert isinstance(scale_ub, Tensor)
        if scale_ub.numel() != 1:
            raise ValueError(f"scale_ub must be one number, got shape {tuple(scale_ub.shape)}")
    counts = zero_start_index_M
    if counts is not None:
        if not isinstance(counts, Tensor) or counts.dtype not in (torch.int32, torch.int64):
            raise TypeError("zero_start_index_M must be a torch tensor of int32 or int64")
        check_device(counts, "zero_start_index_M", a.device)
        if counts.numel() != math.prod(a.shape[:-2]):
            raise ValueError(
                f"zero_start_index_M must have shape {tuple(a.shape[:-2])}, one count for each "
                f"matrix of a, got {tuple(counts.shape)}"
            )
        counts = counts.contiguous()
    multiple = 1 if align_rows_to is None else align_rows_to
    if not isinstance(multiple, int) or multiple < 1:
        raise ValueError(f"align_rows_to must be a positive integer, got {align_rows_to!r}")
    padded = (a.shape[-1] + multiple - 1) // multiple * multiple
    return without_gradient("fbgemm.quantize_fp8_row", quantize_rows, a, scale_ub, counts, padded)


def _rowwise(codes: Tensor, descale: Tensor, name: str, descale_name: str) -> Operand:
    """FBGEMM's callers pass the descales in the rows' shape, with a last axis of 1, or flat."""
    check_codes(codes, name)
    check_float_tensor(descale, descale_name, codes.device)
    rows = tuple(codes.shape[:-1])
    shape = tuple(descale.shape)
    if shape != rows and shape != (*rows, 1) and shape != (math.prod(rows),):
        raise ValueError(
            f"{descale_name} must have shape {rows}, one for each row of {name}, got {shape}"
        )
    return Operand(codes, descale.reshape(*rows, 1), (1, 0))
