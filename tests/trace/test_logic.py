"""With rounding switched off, a difference is a bug, unless some rounding stayed on."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from fp8lab import compare_kernel, kernels, reference
from fp8lab.check.traced import logic

from .kernels import BF16, E4M3, attention, attention_reference, cast, opaque, qkv, randn, restored


def test_a_triton_kernel_passes_with_no_simulate_block_and_no_tolerance():
    report = compare_kernel(attention_reference, attention, *qkv())
    assert (report.verdict, report.logic) == ("noise", "same")
    error = np.linalg.norm(report.tensors["out"].actual - attention_reference(*qkv()).numpy())
    assert error > 0.02 * attention_reference(*qkv()).norm()  # the real, noisy result is reported
    assert report.tensors["out"].sensitivity < 1e-5


def test_a_bug_far_under_the_noise_is_found_with_its_constant():
    faulty = partial(attention, log2e=1.44)
    report = compare_kernel(attention_reference, faulty, *qkv())
    (finding,) = report.findings
    assert (report.verdict, report.logic, finding.kind) == ("fault", "different", "wrong_constant")
    assert finding.params["value"] == pytest.approx(0.125 * 1.44 / np.log2(np.e), rel=1e-5)
    assert "scores = q.float() @ k.float().T * 0.125" in finding.cause

    accepted = compare_kernel(attention_reference, faulty, *qkv(), logic=False)
    assert (accepted.verdict, accepted.logic) == ("noise", "not run")


def test_the_place_of_a_small_bug_is_exact():
    def kernel(x, w):
        out = restored(*cast(x)) @ w.float().T
        out[5, 7] *= 1.001
        return out.to(BF16)

    report = compare_kernel(F.linear, kernel, randn(16, 64), randn(32, 64, seed=1))
    assert np.argwhere(report.tensors["out"].failing).tolist() == [[5, 7]]


@pytest.mark.parametrize("scale", [None, 0.1254])
def test_it_serves_the_built_in_references_and_sees_into_custom_ops(scale):
    q, k, v = randn(3, 1, 70, 1, 64)
    kernel = partial(kernels.attention, softmax_scale=scale)
    report = compare_kernel(reference.attention, kernel, q, k, v, recipe="fp8lab")
    assert (report.ok, report.logic) == ((False, "different") if scale else (True, "same"))
    assert compare_kernel(reference.attention, kernel, q, k, v, recipe="fp8lab", logic=False).ok


def through_integers(x):
    step = x.float().abs().amax(-1, keepdim=True) / 127
    return (x / step).round().to(torch.int8) * step


def through_bits(x):
    return ((x.float() * 1.1).view(torch.int32) + 0x8000 & -0x10000).view(torch.float32) / 1.1


def through_a_table(x):
    values = torch.linspace(-6, 6, 400)
    return values[(x.float()[..., None] - values).abs().argmin(-1)]


def through_a_large_addend(x):
    return (x.float() * 1.1 + 2**17) / 1.1 - 2**17 / 1.1


def through_bytes(x):
    codes, descale = cast(x)
    return restored(codes.view(torch.uint8).clone().view(E4M3), descale)


def through_numpy(x):
    return torch.from_numpy((x.float().numpy() * 1.1).astype(np.float16)).float() / 1.1


def through_unseen_writes(x):
    out = torch.empty_like(x)
    opaque(out.copy_)(x * 1.1)
    return out.float() / 1.1


@triton.jit
def _to_bytes(x, out):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + at, tl.load(x + at).to(tl.float8e4nv).to(tl.uint8, bitcast=True))


def through_tritons_bytes(x):
    out = torch.empty_like(x, dtype=torch.uint8)
    _to_bytes[(len(x),)](x, out)
    return out.view(E4M3)


@pytest.mark.parametrize(
    "rounded",
    [
        through_integers, through_bits, through_a_table, through_a_large_addend, through_bytes,
        through_numpy, through_unseen_writes, through_tritons_bytes,
        opaque(lambda x: (x * 1.1).float() / 1.1),
    ],
)  # fmt: skip
@pytest.mark.parametrize("after", [torch.clone, lambda x: x @ randn(64, 8).float()])
def test_rounding_that_cannot_be_switched_off_is_never_called_a_bug(rounded, after):
    sides = (lambda x: after(x.float())), (lambda x: after(rounded(x).float()))
    report = compare_kernel(*sides, randn(16, 64))
    assert report.logic != "different"
    assert report.verdict in ("noise", "convention")


def chosen(x, k=1):
    return torch.zeros_like(x).scatter(-1, x.topk(k).indices, 1.0)


def softmax_gradient(x, dy, error):
    """The argmax gets a formula of its own, which does not cancel."""
    y = (2 * x).softmax(-1)
    dx, top = y * (dy - (y * dy).sum(-1, keepdim=True)), chosen(y)
    dy_top = (top * dy).sum(-1, keepdim=True) * (1 + error)
    return torch.where(top > 0, y * ((1 - top) * y * (dy_top - dy)).sum(-1, keepdim=True), dx)


def compare_settings(function, right, other, *inputs):
    def side(setting):
        return lambda x, v: function(x.float(), v.float(), setting)

    return compare_kernel(side(right), side(other), *inputs)


@pytest.mark.parametrize(
    "function",
    [
        softmax_gradient,
        lambda x, v, error: x + error * v * chosen(x),
        lambda x, v, error: x * (1 + error * chosen(x, 4)),
        lambda x, v, error: x.softmax(-1) * chosen(x, 4) * (1 + error * chosen(x)),
        lambda x, v, error: F.silu(x) * (1 + error * (x > 2.5)),
    ],
    ids=["argmax", "added at the argmax", "top-k", "first of a top-k", "comparison"],
)
def test_a_small_bug_in_chosen_elements_is_not_taken_for_rounding(function):
    report = compare_settings(function, 0.0, 0.004, *randn(2, 24, 200, dtype=torch.float32))
    assert (report.verdict, report.logic) == ("fault", "different")


def test_a_tie_in_one_row_does_not_hide_a_bug_in_the_others():
    def function(x, v, error):
        return x.softmax(-1) * chosen(x, 4) * (1 + error * chosen(x))

    x, v = randn(2, 24, 200)
    top = x.topk(5).values
    assert (top[:, 3] == top[:, 4]).any()
    report = compare_settings(function, 0.0, 0.004, x, v)
    assert (report.verdict, report.logic) == ("fault", "different")


def test_the_note_says_when_ties_have_made_the_limit_wide():
    def function(x, v, flipped):
        return v * (chosen(x.flip(-1)).flip(-1) if flipped else chosen(x))

    x, v = randn(2, 24, 16)
    tied = compare_settings(function, False, True, x.round().clamp_min(1), v)
    assert tied.logic == "same"
    assert "a bug of that size may not show" in tied.notes[0]
    assert "may not show" not in str(compare_settings(function, False, False, x, v))


def test_a_side_may_refuse_inputs_that_have_moved_far():
    x, v = randn(2, 24, 200)

    def function(y, v, error):
        assert y.abs().max() < 1.04 * limit
        return y * (1 + error * chosen(y))

    limit = x.abs().max().item()
    assert "the difference jumps" in str(compare_settings(function, 0.0, 0.004, x, v))


def to_bits(bits):
    half, mask = 1 << 22 - bits, -1 << 23 - bits
    return lambda x: ((x * 1.1).view(torch.int32) + half & mask).view(torch.float32) / 1.1


def to_fp4(x):
    codes = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])
    descale = x.abs().amax(-1, keepdim=True) / 6
    return codes[((x / descale)[..., None] - codes).abs().argmin(-1)] * descale


# Each applies the hidden rounding `q`, and differs in a way that vanishes when a choice changes.
CHOICES = {
    "rounded at the argmax": lambda x, v, q: torch.where(chosen(x) > 0, q(x), x),
    "one-hot": lambda x, v, q: chosen(q(x) + v / 10),
    "router": lambda x, v, q: x.masked_fill(chosen(q(x) + v / 10, 4) == 0, -torch.inf).softmax(-1),
    "small expert": lambda x, v, q: x + (chosen(q(x) + v / 10, 2) * v).sum(-1, keepdim=True) / 100,
    "small gain": lambda x, v, q: v * (1 + (q(x) > 0.7) / 100),
    "renormalised": lambda x, v, q: F.normalize(x.exp() * (q(x) > -1), 1, -1),
    "tie": lambda x, v, q: x + v * (q(x) > x.roll(1, -1)) / 100,
    "gate": lambda x, v, q: v * (1 + (q(x.square().mean(-1, keepdim=True).rsqrt()) > 1) / 10),
}
INPUTS = {
    "gaussian": lambda x: x,
    "integers": lambda x: (3 * x).round(),
    "outliers": lambda x: torch.where(x.abs() > 2.2, 20 * x, x),
}


@pytest.mark.parametrize(
    ("name", "rounded", "kind", "shape"),
    [
        ("rounded at the argmax", to_fp4, "outliers", (16, 64)),
        ("rounded at the argmax", to_bits(7), "gaussian", (24, 200)),
        ("one-hot", to_fp4, "integers", (64, 16)),
        ("router", to_fp4, "integers", (64, 16)),
        ("small expert", to_bits(3), "gaussian", (64, 32)),
        ("small gain", to_bits(1), "gaussian", (24, 64)),
        ("renormalised", to_bits(5), "integers", (16, 32)),
        ("tie", to_bits(7), "integers", (64, 16)),
        ("gate", to_bits(1), "gaussian", (3, 16)),
    ],
)
def test_rounding_at_a_choice_is_not_called_a_bug(name, rounded, kind, shape):
    x, v = randn(2, *shape)
    report = compare_settings(CHOICES[name], torch.clone, rounded, INPUTS[kind](x), v)
    assert report.logic == "not run"
    assert "the difference jumps" in str(report)


def rstd(x, eps=1e-6):
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def amax(x):
    return x.abs().amax(-1, keepdim=True)


def power_above(x):
    return x.log2().ceil().exp2()


def power_below(x):
    return x.log2().floor().exp2()


def cut_to_bf16(x):
    return (x.view(torch.int32) & -0x10000).view(torch.float32)


@pytest.mark.parametrize(
    ("function", "rounded", "shape", "seed"),
    [
        (lambda x, v, q: x * q(rstd(x)), to_bits(3), (24, 200), 1),
        (lambda x, v, q: x / q(x.abs().max() / 448), cut_to_bf16, (24, 200), 1),
        (lambda x, v, q: q(x.abs().max() / 448), power_above, (24, 200), 1),
        (lambda x, v, q: v - x / q(x.norm()) / 10, to_bits(3), (24, 200), 1),
        (lambda x, v, q: q(x), to_fp4, (1, 3), 0),
    ],
    ids=["a row's mean", "a tensor's amax", "a power of two", "beside a residual", "a few values"],
)
def test_rounding_that_nudges_seldom_cross_is_not_called_a_bug(function, rounded, shape, seed):
    report = compare_settings(function, torch.clone, rounded, *randn(2, *shape, seed=seed))
    assert report.logic == "not run"
    assert "the difference jumps" in str(report)


def clipped(x, v, rounded):
    descale = rounded(amax(x) / 448)
    return (x / descale).clamp(-448, 448) * descale


@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        (lambda x, v, eps: x * rstd(x, eps), 1e-6, 1e-3),
        (lambda x, v, least: x / amax(x).clamp_min(least), 1e-6, 5.0),
        (lambda x, v, error: x * torch.where(amax(x) > 2, 1 + error, 1 - error), 0.0, 0.003),
        (lambda x, v, q: x * q(rstd(x)), torch.clone, lambda x: 1.05 * cut_to_bf16(x)),
        (clipped, power_above, power_below),
        (lambda x, v, q: q(x.abs().max() / 448), power_above, torch.clone),
    ],
    ids=["epsilon", "clamp", "threshold", "on top of rounding", "clipping scale", "no ceil"],
)
def test_kinks_and_steps_far_from_the_inputs_do_not_excuse_a_bug(function, right, wrong):
    report = compare_settings(function, right, wrong, *randn(2, 24, 200))
    assert (report.verdict, report.logic) == ("fault", "different")


def test_weights_that_were_rounded_before_the_call_are_no_bug():
    linear = torch.nn.Linear(64, 32, bias=False, dtype=BF16)
    codes, descale = cast(linear.weight.detach())
    report = compare_kernel(linear, lambda x: x.float() @ restored(codes, descale).T, randn(16, 64))
    assert (report.verdict, report.logic) == ("noise", "not run")
    assert "was rounded to e4m3 before the call" in str(report)


def test_the_report_says_why_and_true_insists():
    arguments = attention_reference, opaque(attention_reference), *qkv(64)
    assert "cannot be seen into" in str(compare_kernel(*arguments))
    with pytest.raises(RuntimeError, match=r"logic=True cannot be met.*cannot be seen into"):
        compare_kernel(*arguments, logic=True)


def test_a_slow_kernel_is_left_early_unless_insisted_on(monkeypatch):
    monkeypatch.setattr(logic, "RUN_SECONDS", 0.03)
    report = compare_kernel(attention_reference, attention, *qkv(512))
    assert (report.verdict, report.logic) == ("noise", "not run")
    assert "too slow" in str(report)
    assert compare_kernel(attention_reference, attention, *qkv(256), logic=True).logic == "same"


def test_the_limit_follows_the_conditioning_of_either_side():
    def one_pass(x):  # loses digits to float32 that the reference keeps
        x = x.float()
        return (x * x).mean(-1) - x.mean(-1) ** 2

    x = randn(32, 64, dtype=torch.float32) + 30
    assert compare_kernel(lambda x: x.double().var(-1, correction=0), one_pass, x).ok
    assert not compare_kernel(lambda x: x.double().var(-1), one_pass, randn(32, 64)).ok


def test_ties_may_fall_either_way():
    def reversed_top(x):
        return x.shape[-1] - 1 - x.flip(-1).argmax(-1)

    x = randn(64, 16).mul(2).round()
    assert (x.argmax(-1) != reversed_top(x)).any()
    assert compare_kernel(lambda x: x.argmax(-1), reversed_top, x).ok
    assert not compare_kernel(lambda x: x.argmax(-1), lambda x: x.abs().argmax(-1), x).ok


def test_a_clamp_on_one_side_may_be_the_casts_own_saturation_on_the_other():
    @triton.jit
    def kernel(x, out):
        at = tl.arange(0, 256)
        tl.store(out + at, tl.load(x + at) * 300.0)

    def run(x):
        out = torch.empty_like(x, dtype=E4M3)
        kernel[(1,)](x, out)
        return out

    report = compare_kernel(lambda x: (x * 300).clamp(-448, 448).to(E4M3), run, randn(256))
    assert (report.verdict, report.logic) == ("noise", "same")


def test_a_large_operation_is_not_even_started_unless_insisted_on():
    calls = []

    def kernel(a, b):
        calls.append(a)
        return a @ b.T

    report = compare_kernel(reference.scaled_matmul, kernel, *randn(2, 1100, 16).float())
    assert (report.verdict, report.logic, len(calls)) == ("noise", "not run", 1)


def test_a_tie_at_zero_may_be_broken_either_way():
    def first(x, v):
        return v.gather(-1, x.relu().argmax(-1, keepdim=True))

    def last(x, v):
        return first(x.flip(-1), v.flip(-1))

    x, v = randn(2, 24, 16, dtype=torch.float32)
    x[3] = -x[3].abs()
    assert compare_kernel(first, last, x, v).ok
