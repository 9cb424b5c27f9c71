"""Quantize rows as FBGEMM does: the amax's cap and the count of valid rows lie on the device."""

import torch
import triton
import triton.language as tl

from ...reference.numerics.formats import E4M3
from ..device import launching_on
from ..launching import launch
from ..registry import custom_op
from ..scales import INF_BITS, magnitude_bits, rule_for, scales_of
from .tile import scaled

_FLOOR_BITS = tl.constexpr(0x2B8CBCCC)  # 1e-12
_RULE = tl.constexpr(rule_for(E4M3, "amax"))
_MOST_AT_ONCE = 8192


@triton.jit(do_not_specialize=["rows"])
def _rows_kernel(
    x: tl.tensor,
    strides: tl.tuple,
    cap: tl.tensor,
    valid_rows: tl.tensor,
    codes: tl.tensor,
    descales: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    padded: tl.tensor,
    WIDE: tl.constexpr,
) -> None:
    """A program takes one row, of a group of `rows`. Its second read comes from the cache."""
    row = tl.program_id(0).to(tl.int64)
    x += row * strides[0]
    wanted = True if valid_rows is None else row % rows < tl.load(valid_rows + row // rows)
    lanes = tl.arange(0, WIDE).to(tl.int64)
    bits = tl.zeros((WIDE,), tl.int32)
    for at in range(0, length, WIDE):
        values = tl.load(x + (at + lanes) * strides[1], (at + lanes < length) & wanted, 0.0)
        bits = tl.maximum(bits, magnitude_bits(values))
    most = INF_BITS if cap is None else magnitude_bits(tl.load(cap))
    scale, _ = scales_of(tl.max(bits, 0), (_FLOOR_BITS, most), _RULE)
    tl.store(descales + row, tl.where(scale == 0, float("nan"), tl.div_rn(1.0, scale)))
    for at in range(0, padded, WIDE):
        values = tl.load(x + (at + lanes) * strides[1], (at + lanes < length) & wanted, 0.0)
        tl.store(codes + row * padded + at + lanes, scaled(values, scale), at + lanes < padded)


def _results(
    x: torch.Tensor, cap: torch.Tensor | None, valid_rows: torch.Tensor | None, padded: int
) -> tuple[torch.Tensor, torch.Tensor]:
    codes = x.new_empty((*x.shape[:-1], padded), dtype=torch.float8_e4m3fn)
    return codes, x.new_empty(x.shape[:-1], dtype=torch.float32)


@custom_op("quantize_fp8_row", _results)
def quantize_rows(
    x: torch.Tensor, cap: torch.Tensor | None, valid_rows: torch.Tensor | None, padded: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 codes in rows of `padded`, and a descale for each."""
    with launching_on(x.device, "fp8lab.kernels.fbgemm.quantize_fp8_row"):
        codes, descales = _results(x, cap, valid_rows, padded)
        if descales.numel():
            matrix = x.reshape(descales.numel(), x.shape[-1])
            wide = min(triton.next_power_of_2(max(padded, 16)), _MOST_AT_ONCE)
            launch(
                _rows_kernel, (len(matrix),),
                matrix, matrix.stride(), cap, valid_rows, codes, descales,
                x.shape[-2] if x.ndim > 1 else 1, x.shape[-1], padded, wide,
                num_warps=max(wide // 1024, 1), enable_fp_fusion=False,
            )  # fmt: skip
    return codes, descales
