"""Triton's interpreter, with the operations that it gets wrong replaced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter

from ..reference.tensor_core import TensorCore
from . import dots
from .errors import SimulationError
from .memory import Memory
from .values import format_of, handle_of, values_of

_NEVER_PROMOTE = 2**30  # Triton's default on Hopper


class Builder(interpreter.InterpreterBuilder):  # type: ignore[misc]
    def __init__(self, model: TensorCore, memory: Memory, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.memory = model, memory
        self.warps = options.get("num_warps") or 4
        self.options: Any = replace(
            self.options, sanitize_overflow=False, max_num_imprecise_acc_default=_NEVER_PROMOTE
        )

    def patch_language(self) -> None:
        """Mend what the interpreter's own patches of `triton.language` leave wrong."""
        tl.tensor.__index__ = lambda x: int(x.handle.data.item())
        tl.dtype.to_ir = lambda dtype, builder: dtype

    # Casts

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return handle_of(values_of(source), dtype)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        return handle_of(values_of(source), dtype, toward_zero=rounding == ir.ROUNDING_MODE.RTZ)

    def get_bf16(self, value: float) -> Any:
        return handle_of(np.array([value]), tl.bfloat16)

    # Arithmetic

    def binary_op(self, lhs: Any, rhs: Any, op: Callable[..., Any]) -> Any:
        if not format_of(lhs.dtype):
            return super().binary_op(lhs, rhs, op)
        result = op(values_of(lhs), values_of(rhs))
        return handle_of(result, tl.int1 if result.dtype == bool else lhs.dtype)

    def unary_op(self, operand: Any, op: Callable[..., Any]) -> Any:
        return handle_of(op(values_of(operand)), operand.dtype)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        product = np.multiply(values_of(x), values_of(y), dtype=np.float64)
        return handle_of(product + values_of(z), z.dtype)

    def create_exp2(self, x: Any) -> Any:
        result = np.exp2(values_of(x), dtype=np.float64)
        if x.dtype.is_fp32():
            result[result < 2.0**-126] = 0  # ex2.approx.ftz
        return handle_of(result, x.dtype)

    def create_maxnumf(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_minnumf(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_dot(self, a: Any, b: Any, acc: Any, precision: Any, imprecise: int) -> Any:
        tf32 = precision == ir.INPUT_PRECISION.TF32
        return handle_of(dots.dot(a, b, acc, tf32, imprecise, self.warps, self.model), acc.dtype)

    # Memory

    def create_masked_load(self, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        self._check("load", pointers, mask)
        return super().create_masked_load(pointers, _as_handle(mask), *rest, **named)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._check("store", pointers, mask)
        return super().create_masked_store(pointers, value, _as_handle(mask), *rest)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._check("atomic operation", pointers, mask)
        return super().create_atomic_rmw(op, pointers, value, mask, *rest)

    def create_int_to_ptr(self, source: Any, dtype: Any) -> Any:
        self.memory.trust_addresses()
        return self.create_bitcast(source, dtype)

    def create_inline_asm(self, *_: Any) -> Any:
        raise SimulationError(
            f"{self.memory.kernel_name} uses inline assembly, which simulate() cannot run"
        )

    def _check(self, action: str, pointers: Any, mask: Any) -> None:
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        self.memory.check(action, pointers.data, _as_handle(mask).data, size, self.grid_idx)


def _as_handle(mask: Any) -> Any:
    """Triton 3.6 hands a descriptor's mask over as a bare array."""
    return interpreter.TensorHandle(mask, tl.int1) if isinstance(mask, np.ndarray) else mask
