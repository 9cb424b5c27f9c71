"""Casts of a tile in registers, to the left operand of the next dot."""

import triton
import triton.language as tl

from ..scales import power_of_two_scales
from .padding import operand_order

LEAST_AMAX = tl.constexpr(2.0**-60)  # keeps the scale of an all-zero tile finite


@triton.jit
def mx_rounded(
    x: tl.tensor, TYPE: tl.constexpr, ADDEND: tl.constexpr, HIGH: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    """`x` through FP8, with an E8M0 scale for each block of HIGH x WIDE, and back to float32."""
    rows: tl.constexpr = x.shape[0]
    columns: tl.constexpr = x.shape[1]
    if HIGH == 1:
        blocks = x.reshape(rows, columns // WIDE, WIDE)
        amax = tl.max(tl.abs(blocks), 2, keep_dims=True)
    else:
        blocks = x.reshape(rows // HIGH, HIGH, columns // WIDE, WIDE)
        amax = tl.max(tl.max(tl.abs(blocks), 3, keep_dims=True), 1, keep_dims=True)
    scale, exponent = power_of_two_scales(amax.to(tl.int32, bitcast=True), ADDEND, True)
    descale = (exponent << 23).to(tl.float32, bitcast=True)
    return ((blocks * scale).to(TYPE).to(tl.float32) * descale).reshape(rows, columns)


@triton.jit
def rounded(x: tl.tensor, floor: tl.tensor, OTHER: tl.constexpr, CAST: tl.constexpr) -> tl.tuple:
    """An operand to go with one of dtype OTHER, and the descale of their product.

    CAST is a `TileCast`; "fixed" and "strip" come scaled. Hopper has no block-scaled matmul, so MX
    codes are multiplied by their scales in bf16, which is exact, as `tl.dot_scaled` does.
    """
    descale = 1.0
    if CAST.kind == "mx":
        operand = mx_rounded(x, CAST.dtype, CAST.rule.addend, 1, 32).to(OTHER)
    else:
        if CAST.kind == "row" or CAST.kind == "tile":
            amax = tl.max(tl.abs(x), 1, keep_dims=True) if CAST.kind == "row" else tl.max(tl.abs(x))
            amax = tl.maximum(amax, tl.maximum(floor, LEAST_AMAX))
            x, descale = x * (CAST.top / amax), amax * (1.0 / CAST.top)
        if OTHER.is_fp8() and tl.target_info.cuda_capability_geq(10, 0):
            # On Blackwell, Triton fails on a reshape that feeds a dot through shared memory.
            operand = operand_order(x).to(CAST.dtype)
        else:
            codes = x.to(CAST.dtype)
            operand = operand_order(codes) if OTHER.is_fp8() else codes.to(tl.float32).to(OTHER)
    return operand, descale
