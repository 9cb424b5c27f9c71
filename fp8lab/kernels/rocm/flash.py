"""`attention` under the `rocm` recipe and ROCm's conventions.

The output is float32, and the causal mask bottom-right. The LSE is (batch, head, seq), or
(token, head) if packed, and 0 where a row sees no key. `deterministic` changes nothing, as every
run gives the same bits. With `return_attn_probs` the result is `(out, lse, S_dmask)`.
"""

from __future__ import annotations

from numbers import Integral
from typing import Any, NamedTuple

import torch

from ..attn.api import attention
from ..attn.inputs import draw_dropout_seed
from ..device import check_float_tensor, may_wait
from ..offsets import read_offsets
from .probabilities import signed_probabilities


class _Options(NamedTuple):
    """ROCm's options, by the names that `attention` has for them."""

    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window: tuple[int, int]
    softcap: float
    alibi_slopes: torch.Tensor | None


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
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run((q, k, v), options, return_attn_probs, dropout_seed, packing={}, longest=None)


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
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    longest = max_seqlen_q, max_seqlen_k
    return _run((q, k, v), options, return_attn_probs, dropout_seed, packing, longest)


def flash_attn_qkvpacked_fp8_func(qkv: torch.Tensor, *tail: Any, **options: Any) -> Any:
    """qkv is (batch, seq, 3, head, dim). The rest is as for `flash_attn_fp8_func`."""
    return flash_attn_fp8_func(*_unpacked(qkv, "batch", "seq"), *tail, **options)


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
    given: _Options,
    return_attn_probs: bool,
    seed: Any,
    packing: dict[str, Any],
    longest: tuple[int, int] | None,
) -> Any:
    for name, x in zip("qkv", inputs, strict=True):
        check_float_tensor(x, name)
    (q, k, v), options = inputs, given._asdict()
    if options["dropout_p"] and seed is None:
        seed = draw_dropout_seed(q.device)
    out, lse = attention(
        q, k, v, **packing | options, dropout_seed=seed, recipe="rocm", out_dtype=torch.float32,
        return_lse=True, lse_layout="th" if packing else None, empty_lse=0.0,
    )  # fmt: skip
    if not return_attn_probs:
        return out
    return out, lse, signed_probabilities(q, k, packing, longest, seed, **options)


def _unpacked(qkv: torch.Tensor, *leading: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    check_float_tensor(qkv, "qkv")
    axes = (*leading, "3", "head", "dim")
    if qkv.ndim != len(axes) or qkv.shape[-3] != 3:
        raise ValueError(f"qkv must have shape ({', '.join(axes)}), got {tuple(qkv.shape)}")
    q, k, v = qkv.unbind(-3)
    return q, k, v


def _check_longest(max_seqlen: Any, cu_seqlens: Any, x: torch.Tensor, suffix: str) -> None:
    name = f"cu_seqlens{suffix}"
    # Under torch.compile or in a CUDA graph, the offsets cannot be read, and are not checked.
    offsets = read_offsets(cu_seqlens, len(x), name) if may_wait(x.device) else (0, 0)
    longest = max(offsets[i + 1] - offsets[i] for i in range(len(offsets) - 1))
    if not isinstance(max_seqlen, Integral | torch.Tensor) or int(max_seqlen) < longest:
        raise ValueError(
            f"max_seqlen{suffix} must be an integer of at least the longest sequence's {longest}, "
            f"got {max_seqlen!r}"
        )
