"""`tl.dot` as Triton lowers it for Hopper."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..reference.arrays import Array
from ..reference.formats import E4M3, E5M2
from ..reference.tensor_core import TensorCore, accumulate
from .values import format_of, values_of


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


def _cut_to_tf32(x: Array) -> Array:
    return np.where(np.isnan(x), x, (x.view(np.uint32) & 0xFFFFE000).view(np.float32))
