"""Triton's interpreter, with the operations that it gets wrong or does slowly replaced."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterOptions, TensorHandle

from ..reference.cores.tensor_core import TensorCore
from ..reference.numerics.arrays import Array
from ..reference.numerics.formats import BF16
from . import arithmetic, dots, libdevice
from .access import AccessBuilder
from .errors import SimulationError, kernel_line, warn
from .memory import Memory
from .ptx.registers import Unsupported
from .ptx.running import run as run_ptx
from .tracer import TRACER
from .values import codes_of, compact, handle_of, storage_of, values_of

_OPTIONS = asdict(InterpreterOptions()) | {
    "debug": True,  # so that the front end keeps assertions
    "allowed_dot_input_precisions": ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"),
    "instrumentation_mode": "",
}
_IN_NUMPY = {"fp32", "fp64", *tl.dtype.SINT_TYPES, *tl.dtype.UINT_TYPES} - {"int1"}
# A float32 dot may be split into narrower ones. For each in turn: which part of a, and of b.
_SPLIT_DOTS = {
    "TF32x3": ((1, 0), (0, 1), (0, 0)),
    "BF16x3": ((1, 0), (0, 1), (0, 0)),
    "BF16x6": ((1, 1), (2, 0), (0, 2), (1, 0), (0, 1), (0, 0)),
}


def _unary(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, operand: self.unary_op(operand, op)


def _binary(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, lhs, rhs: self.binary_op(lhs, rhs, op)


class Builder(AccessBuilder):
    """No operation changes an array in place, so results may be views of their operands."""

    def __init__(self, model: TensorCore, memory: Memory, options: Mapping[str, Any]) -> None:
        super().__init__(memory)
        self.model = model
        self.programs, self.programs_done = 1, 0
        self.warps = options.get("num_warps") or 4
        fusing = os.environ.get("TRITON_DEFAULT_FP_FUSION", "1") != "0"
        self.fusing = options.get("enable_fp_fusion", fusing)
        self.debugging = bool(options.get("debug") or triton.knobs.runtime.debug)
        overflow = self.debugging and options.get("sanitize_overflow", True)
        changed = {
            "num_warps": self.warps,
            "sanitize_overflow": overflow,
            "max_num_imprecise_acc_default": dots.default_imprecise(model),
        }
        self.options = SimpleNamespace(**_OPTIONS | changed)
        self.settings = str(changed)  # all that plans depend on

    # Constants and casts

    def get_bf16(self, value: float) -> Any:
        """Triton passes the constant on as text, with six decimals."""
        meant, printed = np.array([value, float(f"{np.float32(value):f}")])[:, None]
        if codes_of(meant, BF16) == codes_of(printed, BF16):
            return handle_of(meant, tl.bfloat16)
        warn(f"Triton keeps six decimals of a bf16 constant, so {value} becomes {printed[0]}")
        return handle_of(printed, tl.bfloat16)

    def get_fp16(self, value: float) -> Any:
        return handle_of(np.array([value], np.float32), tl.float16)

    def get_all_ones_value(self, dtype: Any) -> Any:
        return handle_of(np.array([-1]), dtype)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return handle_of(values_of(source), dtype)

    def create_int_cast(self, source: Any, dtype: Any, _: bool) -> Any:
        return TensorHandle(source.data.astype(storage_of(dtype)), dtype.scalar)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        values = values_of(source)
        if source.dtype.is_fp8e5() and dtype.scalar.is_bf16() and not np.isfinite(values).all():
            warn("Triton's cast from e5m2 to bf16 turns Inf and NaN into numbers from 65536 up")
            codes = source.data if source.data.itemsize == 1 else np.signbit(values) << 7
            numbers = np.where(codes >> 7, -16384, 16384) * (4 + (codes & 3).astype(np.float32))
            values = np.where(np.isfinite(values), values, numbers)
        return handle_of(values, dtype, toward_zero=rounding == ir.ROUNDING_MODE.RTZ)

    # Shapes

    def create_splat(self, type: Any, scalar: Any) -> Any:
        data, shape = scalar.data, type.shape.values
        copies = np.ndarray(shape, data.dtype, data.copy(), 0, (0,) * len(shape))
        return TensorHandle(copies, scalar.dtype)

    def create_unsplat(self, x: Any) -> Any:
        return TensorHandle(x.data.reshape(1), x.dtype)

    def create_expand_dims(self, x: Any, axis: int) -> Any:
        return TensorHandle(x.data[(slice(None),) * axis + (None,)], x.dtype)

    def create_broadcast(self, x: Any, shape: list[int]) -> Any:
        data = np.ascontiguousarray(x.data)
        strides = [step * (n > 1) for n, step in zip(data.shape, data.strides, strict=True)]
        return TensorHandle(np.ndarray(shape, data.dtype, data, 0, strides), x.dtype)

    def create_gather(self, source: Any, indices: Any, axis: int) -> Any:
        at, count = indices.data.astype(np.int64), source.data.shape[axis]
        if at.min() < 0 or at.max() >= count:
            warn(f"tl.gather has indices outside 0 to {count - 1}, whose results are undefined")
        return TensorHandle(np.take_along_axis(source.data, at % count, axis), source.dtype)

    def create_histogram(self, x: Any, bins: int, mask: Any) -> Any:
        values = x.data if mask is None else x.data[mask.data]
        counts = np.bincount(values[(values >= 0) & (values < bins)].astype(int), minlength=bins)
        return handle_of(counts, tl.int32)

    # Arithmetic

    def binary_op(self, lhs: Any, rhs: Any, op: Callable[..., Any]) -> Any:
        dtype, left, right = lhs.dtype, lhs.data, rhs.data
        if dtype.name in _IN_NUMPY:
            result = op(left, right)
            if result.dtype == left.dtype:
                return TensorHandle(result, dtype)
        elif dtype.name == "int1":  # an integer of one bit
            result = (op(left.view(np.uint8), right.view(np.uint8)) & np.uint8(1)).view(bool)
        else:
            result = op(values_of(lhs), values_of(rhs))
        return TensorHandle(result, tl.int1) if result.dtype == bool else handle_of(result, dtype)

    def unary_op(self, operand: Any, op: Callable[..., Any]) -> Any:
        return handle_of(op(values_of(operand)), operand.dtype)

    def create_select(self, condition: Any, first: Any, second: Any) -> Any:
        other = second.data.view(first.data.dtype)  # atomic_min mixes integers of either sign
        return TensorHandle(np.where(condition.data, first.data, other), first.dtype)

    create_exp, create_exp2 = _unary(arithmetic.exp), _unary(arithmetic.exp2)
    create_floor, create_ceil = _unary(arithmetic.floor), _unary(arithmetic.ceil)
    create_sqrt, create_rsqrt = _unary(arithmetic.sqrt), _unary(arithmetic.rsqrt)
    create_erf, create_frem = _unary(libdevice.erf), _binary(arithmetic.remainder)
    create_maxnumf, create_minnumf = _binary(arithmetic.fmax), _binary(arithmetic.fmin)
    create_maximumf, create_minimumf = _binary(arithmetic.maximum), _binary(arithmetic.minimum)

    def create_clampf(self, x: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
        if propagate_nan == ir.PROPAGATE_NAN.ALL:
            return self.create_minimumf(self.create_maximumf(x, low), high)
        nans = np.isnan(values_of(x))
        if nans.any() and (values_of(low) == -values_of(high)).all():  # `min.xorsign.abs`
            x = self.create_select(TensorHandle(nans, tl.int1), high, x)
        return self.create_minnumf(self.create_maxnumf(x, low), high)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        exact = arithmetic.fma(values_of(x), values_of(y), values_of(z), z.dtype.is_fp32())
        return handle_of(exact, z.dtype)

    # The compiler fuses an addition with the multiplication or the dot before it. So the result of
    # either keeps a function in attr["plus"] that computes it again with an addend fused in.
    # Products also keep attr["factors"], since only they are fused with a subtraction.

    def create_fmul(self, lhs: Any, rhs: Any) -> Any:
        result = self.binary_op(lhs, rhs, np.multiply)
        if self.fusing:  # the factors lose their attr, so that no chain of these grows
            factors = TensorHandle(lhs.data, lhs.dtype), TensorHandle(rhs.data, rhs.dtype)
            result.attr.update(plus=partial(self.create_fma, *factors), factors=factors)
        return result

    def create_fadd(self, lhs: Any, rhs: Any) -> Any:
        for first, addend in ((lhs, rhs), (rhs, lhs)):
            if "plus" in first.attr:
                return first.attr["plus"](addend)
        return self.binary_op(lhs, rhs, np.add)

    def create_fsub(self, lhs: Any, rhs: Any) -> Any:
        if "factors" in lhs.attr:
            x, y = lhs.attr["factors"]
            return self.create_fma(x, y, self.unary_op(rhs, np.negative))
        if "factors" in rhs.attr:
            x, y = rhs.attr["factors"]
            return self.create_fma(self.unary_op(x, np.negative), y, lhs)
        return self.binary_op(lhs, rhs, np.subtract)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: list[Any], dtype: Any, _: bool
    ) -> Any:
        function = libdevice.function_of(symbol)
        if function is None:
            self.refuse(f"the external function {symbol}")
        return handle_of(function(*(x.data for x in operands)), dtype)

    def create_inline_asm(
        self, text: str, constraints: str, inputs: Any, types: Any, is_pure: bool, pack: int
    ) -> list[Any]:
        try:
            return run_ptx(text, constraints, inputs, types, pack)
        except Unsupported as error:
            self.refuse(str(error))

    # Integers. The operation decides whether they have a sign, and not their type.

    def create_idiv(self, lhs: Any, rhs: Any) -> Any:
        return self._divide(lhs, rhs, lambda x, y: (x - np.fmod(x, y)) // y)

    def create_srem(self, lhs: Any, rhs: Any) -> Any:
        return self._divide(lhs, rhs, np.fmod)

    create_urem = create_srem

    def _divide(self, lhs: Any, rhs: Any, op: Callable[..., Any]) -> Any:
        divisors = compact(rhs.data)
        if (divisors.item() if divisors.size == 1 else divisors.min()) <= 0:
            if not divisors.all():
                warn("an integer is divided by zero, which is undefined on a GPU")
            elif ((lhs.data == np.iinfo(lhs.data.dtype).min) & (divisors == -1)).any():
                warn(f"the least {lhs.dtype} is divided by -1, which is undefined on a GPU")
        return self.binary_op(lhs, rhs, op)

    def create_shl(self, lhs: Any, rhs: Any) -> Any:
        return self._shift(lhs, rhs, np.left_shift, "u")

    def create_lshr(self, lhs: Any, rhs: Any) -> Any:
        return self._shift(lhs, rhs, np.right_shift, "u")

    def create_ashr(self, lhs: Any, rhs: Any) -> Any:
        return self._shift(lhs, rhs, np.right_shift, "i")

    def _shift(self, lhs: Any, rhs: Any, op: Callable[..., Any], sign: str) -> Any:
        size, width = lhs.data.itemsize, lhs.dtype.primitive_bitwidth
        if compact(rhs.data).view(f"u{size}").max() >= width:
            warn(f"a shift of {lhs.dtype} is not by 0 to {width - 1}, so it is undefined on a GPU")
        return self.binary_op(lhs, rhs, _on_integers(op, sign))

    def create_umulhi(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, _on_integers(arithmetic.high_product, "u"))

    # Dots

    def create_dot(self, a: Any, b: Any, acc: Any, precision: Any, imprecise: int) -> Any:
        if a.dtype.is_fp32() and precision.name in _SPLIT_DOTS:
            return self._split_dot(a, b, acc, precision.name)
        tf32 = precision == ir.INPUT_PRECISION.TF32

        def plus(start: Any) -> Any:
            sums = dots.dot(a, b, start, tf32, imprecise, self.warps, self.model)
            return handle_of(sums, acc.dtype)

        result = plus(acc)
        if not imprecise and not acc.data.any():  # so not for FP8 on Hopper's tensor cores
            result.attr["plus"] = plus
        return result

    def _split_dot(self, a: Any, b: Any, acc: Any, precision: str) -> Any:
        """The dots of the operands' parts, smallest first. An Inf makes NaNs of the small ones,
        which Triton therefore drops."""
        tf32 = precision == "TF32x3"
        a_parts, b_parts = (_tf32_parts(x) if tf32 else _bf16_parts(x) for x in (a, b))
        total = TensorHandle(np.zeros(acc.data.shape, np.float32), acc.dtype)
        for i, j in _SPLIT_DOTS[precision]:
            if i == j == 0:
                total = TensorHandle(np.where(np.isnan(total.data), 0, total.data), acc.dtype)
            total = self.create_dot(a_parts[i], b_parts[j], total, ir.INPUT_PRECISION.TF32, 0)
        return self.binary_op(total, acc, np.add)

    def create_dot_scaled(
        self,
        a: Any, a_scales: Any, a_type: Any,
        b: Any, b_scales: Any, b_type: Any,
        fast_math: bool, a_packs_k: bool, b_packs_k: bool, acc: Any,
    ) -> Any:  # fmt: skip
        """Where no instruction applies the scales, Triton scales the operands in 16 bits."""
        if a_packs_k and b_packs_k and not TRACER.get():
            sums = dots.scaled_in_core(a, a_scales, b, b_scales, acc, self.model)
            if sums is not None:
                return handle_of(sums, acc.dtype)
        wide = tl.float16 if a.dtype.is_fp16() or b.dtype.is_fp16() else tl.bfloat16
        left = dots.scaled(a, a_scales, wide, summed=-1, packs_k=a_packs_k)
        right = dots.scaled(b, b_scales, wide, summed=-2, packs_k=b_packs_k)
        return self.create_dot(left, right, acc, ir.INPUT_PRECISION.IEEE, 0)

    # Debugging

    def create_assert(self, condition: Any, message: str) -> None:
        if not values_of(condition).all():
            text = f"an assertion fails ({message})" if message else "an assertion fails"
            if self.debugging:
                raise SimulationError(f"{kernel_line()}, program {self.grid_idx}: {text}")
            warn(f"{text}. A GPU checks it only with debug=True or TRITON_DEBUG=1")

    def create_assume(self, condition: Any) -> None:
        if not condition.data.all():
            warn("the condition of tl.assume is false, so what the GPU computes is undefined")

    def create_print(self, prefix: str, hex: bool, handles: list[Any], _: Any) -> None:
        with np.printoptions(formatter={"int": "{:#x}".format} if hex else None):
            arrays = [x.data.view(f"u{x.data.itemsize}") if hex else values_of(x) for x in handles]
            print(f"pid {self.grid_idx}{prefix.rstrip()}", *arrays)

    def create_grid_dependency_wait(self) -> None:
        """Launches do not overlap here."""

    create_grid_dependency_launch_dependents = create_grid_dependency_wait


def _on_integers(op: Callable[..., Any], sign: str) -> Callable[[Array, Array], Array]:
    """`op` on the same bits as signed ("i") or unsigned ("u") integers."""
    return lambda x, y: op(*(v.view(f"{sign}{v.itemsize}") for v in (x, y))).view(x.dtype)


def _tf32_parts(x: Any) -> list[Any]:
    large = dots.cut_to_tf32(
        np.where(np.isnan(x.data), x.data, (x.data.view(np.uint32) + 0x1000).view(np.float32))
    )  # `cvt.rna`
    return [TensorHandle(part, x.dtype) for part in (large, x.data - large)]


def _bf16_parts(x: Any) -> list[Any]:
    parts, rest = [], x.data
    for _ in range(3):
        parts.append(handle_of(rest, tl.bfloat16))
        rest = rest - values_of(parts[-1])
    return parts
