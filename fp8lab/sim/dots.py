"""`tl.dot` as Triton lowers it for Hopper."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..reference.cores.tensor_core import TensorCore, accumulate
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import decode
from ..reference.numerics.formats import BF16, E2M1, E4M3, E5M2, E8M0, FP16
from ..reference.numerics.layouts import unpack_fp4
from .values import format_of, handle_of, values_of

# Hopper's other tensor-core instructions, which also serve FP8 dots that cannot use wgmma.
_SIXTEEN_BIT = TensorCore("hopper, 16-bit", 16, fraction_bits=25, sum_bits=23, recorded_on="H100")
_TF32 = TensorCore("hopper, tf32", 8, fraction_bits=25, sum_bits=23, recorded_on="H100")
_MODELLED_RANGE = 2.0**45  # products of wider operands would leave float32


def dot(
    a: Any, b: Any, acc: Any, tf32: bool, imprecise: int, warps: int, model: TensorCore
) -> Array:
    """`imprecise` is `max_num_imprecise_acc`: how many products to sum between promotions."""
    left, right, start = values_of(a), values_of(b), values_of(acc)
    a_format, b_format = format_of(a.dtype), format_of(b.dtype)
    depth = left.shape[-1]
    if tf32 and a.dtype.is_fp32():
        left, right = (cut_to_tf32(x) for x in (left, right))
    if left.ndim == 2 and acc.dtype.is_fp32():
        if a_format in (E4M3, E5M2) and b_format in (E4M3, E5M2) and depth >= 32:
            if sums_in_fp8_core(a, b, acc, imprecise, warps):
                every = -(-imprecise // 32) * 32 if imprecise <= depth else None
                return accumulate(left, right.T, (a_format, b_format), model, start, every)
            order = _widened_order(depth)
            return accumulate(left[:, order], right[order].T, (FP16, FP16), _SIXTEEN_BIT, start)
        core = _TF32 if tf32 and a.dtype.is_fp32() else _SIXTEEN_BIT
        modelled = core is _TF32 or a.dtype.primitive_bitwidth == 16
        if modelled and _in_range(left) and _in_range(right):
            format = FP16 if a.dtype.is_fp16() else BF16  # tf32 has bf16's exponents
            return accumulate(left, right.T, (format, format), core, start)
    wide = np.int64 if a.dtype.is_int() else np.float64
    return left.astype(wide) @ right.astype(wide) + start


def sums_in_fp8_core(a: Any, b: Any, acc: Any, imprecise: int, warps: int) -> bool:
    """Whether the dot becomes FP8 wgmma instructions, whose sums keep few bits."""
    if a.data.ndim != 2 or not acc.dtype.is_fp32():
        return False
    (rows, depth), columns = a.data.shape, b.data.shape[1]
    fp8 = {format_of(a.dtype), format_of(b.dtype)} <= {E4M3, E5M2}
    fits = rows % 64 == 0 and columns % 16 == 0 and warps % 4 == 0
    return fp8 and fits and min(depth, imprecise) >= 32


def scaled(operand: Any, scales: Any, dtype: Any, summed: int, packs_k: bool) -> Any:
    """An operand of `tl.dot_scaled` times its scales, in `dtype`. `summed` is its K axis."""
    if operand.dtype.is_int():
        axis = summed if packs_k else -3 - summed
        codes = unpack_fp4(operand.data.view(np.uint8).swapaxes(axis, -1)).swapaxes(axis, -1)
        values = decode(codes, E2M1)
    else:
        values = values_of(operand)
    if scales is not None:
        factors = decode(scales.data, E8M0) if scales.dtype.is_int() else values_of(scales)
        factors = np.repeat(factors, values.shape[summed] // factors.shape[-1], axis=-1)
        values = values * factors.swapaxes(summed, -1)
    return handle_of(values, dtype)


def cut_to_tf32(x: Array) -> Array:
    return np.where(np.isnan(x), x, (x.view(np.uint32) & 0xFFFFE000).view(np.float32))


def _widened_order(depth: int) -> Array:
    """FP8 operands that are widened to fp16 keep their registers, so in every 32 values of K
    one step takes the even pairs, and the next step the odd ones."""
    return np.arange(depth).reshape(-1, 8, 2, 2).swapaxes(1, 2).ravel()


def _in_range(x: Array) -> bool:
    sizes = np.abs(x[np.isfinite(x) & (x != 0)], dtype=np.float64)
    return bool(((sizes < _MODELLED_RANGE) & (sizes > 1 / _MODELLED_RANGE)).all())
