"""`kernels.attention` and `kernels.attention_backward`: check the arguments, and call the ops."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ...reference.numerics.quantized import Quantized
from ...reference.ops.attention.options import attention_options, check_given, check_slopes
from ...reference.ops.attention.recipes import Recipe, as_recipe
from ...reference.ops.attention.shapes import attention_shape
from ..seeds import as_seed
from . import ops
from .call import Call, Tensors, flat
from .inputs import (
    check_out_dtype,
    checked_inputs,
    checked_on,
    checked_terms,
    draw_dropout_seed,
    params_on,
    scaled_inputs,
)
from .scheme import FORMAT_OF

_LARGEST_DIM = 256
_IMMUTABLE = frozenset((type(None), bool, int, float, str, torch.dtype, Recipe))
_MOST_KNOWN_CALLS = 4096
_known_calls: dict[Any, tuple[Call, str]] = {}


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
    mask: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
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
    differentiable_lse: bool = False,
) -> Any:
    """Differentiable FP8 attention under a recipe, which says what is cast and at which scales.

    The arguments are those of `reference.attention`. Each of q, k and v is a bf16, fp16 or float32
    tensor with any strides, which is quantized here, or is FP8 or `Quantized` already and gets no
    gradient. The output has `out_dtype`, by default that of the inputs, or bf16. Under a recipe
    with FP8 results, FP8 inputs and no `out_dtype` give a `Quantized`.

    With `return_lse` or `return_amax` the result is `(out, [lse], [amax_s, amax_o])`; those are
    float32 and carry no gradient, except for the LSE under `differentiable_lse`, which ring
    attention needs. `bias` and `sinks` get gradients if they require them. With no `dropout_seed`,
    one is drawn from torch's generator.

    Nothing waits for the GPU, except that a `cu_seqlens` tensor on it is read and checked the first
    time it is seen. `check_seqlens=False` skips that: wrong offsets then give wrong values, but no
    access out of bounds.
    """
    if differentiable_lse and not return_lse:
        raise ValueError("differentiable_lse needs return_lse=True")
    prepared = _prepared(
        {"q": q, "k": k, "v": v},
        causal=causal, softmax_scale=softmax_scale, window=window, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, layout=layout, causal_align=causal_align, softcap=softcap,
        alibi_slopes=alibi_slopes, dropout_p=dropout_p, dropout_seed=dropout_seed,
        lse_base=lse_base, lse_layout=lse_layout, empty_lse=empty_lse, recipe=recipe,
        fp8_params=fp8_params, out_dtype=out_dtype, return_amax=return_amax,
        check_seqlens=check_seqlens, mask=mask, bias=bias, sinks=sinks,
        differentiable_lse=differentiable_lse,
    )  # fmt: skip
    found = ops.forward(*prepared)
    results: list[Any] = [_result(found.out, found.descale)]
    results += [found.lse] if return_lse else []
    results += [found.amax_s, found.amax_o] if return_amax else []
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
    dlse: torch.Tensor | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """`(dq, dk, dv)` from a forward's `out` and `lse`, whichever kernel made them.

    `delta`, laid out as `lse`, replaces `rowsum(out * dout)`; `out` may then be None. `dlse` is
    the gradient that arrives at the LSE. The options are those of `attention`, and dropout needs
    the forward's `dropout_seed`. A `bias` adds `dbias` to the result, `sinks` add `dsinks`, and
    `return_amax` then adds `amax_dQ, amax_dK, amax_dV, amax_dP`.
    """
    if options.get("dropout_p") and options.get("dropout_seed") is None:
        raise ValueError("dropout_seed must be that of the forward pass, got None")
    given = {"q": q, "k": k, "v": v, "dout": dout} | ({} if out is None else {"out": out})
    with torch.no_grad():
        call, tensors = checked_call(given, **options)
        of_rows: dict[str, Any] = {"lse": lse, "delta": delta, "dlse": dlse}
        for name, x in of_rows.items():
            checked_on(tensors.first.device, x, name)
        check_given(call.shape, call.options, out, lse, delta)
        if dlse is not None and dlse.shape != lse.shape:
            raise ValueError(
                f"dlse must have the LSE's shape {tuple(lse.shape)}, got {tuple(dlse.shape)}"
            )
        call = replace(
            call, differentiable_lse=dlse is not None, dbias=tensors.bias is not None,
            dsinks=tensors.sinks is not None,
        )  # fmt: skip
        found = ops.backward(call, *flat(tensors._replace(**of_rows)))
    others = found.dbias, found.dsinks, *found[6:10]
    return (*map(_result, found[:3], found[3:6]), *[x for x in others if x is not None])


def _prepared(given: dict[str, Any], /, **options: Any) -> tuple[Call, str, list[torch.Tensor]]:
    """`checked_call`, with its tensors `flat`. A training loop makes the same call at every step,
    so one that has no tensors but q, k and v is checked only once."""
    inputs = list(given.values())
    key = None if torch.compiler.is_compiling() else _key_of(inputs, options)
    if key is not None and (known := _known_calls.get(key)):
        return *known, inputs
    call, checked = checked_call(given, **options)
    names, tensors = flat(checked)
    if key is not None and list(map(id, tensors)) == list(map(id, inputs)):
        if len(_known_calls) >= _MOST_KNOWN_CALLS:
            _known_calls.clear()
        _known_calls[key] = call, names
    return call, names, tensors


def _key_of(inputs: list[Any], options: dict[str, Any]) -> tuple[Any, ...] | None:
    """All that the checks depend on, or None unless the arguments are plain tensors and values."""
    window = options["window"]
    values = (
        *(options | {"window": None}).values(),
        *(window if type(window) is tuple else [window]),
    )
    types = tuple(map(type, values))
    if not _IMMUTABLE.issuperset(types) or any(type(x) is not torch.Tensor for x in inputs):
        return None
    kind = "cuda" if inputs[0].is_cuda else "cpu"
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    forms = [(x.shape, x.dtype, x.device, x.requires_grad) for x in inputs]
    return values, types, type(window), autocast, torch.is_grad_enabled(), *forms


def checked_call(
    given: Mapping[str, Any],
    /,
    *,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    layout: str | None = None,
    alibi_slopes: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    dropout_seed: int | torch.Tensor | None = None,
    recipe: Recipe | str = "fp8lab",
    fp8_params: Mapping[str, Any] | None = None,
    out_dtype: torch.dtype | None = None,
    return_amax: bool = False,
    check_seqlens: bool = True,
    differentiable_lse: bool = False,
    **shared: Any,
) -> tuple[Call, Tensors]:
    """Check the arguments, and split them into constants and tensors. `shared` has the options
    that the reference takes too."""
    recipe = as_recipe(recipe)
    by_use, device, dtype = checked_inputs(given)
    q, k, v = by_use["q"], by_use["k"], by_use["v"]
    shape = attention_shape(q, k, v, by_use.get("dout"), cu_seqlens_q, cu_seqlens_k, layout)
    options = attention_options(shape, **shared)
    for name, dim in (("q", shape.dim), ("v", shape.v_dim)):
        if dim > _LARGEST_DIM:
            raise ValueError(f"{name} must have a head dim of at most {_LARGEST_DIM}, got {dim}")
    if not options.lse_includes_sinks:
        raise ValueError("lse_includes_sinks must be True: the kernels' LSE includes the sinks")
    check_out_dtype(out_dtype)
    mask, bias, sinks = checked_terms(shape, device, mask, bias, sinks)

    params = params_on(device, fp8_params, recipe)
    inputs, formats = scaled_inputs(by_use, shape, params, cu_seqlens_q, cu_seqlens_k)
    slopes = checked_on(device, alibi_slopes, "alibi_slopes")
    if slopes is not None:
        check_slopes(slopes, shape)
        if slopes.requires_grad and torch.is_grad_enabled():
            raise ValueError("alibi_slopes must not require a gradient: the kernels give it none")
    seed = None
    if options.dropout_p:
        seed = as_seed(draw_dropout_seed(device) if dropout_seed is None else dropout_seed, device)
    elif dropout_seed is not None:
        raise ValueError(f"dropout_seed needs a dropout_p above 0, got {options.dropout_p}")
    offsets = [
        x if x is None or isinstance(x, torch.Tensor) else torch.tensor(x)
        for x in (cu_seqlens_q, cu_seqlens_k)
    ]

    leaves = [
        x for codes_and_descale in inputs.values() for x in codes_and_descale if x is not None
    ]
    leaves += params.values()
    learns = torch.is_grad_enabled()
    dbias, dsinks = [learns and x is not None and x.requires_grad for x in (bias, sinks)]
    call = Call(
        shape, options, recipe.text, out_dtype or dtype or torch.bfloat16, formats,
        training=dbias or dsinks or (learns and any(x.requires_grad for x in leaves)),
        return_amax=bool(return_amax), return_codes=dtype is None and out_dtype is None,
        check_seqlens=bool(check_seqlens), differentiable_lse=bool(differentiable_lse),
        dbias=dbias, dsinks=dsinks,
    )  # fmt: skip
    return call, Tensors(
        inputs, params, offsets[0], offsets[1], slopes, seed, mask=mask, bias=bias, sinks=sinks
    )


def _result(x: Any, descale: Any) -> torch.Tensor | Quantized:
    return x if descale is None else Quantized(x, descale, FORMAT_OF[x.dtype])
