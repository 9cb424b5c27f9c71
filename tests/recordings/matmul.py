"""Matmuls from torch's kernels and fp8lab's Hopper kernel. To record them anew, on a Hopper GPU:
`python -m tests.recordings.matmul`."""

from pathlib import Path

import numpy as np
import torch

from fp8lab import kernels, reference

from ..matmuls import SCALINGS, for_torch, on_device, torch_grouped_mm, torch_scaled_mm
from .cases import generator

RECORDING = Path(__file__).with_name("matmul.npz")
SIZES = [5, 0, 11]
CASES = [
    (scaling, accumulator, data)
    for scaling in [*SCALINGS, "grouped"]
    for accumulator in ("promoted", "fast")
    for data in ("normal", "positive")
    if accumulator == "promoted" or scaling in ("tensor", "row", "grouped")
]


def operands(scaling, data):
    rng, pair = generator(scaling, data), []
    rows = 128 if scaling.startswith("128x128") else 16
    shapes = (rows, 2048), (len(SIZES), 32, 2048) if scaling == "grouped" else (2048 // rows, 2048)
    for shape, options in zip(shapes, SCALINGS.get(scaling, SCALINGS["row"]), strict=True):
        x = rng.standard_normal(shape) if data == "normal" else rng.rand(*shape)
        pair.append(reference.quantize(x.astype(np.float32), "e4m3", **options))
    return pair


def outputs(scaling, accumulator, data):
    a, b = (for_torch(on_device(x, "cuda")) for x in operands(scaling, data))
    options = {"accumulator": accumulator}
    if scaling == "grouped":
        ends = torch.tensor(SIZES, device="cuda").cumsum(0).int()
        yield "torch", torch_grouped_mm(a, b, ends=ends, **options)
        yield (
            "fp8lab",
            kernels.grouped_matmul(a, b, group_sizes=SIZES, out_format="fp32", **options),
        )
        return
    if scaling != "mx":  # which torch has only on Blackwell
        yield "torch", torch_scaled_mm(a, b, out_dtype=torch.float32, **options)
    yield "fp8lab", kernels.scaled_matmul(a, b, out_format="fp32", **options)


if __name__ == "__main__":
    found = {
        "/".join((*case, kernel)): out.float().cpu().numpy()
        for case in CASES
        for kernel, out in outputs(*case)
    }
    made_on = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    np.savez_compressed(RECORDING, made_on=made_on, **found)
