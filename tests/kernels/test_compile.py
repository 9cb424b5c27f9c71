"""The kernels compile without a GPU, and for Hopper to the instructions that were meant."""

import pytest
import torch

from fp8lab import kernels

from .offline import TARGETS, compiling_for, matrix_instructions, ptxas_report

_SHARED_BYTES = 227 * 1024  # the most that a Hopper block may have


def compile_attention(target, dim, packed, causal, **features):
    x = torch.zeros(*([] if packed else [1]), 256, 2, dim, dtype=torch.bfloat16, requires_grad=True)
    options = {"cu_seqlens_q": [0, 9, 256], "cu_seqlens_k": [0, 9, 256]} if packed else {}
    with compiling_for(target) as compiled:
        kernels.attention(x, x, x, causal=causal, **options, **features).backward(x)
    return list(dict.fromkeys(compiled))


@pytest.mark.parametrize(
    ("dim", "packed", "causal"), [(32, True, False), (128, False, True), (256, True, True)]
)
def test_every_matmul_is_an_fp8_wgmma_that_is_not_serialised(dim, packed, causal, tmp_path):
    compiled = [k for k in compile_attention("sm_90", dim, packed, causal) if "cast" not in k.name]
    assert [kernel.name for kernel in compiled] == [
        f"portable_{x}" for x in ("forward", "dq", "dkdv")
    ]
    for kernel in compiled:
        instructions = matrix_instructions(kernel)
        assert instructions
        assert all(i.startswith("wgmma") and i.endswith("f32.e4m3.e4m3") for i in instructions)
        assert "serialized" not in ptxas_report(kernel, tmp_path)
        assert kernel.metadata.shared <= _SHARED_BYTES


@pytest.mark.parametrize(("target", "binary"), [("sm_100", "cubin"), ("gfx950", "hsaco")])
@pytest.mark.parametrize("dim", [32, pytest.param(128, marks=pytest.mark.long)])
def test_attention_compiles_for_other_gpus(dim, target, binary):
    compiled = compile_attention(target, dim, packed=True, causal=True)
    assert {kernel.name for kernel in compiled} == {
        "_cast_kernel",
        "portable_forward",
        "portable_dq",
        "portable_dkdv",
    }
    assert all(kernel.asm[binary] for kernel in compiled)


@pytest.mark.parametrize(
    ("recipe", "operands"), [("rocm", "e4m3.e4m3"), ("cudnn", "e4m3.e4m3"), ("mxfp8", "bf16.bf16")]
)
def test_other_recipes_compile_to_wgmma(recipe, operands):
    features = {"window": (9, 0), "softcap": 3, "alibi_slopes": torch.ones(2), "dropout_p": 0.1}
    features = features if recipe == "rocm" else {}
    for kernel in compile_attention("sm_90", 32, False, False, recipe=recipe, **features):
        instructions = matrix_instructions(kernel)
        assert instructions or "cast" in kernel.name
        assert all(i.startswith("wgmma") and i.endswith(operands) for i in instructions)


@pytest.mark.parametrize("target", TARGETS)
def test_quantization_compiles(target):
    x = torch.zeros(64, 3, 256, dtype=torch.bfloat16)
    with compiling_for(target) as compiled:
        kernels.quantize(x, "e4m3", block=-1)
        kernels.quantize(x, "e5m2", block=32, rule="mx_floor", transposed=True)
        kernels.quantize(x, "e4m3", block=(-1, 1, -1), rule="pow2")
    assert [kernel.name for kernel in compiled] == ["one_pass_kernel"] * 2 + [
        "_two_pass_kernel"
    ] * 2
    assert all(kernel.kernel for kernel in compiled)
