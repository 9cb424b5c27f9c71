from functools import partial

import numpy as np
import pytest
import torch

from fp8lab import compare_kernel, reference

from .. import oracles
from ..problems import gaussian


@pytest.fixture
def tensors():
    return [torch.tensor(x).bfloat16() for x in gaussian(40, 40)[0]]


def sound(q, k, v, **options):
    out, lse = oracles.attention(q.float(), k.float(), v.float(), **options)
    return out.bfloat16(), lse


def test_gradients_come_from_autograd_and_leave_the_inputs_alone(tensors):
    *inputs, dout = tensors
    with torch.no_grad():
        report = compare_kernel(reference.attention, sound, *inputs, dout=dout, causal=True)
    assert report.ok
    assert list(report.tensors) == ["out", "lse", "dq", "dk", "dv"]
    assert not any(x.requires_grad or x.grad is not None for x in inputs)


def test_a_missing_gradient_is_unwritten(tensors):
    def forgets_k(q, k, v):
        return sound(q, k.detach(), v)

    (finding,) = compare_kernel(
        reference.attention, forgets_k, *tensors[:3], dout=tensors[3]
    ).findings
    assert (finding.kind, finding.tensors) == ("unwritten", ("dk",))


def test_returned_gradients_and_named_outputs(tensors):
    def kernel(q, k, v, dout):
        results = oracles.with_gradients(q, k, v, dout)
        return results["dv"], "workspace", results["out"]

    report = compare_kernel(
        reference.attention, kernel, *tensors[:3],
        dout=tensors[3], grad="returned", outputs=("dv", None, "out"),
    )  # fmt: skip
    assert report.ok
    assert report.not_checked == ("lse", "dq", "dk")


def test_a_kernel_that_overwrites_its_inputs_does_not_change_the_reference(tensors):
    def careless(q, k, v):
        return sound(q, k, v.mul_(2))[0]

    assert compare_kernel(reference.attention, careless, *tensors[:3]).findings[0].kind == "gain"
    assert not compare_kernel(lambda x: x, lambda x: x.mul_(2), torch.ones(4)).ok


def test_the_recipe_goes_to_the_reference_alone(tensors):
    report = compare_kernel(partial(reference.attention), sound, *tensors[:3], recipe="fp8lab")
    assert report.verdict == "convention"
    assert 'recipe="generic"' in report.findings[0].message


def test_a_reference_of_ones_own(rng):
    x, dout = (torch.tensor(rng.standard_normal((8, 16)), dtype=torch.float32) for _ in range(2))

    def ref(x, dout):
        return x.double().sin(), x.double().cos() * dout

    assert compare_kernel(ref, torch.sin, x, dout=dout).ok
    assert not compare_kernel(ref, torch.tanh, x, dout=dout).ok


def test_two_results(tensors):
    assert compare_kernel(reference.attention(*tensors[:3]), sound(*tensors[:3])).ok


def test_bad_input(tensors):
    *inputs, dout = tensors
    ref, result = reference.attention, sound(*inputs)

    def returning(value):
        return compare_kernel(ref, lambda *_, dout: value, *inputs, dout=dout, grad="returned")

    for call, message in [
        (lambda: compare_kernel(ref, sound, dout=dout), "dout must be left out when inputs are"),
        (lambda: compare_kernel(ref, result, *inputs), "both be callables or both be results"),
        (lambda: compare_kernel(sound, ref, *inputs), r"the order is \(ref, impl\)"),
        (lambda: compare_kernel(result, result, causal=True), "nothing would use causal"),
        (lambda: compare_kernel(ref, sound, *inputs, grad="jax"), "grad must be"),
        (lambda: compare_kernel(ref, sound, *inputs, grad="returned"), "dout must be given"),
        (lambda: returning(result[0]), "impl must return one or more of dq, dk, dv"),
        (lambda: returning((result[0], *inputs)), "outputs must name impl's 4 parts"),
        (lambda: compare_kernel(np.sin, np.sin, np.ones(3), dout=np.ones(3)), "ref must take dout"),
        (lambda: compare_kernel(ref, sound, *inputs, outputs=("out",)), "each of impl's 2 parts"),
        (lambda: compare_kernel(ref, sound, *inputs, outputs=("out", "out")), "different names"),
        (lambda: compare_kernel(ref, sound, *inputs, dout=dout.float() / 3), "dout must have the"),
        (lambda: compare_kernel(ref, lambda *_: result, *inputs, dout=dout), "grad='returned'"),
        (lambda: compare_kernel(ref, sound, *[np.ones((1, 1, 1, 1))] * 3, dout=np.ones((1,) * 4)),
         "inputs must be torch tensors"),
    ]:  # fmt: skip
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_a_result_that_the_kernel_lacks_is_warned_of():
    x = torch.randn(8, 8)
    with pytest.warns(UserWarning, match=r"ref gives out\[1\] and impl does not"):
        assert compare_kernel(lambda x: (x + 1, 2 * x), lambda x: x + 1, x).ok


def test_recipe_none_means_no_casts_for_a_linear_and_the_default_elsewhere(tensors):
    x, w, linear = tensors[0][0, :, 0], tensors[1][0, :, 0], torch.nn.functional.linear
    assert compare_kernel(reference.linear, linear, x, w, recipe=None).ok
    assert not compare_kernel(reference.linear, linear, x, w).ok
    small = {"count": 0, "max_length": 16, "repeats": 1, "skip": "backward", "device": "cpu"}
    assert compare_kernel(reference.linear, linear, recipe=None, **small).ok
    assert compare_kernel(ref=reference.linear, impl=linear, **small).case.for_ref == {}
    assert compare_kernel(linear, linear, x, w, recipe=None).ok
    assert compare_kernel(reference.attention, sound, *tensors[:3], recipe=None, logic=False).ok


def test_gradients_from_a_dout_of_zeros_are_said_not_to_be_judged(tensors):
    def kernel(q, k, v):
        return sound(q, k, v)[0], (scores(q, k) / q.shape[-1] ** 0.5).logsumexp(-1)

    def scores(q, k):
        k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
        return torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float())

    *inputs, dout = tensors
    note = "the gradients were not judged, as dout is all zeros"
    assert note in repr(compare_kernel(torch.tanh, torch.tanh, inputs[0], dout=0 * dout))
    assert note not in repr(compare_kernel(torch.tanh, torch.tanh, inputs[0], dout=dout))
    check = partial(
        compare_kernel, reference.attention, kernel, *inputs, dout=0 * dout, logic=False
    )
    assert note in repr(check())
    report = check(dlse=torch.ones(dout.shape[:-1]).mT)
    assert (report.ok, note in repr(report)) == (True, False)
