"""`kernels.attention` and `kernels.attention_backward`: validate, and call the ops."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from ...reference.numerics.quantized import Quantized
from ...reference.ops.attention.options import attention_options, check_given, check_slopes
from ...reference.ops.attention.recipes import Recipe, as_recipe
from ...reference.ops.attention.shapes import attention_shape
from ..device import check_float_tensor
from ..quantized import FP8_DTYPES
from .call import Call
from .inputs import as_seed, checked_copies, draw_dropout_seed, named_inputs, named_params
from .ops import attention_backward_op, attention_op
from .scheme import TORCH_DTYPES

_MOST_DIM = 256
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window: tuple[int, int] | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    layout: str | None = None,
    causal_align: str = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | torch.Tensor | None = None,
    lse_base: str | int = "e",
    lse_layout: str | None = None,
    empty_lse: float = -math.inf,
    recipe: Recipe | str = "fp8lab",
    fp8_params: Mapping[str, Any] | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    return_amax: bool = False,
    check_seqlens: bool = True,
) -> Any:
    """Differentiable FP8 attention under a recipe.

    The arguments are those of `reference.attention`. Each of q, k and v is a bf16, fp16 or float32
    tensor with any strides, which is quantized here, or is FP8 or `Quantized` already and gets no
    gradient. The output has `out_dtype`, by default that of the inputs, or bf16. Under a recipe
    with FP8 results, FP8 inputs and no `out_dtype` give a `Quantized`.

    With `return_lse` or `return_amax` the result is `(out, [lse], [amax_s, amax_o])`; those are
    float32 and carry no gradient. With no `dropout_seed`, one is drawn from torch's generator.

    Nothing waits for the GPU, except that a `cu_seqlens` tensor on it is read and checked the first
    time it is seen. `check_seqlens=False` skips that: wrong offsets then give wrong values, but no
    access out of bounds.
    """
    call = attention_call(
        {"q": q, "k": k, "v": v},
        causal=causal, softmax_scale=softmax_scale, window=window, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, layout=layout, causal_align=causal_align, softcap=softcap,
        alibi_slopes=alibi_slopes, dropout_p=dropout_p, dropout_seed=dropout_seed,
        lse_base=lse_base, lse_layout=lse_layout, empty_lse=empty_lse, recipe=recipe,
        fp8_params=fp8_params, out_dtype=out_dtype, return_amax=return_amax,
        check_seqlens=check_seqlens,
    )  # fmt: skip
    if torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors.values()):
        call = call._replace(flags=(*call.flags, "training"))
    out, descale, lse, *amaxes = attention_op(*call.pack())[:5]
    results = [_result(out, descale)]
    results += ([lse] if return_lse else []) + (amaxes if return_amax else [])
    return tuple(results) if len(results) > 1 else results[0]


def attention_backward(
    q: Any,
    k: Any,
    v: Any,
    dout: Any,
    *,
    out: Any,
    lse: torch.Tensor,
    delta: torch.Tensor | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """`(dq, dk, dv)` from a forward's `out` and `lse`, whichever kernel made them.

    `delta`, laid out as `lse`, replaces `rowsum(out * dout)`; `out` may then be None. The options
    are those of `attention`, and dropout needs the forward's `dropout_seed`. `return_amax` adds
    `amax_dQ, amax_dK, amax_dV, amax_dP`.
    """
    given = {"q": q, "k": k, "v": v, "dout": dout}
    if options.get("dropout_p") and options.get("dropout_seed") is None:
        raise ValueError("dropout_seed must be that of the forward pass, got None")
    for name, x in (("lse", lse), ("delta", delta)):
        if x is not None:
            check_float_tensor(x, name)
    if out is not None:
        given["out"] = out
    call = attention_call(given, **options)
    check_given(call.shape, call.options, out, lse, delta)
    tensors = {name: x.detach() for name, x in call.tensors.items()}
    device = next(iter(tensors.values())).device
    for name, x in (("lse", lse), ("delta", delta)):
        if x is not None:
            tensors[name] = _beside(x, name, device)
    results = attention_backward_op(*call._replace(tensors=tensors).pack())
    grads = [_result(results[i], results[i + 3]) for i in range(3)]
    return (*grads, *results[6:]) if "amax" in call.flags else tuple(grads)


def attention_call(
    given: Mapping[str, Any],
    /,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window: tuple[int, int] | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    layout: str | None = None,
    causal_align: str = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | torch.Tensor | None = None,
    lse_base: str | int = "e",
    lse_layout: str | None = None,
    empty_lse: float = -math.inf,
    recipe: Recipe | str = "fp8lab",
    fp8_params: Mapping[str, Any] | None = None,
    out_dtype: torch.dtype | None = None,
    return_amax: bool = False,
    check_seqlens: bool = True,
) -> Call:
    recipe = as_recipe(recipe)
    copies, device, dtype = checked_copies(given)
    q, k, v = copies["q"], copies["k"], copies["v"]
    shape = attention_shape(q, k, v, copies.get("dout"), cu_seqlens_q, cu_seqlens_k, layout)
    options = attention_options(
        shape, softmax_scale, causal, window, causal_align, softcap, dropout_p,
        lse_base, lse_layout, empty_lse,
    )  # fmt: skip
    for name, dim in (("q", shape.dim), ("v", shape.v_dim)):
        if dim > _MOST_DIM:
            raise ValueError(f"{name} must have a head dim of at most {_MOST_DIM}, got {dim}")
    if out_dtype is not None and out_dtype not in _FLOATS:
        raise TypeError(f"out_dtype must be bfloat16, float16 or float32, got {out_dtype!r}")

    params = named_params(fp8_params, recipe, device)
    packing = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    tensors = named_inputs(copies, shape, params, packing)
    tensors.update(params)
    if shape.packed:
        for name, offsets in packing.items():
            tensors[name] = offsets if isinstance(offsets, torch.Tensor) else torch.tensor(offsets)
    if alibi_slopes is not None:
        check_float_tensor(alibi_slopes, "alibi_slopes")
        check_slopes(alibi_slopes, shape)
        if alibi_slopes.requires_grad and torch.is_grad_enabled():
            raise ValueError("alibi_slopes must not require a gradient: the kernels give it none")
        tensors["alibi_slopes"] = _beside(alibi_slopes, "alibi_slopes", device)
    if options.dropout_p:
        seed = draw_dropout_seed(device) if dropout_seed is None else dropout_seed
        tensors["dropout_seed"] = as_seed(seed, device)
    elif dropout_seed is not None:
        raise ValueError(f"dropout_seed needs a dropout_p above 0, got {dropout_p}")

    wanted = {"amax": return_amax, "check": check_seqlens}
    wanted["codes"] = dtype is None and out_dtype is None
    flags = tuple(flag for flag, on in wanted.items() if on)
    return Call(tensors, shape, options, recipe.text, out_dtype or dtype or torch.bfloat16, flags)


def _beside(x: torch.Tensor, name: str, device: torch.device) -> torch.Tensor:
    if x.device != device:
        raise ValueError(f"{name} must be on q's device {device}, got {x.device}")
    return x.detach()


def _result(x: torch.Tensor, descale: torch.Tensor) -> torch.Tensor | Quantized:
    if x.dtype not in FP8_DTYPES:
        return x
    format = next(format for format, dtype in TORCH_DTYPES.items() if dtype == x.dtype)
    return Quantized(x, descale, format)
