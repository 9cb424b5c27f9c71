"""Triton's interpreter, with the operations that it gets wrong replaced."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter

from ..reference.cores.tensor_core import TensorCore
from ..reference.numerics.formats import Format
from . import dots
from .errors import SimulationError
from .memory import Memory
from .values import format_of, handle_of, values_of

_NEVER_PROMOTE = 2**30  # Triton's default for max_num_imprecise_acc on Hopper
_REDUCTIONS = {
    "ADD": np.add,
    "MIN": np.fmin,
    "MAX": np.fmax,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
}


class Builder(interpreter.InterpreterBuilder):  # type: ignore[misc]
    # The arguments that follow `other` in a load, and say how to cache it. Their count varies.
    _load_hints = (None,) * (
        len(inspect.signature(interpreter.InterpreterBuilder.create_masked_load).parameters) - 4
    )

    def __init__(self, model: TensorCore, memory: Memory, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.memory = model, memory
        self.programs, self.programs_done = 1, 0
        self.warps = options.get("num_warps") or 4
        fusing = os.environ.get("TRITON_DEFAULT_FP_FUSION", "1") != "0"
        self.fusing = options.get("enable_fp_fusion", fusing)
        self.options: Any = replace(
            self.options, sanitize_overflow=False, max_num_imprecise_acc_default=_NEVER_PROMOTE
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("create_"):
            self.refuse(f"Triton's {name.removeprefix('create_')} operation")
        raise AttributeError(name)

    def refuse(self, what: str) -> NoReturn:
        raise SimulationError(f"{self.memory.kernel_name} uses {what}, which simulate() cannot run")

    # Casts

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return handle_of(values_of(source), dtype)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        return handle_of(values_of(source), dtype, toward_zero=rounding == ir.ROUNDING_MODE.RTZ)

    def get_bf16(self, value: float) -> Any:
        return handle_of(np.array([value]), tl.bfloat16)

    def get_fp16(self, value: float) -> Any:
        return handle_of(np.array([value]), tl.float16)

    # Arithmetic

    def binary_op(self, lhs: Any, rhs: Any, op: Callable[..., Any]) -> Any:
        if lhs.dtype.scalar.is_bool():
            return super().binary_op(lhs, rhs, op)
        result = op(values_of(lhs), values_of(rhs))
        return handle_of(result, tl.int1 if result.dtype == bool else lhs.dtype)

    def unary_op(self, operand: Any, op: Callable[..., Any]) -> Any:
        return handle_of(op(values_of(operand)), operand.dtype)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        product = np.multiply(values_of(x), values_of(y), dtype=np.float64)
        return handle_of(product + values_of(z), z.dtype)

    # The compiler fuses an addition with the multiplication or the dot before it. So the result of
    # either keeps a function in attr["plus"] that computes it again with an addend fused in.
    # Products also have it as attr["minus"], since only they are fused with a subtraction.

    def create_fmul(self, lhs: Any, rhs: Any) -> Any:
        result = self.binary_op(lhs, rhs, np.multiply)
        if self.fusing:
            factors = lhs.clone(), rhs.clone()  # clones drop attr, so no chain of these grows
            result.attr["plus"] = result.attr["minus"] = partial(self.create_fma, *factors)
        return result

    def create_fadd(self, lhs: Any, rhs: Any) -> Any:
        for first, addend in ((lhs, rhs), (rhs, lhs)):
            if "plus" in first.attr:
                return first.attr["plus"](addend)
        return self.binary_op(lhs, rhs, np.add)

    def create_fsub(self, lhs: Any, rhs: Any) -> Any:
        if "minus" in lhs.attr:
            return lhs.attr["minus"](self.unary_op(rhs, np.negative))
        if "minus" in rhs.attr:
            negated = rhs.attr["minus"](self.unary_op(lhs, np.negative))
            return self.unary_op(negated, lambda x: 0 - x)
        return self.binary_op(lhs, rhs, np.subtract)

    def create_clampf(self, x: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
        keep = propagate_nan == ir.PROPAGATE_NAN.ALL
        raised = self.binary_op(x, low, np.maximum if keep else np.fmax)
        return self.binary_op(raised, high, np.minimum if keep else np.fmin)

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

        def plus(start: Any) -> Any:
            sums = dots.dot(a, b, start, tf32, imprecise, self.warps, self.model)
            return handle_of(sums, acc.dtype)

        result = plus(acc)
        if not imprecise and not acc.data.any():  # never for FP8 on the tensor cores
            result.attr["plus"] = plus
        return result

    def create_dot_scaled(
        self,
        a: Any, a_scales: Any, a_type: Any,
        b: Any, b_scales: Any, b_type: Any,
        fast_math: bool, a_packs_k: bool, b_packs_k: bool, acc: Any,
    ) -> Any:  # fmt: skip
        """Hopper has no instruction for this, so Triton scales the operands in 16 bits."""
        wide = tl.float16 if a.dtype.is_fp16() or b.dtype.is_fp16() else tl.bfloat16
        left = dots.scaled(a, a_scales, wide, summed=-1, packs_k=a_packs_k)
        right = dots.scaled(b, b_scales, wide, summed=-2, packs_k=b_packs_k)
        return self.create_dot(left, right, acc, ir.INPUT_PRECISION.IEEE, 0)

    # Memory

    def create_masked_load(
        self, pointers: Any, mask: Any, other: Any, *rest: Any, **named: Any
    ) -> Any:
        self._check("load", pointers, mask)
        return super().create_masked_load(pointers, as_handle(mask), other, *rest, **named)

    def create_tensor_pointer_load(self, block: Any, checked: Any, padding: Any, *_: Any) -> Any:
        return self._padded_load(block.materialize_pointers(checked), padding)

    def create_descriptor_load(self, descriptor: Any, offsets: Any, *rest: Any) -> Any:
        if descriptor.padding != ir.PADDING_OPTION.PAD_NAN:
            return super().create_descriptor_load(descriptor, offsets, *rest)
        return self._padded_load(descriptor.materialize_pointers(offsets), descriptor.padding)

    def _padded_load(self, addressed: tuple[Any, Any], padding: Any) -> Any:
        """The interpreter would write NaN into an array of integer codes."""
        pointers, mask = addressed
        fill = np.nan if padding == ir.PADDING_OPTION.PAD_NAN else 0
        other = handle_of(np.full(pointers.data.shape, fill), pointers.get_element_ty())
        return self.create_masked_load(pointers, mask, other, *self._load_hints)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._check("store", pointers, mask)
        return super().create_masked_store(pointers, value, as_handle(mask), *rest)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._check("atomic operation", pointers, mask)
        if not self._adds_by_itself(value.dtype):
            return super().create_atomic_rmw(op, pointers, value, mask, *rest)
        if op != ir.ATOMIC_OP.FADD:
            self.refuse(f"an atomic operation other than add on {value.dtype}")
        old, waiting = value.clone(), np.broadcast_to(mask.data, value.data.shape).copy()
        while waiting.any():  # pointers to one address take turns
            lanes = np.flatnonzero(waiting)
            now = np.zeros_like(waiting)
            now.flat[lanes[np.unique(pointers.data.flat[lanes], return_index=True)[1]]] = True
            old = self.create_masked_load(pointers, now, old, *self._load_hints)
            sums = self.binary_op(old, value, np.add)
            self.create_masked_store(pointers, sums, now, *self._load_hints[1:])
            waiting &= ~now
        return old

    def _adds_by_itself(self, dtype: Any) -> Format | None:
        """The format of a dtype for which the interpreter has no atomic addition."""
        return format_of(dtype)

    def create_atomic_cas(self, pointers: Any, *rest: Any) -> Any:
        self._check("atomic operation", pointers, np.ones((), bool))
        return super().create_atomic_cas(pointers, *rest)

    def create_descriptor_reduce(self, kind: Any, descriptor: Any, value: Any, offsets: Any) -> Any:
        pointers, mask = descriptor.materialize_pointers(offsets)
        self._check("reduction", pointers, mask)
        old = self.create_masked_load(pointers, mask, value.clone(), *self._load_hints)
        new = self.binary_op(old, value, _REDUCTIONS[kind.name])
        return self.create_descriptor_store(descriptor, new, offsets)

    def create_int_to_ptr(self, source: Any, dtype: Any) -> Any:
        self.memory.trust_addresses()
        return self.create_bitcast(source, dtype)

    def create_inline_asm(self, *_: Any) -> Any:
        self.refuse("inline assembly")

    def create_extern_elementwise(self, library: str, path: str, symbol: str, *_: Any) -> Any:
        self.refuse(f"the external function {symbol}")

    def _check(self, action: str, pointers: Any, mask: Any) -> None:
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        self.memory.check(action, pointers.data, as_handle(mask).data, size, self.grid_idx)


def as_handle(mask: Any) -> Any:
    """Triton 3.6 hands a descriptor's mask over as a bare array."""
    return interpreter.TensorHandle(mask, tl.int1) if isinstance(mask, np.ndarray) else mask
