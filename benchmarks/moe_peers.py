"""vLLM's Triton MoE and fused casts against fp8lab's references, on a CPU under `simulate()`.

It needs vllm on the path, for which `pip install --no-deps` is enough. vLLM's Python and Triton run
unedited. Its small CUDA ops around the two matmuls cannot, so torch code takes their place.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace as Namespace
from unittest import mock

import torch
import torch.nn.functional as F
import triton

from fp8lab import compare_kernel, kernels, reference, simulate

from .peers.loading import Platform, Unused, load

BLOCKS = {"128x128": (128, 128), "row": -1, "tensor": (-1, -1)}
_LAYERS = "vllm.model_executor.layers"
# What vLLM's other modules would answer for a gated FP8 layer.
_FOR_A_GATED_LAYER = {
    "mk": Namespace(FusedMoEExpertsModular=Namespace(adjust_N_for_activation=lambda n, _: n // 2)),
    "_get_config_dtype_str": lambda **_: "fp8_w8a8",
    "next_power_of_2": triton.next_power_of_2,
}


def vllm_moe(fused_moe):
    """`fused_moe` is the module vllm.model_executor.layers.fused_moe.fused_moe."""

    def moe(x, w1, w2, topk_weights, topk_ids, *, activation="silu"):
        per_row, blocks = w1.block == (-1,), w1.block == (128, 128)
        s1, s2 = (w.descale if per_row or blocks else w.descale.flatten() for w in (w1, w2))
        return fused_moe.fused_experts_impl(
            x.contiguous(), w1.codes, w2.codes, topk_weights.contiguous(), topk_ids.contiguous(),
            activation, use_fp8_w8a8=True, w1_scale=s1, w2_scale=s2, per_channel_quant=per_row,
            block_shape=[128, 128] if blocks else None,
        )  # fmt: skip

    return moe


def _quantize_input(A, per_act_token_quant, block_shape, **_):
    if block_shape:  # for rows that are not contiguous, vLLM has a Triton kernel
        cast = load(f"{_LAYERS}.quantization.utils.fp8_utils").per_token_group_quant_fp8
        return cast(F.pad(A, (0, 128))[:, :-128], block_shape[1], use_ue8m0=False)
    amax = A.abs().amax(-1, keepdim=True) if per_act_token_quant else A.abs().amax().reshape(1)
    descale = (amax.float() / 448).clamp_min(1 / (448 * 512))
    return (A / descale).clamp(-448, 448).to(torch.float8_e4m3fn), descale


def _align_block_size(ids, block, experts, *_, **__):
    """The slots sorted by expert and padded to whole blocks, each block's expert, and the total."""
    slots = [(ids.flatten() == expert).nonzero()[:, 0] for expert in range(experts)]
    slots = [F.pad(own, (0, -len(own) % block), value=ids.numel()) for own in slots]
    owners = [expert for expert, own in enumerate(slots) for _ in range(len(own) // block)]
    return tuple(
        torch.as_tensor(x).int() for x in (torch.cat(slots), owners, [len(owners) * block])
    )


def _activation(name, out, x):
    if name == "silu":
        gate, up = x.chunk(2, -1)
        out.copy_(F.silu(gate) * up)
    else:
        gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
        out.copy_(gate * torch.sigmoid(1.702 * gate) * (up + 1))


@contextmanager
def vllm_on_cpu():
    """vLLM's module of the Triton MoE, for use under `simulate()`."""
    module = load(f"{_LAYERS}.fused_moe.fused_moe")
    with mock.patch.multiple(
        module,
        moe_kernel_quantize_input=_quantize_input,
        moe_align_block_size=_align_block_size,
        apply_moe_activation=_activation,
        ops=Namespace(moe_sum=lambda x, out: torch.sum(x, 1, out=out)),
        MoEActivation=Namespace(from_str=str),
        _get_configured_moe_config=lambda *_: None,
        **_FOR_A_GATED_LAYER,
    ):
        yield module


class _Hopper(Platform):
    is_device_capability = is_device_capability_family = staticmethod(lambda number: number == 90)


@contextmanager
def vllm_on_gpu():
    """The same module as vLLM runs it on Hopper: with its own CUDA ops, and its tuned tiles."""
    ops = load("vllm._custom_ops")
    for library in ("_C", "_moe_C"):
        torch.ops.load_library(Path(ops.__file__).with_name(f"{library}_stable_libtorch.abi3.so"))
    module, utils, aligning, activations = (
        load(f"{_LAYERS}.fused_moe.{name}")
        for name in ("fused_moe", "utils", "moe_align_block_size", "activation")
    )
    by_group = load(f"{_LAYERS}.quantization.utils.fp8_utils").per_token_group_quant_fp8
    shared = {"ops": ops, "current_platform": _Hopper()}
    with (
        mock.patch.multiple(aligning, ops=ops),
        mock.patch.multiple(
            utils,
            cdiv=triton.cdiv,
            per_token_group_quant_fp8=partial(by_group, use_ue8m0=False),
            **shared,
        ),
        mock.patch.multiple(
            module,
            moe_kernel_quantize_input=utils.moe_kernel_quantize_input,
            enable_swap_ab=utils.enable_swap_ab,
            resolve_moe_use_td=lambda: False,
            moe_align_block_size=aligning.moe_align_block_size,
            apply_moe_activation=activations.apply_moe_activation,
            MoEActivation=activations.MoEActivation,
            get_device_name_as_file_name=lambda: "NVIDIA_H200",  # it has few files for the H100
            envs=Namespace(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=None),
            logger=Unused(),
            _get_configured_moe_config=partial(_tuned_tiles, module),
            **_FOR_A_GATED_LAYER,
            **shared,
        ),
    ):
        yield module


def _tuned_tiles(module, w2_shape, dtype, tokens, block_shape):
    """Those for the nearest count of tokens, if vLLM has a file for this layer."""
    tuned = module.get_moe_configs(w2_shape[0], w2_shape[2], dtype, *block_shape or (0, 0))
    return tuned and tuned[min(tuned, key=lambda count: abs(count - tokens))]


def layer(tokens, experts, top_k, hidden, inner, block, device="cpu", size=1.0):
    """Gaussian inputs of `moe`, whose gate and up have an rms of `size`."""
    randn = partial(torch.randn, device=device, dtype=torch.bfloat16)
    w1 = kernels.quantize(
        randn(experts, 2 * inner, hidden) * size / hidden**0.5, "e4m3", block=block
    )
    w2 = kernels.quantize(randn(experts, hidden, inner) / inner**0.5, "e4m3", block=block)
    return randn(tokens, hidden), w1, w2, *routing(tokens, experts, top_k, device)


def routing(tokens, experts, top_k, device):
    weights, ids = torch.randn(tokens, experts, device=device).softmax(-1).topk(top_k)
    return weights / weights.sum(-1, keepdim=True), ids.int()


def _show(label, report):
    worst = max(x.worst / x.limit for x in report.tensors.values())
    found = report.findings[0].message[:110] if report.findings else f"{worst:.0%} of the limit"
    print(f"{label:52}{report.verdict:8}logic {report.logic:10}{found}", flush=True)
    return report


def _experts(moe):
    """Two tokens take vLLM's path that does not sort, and 150 its tiles of 64 rows."""
    sound, faulty = [], []
    for (name, block), (tokens, experts, activation) in product(
        BLOCKS.items(), ((2, 16, "silu"), (40, 8, "swigluoai"), (150, 4, "silu"))
    ):
        inputs = layer(tokens, experts, 2, 256, 128, block, size=3.0)
        report = compare_kernel(reference.moe, moe, *inputs, activation=activation)
        sound.append(_show(f"fused_experts, {name}, {tokens} tokens, {activation}", report).ok)

    def transposed(x, w1, *rest):
        return moe(x, replace(w1, descale=w1.descale.mT.contiguous()), *rest)

    x, w1, *rest = layer(40, 4, 2, 256, 128, BLOCKS["128x128"])
    w1 = replace(w1, descale=w1.descale * 2 ** torch.randn(w1.descale.shape))
    for kind, planted in (
        ("scale_layout", transposed),
        ("routing_weight", lambda x, w1, w2, weights, ids: moe(x, w1, w2, weights**2, ids)),
    ):
        report = _show(
            f"  with a planted {kind}", compare_kernel(reference.moe, planted, x, w1, *rest)
        )
        faulty.append([finding.kind for finding in report.findings] == [kind])
    return sound, faulty


def _fused_casts():
    x = (3 * torch.randn(128, 512)).bfloat16()
    by_token = load(f"{_LAYERS}.fused_moe.silu_mul_token_quant").silu_mul_token_quant
    by_group = load(
        f"{_LAYERS}.quantization.utils.fp8_utils"
    ).silu_mul_per_token_group_quant_fp8_colmajor
    clamped = {"alpha": 1.702, "beta": 1.0}
    for label, kernel, options in (
        ("silu_mul_token_quant", by_token, {}),
        ("silu_mul_per_token_group_quant", partial(by_group, use_ue8m0=False), {"block": 128}),
        (
            "  with a clamp and power-of-two scales",
            partial(by_group, use_ue8m0=True, clamp_limit=7.0, **clamped),
            {"block": 128, "rule": "pow2", "limit": 7.0, **clamped},
        ),
    ):
        yield _show(
            label, compare_kernel(partial(reference.swiglu_quantize, **options), kernel, x)
        ).ok

    norms = load("vllm.models.qwen3_5.nvidia.ops.fused_norm_quant")

    def gemma_norm(x, weight, residual):
        with mock.patch.object(norms, "_QUANT", {None: "fp8_token"}):
            codes, descale, _ = norms.gemma_add_rms_norm_quant(
                x, residual, weight - 1, 1e-6, None, None
            )
        return codes, descale, residual

    weight, residual = (1 + torch.rand(512)).bfloat16(), torch.randn(128, 512).bfloat16()
    report = compare_kernel(reference.rms_norm_quantize, gemma_norm, x, weight, residual=residual)
    yield _show("gemma_add_rms_norm_quant", report).ok


def main():
    torch.manual_seed(0)
    with simulate(), vllm_on_cpu() as module:
        sound, faulty = _experts(vllm_moe(module))
        sound += _fused_casts()
    print(f"{sum(sound)} of {len(sound)} pass, and {sum(faulty)} of {len(faulty)} faults are named")
    raise SystemExit(not all(sound + faulty))


if __name__ == "__main__":
    main()
