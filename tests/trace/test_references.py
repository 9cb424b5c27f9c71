"""References and kernels in the forms that people give them."""

import copy
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fp8lab import compare, compare_kernel, kernels
from fp8lab.reference import Expected

from .kernels import BF16, E4M3, cast, opaque, randn

X, DOUT = randn(16, 64), randn(16, 64, seed=1)


def test_modules_are_compared_with_their_parameters_gradients():
    torch.manual_seed(0)
    ref = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 64), torch.nn.GELU())
    ref = ref.to(BF16)
    kernel = copy.deepcopy(ref)
    report = compare_kernel(ref, kernel, X, dout=DOUT)
    assert (report.ok, report.logic) == (True, "same")
    assert list(report.tensors) == ["out", "dinput", "d0.weight", "d0.bias", "d1.weight", "d1.bias"]
    assert all(x.grad is None for x in (*ref.parameters(), *kernel.parameters()))
    assert any(site.location.startswith("linear.py") for site in report.roundings)
    kernel[2].approximate = "tanh"
    assert compare_kernel(ref, kernel, X, dout=DOUT).logic == "different"


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slip):
        ctx.x, ctx.slip = x, slip
        return F.silu(x)

    @staticmethod
    def backward(ctx, dout):
        s = ctx.x.float().sigmoid()
        return dout.mul_(s * (1 + ctx.slip * ctx.x * (1 - s))), None


@pytest.mark.parametrize("slip", [1, 1.002])
def test_gradients_come_from_autograd_on_both_sides(slip):
    report = compare_kernel(lambda x: F.silu(x), lambda x: Silu.apply(x, slip), X, dout=DOUT)
    assert {name: x.ok for name, x in report.tensors.items()} == {"out": True, "dx": slip == 1}
    assert torch.equal(DOUT, randn(16, 64, seed=1))


def test_a_kernel_may_return_the_gradients_that_autograd_gives_the_reference():
    def check(kernel):
        return compare_kernel(lambda x: x * x, kernel, X, dout=DOUT, grad="returned")

    assert check(lambda x, dout: (x * x, 2 * x * dout)).ok
    assert not check(lambda x, dout: (x * x, x * dout)).ok
    for forgetful in (lambda x, dout: x * x, lambda x, dout: (x * x, None)):
        with pytest.raises(ValueError, match=r"impl must return.*dx"):
            check(forgetful)


def test_a_descale_is_not_taken_for_a_gradient():
    def forward(x, dout):
        return {"out": 2 * x, "descale": x.abs().amax(-1)}

    def ref(x, dout):
        return forward(x, dout) | {"dx": 2 * dout}

    with pytest.raises(ValueError, match="impl must return one or more of dx"):
        compare_kernel(ref, forward, X, dout=DOUT, grad="returned")


def test_a_missing_gradient_never_passes():
    sides = (lambda x, w: x * w), (lambda x, w: x * w.detach())
    with pytest.raises(ValueError, match="impl must give a gradient for w"):
        compare_kernel(*sides, X, DOUT, dout=DOUT)
    x, w = X.clone().requires_grad_(), DOUT.clone().requires_grad_()
    assert compare_kernel(*sides, x, w, dout=DOUT).findings[0].tensors == ("dw",)
    assert list(compare_kernel(*sides, x, DOUT, dout=DOUT).tensors) == ["out", "dx"]


def test_an_argument_that_the_reference_writes_into_is_an_output():
    def ref(x, cache, slots):
        cache[slots] = x.to(E4M3).float()

    def check(kernel):
        return compare_kernel(ref, kernel, X, torch.ones(40, 64), torch.arange(0, 32, 2))

    assert list(check(ref).tensors) == ["cache"]
    assert check(ref).ok
    assert check(opaque(ref)).ok
    assert not check(lambda x, cache, slots: ref(x, cache, slots + 1)).ok
    assert not check(lambda x, cache, slots: None).ok


def test_a_kernel_may_write_what_the_reference_returns():
    def kernel(x, out):
        torch.mul(x, 3, out=out)

    assert compare_kernel(lambda x, out: 3 * x, kernel, X, torch.empty_like(X)).ok
    assert not compare_kernel(lambda x, out: 2 * x, kernel, X, torch.empty_like(X)).ok


@dataclass
class Holder:
    x: object


