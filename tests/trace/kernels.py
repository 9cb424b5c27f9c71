"""Small kernels with their references, and faults that can be switched on."""

from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16


def randn(*shape, dtype=BF16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def opaque(function):
    """No tracer follows a call into another thread."""

    def run(*args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *args, **kwargs).result()

    return run


def cast(x, block=32, snap=None):
    blocks = x.float().unflatten(-1, (-1, block))
    descale = blocks.abs().amax(-1, keepdim=True) / 448
    descale = snap(descale.log2()).exp2() if snap else descale
    return (blocks / descale).clamp(-448, 448).to(E4M3).flatten(-2), descale[..., 0]


def restored(codes, descale):
    return codes.float() * descale.repeat_interleave(codes.shape[-1] // descale.shape[-1], -1)


def attention_reference(q, k, v):
    scores = q.float() @ k.float().T * 0.125
    return scores.softmax(-1) @ v.float()


@triton.jit
def _attention(
    q, k, v, out, keys, LOG2E: tl.constexpr, LIFT: tl.constexpr, ROUNDING: tl.constexpr
):  # fmt: skip
    rows, dims = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64)
    queries = tl.load(q + rows[:, None] * 64 + dims[None, :])
    top, total = tl.full((64,), -1e30, tl.float32), tl.zeros((64,), tl.float32)
    sums = tl.zeros((64, 64), tl.float32)
    for start in range(0, keys, 64):
        at = (start + dims)[:, None] * 64 + dims[None, :]
        scores = tl.dot(queries, tl.load(k + at).T) * (0.125 * LOG2E)
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, keep = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        codes = (p * LIFT).to(tl.float8e4nv, fp_downcast_rounding=ROUNDING)
        sums = sums * keep[:, None] + tl.dot(codes, tl.load(v + at).to(tl.float8e4nv))
        top, total = new_top, total * keep + tl.sum(p, 1)
    tl.store(out + rows[:, None] * 64 + dims[None, :], sums / (total[:, None] * LIFT))


def attention(q, k, v, log2e=1.4426950408889634, lift=256.0, rounding="rtne"):
    out = torch.empty_like(q)
    _attention[(len(q) // 64,)](q, k, v, out, len(k), log2e, lift, rounding)
    return out


def qkv(tokens=128):
    return tuple(randn(3, tokens, 64))
