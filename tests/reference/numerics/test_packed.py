"""Packed FP4, as checkpoints hold it."""

import numpy as np
import pytest
import torch

from fp8lab import compare, reference
from fp8lab.reference import Quantized

VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def unpacked(pairs):
    return torch.stack([VALUES[(pairs % 16).long()], VALUES[(pairs // 16).long()]], -1).flatten(-2)


def random_bytes(rng, *shape, low=0, high=256):
    return torch.tensor(rng.integers(low, high, shape, dtype=np.uint8))


def test_gpt_oss_blocks(rng):
    blocks, scales = random_bytes(rng, 2, 5, 3, 16), random_bytes(rng, 2, 5, 3, low=110, high=140)
    wanted = (unpacked(blocks) * 2.0 ** (scales[..., None] - 127.0)).flatten(-2)
    for given in (blocks, blocks.flatten(-2), blocks.numpy()):
        weight = Quantized.from_mxfp4(given, scales)
        assert weight.shape == (2, 5, 96)
        np.testing.assert_array_equal(weight.dequantize(), wanted)
        np.testing.assert_array_equal(weight.to_numpy().swizzled().dequantize(), wanted)
    assert Quantized.from_mxfp4(blocks, scales).codes.data_ptr() == blocks.data_ptr()


def test_modelopt_multiplies_and_compressed_tensors_divides(rng):
    pairs, scales = random_bytes(rng, 6, 16), random_bytes(rng, 6, 2, high=127)
    scales, factor = scales.view(torch.float8_e4m3fn), torch.tensor([4.0])
    values = unpacked(pairs) * scales.float().repeat_interleave(16, 1)
    modelopt = Quantized.from_nvfp4(pairs, scales, weight_scale_2=factor)
    as_fp4 = pairs.view(torch.float4_e2m1fn_x2)
    compressed = Quantized.from_nvfp4(as_fp4, scales, weight_global_scale=factor)
    np.testing.assert_array_equal(modelopt.dequantize(), values * 4)
    np.testing.assert_array_equal(compressed.dequantize(), values / 4)

    x = torch.tensor(rng.standard_normal((20, 32), np.float32))
    expected = reference.scaled_matmul(x, compressed, return_amax=False)
    compare(x @ values.T / 4, expected).check()
    assert "global scale of b is inverted" in str(compare(x @ values.T * 4, expected))


@pytest.mark.long
def test_torchaos_nvfp4_is_ours():
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
    whole = nvfp4.per_tensor_amax_to_scale(x.abs().max())
    scales, pairs = nvfp4.nvfp4_quantize(x, 16, whole)
    theirs = Quantized.from_nvfp4(pairs, scales, weight_scale_2=whole)
    compare(theirs, reference.quantize(x, "e2m1", block=16, rule="nvfp4")).check()


def test_bad_input():
    pairs, scales = np.zeros((4, 16), np.uint8), np.zeros((4, 2), np.uint8)
    with pytest.raises(TypeError, match="exactly one of weight_scale_2 and weight_global_scale"):
        Quantized.from_nvfp4(pairs, scales)
    with pytest.raises(ValueError, match="weight_scale_2 must be one number"):
        Quantized.from_nvfp4(pairs, scales, weight_scale_2=np.ones(4))
    with pytest.raises(ValueError, match="must not be 0"):
        Quantized.from_nvfp4(pairs, scales, weight_global_scale=0)
    with pytest.raises(ValueError, match=r"scales must have shape \(4, 1\)"):
        Quantized.from_mxfp4(pairs, scales)
    with pytest.raises(ValueError, match="format must be e2m1 for packed codes"):
        Quantized(pairs, 1.0, "e4m3", packed=True)
    with pytest.raises(TypeError, match="codes must be an array of uint8"):
        Quantized(pairs.astype(np.int32), 1.0, "e2m1", packed=True)
