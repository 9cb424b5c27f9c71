"""`S_dmask`, which tests read the dropout mask from. It is made in plain torch, and is slow."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch

from ...reference.numerics.arrays import on_host
from ...reference.ops.attention.dropout import dropout_mask


@torch.no_grad()
def signed_probabilities(
    q: torch.Tensor,
    k: torch.Tensor,
    packing: dict[str, Any],
    longest: tuple[int, int] | None,
    seed: Any,
    dropout_p: float,
    alibi_slopes: torch.Tensor | None,
    **options: Any,
) -> torch.Tensor:
    """(sequences, heads, queries, keys): the softmax of the unquantized inputs, negative where the
    kernel's dropout drops it."""
    queries, keys = (
        [x[a:b] for a, b in pairwise(on_host(packing[name]).tolist())] if packing else list(x)
        for x, name in ((q, "cu_seqlens_q"), (k, "cu_seqlens_k"))
    )
    shape = (len(queries), q.shape[-2], *map(int, longest or (q.shape[1], k.shape[1])))
    probabilities = q.new_zeros(shape, dtype=torch.float32)
    slopes = (q.new_zeros(()) if alibi_slopes is None else alibi_slopes).float().expand(shape[:2])
    for into, own_q, own_k, own_slopes in zip(probabilities, queries, keys, slopes, strict=True):
        into[:, : len(own_q), : len(own_k)] = _softmax(own_q, own_k, own_slopes, **options)
    if dropout_p:
        kept = torch.from_numpy(dropout_mask(seed, dropout_p, shape)).to(q.device)
        return probabilities.where(kept, -probabilities)
    return probabilities


def _softmax(
    q: torch.Tensor,
    k: torch.Tensor,
    slopes: torch.Tensor,
    softmax_scale: float | None,
    causal: bool,
    window: tuple[int, int] | None,
    softcap: float | None,
) -> torch.Tensor:
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    s = torch.einsum("mhd,nhd->hmn", q.double(), k.double())
    s *= q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    s = softcap * (s / softcap).tanh() if softcap else s
    rows, columns = (torch.arange(-len(x), 0, device=q.device) for x in (q, k))
    ahead, (left, right) = columns - rows[:, None], window or (-1, -1)
    right = 0 if causal else right
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    p = (s - slopes[:, None, None] * ahead.abs()).where(seen, -torch.inf).softmax(-1)
    return p.clamp_min(torch.finfo(torch.float32).tiny).where(seen, 0)  # a zero has no sign
