"""The shapes and keywords of paged attention: one validator for the reference and the kernels.

It reads no tensor's values, so it never waits for a GPU.
"""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ...numerics.arrays import check_choice, dtype_name
from ..attention.options import Options, attention_options
from ..attention.shapes import AttentionShape

# A slot is a token's place within its page.
CACHE_AXES = {"nhd": ("page", "slot", "head", "dim"), "hnd": ("page", "head", "slot", "dim")}


@dataclass(frozen=True)
class PagedShape(AttentionShape):
    """`sequences` counts the requests, and `k_tokens` is the most keys that a table row can hold.

    A q of (batch, head, dim) is `one_token`. It counts as packed, with one token for each request.
    """

    cache_layout: str
    pages: int
    page_size: int
    table_width: int
    one_token: bool


def paged_shape(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    seq_lens: Any,
    cu_seqlens_q: Any = None,
    cache_layout: str = "nhd",
    v_dim: int | None = None,
) -> PagedShape:
    """Check that the arguments' shapes agree. With no `v_cache`, V is a part of K."""
    check_choice(cache_layout, CACHE_AXES, "cache_layout")
    axes, of_q, of_k = CACHE_AXES[cache_layout], _shape(q, "q"), _shape(k_cache, "k_cache")
    if len(of_q) not in ((3, 4) if cu_seqlens_q is None else (3,)) or 0 in of_q[-2:]:
        raise ValueError(
            "q must have shape (batch, head, dim) or (batch, seq, head, dim), or with cu_seqlens_q "
            f"(token, head, dim), got {of_q}"
        )
    if len(of_k) != 4 or 0 in of_k[1:]:
        raise ValueError(f"k_cache must have shape ({', '.join(axes)}), got {of_k}")
    (heads, dim), cache = of_q[-2:], dict(zip(axes, of_k, strict=True))
    if cache["dim"] != dim:
        raise ValueError(f"k_cache must have q's head dim {dim}, got {cache['dim']}")
    if heads % cache["head"]:
        raise ValueError(
            f"k_cache must have a number of heads that divides q's {heads}, got {cache['head']}: "
            f"cache_layout={cache_layout!r} reads {of_k} as ({', '.join(axes)})"
        )
    requests = of_q[0]
    if cu_seqlens_q is not None:
        offsets = _integer_shape(cu_seqlens_q, "cu_seqlens_q")
        if len(offsets) != 1 or offsets[0] < 2:
            raise ValueError(f"cu_seqlens_q must have shape (requests + 1,), got {offsets}")
        requests = offsets[0] - 1
    of_table = _integer_shape(block_table, "block_table")
    if len(of_table) != 2 or of_table[0] != requests:
        hint = "; a packed q needs cu_seqlens_q" * (cu_seqlens_q is None and len(of_q) == 3)
        raise ValueError(
            f"block_table must have shape ({requests}, pages), a row for each request, "
            f"got {of_table}{hint}"
        )
    if (of_lengths := _integer_shape(seq_lens, "seq_lens")) != (requests,):
        raise ValueError(f"seq_lens must have shape ({requests},), got {of_lengths}")
    return PagedShape(
        layout="bshd" if len(of_q) == 4 else "thd",
        sequences=requests,
        q_tokens=of_q[-3],
        k_tokens=of_table[1] * cache["slot"],
        heads=heads,
        kv_heads=cache["head"],
        dim=dim,
        v_dim=_v_dim(of_k, v_cache, v_dim),
        cache_layout=cache_layout,
        pages=cache["page"],
        page_size=cache["slot"],
        table_width=of_table[1],
        one_token=len(of_q) == 3 and cu_seqlens_q is None,
    )


def paged_options(shape: PagedShape, lse_layout: str | None = None, **keywords: Any) -> Options:
    """As `attention_options`. By default, the LSE of a `one_token` q is (batch, head)."""
    if lse_layout is None and shape.one_token:
        lse_layout = "th"
    return attention_options(shape, lse_layout=lse_layout, **keywords)


def _v_dim(of_k: tuple[int, ...], v_cache: Any, v_dim: Any) -> int:
    if v_cache is None:
        if not isinstance(v_dim, Integral) or not 0 < int(v_dim) <= of_k[-1]:
            raise ValueError(
                f"v_dim must be from 1 to {of_k[-1]} when v_cache is None, as V is then K's first "
                f"v_dim channels, got {v_dim!r}"
            )
        return int(v_dim)
    of_v = _shape(v_cache, "v_cache")
    if of_v[:-1] != of_k[:-1] or not of_v[-1]:
        raise ValueError(
            f"v_cache must have k_cache's shape {of_k}, got {of_v}; only the head dim may differ, "
            "and it must not be 0"
        )
    if v_dim not in (None, of_v[-1]):
        raise ValueError(f"v_dim must be None or v_cache's head dim {of_v[-1]}, got {v_dim!r}")
    return of_v[-1]


def _shape(x: Any, name: str) -> tuple[int, ...]:
    if not hasattr(x, "shape"):
        raise TypeError(f"{name} must be an array, got {type(x).__name__}")
    return tuple(x.shape)


def _integer_shape(x: Any, name: str) -> tuple[int, ...]:
    if not (hasattr(x, "dtype") and dtype_name(x).startswith(("int", "uint"))):
        got = dtype_name(x) if hasattr(x, "dtype") else type(x).__name__
        raise TypeError(f"{name} must be an array of integers, got {got}")
    return tuple(x.shape)
