"""Operands for the matmul tests, and torch's own kernels with fp8lab's arguments."""

from dataclasses import replace

import numpy as np
import torch

from fp8lab import reference

DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
MX = {"block": 32, "rule": "mx_rceil"}
SCALINGS = {
    "tensor": ({}, {}),
    "row": ({"block": -1}, {"block": -1}),
    "1x128 with 128x128": ({"block": 128}, {"block": (128, 128)}),
    "1x128 with 1x128": ({"block": 128}, {"block": 128}),
    "128x128 with 1x128": ({"block": (128, 128)}, {"block": 128}),
    "mx": (MX, MX),
}


def uneven(rng, shape):
    """Sizes vary from row to row and along K, so that a descale from the wrong block shows."""
    x = rng.standard_normal(shape, np.float32)
    x *= np.exp(rng.uniform(-1, 1, (*shape[:-1], 1))).astype(np.float32)
    return x * np.exp(np.sin(np.arange(shape[-1], dtype=np.float32) / 50 + rng.uniform(0, 6)))


def on_device(x, device):
    codes = torch.tensor(x.codes, device=device).view(DTYPES[x.format.name])
    return replace(x, codes=codes, descale=torch.tensor(x.descale, device=device))


def operands(rng, a_shape, b_shape, scaling="row", device=None, formats=("e4m3", "e4m3")):
    """In numpy, or with a `device` in torch."""
    pair = [
        reference.quantize(uneven(rng, shape), format, **options)
        for shape, format, options in zip(
            (a_shape, b_shape), formats, SCALINGS[scaling], strict=True
        )
    ]
    return pair if device is None else [on_device(x, device) for x in pair]


def for_torch(x):
    """torch wants 1x128 descales with the rows adjacent in memory."""
    along_k = x.blocks.sizes == (1, 128)
    return replace(x, descale=x.descale.T.contiguous().T) if along_k else x


def torch_scaled_mm(a, b, *, accumulator="promoted", out_dtype=torch.bfloat16, **options):
    b_descale = b.descale.T if b.descale.ndim else b.descale
    return torch._scaled_mm(
        a.codes, b.codes.T, a.descale, b_descale, out_dtype=out_dtype,
        use_fast_accum=accumulator == "fast", **options,
    )  # fmt: skip


def torch_grouped_mm(a, b, *, ends=None, accumulator="promoted"):
    """`ends` are the groups' cumulative sizes, or None for a of (G, M, K)."""
    return torch._scaled_grouped_mm(
        a.codes, b.codes.mT, a.descale[..., 0], b.descale[..., 0], offs=ends,
        out_dtype=torch.bfloat16, use_fast_accum=accumulator == "fast",
    )  # fmt: skip


def assert_emulated(out, expected):
    """Bit for bit, but for the sign of a zero."""
    wanted = torch.tensor(expected.emulated).to(out.dtype).float().numpy()
    valid = ... if expected.valid is None else expected.valid
    np.testing.assert_array_equal(out.float().cpu().numpy()[valid], wanted[valid])
