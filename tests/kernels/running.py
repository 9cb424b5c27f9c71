"""Run `kernels.attention` forward and backward, and hold it against the reference."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import torch

from fp8lab import compare, kernels, reference
from fp8lab.kernels.hopper import support
from fp8lab.kernels.launching import forget_plans

# Each kernel recipe, and the reference's for it on a GPU that has no fnuz formats.
RECIPES = {name: name for name in ("fp8lab", "rocm", "cudnn", "mxfp8", "cudnn_mxfp8")}
RECIPES |= {name: name for name in ("fp8lab_fast", "fp8lab_train")}
RECIPES["rocm"] = reference.ROCM.with_formats("e4m3")

with_lse = partial(kernels.attention, return_lse=True)


@contextmanager
def portable_only():
    """Inside, a Hopper GPU runs the portable kernels."""
    forget_plans()
    try:
        with mock.patch.object(support, "is_supported", return_value=False):
            yield
    finally:
        forget_plans()


def on(device, arrays, dtype=torch.bfloat16):
    return [torch.tensor(x).to(device, dtype) for x in arrays]


def run(q, k, v, dout, attention=with_lse, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out, lse = attention(*leaves, **options)
    grads = torch.autograd.grad(out, leaves, dout.to(out.dtype))
    return dict(zip(("out", "lse", "dq", "dk", "dv"), (out.detach(), lse, *grads), strict=True))


def assert_same(a, b):
    for name in a:
        assert torch.equal(a[name], b[name]), name


def checked(tensors, recipe, **options):
    """The kernel's results and the reference's, which have been found to agree."""
    actual = run(*tensors, recipe=recipe, **options)
    expected = reference.attention(*tensors, recipe=RECIPES.get(recipe, recipe), **options)
    compare(actual, expected).check()
    return actual, expected


def share_emulated(got, expected):
    """The share of elements that are the emulation's, to within bf16's rounding."""
    half_step = np.ldexp(1.001, np.frexp(expected.emulated)[1] - 9)  # a tie may go either way
    return (np.abs(got.double().cpu().numpy() - expected.emulated) <= half_step + 1e-6).mean()
