"""Attention in plain torch, written without the reference."""

from itertools import pairwise

import torch


def attention(q, k, v, *, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    """(out, lse), differentiable, for dense (batch, seq, head, dim) or packed tensors."""
    if cu_seqlens_q is None:
        return dense_attention(q, k, v, **options)
    parts = []
    spans = zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True)
    for i, ((a, b), (c, d)) in enumerate(spans):
        own = {
            name: x[i : i + 1] if getattr(x, "ndim", 0) > 1 else x for name, x in options.items()
        }
        parts.append(dense_attention(q[None, a:b], k[None, c:d], v[None, c:d], **own))
    return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], 1)


def dense_attention(
    q, k, v, *, causal=False, softmax_scale=None, causal_align="bottom_right", window=(-1, -1),
    softcap=None, alibi_slopes=None, dropout_p=0, dropout_mask=None,
):  # fmt: skip
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    s = torch.einsum("bmhd,bnhd->bhmn", q, k) * scale
    queries, keys = s.shape[-2:]
    diagonal = keys - queries if causal_align == "bottom_right" else 0
    if softcap:
        s = softcap * torch.tanh(s / softcap)
    if alibi_slopes is not None:
        distance = (torch.arange(queries)[:, None] + diagonal - torch.arange(keys)).abs()
        s = s - torch.as_tensor(alibi_slopes)[..., None, None] * distance
    seen = torch.ones(s.shape[-2:], dtype=torch.bool, device=q.device)
    if causal:
        seen = seen.tril(diagonal)
    if window[0] >= 0:
        seen = seen.triu(diagonal - window[0])
    if window[1] >= 0:
        seen = seen.tril(diagonal + window[1])
    p = s.masked_fill(~seen, torch.finfo(s.dtype).min).softmax(-1) * seen
    if dropout_p:
        p = p * torch.as_tensor(dropout_mask)[..., :queries, :keys] / (1 - dropout_p)
    lse = s.detach().masked_fill(~seen, -torch.inf).logsumexp(-1)
    return torch.einsum("bhmn,bnhd->bmhd", p, v), lse


def with_gradients(q, k, v, dout, **options):
    """out, lse, dq, dk and dv from float64 autograd."""
    leaves = [torch.as_tensor(x).detach().double().requires_grad_() for x in (q, k, v)]
    out, lse = attention(*leaves, **options)
    dq, dk, dv = torch.autograd.grad(out, leaves, torch.as_tensor(dout).double())
    return {"out": out.detach(), "lse": lse, "dq": dq, "dk": dk, "dv": dv}


def through_mx(x, block):
    """A matrix through e4m3, with each block's scale rounded up to a power of two."""
    blocks = x.reshape(len(x) // block[0], block[0], -1, block[1])
    amax = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-36)
    descale = torch.exp2(torch.log2(amax / 448).ceil())
    return ((blocks / descale).to(torch.float8_e4m3fn).double() * descale).reshape(x.shape)


def mx_attention(q, k, v, dout, *, cudnn, softmax_scale, wrong=None):
    """One head of aiter's or cuDNN's MXFP8 attention, with whole blocks. The cast that is called
    `wrong` has its blocks along the other axis."""

    def mx(name, x, along):
        block = (1, 32) if (along == "row") != (name == wrong) else (32, 1)
        square = not cudnn and name.partition("_")[0] in ("q", "k", "dout")
        return through_mx(x, (32, 32) if square else block)

    def scaled(x, scale):
        return (x * scale).to(torch.float8_e4m3fn).double() / scale

    q, k, v, dout = (torch.as_tensor(x)[0, :, 0].double() for x in (q, k, v, dout))
    s = mx("q", q, "row") @ mx("k", k, "row").T * softmax_scale
    u, p = (s - s.amax(1, keepdim=True)).exp(), s.softmax(1)
    out = (scaled(u, 16) if cudnn else mx("u", u, "row")) @ mx("v_for_out", v, "column")
    out /= u.sum(1, keepdim=True)
    stored = out.bfloat16().double()
    factors = (stored, dout) if cudnn else (mx("o", stored, "row"), mx("dout", dout, "row"))
    delta = (factors[0] * factors[1]).sum(1, keepdim=True)
    before, after = (softmax_scale, 1) if cudnn else (1, softmax_scale)
    ds = p * (mx("dout", dout, "row") @ mx("v", v, "row").T - delta) * before
    for_dv = scaled(p, 256) if cudnn else mx("p", p, "column")
    results = {
        "out": out,
        "dq": after * mx("ds_for_dq", ds, "row") @ mx("k_for_dq", k, "column"),
        "dk": after * mx("ds_for_dk", ds, "column").T @ mx("q_for_dk", q, "column"),
        "dv": for_dv.T @ mx("dout_for_dv", dout, "column"),
    }
    return {name: x[None, :, None] for name, x in results.items()}
