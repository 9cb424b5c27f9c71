"""Budgets sampled from the reference, for kernels that cannot be seen into."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fp8lab import compare, compare_kernel, expect, reference, vis_close
from fp8lab.cli import main
from fp8lab.reference import Expected

from .kernels import BF16, E4M3, attention_reference, cast, opaque, qkv, randn, restored


def fp8_linear(x, w):
    return (restored(*cast(x)) @ restored(*cast(w)).T).to(BF16)


X, W = randn(48, 128), randn(64, 128, seed=1)


def test_a_narrower_format_is_a_convention_whose_fix_passes():
    report = compare_kernel(F.linear, opaque(fp8_linear), X, W)
    assert (report.verdict, report.findings[0].fix) == ("convention", "precision='e4m3'")
    assert compare_kernel(F.linear, opaque(fp8_linear), X, W, precision="e4m3").ok


def test_a_fault_in_a_few_elements_is_not_put_down_to_a_narrower_format():
    out = F.linear(X, W)
    out[3] += 0.5
    assert compare(out, expect(F.linear, X, W)).verdict == "fault"


def test_the_sensitivity_that_is_claimed_is_true():
    expected, out = expect(F.linear, X, W, precision="e4m3"), fp8_linear(X, W)
    least = compare(out, expected).tensors["out"].sensitivity
    assert least < 0.03
    for gain in (1 - 1.5 * least, 1 + 1.5 * least):
        assert compare(out * gain, expected).findings[0].kind == "gain"


def test_the_budget_repeats_and_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    first, second = (expect(attention_reference, *qkv(64))["out"] for _ in range(2))
    assert np.array_equal(first.noise, second.noise)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kernel", [F.linear, lambda x, w: F.linear(x, w).to(E4M3).float()])
def test_a_passing_opaque_kernel_takes_at_most_50_runs_of_its_reference(kernel):
    runs = []

    def ref(x, w):
        runs.append(None)
        return F.linear(x, w)

    assert compare_kernel(ref, opaque(kernel), X, W, precision="e4m3").ok
    assert len(runs) <= 50


@pytest.mark.parametrize("mean", [0, 2])
def test_torchs_flash_attention_passes_with_its_gradients(mean):
    def ref(q, k, v):
        return (q.float() @ k.float().mT / 8).softmax(-1) @ v.float()

    q, k, v, dout = randn(4, 1, 1, 96, 64)
    leaves = [x.requires_grad_() for x in (q, k + mean, v + mean)]
    out = F.scaled_dot_product_attention(*leaves)
    actual = out, *torch.autograd.grad(out, leaves, dout)
    expected = expect(ref, *leaves, dout=dout)
    assert list(expected) == ["out", "dq", "dk", "dv"]
    vis_close(actual, expected)
    assert not compare((*actual[:3], actual[3] * 1.02), expected).ok


@pytest.mark.parametrize("change", [torch.clone, torch.abs])
def test_sums_that_stay_in_an_fp8_tensor_core_pass(change):
    a, b = (change(randn(16, 4096, seed=seed) * 50).to(E4M3) for seed in (0, 1))
    sums = reference.tensor_core_dot(a.view(torch.uint8), b.view(torch.uint8), formats="e4m3")
    assert compare(sums, expect(lambda a, b: a.float() @ b.float().T, a, b)).ok


def test_float32_passes_against_float64_and_tf32_is_a_convention():
    a, b = (randn(32, 1024, dtype=torch.float32, seed=seed) for seed in (0, 1))
    expected = expect(lambda a, b: a.double() @ b.double().T, a, b)
    assert compare(a @ b.T, expected).ok
    cut = [(x.view(torch.int32) & -0x2000).view(torch.float32) for x in (a, b)]
    assert compare(cut[0] @ cut[1].T, expected).findings[0].fix == "precision='tf32'"


def test_codes_and_descales_are_judged_as_a_pair():
    def ref(x):
        return cast(F.silu(x.float()))

    expected = expect(ref, X)
    codes, descale = cast(F.silu(X))  # with one more rounding, so that some codes differ
    assert (codes.float() != ref(X)[0].float()).any()
    assert list(compare((codes, descale), expected).tensors) == ["out", "out.descale"]
    assert compare((codes, descale), expected).ok
    assert not compare((codes, descale * 1.05), expected).ok
    assert not compare(((codes.float() / 3).to(E4M3), descale * 3), expected).ok


def test_two_bare_arrays_that_differ_as_by_fp8_rounding_are_a_convention():
    actual, expected = fp8_linear(X, W), F.linear(X.float(), W.float())
    assert compare(actual, expected).findings[0].fix == "precision='e4m3'"
    vis_close(actual, expected, precision="e4m3")
    assert compare(actual * 1.05, expected, precision="e4m3").verdict == "fault"
    assert compare(expected.roll(1, 0).to(BF16), expected).verdict == "fault"


def test_a_failure_under_a_hand_made_budget_leads_to_expect():
    exact = F.linear(X.double(), W.double())
    assert "expect(" in str(compare(fp8_linear(X, W), Expected.rounded(exact, ["e4m3", "e4m3"])))


def test_bad_input():
    for call, message in [
        (lambda: expect(F.linear, X, W, precision="fp9"), "precision must be"),
        (lambda: expect(np.sin, np.ones(3)), "inputs must have torch tensors"),
        (lambda: expect(lambda x: np.sin(x.float().numpy()), X), "ref must be torch code"),
        (lambda: expect(reference.attention, X), "got an Operation"),
        (lambda: compare(X, X, precision="bf16", atol=1), "precision must be left out"),
        (lambda: compare(X, expect(torch.sin, X), precision="bf16"), "precision must be left out"),
        (lambda: compare_kernel(F.linear, F.linear, X, W, logic="yes"), "logic must be one of"),
        (lambda: compare_kernel(np.sin, np.sin, np.ones(3), logic=True), "must have torch tensors"),
        (lambda: compare_kernel(reference.attention, F.linear, X, precision="bf16"), "own budget"),
        (lambda: compare_kernel(torch.sin, lambda x: x.T, X), r"must have shape \(48, 128\)"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_the_command_takes_the_precision_that_it_asks_for():
    np.save("actual.npy", fp8_linear(X, W).float().numpy())
    np.save("expected.npy", F.linear(X.float(), W.float()).numpy())
    command = ["diff", "actual.npy", "expected.npy", "--no-images"]
    assert (main(command), main([*command, "--precision", "e4m3"])) == (1, 0)
