"""`kernels.rms_norm_quantize` and `kernels.swiglu_quantize`: check the arguments, call the ops."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...reference.numerics.arrays import check_choice
from ...reference.numerics.blocks import as_block
from ...reference.numerics.formats import Format
from ...reference.numerics.quantized import Quantized
from ...reference.numerics.scaling import RULES, check_amax_bounds
from ...reference.ops.fused_casts.arguments import as_gating, check_gate_and_up, check_norm
from ..device import check_float_tensor
from ..launching import planned
from ..quantization.api import as_quantized, kernel_format
from ..registry import without_gradient
from .launch import norm_and_cast, swiglu_and_cast

_LONGEST_ROW = 1 << 15  # a norm holds a whole row in registers


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    format: Format | str = "e4m3",
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    block: Sequence[int] | int | None = -1,
    rule: str = "amax",
    amax_floor: float = 0.0,
    amax_cap: float = math.inf,
) -> Quantized | tuple[Quantized, Tensor]:
    """RMSNorm of x (..., H), computed in float32 and quantized, with one read of x.

    The arguments are those of `reference.rms_norm_quantize`, and the result is as `quantize`'s.
    With a `residual`, `x + residual` is normalised, and the result is a pair whose second is that
    sum in the residual's dtype. No input is overwritten.
    """
    return _rms_norm_quantize(x, weight, residual, eps, format, block, rule, amax_floor, amax_cap)


@planned
def _rms_norm_quantize(x: Tensor, weight: Tensor, residual: Any, eps: float, *cast: Any) -> Any:
    check_float_tensor(x, "x")
    check_float_tensor(weight, "weight", x.device)
    if residual is not None:
        check_float_tensor(residual, "residual", x.device)
    check_norm(x.shape, weight.shape, None if residual is None else residual.shape, eps)
    if x.shape[-1] > _LONGEST_ROW:
        raise ValueError(f"x must have rows of at most {_LONGEST_ROW:,}, got {x.shape[-1]:,}")
    format, block, rule, *bounds = _checked_cast(x.shape, *cast)
    arguments = x, weight, residual, float(eps), format.name, block, rule, *bounds
    codes, descales, whole, total = without_gradient("rms_norm_quantize", norm_and_cast, *arguments)
    out = as_quantized(codes, descales, format, block, rule, whole)
    if residual is None:
        return out
    # The call above marks the sum as a constant, like the descales. A backward pass must raise.
    return out, *without_gradient("rms_norm_quantize", lambda *_: (total,), x, residual)


def swiglu_quantize(
    x: Tensor,
    format: Format | str = "e4m3",
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    interleaved: bool | None = None,
    block: Sequence[int] | int | None = -1,
    rule: str = "amax",
    amax_floor: float = 0.0,
    amax_cap: float = math.inf,
) -> Quantized:
    """The gated activation of x (..., 2 * I), computed in float32 and quantized, with one read.

    The arguments are those of `reference.swiglu_quantize`, and the result is as `quantize`'s.
    """
    gating = activation, limit, alpha, beta, interleaved
    return _swiglu_quantize(x, gating, format, block, rule, amax_floor, amax_cap)


@planned
def _swiglu_quantize(x: Tensor, gating: tuple[Any, ...], *cast: Any) -> Quantized:
    check_float_tensor(x, "x")
    check_gate_and_up(x.shape)
    format, block, rule, *bounds = _checked_cast((*x.shape[:-1], x.shape[-1] // 2), *cast)
    arguments = x, *as_gating(*gating), format.name, block, rule, *bounds
    codes, descales, whole = without_gradient("swiglu_quantize", swiglu_and_cast, *arguments)
    return as_quantized(codes, descales, format, block, rule, whole)


def _checked_cast(
    shape: Sequence[int], format: Any, block: Any, rule: str, amax_floor: float, amax_cap: float
) -> tuple[Any, ...]:
    """`quantize`'s keywords, for an output of this shape."""
    format = kernel_format(format)
    check_choice(rule, RULES, "rule")
    check_amax_bounds(amax_floor, amax_cap)
    if format.bits == 4 and shape[-1] % 2:
        raise ValueError(f"x must give an even width to be packed as e2m1, got {shape[-1]}")
    return format, as_block(block, len(shape)), rule, float(amax_floor), float(amax_cap)
