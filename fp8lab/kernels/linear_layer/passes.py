"""The forward and the backward pass, each one custom op. They call only other ops, so they also
tell `torch.compile` the shapes of their results. `text` is a recipe's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference.numerics.quantized import Quantized
from ...reference.ops.linear.recipes import from_text
from ..matmul.api import scaled_matmul
from ..quantized import restored
from ..registry import custom_op
from .casts import cast_both_ways, from_parts

_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def _forward(
    x: Tensor, w: Tensor, bias: Tensor | None, text: str, dtype: torch.dtype,
    needs_dx: bool, needs_dw: bool,
) -> list[Tensor]:  # fmt: skip
    """The output, followed by the cast of w.T if dx needs it, and that of x.T if dw does."""
    recipe = from_text(text)
    a, x_turned = cast_both_ways(x, recipe.x, recipe.rotation, (True, needs_dw))
    b, w_turned = cast_both_ways(w, recipe.w, None, (True, needs_dx))
    operands = from_parts(a, recipe.x), from_parts(b, recipe.w)
    return [_product(*operands, recipe.forward_accumulator, dtype, bias), *w_turned, *x_turned]


def _backward(
    dout: Tensor, kept: Sequence[Tensor], seed: Tensor | None, text: str,
    x_dtype: torch.dtype, w_dtype: torch.dtype, needs_dx: bool, needs_dw: bool,
) -> list[Tensor]:  # fmt: skip
    """dx and dw, or those of them that are needed."""
    recipe, gradients = from_text(text), []
    casts = cast_both_ways(dout, recipe.dout, recipe.rotation, (needs_dx, needs_dw), seed)
    others = (kept[:3], recipe.w, x_dtype), (kept[-3:], recipe.x, w_dtype)
    for a, (b, cast, dtype) in zip(casts, others, strict=True):
        if a:
            operands = from_parts(a, recipe.dout), from_parts(b, cast)
            gradients.append(_product(*operands, recipe.backward_accumulator, dtype))
    return gradients


forward_op = custom_op("linear", _forward)(_forward)
backward_op = custom_op("linear_backward", _backward)(_backward)


def _product(
    a: Quantized, b: Quantized, accumulator: str, dtype: torch.dtype, bias: Tensor | None = None
) -> Any:
    if _suits_fp8_matmul(a) and _suits_fp8_matmul(b):
        return scaled_matmul(a, b, bias=bias, out_format=_FORMATS[dtype], accumulator=accumulator)
    # Hopper cannot multiply FP4. A code times an e4m3 descale is exact even in TF32, so the
    # tensors' own descales come after the sum.
    depth = min(a.shape[1], b.shape[1])  # packing may have added a zero to one of them
    with torch.autocast(a.codes.device.type, enabled=False):
        out = restored(a, "a", whole=False)[:, :depth] @ restored(b, "b", whole=False)[:, :depth].T
    for x in (a, b):
        out = out if x.tensor_descale is None else out * x.tensor_descale
    return (out if bias is None else out + bias).to(dtype)


def _suits_fp8_matmul(x: Quantized) -> bool:
    return not x.packed and (x.block is None or x.block[-1] != 16)
