"""`tl.dot` as Triton lowers it for Hopper."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..reference.arrays import Array
from ..reference.casts import decode
from ..reference.formats import E2M1, E4M3, E5M2, E8M0
from ..reference.layouts import unpack_fp4
from ..reference.tensor_core import TensorCore, accumulate
from .values import format_of, handle_of, values_of


def dot(
    a: Any, b: Any, acc: Any, tf32: bool, imprecise: int, warps: int, model: TensorCore
) -> Array:
    """`imprecise` is `max_num_imprecise_acc`: how many products to sum between promotions."""
    left, right, start = values_of(a), values_of(b), values_of(acc)
    a_format, b_format = format_of(a.dtype), format_of(b.dtype)
    depth = left.shape[-1]
    on_fp8_cores = (
        {a_format, b_format} <= {E4M3, E5M2}
        and left.ndim == 2
        and left.shape[0] % 64 == 0
        and right.shape[1] % 16 == 0
        and warps % 4 == 0
        and imprecise >= 32
    )
    if on_fp8_cores and a_format and b_format and acc.dtype.is_fp32():
        every = -(-imprecise // 32) * 32 if imprecise <= depth else None
        return accumulate(left, right.T, (a_format, b_format), model, start, every)
    if tf32 and a.dtype.is_fp32():
        left, right = (_cut_to_tf32(x) for x in (left, right))
    wide = np.int64 if a.dtype.is_int() else np.float64
    return left.astype(wide) @ right.astype(wide) + start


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


def _cut_to_tf32(x: Array) -> Array:
    return np.where(np.isnan(x), x, (x.view(np.uint32) & 0xFFFFE000).view(np.float32))
