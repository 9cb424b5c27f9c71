"""Which calls the Hopper kernels take, and what they compile to. No GPU is needed."""

import re
from unittest import mock

import pytest
import torch

from fp8lab import kernels
from fp8lab.kernels.attn.api import checked_call
from fp8lab.kernels.attn.launch import in_place
from fp8lab.kernels.attn.plan import Plan
from fp8lab.kernels.hopper import support
from fp8lab.reference import FP8LAB_128

from .offline import compiling_for, idle_barriers, matrix_instructions, ptxas_report

X = torch.zeros(1, 256, 2, 128, dtype=torch.bfloat16)
CODES = X.to(torch.float8_e4m3fn)


@pytest.fixture(autouse=True)
def _on_hopper():
    with mock.patch.object(support, "is_supported", return_value=True):
        yield


def plan_for(x, k=None, **options):
    call, tensors = checked_call({"q": x, "k": x if k is None else k, "v": x}, **options)
    return Plan(call, x.device), tensors


@pytest.mark.parametrize(
    ("x", "options", "taken"),
    [
        (X, {"window": (9, 0), "lse_base": 2}, True),
        (X[..., :40], {"causal": True}, True),
        (CODES[0], {"cu_seqlens_q": [0, 9, 256], "cu_seqlens_k": [0, 9, 256]}, True),
        (X, {"recipe": FP8LAB_128}, True),
        (X[..., :32], {}, False),
        (X.to(torch.float8_e5m2), {}, False),
        (X, {"recipe": "rocm"}, False),
        (X, {"softcap": 3}, False),
        (X, {"dropout_p": 0.1}, False),
        (X, {"alibi_slopes": torch.ones(2)}, False),
        (X, {"return_amax": True}, False),
    ],
)
def test_what_they_cannot_do_goes_to_the_portable_kernels(x, options, taken):
    assert Plan.suits_hopper(*plan_for(x, **options)) == taken


def test_only_codes_that_tma_can_follow_are_read_in_place():
    wider = CODES.repeat(1, 1, 1, 2)
    assert "k" in in_place(*plan_for(CODES, wider[..., 16:144]), "qk")
    for k in (X, wider[..., 1:129], wider[..., ::2], CODES[:, :1].expand_as(CODES)):
        assert list(in_place(*plan_for(CODES, k), "qk")) == ["q"]


def test_the_backward_reads_all_four_in_place_or_none():
    def found(x, dout, **options):
        call, tensors = checked_call({"q": x, "k": x, "v": x, "dout": dout}, **options)
        return list(in_place(Plan(call, x.device), tensors, ("q", "k", "v", "dout")))

    assert found(CODES, CODES) == ["q", "k", "v", "dout"]
    assert not found(CODES, X)
    assert not found(CODES[0], CODES[0], cu_seqlens_q=[0, 256], cu_seqlens_k=[0, 256])


@pytest.mark.skipif(support.RELEASE not in support.RELEASES["attention"], reason="not used")
@pytest.mark.parametrize("recipe", ["fp8lab", FP8LAB_128], ids=["fp8lab", "fp8lab_128"])
def test_their_matmuls_are_fp8_wgmma_that_is_not_serialised(recipe, tmp_path):
    """Float32 results take the most shared memory."""
    options = {"causal": True, "out_dtype": torch.float32, "recipe": recipe}
    with compiling_for("sm_90") as compiled:
        out, lse = kernels.attention(CODES, CODES, CODES, return_lse=True, **options)
        kernels.attention_backward(CODES, CODES, CODES, CODES, out=out, lse=lse, **options)
    compiled = [kernel for kernel in compiled if "cast" not in kernel.name]
    assert [kernel.name for kernel in compiled] == ["hopper_forward", "hopper_dq", "hopper_dkdv"]
    for kernel in compiled:
        instructions, report = matrix_instructions(kernel), ptxas_report(kernel, tmp_path)
        assert instructions
        assert all(i.startswith("wgmma") and i.endswith("f32.e4m3.e4m3") for i in instructions)
        assert "serialized" not in report
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) < 300
        assert kernel.metadata.shared <= 227 * 1024
        assert not idle_barriers(kernel)
