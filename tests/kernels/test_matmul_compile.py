"""The matmul kernels compile without a GPU, and for Hopper to the code that was meant."""

import re

import pytest
import torch

from fp8lab import kernels
from fp8lab.kernels import fbgemm
from fp8lab.kernels.hopper import support

from ..matmuls import operands
from .offline import TARGETS, compiling_for, idle_barriers, matrix_instructions, ptxas_report

_SHARED_BYTES = 227 * 1024  # the most that a Hopper block may have
_FUSED = {"bias": torch.ones(512), "activation": "gelu", "out_scale": 2.0, "return_amax": True}


@pytest.mark.parametrize(
    ("scaling", "rows", "processors", "options"),
    [
        ("row", 256, 1, {"accumulator": "fast", "group_sizes": [100, 156]}),
        ("1x128 with 128x128", 256, 1, {"group_ids": [0] * 256}),
        ("mx", 256, 8, {"out_format": "fp32", "bias": torch.ones(512)}),
        ("row", 16, 16, {"accumulator": "fast", "out_format": "e4m3", **_FUSED}),
    ],
)
def test_the_hopper_kernel_fits_and_is_not_serialised(
    scaling, rows, processors, options, rng, tmp_path
):
    if support.RELEASE not in support.RELEASES["matmul"]:
        pytest.skip("this Triton gets the portable kernel")
    grouped = "group_sizes" in options or "group_ids" in options
    a, b = operands(rng, (rows, 256), (2, 512, 256) if grouped else (512, 256), scaling, "cpu")
    with compiling_for("sm_90", hopper_processors=processors) as compiled:
        (kernels.grouped_matmul if grouped else kernels.scaled_matmul)(a, b, **options)
    (kernel,) = compiled
    assert kernel.name == "hopper_kernel"
    assert {re.sub(r"n\d+k", "nk", i) for i in matrix_instructions(kernel)} == {
        "wgmma.mma_async.sync.aligned.m64nk32.f32.e4m3.e4m3"
    }
    report = ptxas_report(kernel, tmp_path)
    assert "serialized" not in report
    assert " 0 bytes spill stores" in report
    assert kernel.metadata.shared <= _SHARED_BYTES
    assert not idle_barriers(kernel)


@pytest.mark.parametrize("target", TARGETS)
def test_the_portable_kernels_compile(target, rng):
    a, b = operands(rng, (64, 128), (64, 128), "1x128 with 128x128", "cpu")
    with compiling_for(target) as compiled:
        kernels.scaled_matmul(a, b, **_FUSED | {"bias": torch.ones(64)}, out_format="e4m3")
        kernels.grouped_matmul([a], [b])
        x, x_scale = fbgemm.quantize_fp8_row(torch.ones(2, 64, 128), 1.0, torch.ones(2).int())
        fbgemm.f8f8bf16_rowwise_grouped_dynamic(x, x, x_scale, x_scale, torch.tensor([1, 2]))
    names = ["portable_kernel", "_lists_kernel", "_rows_kernel", "portable_kernel"]
    assert [kernel.name for kernel in compiled] == names
    assert all(kernel.kernel for kernel in compiled)


def test_the_casts_and_the_portable_matmul_do_not_spill(tmp_path):
    x = torch.zeros(256, 4096, dtype=torch.bfloat16)
    with compiling_for("sm_90") as compiled:
        kernels.quantize(x, "e4m3", block=32, rule="mx_rceil", transposed=True)
        fbgemm.quantize_fp8_row(x)
        a = kernels.quantize(x, "e4m3")
        kernels.scaled_matmul(a, a)
        kernels.grouped_matmul([a], [a])
    assert len(compiled) == 6
    for kernel in compiled:
        assert " 0 bytes spill stores" in ptxas_report(kernel, tmp_path), kernel.name
