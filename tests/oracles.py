"""Attention in plain torch, written without the reference."""

from itertools import pairwise

import torch


def attention(q, k, v, *, causal=False, softmax_scale=None, causal_align="bottom_right", **packed):
    """(out, lse), differentiable, for dense (batch, seq, head, dim) or packed tensors."""
    options = {"causal": causal, "softmax_scale": softmax_scale, "causal_align": causal_align}
    if packed:
        spans = zip(*(pairwise(packed[f"cu_seqlens_{x}"]) for x in "qk"), strict=True)
        parts = [
            attention(q[None, a:b], k[None, c:d], v[None, c:d], **options)
            for (a, b), (c, d) in spans
        ]
        return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], 1)
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    s = torch.einsum("bmhd,bnhd->bhmn", q, k) * scale
    seen = torch.ones(s.shape[-2:], dtype=torch.bool, device=q.device)
    if causal:
        seen = seen.tril(k.shape[1] - q.shape[1] if causal_align == "bottom_right" else 0)
    p = s.masked_fill(~seen, torch.finfo(s.dtype).min).softmax(-1) * seen
    lse = s.detach().masked_fill(~seen, -torch.inf).logsumexp(-1)
    return torch.einsum("bhmn,bnhd->bmhd", p, v), lse


def with_gradients(q, k, v, dout, **options):
    """out, lse, dq, dk and dv from float64 autograd."""
    leaves = [torch.as_tensor(x).detach().double().requires_grad_() for x in (q, k, v)]
    out, lse = attention(*leaves, **options)
    dq, dk, dv = torch.autograd.grad(out, leaves, torch.as_tensor(dout).double())
    return {"out": out.detach(), "lse": lse, "dq": dq, "dk": dk, "dv": dv}
