"""Each kernel with a reference as its users would write one, and its inputs.

A builder returns the reference, the kernel, the inputs and, for a backward pass, `dout`.
"""

from importlib import import_module
from itertools import pairwise

import torch
import torch.nn.functional as F

from .loading import load

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
KERNELS = {}


def kernel(build):
    KERNELS[build.__name__] = build
    return build


def randn(*shape):
    return torch.randn(shape).to(BF16)


def quantized(x, rows=1, columns=128):
    blocks = x.float().unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    descale = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-10) / 448
    return (blocks / descale).clamp(-448, 448).to(E4M3).reshape(x.shape), descale[:, 0, :, 0]


def restored(codes, descale):
    for axis in (0, 1):
        descale = descale.repeat_interleave(codes.shape[axis] // descale.shape[axis], axis)
    return codes.float() * descale


def swiglu(x):
    gate, up = x.float().chunk(2, -1)
    return F.silu(gate) * up


def liger(module, name):
    return getattr(import_module(f"liger_kernel.ops.{module}"), name).apply


@kernel
def liger_rms_norm():
    def ref(x, w):
        return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)).to(
            BF16
        ) * w

    apply = liger("rms_norm", "LigerRMSNormFunction")
    return ref, lambda x, w: apply(x, w, 1e-6), (randn(24, 200), 1 + randn(200) / 4), randn(24, 200)


@kernel
def liger_add_rms_norm():
    def ref(x, residual, w):
        total = x + residual
        return F.rms_norm(total.float(), w.shape, w.float(), 1e-6), total

    apply = liger("fused_add_rms_norm", "LigerFusedAddRMSNormFunction")
    inputs = randn(24, 200), randn(24, 200), 1 + randn(200) / 4
    return ref, lambda *x: apply(*x, 1e-6), inputs, (randn(24, 200), randn(24, 200))


@kernel
def liger_layer_norm():
    apply = liger("layer_norm", "LigerLayerNormFunction")
    inputs = randn(24, 200) + 1, 1 + randn(200) / 4, randn(200)
    return (
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-5),
        lambda x, w, b: apply(x, w, b, 1e-5),
        inputs,
        randn(24, 200),
    )


@kernel
def liger_swiglu():
    apply = liger("swiglu", "LigerSiLUMulFunction")
    return lambda a, b: F.silu(a) * b, apply, (randn(24, 200), randn(24, 200)), randn(24, 200)


@kernel
def liger_geglu():
    apply, inputs = liger("geglu", "LigerGELUMulFunction"), (randn(24, 200), randn(24, 200))
    return lambda a, b: F.gelu(a, approximate="tanh") * b, apply, inputs, randn(24, 200)


@kernel
def liger_rope():
    def ref(q, k, cos, sin):
        return tuple(x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin for x in (q, k))

    angles = (torch.arange(20)[:, None] * 1e4 ** -(torch.arange(32) / 32)).repeat(1, 1, 2)
    q, k = (randn(1, heads, 20, 64).requires_grad_() for heads in (4, 2))
    inputs = q, k, angles.cos().to(BF16), angles.sin().to(BF16)
    return ref, liger("rope", "LigerRopeFunction"), inputs, (randn(*q.shape), randn(*k.shape))


@kernel
def liger_softmax():
    apply = liger("softmax", "LigerSoftmaxFunction")
    return lambda x: x.softmax(-1), apply, (randn(24, 200) * 2,), randn(24, 200)


@kernel
def liger_cross_entropy():
    apply = liger("cross_entropy", "LigerCrossEntropyFunction")
    return (
        lambda x, target: F.cross_entropy(x.float(), target, label_smoothing=0.1),
        lambda x, target: apply(x, target, None, -100, 0.0, 0.1)[0],
        (randn(24, 500) * 2, torch.randint(500, (24,))),
        torch.tensor(2.0),
    )


def torchao():
    return import_module("torchao.prototype.blockwise_fp8_training.kernels")


@kernel
def torchao_activation_cast():
    module = torchao()  # with torchao's own reference
    cast = module.triton_fp8_blockwise_act_quant_lhs
    return module.torch_blockwise_scale_act_quant_lhs, cast, (randn(32, 256),), None


@kernel
def torchao_weight_cast():
    cast = torchao().triton_fp8_blockwise_weight_quant_rhs
    return lambda w: quantized(w, 128), cast, (randn(256, 256),), None


@kernel
def torchao_linear():
    """Both casts and the matmul, against a reference that knows nothing of FP8."""
    module = torchao()

    def linear(x, w):
        a, a_scales = module.triton_fp8_blockwise_act_quant_lhs(x)
        b, b_scales = module.triton_fp8_blockwise_weight_quant_rhs(w.T.contiguous())
        return module.triton_fp8_gemm_1x128_128x128(a, b, a_scales, b_scales, out_dtype=BF16)

    return F.linear, linear, (randn(64, 256), randn(128, 256) / 16), None


def vllm_fp8():
    return load("vllm.model_executor.layers.quantization.utils.fp8_utils")


