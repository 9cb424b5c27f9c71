"""An operation that is defined outside fp8lab, and kernels of it."""

import numpy as np
import torch

from fp8lab import Fault, Operation, Output
from fp8lab.reference import Expected, quantize


def exact(x, w, eps=1e-6):
    return {"out": x * w / np.sqrt((x * x).mean(-1, keepdims=True) + eps)}


def noise(values, x, w, eps=1e-6):
    return {"out": Expected.rounded(values["out"], via=["bf16"])}


def centred(x, w, eps=1e-6):
    return exact(x - x.mean(-1, keepdims=True), w, eps)


def inputs(rng, rows, width):
    return rng.normal(0.5, 1, (rows, width)), rng.uniform(0.5, 2, width)


norm_quantize = Operation(
    "norm_quantize",
    exact,
    noise=noise,
    outputs={"out": Output(("row", "dim"), cast={"format": "e4m3", "block": -1})},
    faults=[Fault("centred", "the mean is subtracted, as in LayerNorm", centred)],
    cases=[{"rows": 64, "width": n} for n in (128, 129, 1000)],
    inputs=inputs,
)


def normed(x, w, eps=1e-6):
    x, w = torch.as_tensor(x).float(), torch.as_tensor(w).float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * w).bfloat16()


def sound_kernel(x, w, eps=1e-6):
    return quantize(normed(x, w, eps), "e4m3", block=-1)


def centring_kernel(x, w, eps=1e-6):
    x = torch.as_tensor(x).float()
    return sound_kernel(x - x.mean(-1, keepdim=True), w, eps)
