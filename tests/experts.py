"""Inputs of `moe`, and the layer in plain torch."""

import numpy as np
import torch
import torch.nn.functional as F

from fp8lab import reference

from .matmuls import on_device, uneven

BLOCKS = {"128x128": (128, 128), "row": -1, "expert": (-1, -1), "tensor": None}


def layer(rng, tokens=24, experts=4, top_k=2, sides=(128, 64), scaling="row", device="cpu"):
    hidden, inner = sides
    weights = (
        reference.quantize(uneven(rng, shape) / shape[2] ** 0.5, "e4m3", block=BLOCKS[scaling])
        for shape in ((experts, 2 * inner, hidden), (experts, hidden, inner))
    )
    x = torch.tensor(uneven(rng, (tokens, hidden)), device=device).bfloat16()
    scores = torch.tensor(rng.standard_normal((tokens, experts), np.float32), device=device)
    return [x, *(on_device(w, device) for w in weights), *scores.softmax(-1).topk(top_k)]


def torch_moe(x, w1, w2, topk_weights, topk_ids, cast=lambda x: x):
    """In float64, with every expert run on every token. `cast` acts on each matmul's input."""
    w1, w2 = (torch.tensor(w.dequantize(np.float64)) for w in (w1, w2))
    gate, up = (cast(x.double()) @ w1.mT).chunk(2, -1)
    y = cast(F.silu(gate) * up) @ w2.mT
    shares = (topk_ids[..., None] == torch.arange(len(w1))) * topk_weights[..., None].double()
    return torch.einsum("tke,eth->th", shares, y)


def to_e4m3(x):
    descale = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 448
    return (x / descale).to(torch.float8_e4m3fn).double() * descale