@kernel
def vllm_group_cast():
    """Its wrapper takes Triton's path for rows that are not contiguous."""
    cast = vllm_fp8().per_token_group_quant_fp8
    return (
        lambda x: quantized(x[:, :256]),
        lambda x: cast(x[:, :256], 128, use_ue8m0=False),
        (randn(16, 512),),
        None,
    )


@kernel
def vllm_swiglu_cast():
    cast = vllm_fp8().silu_mul_per_token_group_quant_fp8_colmajor
    inputs = (randn(128, 256),)
    return lambda x: quantized(swiglu(x)), lambda x: cast(x, use_ue8m0=False), inputs, None


@kernel
def vllm_block_matmul():
    matmul = vllm_fp8().w8a8_triton_block_scaled_mm
    return (
        lambda a, sa, b, sb: restored(a, sa) @ restored(b, sb).T,
        lambda a, sa, b, sb: matmul(a, b, sa, sb, [128, 128], BF16),
        (*quantized(randn(70, 384)), *quantized(randn(256, 384), 128)),
        None,
    )


@kernel
def vllm_scaled_mm():
    module = load("vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm")
    return (
        lambda a, sa, b, sb, bias: (a.float() * sa) @ (b.float() * sb).T + bias,
        lambda a, sa, b, sb, bias: module.triton_scaled_mm(a, b.T, sa, sb, BF16, bias),
        (*quantized(randn(50, 256), 1, 256), *quantized(randn(96, 256), 1, 256), randn(96) * 8),
        None,
    )


@kernel
def vllm_int8_cast():
    def ref(x):
        descale = x.float().abs().amax(-1, keepdim=True) / 127
        return (x / descale).round().to(torch.int8), descale

    module = load("vllm.model_executor.layers.quantization.utils.int8_utils")
    return ref, module.per_token_quant_int8, (randn(24, 200),), None


@kernel
def vllm_merge_attention():
    def ref(out, a, a_lse, b, b_lse):
        weight = torch.sigmoid(a_lse - b_lse).T[..., None]
        out.copy_(a * weight + b * (1 - weight))

    merge = load("vllm.v1.attention.ops.triton_merge_attn_states").merge_attn_states
    a, b, lse = randn(12, 2, 80), randn(12, 2, 80), torch.randn(2, 2, 12)
    return ref, merge, (torch.zeros_like(a), a, lse[0], b, lse[1]), None


def packed_attention(q, k, v, offsets):
    outs = []
    for start, stop in pairwise(offsets.tolist()):
        heads_first = (x[start:stop].float().transpose(0, 1) for x in (q, k, v))
        out = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        outs.append(out.transpose(0, 1))
    return torch.cat(outs)


def prefill(attend):
    def run(q, k, v, offsets):
        out = torch.empty_like(q)
        attend(q, k, v, out, offsets[:-1], offsets.diff(), int(offsets.diff().max()))
        return out

    offsets = torch.tensor([0, 186, 256], dtype=torch.int32)
    return packed_attention, run, (randn(256, 4, 64), *randn(2, 256, 2, 64), offsets), None


@kernel
def vllm_prefill_attention():
    return prefill(load("vllm.v1.attention.ops.triton_prefill_attention").context_attention_fwd)


@kernel
def sglang_prefill_attention():
    return prefill(load("sglang.kernels.ops.attention.prefill_attention").context_attention_fwd)


@kernel
def sglang_decode_attention():
    """Split over the keys, from a paged FP8 cache."""

    def ref(q, k, v, offsets, slots):
        outs = []
        for query, (start, stop) in zip(q.float(), pairwise(offsets.tolist()), strict=True):
            keys, values = (x.float()[slots[start:stop]].repeat_interleave(4, 1) for x in (k, v))
            weights = (torch.einsum("hd,khd->hk", query, keys) * 0.125).softmax(-1)
            outs.append(torch.einsum("hk,khd->hd", weights, values))
        return torch.stack(outs)

    def run(q, k, v, offsets, slots):
        out, splits = torch.empty_like(q), offsets.new_full((3,), 2)
        parts = (torch.empty(size, device=q.device) for size in ((3, 8, 2, 64), (3, 8, 2)))
        module.decode_attention_fwd_grouped(
            q, k, v, out, offsets, slots, *parts, splits, 2, 0.125, 1.0
        )
        return out

    module = load("sglang.kernels.ops.attention.decode_attention")
    offsets = torch.tensor([0, 150, 157, 256], dtype=torch.int32)
    cache = randn(2, 300, 2, 64).to(E4M3)
    return ref, run, (randn(3, 8, 64), *cache, offsets, torch.randperm(300)[:256]), None


@kernel
def sglang_swiglu_cast():
    cast = load("sglang.kernels.ops.activation.silu_mul_fp8_group_quant").silu_mul_fp8_group_quant
    return lambda x: quantized(swiglu(x)), lambda x: cast(x, False), (randn(24, 512),), None
