"""The Linear's casts, and those to FP4, compile without a GPU."""

import re
from functools import partial

import pytest
import torch

from fp8lab import kernels
from fp8lab.kernels.quantization.both_ways import quantize_both_ways

from .offline import TARGETS, compiling_for, ptxas_report


def test_the_rowwise_cast_reads_once_in_whole_vectors_and_spills_nothing(tmp_path):
    x = torch.zeros(256, 256, dtype=torch.bfloat16)
    with compiling_for("sm_90") as compiled:
        quantize_both_ways(x, "e4m3", -1, "pow2", 0.0, None, (True, True), None)
    _, cast = compiled
    # Each thread has 64 values: 128 bytes to load, and twice 64 to store.
    assert len(re.findall(r"ld\.global\.v4", cast.asm["ptx"])) == 8
    assert len(re.findall(r"st\.global\.v4", cast.asm["ptx"])) == 8
    assert " 0 bytes spill stores" in ptxas_report(cast, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS)
def test_fp4_and_stochastic_casts_compile(target):
    x, seed = torch.zeros(64, 256, dtype=torch.bfloat16), torch.tensor(0)
    cast = partial(kernels.quantize, x, transposed=True, rounding="stochastic")
    with compiling_for(target) as compiled:
        quantize_both_ways(x, "e2m1", 16, "nvfp4_te", 0.0, "+-" * 8, (True, True), seed)
        quantize_both_ways(x[:1].float(), "e4m3", 32, "mx_rceil", 0.0, None, (False, True), None)
        cast("e2m1", block=16, rule="nvfp4")
        cast("e4m3", block=(3, 6), rule="nvfp4_te")
    assert len(compiled) == 8
    assert all(kernel.kernel for kernel in compiled)
