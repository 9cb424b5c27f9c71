"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

from __future__ import annotations

from typing import Any

import torch

from ..reference.ops.attention.recipes import Recipe
from .attn.api import attention
from .device import check_device, check_float_tensor

_ALIGNS = {"UPPER_LEFT": "top_left", "LOWER_RIGHT": "bottom_right"}


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    recipe: Recipe | str = "fp8lab",
) -> torch.Tensor:
    """torch's function in FP8: tensors are (..., head, seq, dim), and `is_causal` is top-left.

    `attn_mask` is True where a query sees a key, or holds floats that are added to the scores, or
    is `causal_upper_left` or `causal_lower_right` of `torch.nn.attention.bias`. A query that sees
    no key gives zeros. `attention` has windows, ALiBi, sinks and packed sequences.
    """
    tensors = {"query": query, "key": key, "value": value}
    for name, x in tensors.items():
        check_float_tensor(x, name)
        if x.ndim < 2:
            raise ValueError(f"{name} must have shape (..., seq, dim), got {tuple(x.shape)}")
    align = "top_left"
    if hasattr(attn_mask, "variant"):
        align, is_causal, attn_mask = _align_of(attn_mask, is_causal, query, key), True, None
    rank = max(x.ndim for x in tensors.values())
    q, k, v = (x[(None,) * (4 - x.ndim)] for x in tensors.values())
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        (kv_heads,) = torch.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])
        heads = (
            q.shape[-3] if enable_gqa else torch.broadcast_shapes(q.shape[-3:-2], (kv_heads,))[0]
        )
    except RuntimeError:
        raise ValueError(
            "query, key and value must broadcast before their last two axes, or differ in heads "
            f"with enable_gqa=True, got {', '.join(str(tuple(x.shape)) for x in tensors.values())}"
        ) from None
    q, k, v = (
        x.expand(*batch, count, -1, -1).flatten(0, -4)
        for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    scores = (*batch, heads, q.shape[-2], k.shape[-2])
    out = attention(
        q, k, v, causal=is_causal, causal_align=align, softmax_scale=scale, dropout_p=dropout_p,
        layout="bhsd", recipe=recipe, **_mask_or_bias(attn_mask, scores, query.device),
    )  # fmt: skip
    return out.reshape((*batch, *out.shape[1:])[-rank:])


def _mask_or_bias(attn_mask: Any, scores: tuple[int, ...], device: torch.device) -> dict[str, Any]:
    """`attention`'s keyword for it. Its batch axes become one, and the others stay broadcast."""
    if attn_mask is None:
        return {}
    is_boolean = isinstance(attn_mask, torch.Tensor) and attn_mask.dtype == torch.bool
    if not is_boolean:
        check_float_tensor(attn_mask, "attn_mask, if it is not boolean,")
    check_device(attn_mask, "attn_mask", device)
    x = attn_mask[(None,) * (len(scores) - attn_mask.ndim)]
    if x.ndim > len(scores) or any(n != 1 and n != m for n, m in zip(x.shape, scores, strict=True)):
        raise ValueError(
            f"attn_mask must broadcast to the scores' shape {scores}, got {tuple(attn_mask.shape)}"
        )
    if x.ndim > 4 and any(n != 1 for n in x.shape[:-3]):
        x = x.expand(*scores[:-3], -1, -1, -1)
    return {"mask" if is_boolean else "bias": x.flatten(0, -4)}


def _align_of(attn_mask: Any, is_causal: bool, query: torch.Tensor, key: torch.Tensor) -> str:
    lengths = query.shape[-2], key.shape[-2]
    if is_causal or (attn_mask.seq_len_q, attn_mask.seq_len_kv) != lengths:
        raise ValueError(f"attn_mask must be for the lengths {lengths}, and is_causal False")
    return _ALIGNS[attn_mask.variant.name]
