"""`attention` under the `rocm` recipe and ROCm's conventions.

The output is float32, and the causal mask bottom-right. The LSE is (batch, head, seq), or
(token, head) if packed, and 0 where a row sees no key. Every run gives the same bits, which meets
either value of `deterministic`. With `return_attn_probs` the result is `(out, lse, S_dmask)`.
"""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch

from ..attn.api import attention
from ..attn.inputs import draw_dropout_seed
from ..device import check_float_tensor, may_wait
from ..offsets import read_offsets
from .probabilities import signed_probabilities


def flash_attn_fp8_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    dropout_seed: Any = None,
) -> Any:
    """q, k and v are (batch, seq, head, dim), in 16 or 32 bits."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return _run((q, k, v), {}, None, tail, return_attn_probs, dropout_seed)


def flash_attn_varlen_fp8_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: None = None,
    *,
    dropout_seed: Any = None,
) -> Any:
    """q, k and v are (token, head, dim)."""
    if block_table is not None:
        raise NotImplementedError("block_table must be None: there is no paged KV cache")
    check_float_tensor(q, "q")
    check_float_tensor(k, "k")
    _check_longest(max_seqlen_q, cu_seqlens_q, q, "_q")
    _check_longest(max_seqlen_k, cu_seqlens_k, k, "_k")
    packing = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    longest = max_seqlen_q, max_seqlen_k
    return _run((q, k, v), packing, longest, tail, return_attn_probs, dropout_seed)


def flash_attn_qkvpacked_fp8_func(qkv: torch.Tensor, *tail: Any, **options: Any) -> Any:
    """qkv is (batch, seq, 3, head, dim). The rest is as for `flash_attn_fp8_func`."""
    return flash_attn_fp8_func(*_unpacked(qkv, "batch, seq"), *tail, **options)


def flash_attn_varlen_qkvpacked_fp8_func(
    qkv: torch.Tensor, cu_seqlens: torch.Tensor, max_seqlen: int, *tail: Any, **options: Any
) -> Any:
    """qkv is (token, 3, head, dim). The rest is as for `flash_attn_varlen_fp8_func`."""
    q, k, v = _unpacked(qkv, "token")
    _check_longest(max_seqlen, cu_seqlens, q, "")
    return flash_attn_varlen_fp8_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *tail, **options
    )


def _run(
    inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    packing: dict[str, Any],
    longest: tuple[int, int] | None,
    tail: tuple[Any, ...],
    return_attn_probs: bool,
    seed: Any,
) -> Any:
    for name, x in zip("qkv", inputs, strict=True):
        check_float_tensor(x, name)
    names = "dropout_p", "softmax_scale", "causal", "window", "softcap", "alibi_slopes"
    (q, k, v), options = inputs, dict(zip(names, tail, strict=True))
    if options["dropout_p"] and seed is None:
        seed = draw_dropout_seed(q.device)
    out, lse = attention(
        q, k, v, **packing | options, dropout_seed=seed, recipe="rocm", out_dtype=torch.float32,
        return_lse=True, lse_layout="th" if packing else None, empty_lse=0.0,
    )  # fmt: skip
    if not return_attn_probs:
        return out
    return out, lse, signed_probabilities(q, k, packing, longest, seed, **options)


def _unpacked(qkv: torch.Tensor, rows: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    check_float_tensor(qkv, "qkv")
    if qkv.ndim != rows.count(",") + 4 or qkv.shape[-3] != 3:
        raise ValueError(f"qkv must have shape ({rows}, 3, head, dim), got {tuple(qkv.shape)}")
    q, k, v = qkv.unbind(-3)
    return q, k, v


def _check_longest(max_seqlen: Any, cu_seqlens: Any, x: torch.Tensor, ending: str) -> None:
    name = f"cu_seqlens{ending}"
    offsets = read_offsets(cu_seqlens, len(x), name) if may_wait(x.device) else (0, 0)
    least = max(offsets[i + 1] - offsets[i] for i in range(len(offsets) - 1))
    if not isinstance(max_seqlen, Integral | torch.Tensor) or int(max_seqlen) < least:
        raise ValueError(
            f"max_seqlen{ending} must be an integer of at least the longest sequence's {least}, "
            f"got {max_seqlen!r}"
        )
