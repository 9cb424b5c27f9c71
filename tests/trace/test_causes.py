"""Causes that are found by changing the user's reference."""

import pytest
import torch

from fp8lab import compare_kernel

from .kernels import BF16, cast, opaque, randn, restored

INPUTS = *cast(randn(128, 128)), *cast(randn(128, 128, seed=1)), randn(128, seed=2)


def ref(a, sa, b, sb, bias, limit=20.0, relu=False):
    out = restored(a, sa) @ restored(b, sb).T + bias
    out = out.clamp(max=limit)
    return out.relu() if relu else out


def swizzled(x):
    return x.reshape(32, 4, 4).transpose(0, 1).reshape(128, 4)


FAULTS = {
    "no bias": (lambda a, sa, b, sb, bias: ref(a, sa, b, sb, 0), "ignored_argument", ("bias",)),
    "first scale": (
        lambda a, sa, b, sb, bias: ref(a, sa, b, sb[:, :1].expand(-1, 4), bias),
        "misread_argument", ("sb",),
    ),
    "strides": (
        lambda a, sa, b, sb, bias: ref(a, sa.reshape(4, 128).T, b, sb, bias),
        "misread_argument", ("sa",),
    ),
    "both swizzled": (
        lambda a, sa, b, sb, bias: ref(a, swizzled(sa), b, swizzled(sb), bias),
        "misread_argument", ("sa", "sb"),
    ),
    "swapped": (
        lambda a, sa, b, sb, bias: ref(a, sb, b, sa, bias), "misread_argument", ("sa", "sb")
    ),
}  # fmt: skip


@pytest.mark.parametrize(
    ("fault", "hide"), [*((name, lambda f: f) for name in FAULTS), ("strides", opaque)]
)
def test_the_argument_is_named(fault, hide):
    kernel, kind, arguments = FAULTS[fault]
    (finding,) = compare_kernel(ref, hide(lambda *x: kernel(*x).to(BF16)), *INPUTS).findings
    assert (finding.kind, finding.params["arguments"]) == (kind, arguments)


def test_an_ignored_option_is_named():
    (finding,) = compare_kernel(ref, lambda *x, relu: ref(*x), *INPUTS, relu=True).findings
    assert (finding.kind, finding.params["arguments"]) == ("ignored_argument", ("relu",))


def test_a_step_that_is_left_out_is_named_by_its_line():
    (finding,) = compare_kernel(ref, lambda *x: ref(*x, limit=1e9), *INPUTS).findings
    assert finding.kind == "missing_step"
    assert "out = out.clamp(max=limit)" in finding.cause


def test_a_wrong_epsilon_is_fitted():
    def norm(x, eps=1e-6):
        return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)

    x = randn(16, 64) * torch.logspace(-2, 0, 16)[:, None].to(BF16)
    (finding,) = compare_kernel(norm, lambda x: norm(x, 1e-5), x).findings
    assert finding.params["value"] == pytest.approx(1e-5, rel=0.01)


def test_misplaced_descales_are_named():
    def kernel(x):
        codes, descale = cast(x)
        return codes, descale.T.reshape(descale.shape)

    (finding,) = compare_kernel(cast, kernel, randn(24, 128)).findings
    assert (finding.kind, finding.params["output"]) == ("misplaced", "out.descale")


def test_no_cause_is_invented():
    def kernel(*inputs):
        return ref(*inputs) + 1e-2 * randn(128, 128, seed=5).float()

    assert [x.kind for x in compare_kernel(ref, kernel, *INPUTS).findings] == ["unexplained"]


def test_a_sum_into_memory_that_was_never_cleared_is_found_even_when_it_is_clean():
    def kernel(x, new):
        return new(x.shape[1]).add_(x.sum(0))

    def check(new):
        return compare_kernel(lambda x: x.sum(0), lambda x: kernel(x, new), randn(8, 64).float())

    assert check(torch.zeros).ok
    (finding,) = check(torch.empty).findings
    assert (finding.kind, "torch.empty" in finding.cause) == ("unwritten", True)


def test_an_argument_that_only_one_side_reads_is_noted():
    report = compare_kernel(
        lambda x, y: x.sin(), lambda x, y: x.sin() + y.cos(), *(x.float() for x in randn(2, 64))
    )
    assert "only the kernel reads y" in str(report)


def test_arguments_that_are_views_of_one_tensor_are_each_tried():
    report = compare_kernel(lambda x, y, z: x * y + z, lambda x, y, z: x * y, *randn(3, 8, 64))
    assert report.findings[0].params["arguments"] == ("z",)
