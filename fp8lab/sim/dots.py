"""`tl.dot` and `tl.dot_scaled` as Triton lowers them for each target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..reference.cores.models import HOPPER, TensorCore
from ..reference.cores.tensor_core import BlockScales, accumulate
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import decode
from ..reference.numerics.formats import (
    BF16,
    E2M1,
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    E8M0,
    FP16,
    Format,
)
from ..reference.numerics.layouts import unpack_fp4
from .errors import SimulationError
from .values import format_of, handle_of, values_of


@dataclass(frozen=True)
class Lowering:
    """A dot of these `formats` becomes an FP8 instruction if its rows, columns and warps are these
    multiples. Other FP8 dots are widened to fp16. Only a target that `promotes` heeds
    `max_num_imprecise_acc`."""

    formats: tuple[Format, ...] = (E4M3, E5M2)
    rows: int = 1
    columns: int = 1
    warps: int = 1
    promotes: bool = False


_LOWERINGS = {
    "sm_80": Lowering(formats=()),
    "sm_89": Lowering(),
    "sm_90": Lowering(rows=64, columns=16, warps=4, promotes=True),
    "sm_100": Lowering(rows=64, columns=8, warps=4),
    "gfx942": Lowering(formats=(E4M3FNUZ, E5M2FNUZ)),
}
_NEVER_PROMOTE = 2**30
_SCALED_ROWS = 128  # with fewer, Triton applies block scales itself


def lowering_for(model: TensorCore) -> Lowering:
    if model.target not in _LOWERINGS:
        raise ValueError(f"model.target must be one of {', '.join(_LOWERINGS)}, got {model.target}")
    # A core that adds its accumulator afterwards is mma.sync, which takes any shape.
    return Lowering() if model.adds == "afterwards" else _LOWERINGS[model.target]


def default_imprecise(model: TensorCore) -> int:
    """Triton's default for `max_num_imprecise_acc`. Where it is 0, Triton turns
    `acc += tl.dot(a, b)` into `tl.dot(a, b, acc)`, so that the sum is never promoted."""
    return _NEVER_PROMOTE if lowering_for(model).promotes else 0


def dot(
    a: Any, b: Any, acc: Any, tf32: bool, imprecise: int, warps: int, model: TensorCore
) -> Array:
    """`imprecise` is `max_num_imprecise_acc`: how many products to sum between promotions."""
    left, right, start = values_of(a), values_of(b), values_of(acc)
    formats, depth = (format_of(a.dtype), format_of(b.dtype)), left.shape[-1]
    if E4M3 in formats and model.target == "sm_80":
        raise SimulationError("a kernel multiplies e4m3, which Triton does not compile for Ampere")
    tf32 = tf32 and a.dtype.is_fp32()
    if tf32:
        left, right = (cut_to_tf32(x) for x in (left, right))
    if left.ndim == 2 and acc.dtype.is_fp32():
        if formats[0] and formats[1] and sums_in_fp8_core(a, b, acc, imprecise, warps, model):
            promoted = lowering_for(model).promotes and imprecise <= depth
            every = -(-imprecise // 32) * 32 if promoted else None
            return accumulate(left, right.T, (formats[0], formats[1]), model, start, every)
        if set(formats) <= {E4M3, E5M2} and depth >= 32:
            order = _widened_order(depth) if model.target.startswith("sm") else slice(None)
            return accumulate(left[:, order], right[order].T, (FP16, FP16), model.half, start)
        if tf32 or a.dtype.primitive_bitwidth == 16:
            format = FP16 if a.dtype.is_fp16() else BF16  # tf32 has bf16's exponents
            core = model.tf32 if tf32 else model.half
            return accumulate(left, right.T, (format, format), core, start)
    wide = np.int64 if a.dtype.is_int() else np.float64
    return left.astype(wide) @ right.astype(wide) + start


def sums_in_fp8_core(
    a: Any, b: Any, acc: Any, imprecise: int, warps: int, model: TensorCore = HOPPER
) -> bool:
    """Whether the dot becomes FP8 instructions, whose sums may keep few bits."""
    if a.data.ndim != 2 or not acc.dtype.is_fp32():
        return False
    (rows, depth), columns, own = a.data.shape, b.data.shape[1], lowering_for(model)
    fp8 = {format_of(a.dtype), format_of(b.dtype)} <= set(own.formats)
    fits = rows % own.rows == 0 and columns % own.columns == 0 and warps % own.warps == 0
    return fp8 and fits and depth >= model.products and (imprecise >= 32 or not own.promotes)


def scaled_in_core(
    a: Any, a_scales: Any, b: Any, b_scales: Any, acc: Any, model: TensorCore
) -> Array | None:
    """`tl.dot_scaled` of operands that are packed along K, if an instruction applies the scales.
    Otherwise None: Triton then multiplies the `scaled` operands in 16 bits."""
    of_a, of_b = (E2M1 if x.dtype.is_int() else format_of(x.dtype) for x in (a, b))
    if not (model.block_scales and of_a and of_b and max(of_a.bits, of_b.bits) <= 8):
        return None
    if a_scales is None or b_scales is None or a.data.ndim != 2 or len(a.data) % _SCALED_ROWS:
        return None
    left, right = _elements(a, -1, True), _elements(b, -2, True).T
    depth, format = left.shape[1], E8M0 if a_scales.dtype.is_int() else E4M3
    scales = BlockScales(_factors(a_scales, depth), _factors(b_scales, depth), format)
    return accumulate(left, right, (of_a, of_b), model, values_of(acc), scales=scales)


def scaled(operand: Any, scales: Any, dtype: Any, summed: int, packs_k: bool) -> Any:
    """An operand of `tl.dot_scaled` times its scales, in `dtype`. `summed` is its K axis."""
    values = _elements(operand, summed, packs_k)
    if scales is not None:
        values = values * _factors(scales, values.shape[summed]).swapaxes(summed, -1)
    return handle_of(values, dtype)


def _elements(operand: Any, summed: int, packs_k: bool) -> Array:
    if not operand.dtype.is_int():
        return values_of(operand)
    axis = summed if packs_k else -3 - summed
    codes = unpack_fp4(operand.data.view(np.uint8).swapaxes(axis, -1)).swapaxes(axis, -1)
    return decode(codes, E2M1)


def _factors(scales: Any, depth: int) -> Array:
    """The scale of each element, with K last."""
    factors = decode(scales.data, E8M0) if scales.dtype.is_int() else values_of(scales)
    return np.repeat(factors, depth // factors.shape[-1], axis=-1)


def cut_to_tf32(x: Array) -> Array:
    return np.where(np.isnan(x), x, (x.view(np.uint32) & 0xFFFFE000).view(np.float32))


def _widened_order(depth: int) -> Array:
    """FP8 operands that are widened to fp16 keep their registers, so in every 32 values of K
    one step takes the even pairs, and the next step the odd ones."""
    return np.arange(depth).reshape(-1, 8, 2, 2).swapaxes(1, 2).ravel()
