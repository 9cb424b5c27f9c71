"""The adapters of docs/peers.md. A stand-in has its library's signature and conventions."""

from functools import partial
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ml_dtypes import float8_e4m3fn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fp8lab import compare_kernel, kernels, reference
from fp8lab.kernels import fbgemm
from fp8lab.reference import Quantized
from tests.test_docs import EXAMPLES

FP8 = torch.float8_e4m3fn


@pytest.fixture
def adapters():
    found = {}
    for name, code in EXAMPLES.items():
        if name.startswith("peers-"):
            exec(code, found)
    torch.manual_seed(0)
    return SimpleNamespace(**found)


def cast(*shape, device="cpu", **scaling):
    x = torch.randn(shape) * 2 ** torch.rand(*shape[:-1], 1)
    found = reference.quantize(x, "e4m3", **scaling)
    codes, descale = (torch.tensor(part, device=device) for part in (found.codes, found.descale))
    return Quantized(codes.view(FP8), descale, "e4m3", found.block, scale_format=found.scale_format)


def restored(codes, descale, rows, columns):
    spread = descale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return codes.float() * spread[..., : codes.shape[-2], :]


@pytest.mark.parametrize("block", [None, -1])
def test_torch(block, adapters):
    a, b = cast(32, 64, block=block), cast(48, 64, block=block)
    compare_kernel(reference.scaled_matmul, adapters.torch_matmul, a, b).check()


def test_rocm(adapters, device):
    q, k, v, dout = torch.randn(4, 40, 1, 32, device=device)
    offsets = torch.tensor([0, 15, 40], dtype=torch.int32, device=device)
    compare_kernel(
        reference.attention, adapters.rocm(kernels), q, k, v, dout=dout, causal=True,
        cu_seqlens_q=offsets, cu_seqlens_k=offsets,
        recipe=reference.ROCM.with_formats("e4m3"),
    ).check()  # fmt: skip


