"""Each dtype and head dim compiles to code of its own, which ptxas has been known to get wrong."""

import numpy as np
import pytest
import torch

from fp8lab import reference
from fp8lab.kernels.attn import cast
from fp8lab.kernels.attn.api import checked_call
from fp8lab.kernels.attn.cast import make_copies
from fp8lab.kernels.attn.padding import padded_dim
from fp8lab.kernels.attn.plan import Plan


def copies(x, uses, recipe):
    call, tensors = checked_call(dict.fromkeys("qkv", x), recipe=recipe)
    return make_copies(Plan(call, x.device), tensors, uses, {}, {})


ORDER = (
    np.arange(0, 256, 16)[:, None] + [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]
).ravel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("dim", [1, 8, 16, 32, 33, 48, 68, 64, 96, 128, 200, 256])
def test_both_copies_hold_the_references_codes_and_zero_padding(dim, dtype, device, rng):
    values = rng.standard_normal((1, 130, 1, dim)) * np.exp(rng.uniform(-8, 2, (130, 1, 1)))
    x = torch.tensor(values).to(device, dtype)
    wanted = np.zeros((256, padded_dim(dim)), np.uint8)
    wanted[:130, :dim] = reference.quantize(x, "e4m3", rule="pow2").codes[0, :, 0]
    for uses in [("k", "k_for_dq"), ("k",), ("k_for_dq",)]:
        for use, got in copies(x, uses, "fp8lab").items():
            layout = wanted if use == "k" else wanted[ORDER].T
            np.testing.assert_array_equal(got.data.view(torch.uint8).cpu(), layout)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dim", [8, 68, 128])
@pytest.mark.parametrize("blocks", [[(32, 1, 32)] * 2, [(1, 1, 32), (32, 1, 1)]])
def test_mx_copies_hold_the_references_values(blocks, dim, dtype, device, rng):
    x = rng.standard_normal((1, 130, 1, dim)) * 2.0 ** rng.integers(-30, 9, (1, 130, 1, dim))
    x = torch.tensor(x).to(device, dtype)
    casts = [reference.InputCast(block=block, rule="mx_rceil") for block in blocks]
    got = copies(x, ("k", "k_for_dq"), reference.MXFP8.with_casts(k=casts[0], k_for_dq=casts[1]))
    both = got["k"].data * got["k"].descale, got["k_for_dq"].data.T * got["k_for_dq"].descale
    for block, values in zip(blocks, both, strict=True):
        wanted = np.zeros(values.shape)
        restored = reference.quantize(x, "e4m3", block=block, rule="mx_rceil").dequantize()
        wanted[:130, :dim] = restored[0, :, 0]
        np.testing.assert_array_equal(values.cpu(), wanted)


@pytest.mark.parametrize("lengths", [(300, 300), (130, 0, 300)])
@pytest.mark.parametrize("lead", [1, 2, 3])
def test_amaxes_that_are_found_ahead_give_the_same_copies(lead, lengths, device, monkeypatch):
    x = (torch.randn(sum(lengths), 3, 32) * 4 ** torch.randn(sum(lengths), 3, 1)).to(device)
    offsets = torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32, device=device)
    packed = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets} if len(lengths) > 2 else {}
    call, tensors = checked_call(
        dict.fromkeys("qkv", x if packed else x.view(2, -1, 3, 32)), **packed
    )
    found = []
    for steps in (["amax", "cast"], 0), (["ahead"], lead):
        monkeypatch.setattr(cast, "_steps", lambda *_, steps=steps: steps)
        found.append(make_copies(Plan(call, x.device), tensors, ["k"], {}, {})["k"])
    assert torch.equal(*(x.data.view(torch.uint8) for x in found))
    assert torch.equal(*(x.descale for x in found))
