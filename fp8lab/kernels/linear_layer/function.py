"""`kernels.linear`: check the arguments, and join the two passes by autograd."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...reference.ops.linear.recipes import LinearRecipe
from ...reference.ops.linear.shapes import check_linear
from ..device import check_float_tensor
from ..seeds import draw_seed
from .casts import kernel_recipe
from .passes import backward_op, forward_op


def linear(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, recipe: LinearRecipe | str = "rowwise"
) -> Tensor:
    """`x @ w.T + bias` for x (..., K) and w (N, K), with each of its three matmuls quantized.

    `recipe` is "tensorwise", "rowwise", "blockwise", "mxfp8", "nvfp4" or a `LinearRecipe`, as in
    `reference.linear`. The result has x's dtype, or autocast's; the casts always start from the
    tensors as they are. Stochastic rounding draws its seed from torch's generator.
    """
    check_float_tensor(x, "x")
    check_float_tensor(w, "w", x.device)
    if bias is not None:
        check_float_tensor(bias, "bias", x.device)
    check_linear(x.shape, w.shape, None if bias is None else bias.shape)
    recipe, kind = kernel_recipe(recipe), x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    tokens, (features, depth) = x.reshape(math.prod(x.shape[:-1]), w.shape[1]), w.shape
    if recipe.w.format == "e2m1" and (features % 2 or depth % 2):
        raise ValueError(f"w must have even sides to be packed as FP4, got {tuple(w.shape)}")
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, w, bias)):
        out = _Linear.apply(tokens, w, bias, recipe.text, dtype, recipe.dout.rounding)
    else:
        out = forward_op(tokens, w, bias, recipe.text, dtype, False, False)[0]
    return out.view(*x.shape[:-1], features)


class _Linear(torch.autograd.Function):
    """It keeps the transposed casts of x and w for the backward pass, and not x and w."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, recipe: str, dtype: Any, rounding: str
    ) -> Any:
        out, *kept = forward_op(x, w, bias, recipe, dtype, *ctx.needs_input_grad[:2])
        ctx.save_for_backward(*kept)
        ctx.recipe, ctx.rounding = recipe, rounding
        ctx.dtypes = x.dtype, w.dtype, None if bias is None else bias.dtype
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> Any:
        needs_dx, needs_dw, needs_dbias = ctx.needs_input_grad[:3]
        seed = draw_seed(dout.device) if ctx.rounding == "stochastic" else None
        options = (ctx.recipe, *ctx.dtypes[:2], needs_dx, needs_dw)
        gradients = backward_op(dout, list(ctx.saved_tensors), seed, *options)
        dx, dw = gradients[0] if needs_dx else None, gradients[-1] if needs_dw else None
        dbias = dout.sum(0, dtype=torch.float32).to(ctx.dtypes[2]) if needs_dbias else None
        return dx, dw, dbias, None, None, None