@pytest.mark.parametrize("array", [torch.ones, np.ones])
def test_sides_that_share_memory_are_still_compared(array):
    out, multiply = array(8), torch.mul if array is torch.ones else np.multiply
    twice, thrice = (lambda x, n=n: multiply(x, n, out=out) for n in (2, 3))
    assert compare_kernel(twice, thrice, array(8)).verdict == "fault"
    assert compare_kernel(twice, twice, array(8)).ok
    for record in (namedtuple("Arguments", "x"), Holder):
        twice, thrice = (lambda a, n=n: multiply(a.x, n, out=a.x) for n in (2, 3))
        assert compare_kernel(twice, thrice, record(array(8))).verdict == "fault"
        assert compare_kernel(twice, twice, record(array(8))).ok


def test_a_budget_does_not_follow_the_buffer_that_it_was_made_from():
    buffer = np.ones(8)
    expected = Expected(buffer, noise=1e-3)
    buffer *= 1.5
    assert compare(buffer, expected).verdict == "fault"


def test_state_outside_the_arguments_is_updated_once():
    seen = torch.zeros(())

    def kernel(x):
        seen.add_(1)
        return x * 2

    report = compare_kernel(lambda x: 2 * x, kernel, X)
    assert (report.ok, report.logic, float(seen)) == (True, "not run", 1)
    assert "keeps state between calls" in str(report)


def test_both_sides_draw_the_same_random_numbers():
    assert compare_kernel(partial(F.dropout, p=0.5), lambda x: F.dropout(x, 0.5), X).ok


def test_descales_may_be_powers_of_two_but_not_otherwise_wasteful():
    report = compare_kernel(cast, partial(cast, snap=torch.ceil), X)
    assert report.ok
    assert "powers of two" in str(report)
    assert not compare_kernel(partial(cast, snap=torch.ceil), cast, X).ok
    assert not compare_kernel(cast, partial(cast, snap=lambda x: x.ceil() + 4), X).ok


def test_a_quantized_result_meets_a_pair():
    report = compare_kernel(cast, partial(kernels.quantize, format="e4m3", block=32), X)
    assert (report.ok, list(report.tensors)) == (True, ["out", "out.descale"])


def test_scales_to_divide_by_are_not_taken_for_descales():
    def ref(x, top=448):
        scale = top / x.float().abs().amax(-1, keepdim=True)
        return (x * scale).to(E4M3), scale

    assert list(compare_kernel(ref, opaque(ref), X).tensors) == ["out", "out[1]"]
    assert compare_kernel(ref, ref, X).ok
    assert not compare_kernel(ref, partial(ref, top=447), X).ok


def test_integer_codes():
    def ref(x, rounded=torch.round):
        return rounded(x.float() * 20).to(torch.int8)

    assert compare_kernel(ref, lambda x: (x.float() / 0.05).round().to(torch.int8), X).ok
    assert (
        compare_kernel(ref, partial(ref, rounded=torch.floor), X).findings[0].kind == "wrong_step"
    )


def test_a_reference_that_cannot_be_traced_is_compared_as_before():
    def ref(x):
        return torch.from_numpy(np.tanh(x.double().numpy()))

    report = compare_kernel(ref, torch.tanh, X)
    assert (report.ok, report.logic) == (True, "not run")
    assert "compared as plain arrays, as the reference takes floats out of torch" in str(report)
    assert not compare_kernel(ref, torch.sin, X).ok


@pytest.mark.parametrize(
    "context", [torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu")]
)
def test_the_callers_mode_is_kept(context):
    with context():
        x, w = randn(16, 64, dtype=torch.float32), randn(8, 64, dtype=torch.float32)
        assert compare_kernel(F.linear, lambda x, w: x @ w.T, x, w).logic == "same"
        assert compare_kernel(F.linear, lambda x, w: x @ w.T * 1.001, x, w).logic == "different"


@pytest.mark.parametrize("hide", [lambda f: f, opaque])
def test_padding_that_the_reference_never_writes_is_not_judged(hide):
    def padded(x, new=torch.empty, factor=2):
        out = new(20, 64)
        out[:16] = x * factor
        return out

    assert compare_kernel(padded, hide(partial(padded, new=torch.ones)), X).ok
    assert not compare_kernel(padded, hide(partial(padded, factor=2.1)), X).ok


def test_a_reference_that_fails_under_injected_rounding_is_compared_as_plain_arrays():
    def ref(x):
        assert torch.equal(x.float() * 3 - x.float() * 2, x.float())
        return x * 2

    report = compare_kernel(ref, lambda x: x + x, X)
    assert report.ok
    assert "compared as plain arrays, as the reference fails when it is traced" in str(report)


def test_a_failing_report_is_saved_with_its_tensors(tmp_path):
    report = compare_kernel(cast, lambda x: cast(x * 1.01), X)
    names = {path.name for path in report.save(tmp_path, tensors=True)}
    assert {"out.png", "out.descale.png", "expected.safetensors"} <= names
