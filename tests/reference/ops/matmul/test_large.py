"""The matmul's reference on another library's arrays, as large inputs on a GPU have it."""

import numpy as np
import pytest

from fp8lab import compare, compare_kernel, reference
from tests.foreign import Foreign
from tests.matmuls import operands

FUSED = {"bias": np.ones(40), "activation": "gelu", "out_format": "e4m3", "out_scale": 9.0}


@pytest.fixture(params=["stand-in", pytest.param("cupy", marks=pytest.mark.gpu)])
def like(request):
    return Foreign([]) if request.param == "stand-in" else pytest.importorskip("cupy").empty(0)


@pytest.mark.parametrize(
    ("scaling", "options"),
    [
        ("row", {"accumulator": "fast", "out_format": "fp16", "product_format": "bf16"}),
        ("tensor", FUSED),
        ("1x128 with 128x128", {"group_ids": [1] * 20 + [-1] * 5 + [0] * 45}),
    ],
)
def test_another_librarys_arrays_give_the_same_values_and_budget(scaling, options, like, rng):
    grouped = "group_ids" in options
    a, b = operands(rng, (70, 300), (2, 40, 300) if grouped else (40, 300), scaling)
    operation = reference.grouped_matmul if grouped else reference.scaled_matmul
    wanted, got = (operation(a, b, **options, return_amax=True, like=x) for x in (None, like))
    for name, x in wanted.items():
        for part in ("exact", "bias") + ("noise",) * (x.noise is not None):
            np.testing.assert_allclose(getattr(got[name], part), getattr(x, part), 1e-4, 1e-12)


def test_a_convention_is_found_there_too(like, rng):
    a, b = operands(rng, (30, 2048), (40, 2048))
    out = reference.scaled_matmul(a, b, accumulator="fast")["out"].emulated
    report = compare(out, reference.scaled_matmul(a, b, like=like)["out"])
    assert (report.verdict, report.findings[0].kind) == ("convention", "accumulator")


def test_like_is_checked(rng):
    with pytest.raises(TypeError, match="like must be a CuPy array"):
        reference.scaled_matmul(*operands(rng, (4, 16), (4, 16)), like=np.ones(1))


@pytest.mark.gpu
def test_compare_kernel_uses_the_gpu_for_a_large_matmul():
    import torch

    from fp8lab import kernels

    pytest.importorskip("cupy")
    a, b = (kernels.quantize(x, "e4m3", block=-1) for x in torch.randn(2, 4096, 4096).cuda())
    report = compare_kernel(reference.scaled_matmul, kernels.scaled_matmul, a, b)
    assert report.ok
    assert report.tensors["out"].expected.catalogue.problem.like is not None