def test_fa3(adapters):
    def flash_attn_func(q, k, v, softmax_scale, causal, q_descale, k_descale, v_descale):
        assert q_descale.shape == k_descale.shape == v_descale.shape == (2, 2)
        pairs = (q, q_descale.repeat_interleave(2, 1)), (k, k_descale), (v, v_descale)
        inputs = (x.float().transpose(1, 2) * descale[..., None, None] for x, descale in pairs)
        out = sdpa(*inputs, is_causal=causal, scale=softmax_scale, enable_gqa=True)
        return out.transpose(1, 2).bfloat16()

    q, k, v = (cast(2, 40, heads, 32, block=(-1, heads // 2, -1)) for heads in (4, 2, 2))
    kernel = adapters.fa3(SimpleNamespace(flash_attn_func=flash_attn_func))
    compare_kernel(reference.attention, kernel, q, k, v, causal=True, recipe="fa3").check()


def test_cudnn(adapters):
    def dot_product_attention(q, k, v, fp8_params, *, use_fp8, mask_type, scale=1.0):
        q, k, v = (
            x.astype(np.float32)[0, :, 0] * fp8_params[f"descale_{name}"].item()
            for name, x in zip("qkv", (q, k, v), strict=True)
        )
        p = np.exp(scale * q @ k.T) * (np.tri(len(q), len(k)) if mask_type == "causal" else 1)
        p = (p / p.sum(1, keepdims=True)).astype(np.float32)
        out = (p @ v)[None, :, None]
        amaxes = (np.abs(x).max().reshape(1, 1, 1, 1) for x in (p, out))
        return (out * fp8_params["scale_o"]).astype(float8_e4m3fn), *amaxes

    masks = SimpleNamespace(CAUSAL="causal", NO_MASK=None)
    kernel = adapters.cudnn(
        SimpleNamespace(dot_product_attention=dot_product_attention, MaskType=masks)
    )
    inputs = [(64 * torch.randn(1, n, 1, 32)).numpy().astype(float8_e4m3fn) for n in (30, 50, 50)]
    scales = dict.fromkeys(("descale_q", "descale_k", "descale_v"), 1 / 64) | {"scale_o": 64}
    params = {name: np.full((1, 1, 1, 1), x, np.float32) for name, x in scales.items()}
    ref = partial(reference.attention, recipe="cudnn", causal_align="top_left", return_amax=True)
    compare_kernel(ref, kernel, *inputs, causal=True, fp8_params=params).check()


def test_aiter(adapters):
    def launch(dq, dk, dv, q, q_scale, k, k_scale, v, v_scale, do, do_scale, lse, delta):
        q, k, v, do = (
            restored(x, 2.0 ** (scale.float() - 127), rows, 32)
            for x, scale, rows in (
                (q, q_scale, 32),
                (k, k_scale, 32),
                (v, v_scale, 1),
                (do, do_scale, 32),
            )
        )
        p = (q @ k.mT / 8 - lse[..., None]).exp()
        ds = p * (do @ v.mT - delta[..., None]) / 8
        for total, part in ((dq, ds @ k), (dk, ds.mT @ q), (dv, p.mT @ do)):
            total += part

    inputs = [cast(1, 2, 48, 64, block=(n, 32), rule="mx_rceil") for n in (32, 32, 1, 32)]
    forward = reference.attention(*inputs[:3], layout="bhsd")
    lse = torch.tensor(forward["lse"].exact).float()
    delta = torch.tensor((forward["out"].exact * inputs[3].dequantize()).sum(-1)).float()
    ref = partial(reference.attention_backward, recipe="mxfp8", layout="bhsd")
    compare_kernel(ref, adapters.aiter(launch), *inputs, out=None, lse=lse, delta=delta).check()


@pytest.mark.parametrize(("rows", "index"), [((30,), "group_sizes"), ((2, 30), "valid_rows")])
def test_fbgemm(rows, index, adapters, device):
    a, b = (cast(*shape, 64, block=-1, device=device) for shape in (rows, (2, 32)))
    ref = partial(reference.grouped_matmul, accumulator="fast", padding="zero")
    counts = {index: torch.tensor([11, 19], device=device)}
    compare_kernel(ref, adapters.fbgemm(fbgemm), a, b, **counts).check()


def test_deepgemm(adapters):
    def product(a, b):
        return restored(*a, 1, 128) @ restored(*b, 128, 128).mT

    library = SimpleNamespace(
        fp8_gemm_nt=lambda a, b, d: d.copy_(product(a, b)),
        m_grouped_fp8_gemm_nt_masked=lambda a, b, d, masked_m, expected_m: d.copy_(product(a, b)),
        m_grouped_fp8_gemm_nt_contiguous=lambda a, b, d, ids: d.copy_(
            product(a, b)[ids, range(len(d))]
        ),
    )
    for ref, rows, groups, options in (
        (reference.scaled_matmul, (20,), (), {}),
        (reference.grouped_matmul, (2, 20), (2,), {"valid_rows": torch.tensor([3, 20])}),
        (reference.grouped_matmul, (4,), (2,), {"group_ids": torch.tensor([0, -1, 1, 1])}),
    ):
        a, b = cast(*rows, 256, block=128), cast(*groups, 160, 256, block=(128, 128))
        compare_kernel(ref, adapters.deepgemm(library), a, b, **options).check()


@pytest.mark.parametrize("rule", ["mx_floor", "mx_ceil", "mx_even", "mx_rceil"])
@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_torchao_mx(adapters, rule, format):
    x = (torch.randn(64, 256) * torch.randn(64, 1).exp()).bfloat16()
    kernel = adapters.torchao(import_module("torchao.prototype.mx_formats.mx_tensor"))
    compare_kernel(reference.quantize, kernel, x, format, block=32, rule=rule).check()


@pytest.mark.parametrize("block", [None, -1])
@pytest.mark.parametrize("rule", ["amax", "pow2"])
def test_torchao_float8(adapters, block, rule):
    x = torch.randn(128, 256).bfloat16()
    kernel = adapters.torchao_float8(import_module("torchao.float8"))
    compare_kernel(reference.quantize, kernel, x, "e4m3", block=block, rule=rule).check()
