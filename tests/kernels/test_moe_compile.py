"""The kernels of `moe` and of the fused casts compile without a GPU, and their calls replay."""

import re

import pytest
import torch

from fp8lab import kernels
from fp8lab.kernels.experts.api import _moe
from fp8lab.kernels.fused_casts.api import _rms_norm_quantize, _swiglu_quantize

from ..experts import layer
from .offline import TARGETS, compiling_for, ptxas_report
from .test_launching_compile import assert_replayed, gpu, library  # noqa: F401

NAMES = ["_sort_kernel", "one_pass_kernel", "_scatter_kernel", "swiglu_kernel", "_sum_kernel"]


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "target", [x if x == "sm_90" else pytest.param(x, marks=pytest.mark.long) for x in TARGETS]
)
def test_every_kernel_compiles(target, rng):
    with compiling_for(target) as compiled:
        kernels.moe(*layer(rng, sides=(32, 32)), activation="swigluoai")
        for residual in (zeros(4, 64), None):
            kernels.rms_norm_quantize(zeros(4, 64), zeros(64), residual=residual)
    names = [x.name for x in compiled if x.name != "portable_kernel"]
    assert names == [*NAMES, "norm_kernel", "norm_kernel"]


@pytest.mark.long
@pytest.mark.parametrize("cast", [{}, {"block": 128}, {"block": 32, "rule": "mx_rceil"}], ids=str)
def test_the_fused_casts_keep_to_registers_and_load_16_bytes_at_a_time(cast, tmp_path):
    with compiling_for("sm_90") as compiled:
        kernels.rms_norm_quantize(zeros(64, 7168), zeros(7168), residual=zeros(64, 7168), **cast)
        kernels.swiglu_quantize(zeros(64, 2 * 14336), **cast)
        kernels.swiglu_quantize(zeros(64, 2 * 2880), activation="swigluoai", **cast)
    for kernel in compiled:
        assert " 0 bytes spill stores" in ptxas_report(kernel, tmp_path)
        assert set(re.findall(r"ld\.global\S*", kernel.asm["ptx"])) == {"ld.global.v4.b32"}


@pytest.mark.long
def test_calls_are_replayed(gpu, rng):  # noqa: F811
    assert_replayed(gpu, kernels.swiglu_quantize, _swiglu_quantize, lambda: [zeros(4, 64)])
    assert_replayed(gpu, kernels.moe, _moe, lambda: layer(rng, sides=(128, 128), scaling="128x128"))

    def norm(x, weight, residual):
        return kernels.rms_norm_quantize(x, weight, residual=residual)

    assert_replayed(gpu, norm, _rms_norm_quantize, lambda: [zeros(4, 64), zeros(64), zeros(4, 64)])
