"""`kernels.attention`: validate, allocate, launch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ...reference.attn.shapes import attention_shape, check_mask, softmax_scale_or_default
from ...reference.recipes import FP8LAB, Recipe, as_recipe
from ..device import check_float_tensor, launching_on
from ..offsets import device_offsets
from .backward import backward
from .cast import Codes, cast
from .forward import forward
from .padding import Tokens
from .plan import Plan

_NAME = "fp8lab.kernels.attention"
_MOST_DIM = 256


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    layout: str | None = None,
    causal_align: str = "bottom_right",
    recipe: Recipe | str = "fp8lab",
    return_lse: bool = False,
    check_seqlens: bool = True,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Differentiable attention with every matmul on FP8 tensor cores.

    The arguments are those of `reference.attention`. q, k and v are bf16, fp16 or float32 with any
    strides, and are quantized here; the output and gradients have their dtype. With `return_lse`
    the result is `(out, lse)`; the LSE is float32 and carries no gradient.

    Nothing waits for the GPU, except that a `cu_seqlens` tensor on it is read and checked the first
    time it is seen. `check_seqlens=False` skips that: wrong offsets then give wrong values, but no
    access out of bounds.
    """
    _check_tensors(q, k, v)
    shape = attention_shape(q, k, v, None, cu_seqlens_q, cu_seqlens_k, layout)
    check_mask(causal, causal_align)
    if shape.dim > _MOST_DIM:
        raise ValueError(f"q must have a head dim of at most {_MOST_DIM}, got {shape.dim}")
    if replace(as_recipe(recipe), name=FP8LAB.name) != FP8LAB:
        raise ValueError(f"recipe must be 'fp8lab', the one this kernel has, got {recipe!r}")

    def tokens(cu_seqlens: Any, count: int, name: str) -> Tokens:
        if shape.packed:
            cu_seqlens = device_offsets(cu_seqlens, count, name, q.device, check_seqlens)
        return Tokens(cu_seqlens, count, shape.sequences)

    plan = Plan(
        tokens(cu_seqlens_q, shape.q_tokens, "cu_seqlens_q"),
        tokens(cu_seqlens_k, shape.k_tokens, "cu_seqlens_k"),
        shape.heads,
        shape.kv_heads,
        shape.dim,
        softmax_scale_or_default(softmax_scale, shape.dim),
        causal_align if causal else None,
    )
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    with launching_on(q.device, _NAME):
        out, lse = _Attention.apply(q, k, v, plan, shape.layout, training)
    return (out, lse) if return_lse else out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        plan: Plan,
        layout: str,
        training: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        batch = () if layout == "thd" else (plan.queries.sequences,)
        out = q.new_empty(q.shape)
        lse = q.new_empty((*batch, plan.heads, plan.queries.count), dtype=torch.float32)
        ctx.mark_non_differentiable(lse)
        ctx.plan, ctx.layout, ctx.k_shape = plan, layout, k.shape
        if not q.numel() or not k.numel():
            return out.zero_(), lse.fill_(-torch.inf)

        def view(x: torch.Tensor) -> torch.Tensor:
            return _as_bshd(x, layout, plan)

        q_codes = cast(view(q), plan.queries, by_token=True, by_channel=training)
        k_codes = cast(view(k), plan.keys, by_token=True, by_channel=training)
        v_codes = cast(view(v), plan.keys, by_token=training, by_channel=True)
        row_stats = forward(plan, q_codes, k_codes, v_codes, view(out), lse, training)
        ctx.save_for_backward(
            out, row_stats, *q_codes, *k_codes, *v_codes._replace(by_channel=None)
        )
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grads = [dout.new_empty(shape) for shape in (dout.shape, ctx.k_shape, ctx.k_shape)]
        if not all(grad.numel() for grad in grads):
            return (*(grad.zero_() for grad in grads), None, None, None)
        out, row_stats, *saved = ctx.saved_tensors
        q, k, v = (Codes(*saved[at : at + 3]) for at in (0, 3, 6))
        dout, out, dq, dk, dv = (_as_bshd(x, ctx.layout, ctx.plan) for x in (dout, out, *grads))
        with launching_on(dout.device, _NAME):
            do = cast(dout, ctx.plan.queries, by_token=True, by_channel=True)
            backward(ctx.plan, (q, k, v, do), out, row_stats, (dq, dk, dv))
        return (*grads, None, None, None)


def _as_bshd(x: torch.Tensor, layout: str, plan: Plan) -> torch.Tensor:
    """A view. Packed sequences all start from the same memory, so their batch stride is 0."""
    if layout == "thd":
        return x.as_strided((plan.queries.sequences, *x.shape), (0, *x.stride()))
    return x.transpose(1, 2) if layout == "bhsd" else x


def _check_tensors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_float_tensor(x, name)
        if x.dtype != q.dtype:
            raise TypeError(f"{name} must have q's dtype {q.dtype}, got {x.dtype}")
        if x.device != q.device:
            raise ValueError(f"{name} must be on q's device {q.device}, got {x.device}")
