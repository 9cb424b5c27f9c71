"""Each contender takes a case and its tensors, and gives an `Entry` for each pass that it has.

"forward" and "backward" start from FP8 codes. "both" is the two from bf16, as in training.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8lab import kernels
from fp8lab.reference import FP8LAB, FP8LAB_128, FP8LAB_FAST, FP8LAB_TRAIN, Quantized

SCALE = 64.0  # brings Gaussian values inside e4m3
GRADIENTS = ("dq", "dk", "dv")
OWN = {recipe.name: recipe for recipe in (FP8LAB, FP8LAB_128, FP8LAB_FAST, FP8LAB_TRAIN)}
GIVEN_SCALES = "cudnn_given"  # the recipe `cudnn` with `fp8_params`, as under delayed scaling


class Entry(NamedTuple):
    """`run` starts the work, and gives the results that `names` lists. `read` makes a torch tensor
    of one, and `wait` blocks until they are there. Unless it is `graphed`, it is timed without a
    CUDA graph."""

    run: Callable
    names: tuple[str, ...]
    read: Callable = lambda x: x
    wait: Callable = lambda _: torch.cuda.synchronize()
    graphed: bool = True


def codes_of(x):
    return (x * SCALE).to(torch.float8_e4m3fn)


def training(attention, tensors):
    *inputs, dout = tensors
    leaves = [x.detach().requires_grad_() for x in inputs]

    def run():
        out = attention(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, dout.to(out.dtype))

    return {"both": Entry(run, ("out", *GRADIENTS))}


def options_of(case):
    names = ("cu_seqlens_q", "cu_seqlens_k") if case.packed else ()
    return {"causal": case.causal} | dict.fromkeys(names, case.offsets())


def ours(recipe, case, tensors, passes_alone=True):
    options = options_of(case) | {"recipe": OWN.get(recipe, recipe)}
    if recipe == GIVEN_SCALES:
        params = {f"descale_{x}": 1 / SCALE for x in ("q", "k", "v", "dO")}
        params |= {f"scale_{x}": SCALE for x in ("o", "dQ", "dK", "dV")} | {"scale_dP": 16 * SCALE}
        params = {name: torch.tensor(x, device="cuda") for name, x in params.items()}
        options |= {"recipe": "cudnn", "fp8_params": params}
    entries = training(partial(kernels.attention, **options), tensors)
    if passes_alone and recipe in OWN and not OWN[recipe].preconditions:  # that needs floats
        descale = torch.tensor(1 / SCALE, device="cuda")
        *inputs, dout = (Quantized(codes_of(x), descale, "e4m3") for x in tensors)
        out, lse = kernels.attention(*inputs, return_lse=True, **options)
        backward = partial(kernels.attention_backward, *inputs, dout, out=out, lse=lse, **options)
        entries["forward"] = Entry(lambda: [kernels.attention(*inputs, **options)], ("out",))
        entries["backward"] = Entry(backward, GRADIENTS)
    return entries


def sdpa(backend, causal, q, k, v):
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)),
            is_causal=causal,
            enable_gqa=q.shape[2] != k.shape[2],
        )
    return out.transpose(1, 2)


def torch_bf16(backend, case, tensors):
    if not case.packed:
        return training(partial(sdpa, backend, case.causal), tensors)
    if backend != SDPBackend.FLASH_ATTENTION:
        raise NotImplementedError("scaled_dot_product_attention takes no packed batch")
    rest = (case.offsets(),) * 2 + (max(case.lengths),) * 2 + (0.0, case.causal, False)

    def attention(q, k, v):
        return torch.ops.aten._flash_attention_forward(q, k, v, *rest)[0]

    return training(attention, tensors)


def cudnn_fp8(case, tensors):
    """Through JAX. Every tensor has the same scale, P and dS too: with unequal scales the backward
    of JAX 0.11 gives wrong gradients."""
    if case.packed:
        raise NotImplementedError("it takes no packed batch on Hopper")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    import jax.numpy as jnp
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    params = {f"descale_{x}": 1 / SCALE for x in ("q", "k", "v", "s", "o", "dO", "dP")}
    params |= {f"scale_{x}": SCALE for x in ("s", "o", "dP", "dQ", "dK", "dV")}
    params |= {f"amax_{x}": 1.0 for x in ("dQ", "dK", "dV", "dP")}
    params = {name: jnp.full((1, 1, 1, 1), x, jnp.float32) for name, x in params.items()}
    *inputs, dout = (
        jnp.asarray(codes_of(x).view(torch.uint8).cpu().numpy().view(jnp.float8_e4m3fn))
        for x in tensors
    )

    def attention(params, q, k, v):
        mask = MaskType.CAUSAL if case.causal else MaskType.NO_MASK
        return dot_product_attention(
            q, k, v, fp8_params=params, scale=case.dim**-0.5, mask_type=mask, use_fp8=True
        )[:1]

    def read(x):
        return torch.from_dlpack(x.astype(jnp.float32).block_until_ready()) / SCALE

    entry = partial(Entry, read=read, wait=jax.block_until_ready, graphed=False)
    entries = {"forward": entry(partial(jax.jit(attention), params, *inputs), ("out",))}
    if case.dim == 128:  # its backward has no other
        _, pull = jax.jit(lambda p, *x: jax.vjp(partial(attention, p), *x))(params, *inputs)
        backward = jax.jit(lambda pull, dout: pull((dout,)))
        entries["backward"] = entry(partial(backward, pull, dout), GRADIENTS)
    return entries


RECIPES = (*OWN, "rocm", "cudnn", GIVEN_SCALES, "mxfp8", "cudnn_mxfp8")
FLASH, CUDNN_BF16, CUDNN_FP8 = "torch flash bf16", "cuDNN bf16", "cuDNN FP8"
PEERS = {
    FLASH: partial(torch_bf16, SDPBackend.FLASH_ATTENTION),
    CUDNN_BF16: partial(torch_bf16, SDPBackend.CUDNN_ATTENTION),
    CUDNN_FP8: cudnn_fp8,
}
