"""What is recorded. Inputs come from numpy's frozen legacy generator, so only outputs are kept."""

import zlib
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

from fp8lab import kernels

from . import programs

RECORDING = Path(__file__).with_name("hopper.npz")
DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}
DOT_DATA = ("normal", "positive", "tiny", "sparse", "any code", "special")
_SPECIAL_ROWS = [[0x7C], [0xFC], [0x7C, 0xFC], [0x7F], [0xFF]]  # e5m2: +Inf, -Inf, both, NaNs
DOT_FORMATS = tuple(product(("e4m3", "e5m2"), repeat=2))


def generator(*name):
    return np.random.RandomState(zlib.crc32(repr(name).encode()))


def bits(x):
    integers = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
    return x.detach().cpu().contiguous().view(integers[x.element_size()]).numpy()


def cast_inputs():
    """Every bf16 value, which includes every FP8 tie, and the float32 on either side."""
    patterns = (np.arange(1 << 16, dtype=np.uint32) << 16)[:, None] + np.uint32([0, 1, 2**32 - 1])
    return np.ascontiguousarray(patterns.T).ravel().view(np.float32)


def cast(format, rounding, device):
    x = torch.tensor(cast_inputs(), device=device)
    out = torch.empty_like(x, dtype=DTYPES[format])
    programs.cast[len(x) // 4096,](x, out, len(x), rounding, 4096)
    return bits(out)


def dot_operands(formats, data, depth=256):
    """a (64, depth), b (16, depth) and a float32 accumulator."""
    rng, operands = generator(formats, data), []
    for format, rows in zip(formats, (64, 16), strict=True):
        x = rng.standard_normal((rows, depth)) * {
            "tiny": 2**-7 if format == "e4m3" else 2**-15
        }.get(data, 4)
        x = np.abs(x) if data == "positive" else x
        x = x * (rng.rand(rows, depth) < 0.15) if data in ("sparse", "special") else x
        x = torch.tensor(x).float().to(DTYPES[format])
        codes = x.view(torch.uint8).numpy() if x.element_size() == 1 else None
        if data == "any code":
            codes[:] = rng.randint(0x7C, size=codes.shape) + 128 * rng.randint(2, size=codes.shape)
        if data == "special":
            for row, special in enumerate(_SPECIAL_ROWS * (rows // 16)):
                codes[row, rng.choice(depth, len(special), replace=False)] = special
            codes[-1], codes[-2] = 0, 0x80
        operands.append(x)
    acc = rng.standard_normal((64, 16)) * 2.0 ** rng.randint(-20, 20, (64, 16))
    if data == "special":
        acc = rng.choice(
            [np.inf, -np.inf, np.nan, 3.4e38, -1e-40, 1e-38, 0.0, -0.0, 1, -2], (64, 16)
        )
    return *operands, torch.tensor(acc).float()


def matmul(formats, data, device, *, start=False, rows=64, **options):
    a, b, acc = (x.to(device) for x in dot_operands(formats, data))
    c = acc if start else torch.zeros_like(acc)
    programs.matmul[64 // rows,](a, b, c, a.shape[1], rows, 16, 128, **options)
    return bits(c)


def cublas(formats, data, fast, device):
    a, b, _ = (x.to(device) for x in dot_operands(formats, data, depth=2048))
    one = torch.ones((), device=device)
    return bits(torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=fast))


def scaled_matmul(formats, device):
    rng, arguments = generator(formats), []
    for format in formats:
        codes = rng.randint(0x78, size=(128, 128)) + 128 * rng.randint(2, size=(128, 128))
        codes = rng.randint(256, size=(128, 64)) if format == "e2m1" else codes
        arguments += [codes, rng.randint(120, 135, (128, 4))]
    c = torch.empty(128, 128, device=device)
    tensors = [torch.tensor(x.astype(np.uint8), device=device) for x in arguments]
    programs.scaled_matmul[1,](*tensors, c, *formats)
    return bits(c[:32])


def arithmetic(format, device):
    x, y, z = torch.tensor(generator(format).standard_normal((3, 1024))).to(device, DTYPES[format])
    out = x.new_empty(4, 1024)
    programs.arithmetic[1,](x, y, z, out, 1024, enable_fp_fusion=True)
    return bits(out)


def attention(q_shape, k_shape, device, **options):
    """out, dq, dk and dv, one after the other."""
    rng = generator(q_shape, k_shape)
    q, k, v, dout = (
        torch.tensor(rng.standard_normal(shape)).to(device, torch.bfloat16).requires_grad_()
        for shape in (q_shape, k_shape, k_shape, q_shape)
    )
    out = kernels.attention(q, k, v, **options)
    return np.concatenate(
        [bits(x).ravel() for x in (out, *torch.autograd.grad(out, (q, k, v), dout))]
    )


E4M3S = ("e4m3", "e4m3")
CASTS = {f"cast/{f}/{r}": partial(cast, f, r) for f, r in [
    ("e4m3", "rtne"), ("e5m2", "rtne"), ("bf16", "rtne"), ("fp16", "rtne"),
    ("bf16", "rtz"), ("fp16", "rtz"),
]}  # fmt: skip
DOTS = {
    f"dot/{'_'.join(formats)}/{data}/{mode}": partial(matmul, formats, data, **options)
    for formats, data in product(DOT_FORMATS, DOT_DATA)
    for mode, options in {
        "fast": {},
        "with acc": {"start": True},
        "promote 32": {"IMPRECISE": 32},
        "promote 128": {"IMPRECISE": 128},
    }.items()
}
CUBLAS = {
    f"cublas/{data}/{'fast' if fast else 'promoted'}": partial(cublas, E4M3S, data, fast)
    for data, fast in product(("normal", "positive"), (True, False))
}
OTHER_DOTS = {
    "added": partial(matmul, E4M3S, "positive", STYLE="add"),
    "block scaled": partial(matmul, E4M3S, "positive", STYLE="scale", enable_fp_fusion=True),
    "block scaled, unfused": partial(
        matmul, E4M3S, "positive", STYLE="scale", enable_fp_fusion=False
    ),
    "8 warps": partial(matmul, E4M3S, "positive", num_warps=8),
    "32 rows": partial(matmul, E4M3S, "positive", rows=32),
    "32 rows, any code": partial(matmul, E4M3S, "any code", rows=32),
    "2 warps": partial(matmul, E4M3S, "positive", num_warps=2),
    "never imprecise": partial(matmul, E4M3S, "positive", IMPRECISE=0),
    "fp16": partial(matmul, ("fp16", "fp16"), "normal"),
    "bf16": partial(matmul, ("bf16", "bf16"), "normal"),
    "bf16, added": partial(matmul, ("bf16", "bf16"), "positive", STYLE="add"),
    "tf32": partial(matmul, ("fp32", "fp32"), "normal"),
    "mxfp8": partial(scaled_matmul, ("e4m3", "e5m2")),
    "mxfp4": partial(scaled_matmul, ("e2m1", "e4m3")),
}
ARITHMETIC = {f"arithmetic/{f}": partial(arithmetic, f) for f in ("fp32", "bf16", "fp16")}
ATTENTION = {
    "attention/dense": partial(attention, (1, 260, 1, 128), (1, 260, 1, 128)),
    "attention/packed causal gqa": partial(
        attention, (230, 2, 68), (250, 1, 68),
        causal=True, cu_seqlens_q=[0, 140, 230], cu_seqlens_k=[0, 200, 250],
    ),
}  # fmt: skip
ALL = CASTS | DOTS | CUBLAS | OTHER_DOTS | ARITHMETIC | ATTENTION
