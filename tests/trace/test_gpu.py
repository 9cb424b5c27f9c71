"""The real run is on the GPU, and the traced ones in the simulator."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from fp8lab import compare_kernel, kernels

from .kernels import attention, attention_reference, qkv, randn

pytestmark = pytest.mark.gpu


def test_a_triton_kernel_on_gpu_tensors():
    inputs = [x.cuda() for x in qkv(256)]
    report = compare_kernel(attention_reference, attention, *inputs)
    assert (report.verdict, report.logic, len(report.roundings)) == ("noise", "same", 4)
    faulty = compare_kernel(attention_reference, partial(attention, log2e=1.44), *inputs)
    assert faulty.findings[0].kind == "wrong_constant"
    clipping = compare_kernel(attention_reference, partial(attention, lift=4096.0), *inputs)
    assert clipping.findings[0].kind == "saturation"


def causal(q, k, v):
    heads_first = (x.float().transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


@pytest.mark.parametrize(("tokens", "heads", "logic"), [(256, 2, "same"), (4096, 8, "not run")])
def test_fp8labs_attention(tokens, heads, logic):
    q, k, v, dout = randn(4, 1, tokens, heads, 64).cuda()
    report = compare_kernel(causal, partial(kernels.attention, causal=True), q, k, v, dout=dout)
    assert (report.verdict, report.logic) == ("noise", logic), report


def test_a_race_is_wrong_only_on_the_gpu():
    @triton.jit
    def add_rows(x, total):
        at = tl.arange(0, 64)
        tl.store(total + at, tl.load(total + at) + tl.load(x + tl.program_id(0) * 64 + at))

    def racy(x):
        total = x.new_zeros(64)
        add_rows[(len(x),)](x, total)
        return total

    report = compare_kernel(lambda x: x.sum(0), racy, randn(256, 64).float().cuda())
    assert (report.verdict, report.logic) == ("fault", "same")
    assert "wrong only on the GPU" in str(report)


def test_tf32_that_torch_was_told_to_use_is_no_fault(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    a, b = randn(2, 256, 256, dtype=torch.float32).cuda()
    assert compare_kernel(lambda a, b: a.double() @ b.double(), torch.matmul, a, b).ok
