"""The builder for a traced kernel, whose narrow floats are held as float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import TensorHandle

from ..reference.cores.tensor_core import TensorCore
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import code_dtype, decode
from ..reference.numerics.formats import TF32
from . import arithmetic, dots, libdevice
from .access import size_of
from .builder import Builder
from .memory import Memory, Span
from .tracer import Tracer
from .values import (
    NAMES,
    Codes,
    check_exact,
    codes_of,
    handle_of,
    narrow_format,
    storage_of,
    values_of,
)

_EXACT: tuple[Any, ...] = (
    np.negative, np.abs, np.maximum, np.minimum, np.fmax, np.fmin,
    arithmetic.maximum, arithmetic.minimum, arithmetic.fmax, arithmetic.fmin,
)  # fmt: skip
_STEPS: dict[Any, str] = {arithmetic.floor: "floor", arithmetic.ceil: "ceil"}
# Rough costs in seconds. They are fixed, so that the decision to stop a long run repeats.
_PER_OPERATION, _PER_ELEMENT, _PER_MODELLED_PRODUCT = 5e-5, 6e-9, 4e-9


class WideBuilder(Builder):
    def __init__(
        self, model: TensorCore, memory: Memory, options: Mapping[str, Any], tracer: Tracer
    ) -> None:
        super().__init__(model, memory, options)
        self.tracer, self.fusing, self.seconds = tracer, False, 0.0

    def _spend(self, elements: int, extra: float = 0.0) -> None:
        seconds = _PER_OPERATION + _PER_ELEMENT * elements + extra
        self.seconds += seconds
        done, count = self.programs_done, self.programs
        # The first program runs to its end if it can, to show which formats the kernel uses.
        self.tracer.spend(seconds, self.seconds / (done + 1) * (count - done - 1) if done else 0)

    def _computed(self, result: Any) -> Any:
        self._spend(result.data.size)
        if result.dtype.is_fp32():
            result.data = self.tracer.computed(result.data)
        return result

    # Casts and arithmetic

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        self._spend(source.data.size)
        to_integers = source.dtype.is_floating() and dtype.scalar.is_int()
        if to_integers and (source.data != np.trunc(source.data)).any():
            self.tracer.stepped("a cast to integers")
        return super().cast_impl(source, dtype)

    def create_int_cast(self, source: Any, dtype: Any, signed: bool) -> Any:
        self._spend(0)
        if type(source) is Codes and dtype.scalar.primitive_bitwidth >= source.format.bits:
            codes = source.codes.astype(storage_of(dtype))
            return Codes(codes, dtype.scalar, source.format, source.values)
        return super().create_int_cast(source, dtype, signed)

    def create_bitcast(self, source: Any, dtype: Any) -> Any:
        old, new = narrow_format(source.dtype), narrow_format(dtype)
        if old:
            source = Codes(codes_of(source.data, old), source.dtype, old, source.data)
        elif source.dtype.is_floating():
            self.tracer.stepped("work on the bits of floats")
        if type(source) is Codes and source.format is new:
            return TensorHandle(source.values, dtype.scalar)
        if new:
            return TensorHandle(decode(source.data, new), dtype.scalar)
        if type(source) is Codes and dtype.scalar.is_int():
            return self.create_int_cast(source, dtype, False)
        return super().create_bitcast(source, dtype)

    def binary_op(self, lhs: Any, rhs: Any, op: Callable[..., Any]) -> Any:
        if op in _EXACT:
            return TensorHandle(op(lhs.data, rhs.data), lhs.dtype.scalar)
        return self._computed(super().binary_op(lhs, rhs, op))

    def unary_op(self, operand: Any, op: Callable[..., Any]) -> Any:
        if op in _STEPS:
            self.tracer.stepped(_STEPS[op])
        if op in _EXACT or op in _STEPS:
            return TensorHandle(op(operand.data), operand.dtype.scalar)
        return self._computed(super().unary_op(operand, op))

    def create_fabs(self, operand: Any) -> Any:
        return self.unary_op(operand, np.abs)

    def create_exp(self, operand: Any) -> Any:
        return self.unary_op(operand, np.exp)

    def create_extern_elementwise(self, library: str, path: str, symbol: str, *rest: Any) -> Any:
        if step := libdevice.step_of(symbol):
            self.tracer.stepped(step)
            return super().create_extern_elementwise(library, path, symbol, *rest)
        return self._computed(super().create_extern_elementwise(library, path, symbol, *rest))

    def create_inline_asm(self, *args: Any) -> list[Any]:
        results = super().create_inline_asm(*args)
        return [x if type(x) is Codes else self._computed(x) for x in results]

    def create_dot(self, a: Any, b: Any, acc: Any, precision: Any, imprecise: int) -> Any:
        left, right = values_of(a), values_of(b)
        products = left.size * right.shape[-1]
        if dots.sums_in_fp8_core(a, b, acc, imprecise, self.warps, self.model) and (
            self.tracer.models_accumulator()
        ):
            self._spend(0, products * _PER_MODELLED_PRODUCT)
            sums = dots.dot(a, b, acc, False, imprecise, self.warps, self.model)
            return handle_of(sums, acc.dtype)
        if precision == ir.INPUT_PRECISION.TF32 and a.dtype.is_fp32():
            left, right = map(self._through_tf32, (left, right))
        wide = np.int64 if a.dtype.is_int() else np.float64
        self._spend(products // 50)
        sums = left.astype(wide) @ right.astype(wide) + values_of(acc)
        return self._computed(handle_of(sums, acc.dtype))

    def _through_tf32(self, x: Array) -> Array:
        return self.tracer.rounded(x, TF32, lambda: dots.cut_to_tf32(x), True)

    # Memory. The real bytes are kept up to date beside the shadows.

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> None:
        if type(value) is Codes and value.dtype.primitive_bitwidth == value.format.bits:
            floats = tl.dtype(NAMES[value.format])  # the tensor may well be a view of floats
            pointers = TensorHandle(pointers.data, tl.pointer_type(floats))
            value = TensorHandle(value.values, floats)
        super().create_masked_store(pointers, value, mask, *rest)

    def _read(self, addresses: Array, dtype: Any) -> Array:
        if format := narrow_format(dtype):
            data = decode(self.memory.read(addresses, code_dtype(format)), format)
        else:
            data = super()._read(addresses, dtype)
        for span, inside, at in self._shadowed(addresses, dtype):
            assert span.shadow is not None
            if span.format == format:
                data[inside] = span.shadow[at]
            else:
                check_exact(span.shadow[at], span.decoded(at), "a load as another type")
        return data

    def _write(self, addresses: Array, data: Array, dtype: Any) -> None:
        format = narrow_format(dtype)
        codes = codes_of(data, format) if format else data
        self.memory.write(addresses, codes)
        lost = np.ones(data.shape, bool)
        for span, inside, at in self._shadowed(addresses, dtype):
            assert span.shadow is not None
            span.shadow[at] = data[inside] if span.format == format else span.decoded(at)
            lost &= ~inside | (span.format != format)
        if format and lost.any():
            stored = decode(codes[lost], format)
            check_exact(data[lost], stored, "a store to a tensor of another type")

    def _shadowed(self, addresses: Array, dtype: Any) -> Iterator[tuple[Span, Array, Array]]:
        """Each span with a shadow that is accessed, by which addresses, and at which elements."""
        self._spend(4 * addresses.size)
        size = size_of(dtype)
        for span in self.memory.touched:
            if span.format:
                inside = (addresses >= span.start) & (addresses < span.stop)
                own = span.format.bits // 8
                at = (addresses[inside] - np.uint64(span.start)).astype(np.intp) // own
                yield span, inside, at if size <= own else at[:, None] + np.arange(size // own)

    def create_int_to_ptr(self, source: Any, dtype: Any) -> Any:
        if narrow_format(dtype.scalar.element_ty):
            self.tracer.cannot_carry("a pointer made from an integer")
        return super().create_int_to_ptr(source, dtype)
