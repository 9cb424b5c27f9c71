"""ROCm's entry points, called by position as its users call them."""

import numpy as np
import pytest
import torch

from fp8lab import compare, kernels, reference

from ..problems import gaussian
from .running import RECIPES, on

CONVENTIONS = {"recipe": RECIPES["rocm"], "empty_lse": 0}


def test_dense_with_every_option(device):
    *qkv, dout = on(device, gaussian(70, 40)[0], torch.float16)
    slopes = torch.tensor([0.1, 0.3], device=device)
    out, lse, signed = kernels.flash_attn_fp8_func(
        *(x.requires_grad_() for x in qkv), 0.2, 0.3, True, (20, -1), 5.0, slopes, True, True
    )
    assert out.dtype == torch.float32
    expected = reference.attention(
        *qkv, dout, dropout_p=0.2, dropout_mask=signed >= 0, softmax_scale=0.3, causal=True,
        window=(20, -1), softcap=5, alibi_slopes=slopes, **CONVENTIONS,
    )  # fmt: skip
    compare((out, lse, *torch.autograd.grad(out, qkv, dout.float())), expected).check()
    from_signed = signed.clamp_min(0) @ qkv[2].float().transpose(1, 2) / 0.8
    assert (from_signed.transpose(1, 2) - out).norm() < 0.08 * out.norm()


def test_varlen_and_packed_forms(device):
    arrays, packing = gaussian([40, 0, 9], [40, 0, 9], kv_heads=2)
    q, k, v, dout = on(device, arrays)
    offsets = torch.tensor(packing["cu_seqlens_q"], dtype=torch.int32, device=device)
    qkv = torch.stack([q, k, v], 1).requires_grad_()
    out, lse, signed = kernels.flash_attn_varlen_qkvpacked_fp8_func(
        qkv, offsets, 64, 0.1, None, True, return_attn_probs=True, dropout_seed=4
    )
    assert signed.shape == (3, 2, 64, 64)
    options = {"causal": True, "dropout_p": 0.1, "dropout_mask": signed >= 0, "lse_layout": "th"}
    expected = reference.attention(q, k, v, dout, **packing, **options, **CONVENTIONS)
    compare((out, lse, *torch.autograd.grad(out, qkv, dout.float())[0].unbind(1)), expected).check()
    apart = kernels.flash_attn_varlen_fp8_func(q, k, v, offsets, offsets, 40, 40)
    assert torch.equal(kernels.flash_attn_qkvpacked_fp8_func(qkv[None, :40])[0], apart[:40])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e4m3fn])
@pytest.mark.parametrize("layout", ["bshd", "bhsd", "thd"])
def test_casts_equal_the_references(layout, dtype, device, rng):
    x = torch.tensor(rng.standard_normal((3, 20, 4, 8)), dtype=torch.float16, device=device)
    x[:, :, 1] = x[:, 1] = 0
    block, offsets, shape = (-1, 1, -1), None, (3, 1, 4, 1)
    if layout == "bhsd":
        block, shape = (-1, -1), (3, 20, 1, 1)
    if layout == "thd":
        x, offsets, shape = x[0], torch.tensor([0, 7, 7, 20], device=device), (3, 4)
        codes, descale = kernels.cast_varlen_to_fp8(x, dtype, offsets)
    else:
        codes, descale = kernels.cast_to_fp8(x, dtype, layout)
    format = "e4m3fnuz" if "fnuz" in str(dtype) else "e4m3"
    wanted = reference.quantize(x, format, block=block, cu_seqlens=offsets, amax_floor=1e-9)
    np.testing.assert_array_equal(codes.view(torch.uint8).cpu(), wanted.codes)
    np.testing.assert_array_equal(descale.cpu(), wanted.descale.reshape(shape), strict=True)
    restored = kernels.decast_fp8(codes, descale, torch.float32, layout, offsets)
    np.testing.assert_array_equal(restored.cpu(), wanted.dequantize())


X, CU, FP8 = torch.ones(6, 2, 32), torch.tensor([0, 2, 6]), torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: kernels.flash_attn_varlen_fp8_func(X, X, X, CU, CU, 4, 4, block_table=CU),
            "block_table must be None",
        ),
        (
            lambda: kernels.flash_attn_varlen_fp8_func(X, X, X, CU, CU, 4, 3),
            "max_seqlen_k must be an integer of at least the longest sequence's 4, got 3",
        ),
        (lambda: kernels.flash_attn_qkvpacked_fp8_func(X), r"qkv must have shape \(batch, seq, 3"),
        (lambda: kernels.flash_attn_fp8_func(X.to(FP8), X, X), "q must be bfloat16"),
        (lambda: kernels.cast_to_fp8(X, FP8, "thd"), "cu_seqlens must be given"),
        (lambda: kernels.cast_to_fp8(X, FP8, "bshd"), "x must have shape"),
        (lambda: kernels.cast_varlen_to_fp8(X, torch.half, CU), "fp8_dtype must be one of"),
        (lambda: kernels.decast_fp8(X.to(FP8), X, X.dtype, "thd", CU), "descale_factor must have"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call()
