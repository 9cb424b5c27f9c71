import pickle
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch

from fp8lab import Fault, Operation, Output, compare, compare_kernel, reference, sweep
from fp8lab.reference import Expected, Variant, quantize

from . import norms
from .norms import norm_quantize


@pytest.fixture
def x_and_w(rng):
    return norms.inputs(rng, 64, 256)


def test_a_sound_kernel_passes_on_its_codes_and_its_descales(x_and_w):
    report = compare_kernel(norm_quantize, norms.sound_kernel, *x_and_w)
    assert (report.verdict, list(report.tensors)) == ("noise", ["out", "out.descale"])


def test_the_planted_fault_is_named(x_and_w):
    (finding,) = compare_kernel(norm_quantize, norms.centring_kernel, *x_and_w).findings
    assert (finding.kind, finding.tensors) == ("centred", ("out", "out.descale"))
    assert "as in LayerNorm" in finding.cause


def test_a_fault_that_is_not_listed_does_not_get_a_listed_name(x_and_w):
    def kernel(x, w):
        return norms.sound_kernel(x, np.roll(w, 1))

    report = compare_kernel(norm_quantize, kernel, *x_and_w)
    assert report.verdict == "fault"
    assert "centred" not in [finding.kind for finding in report.findings]


def test_a_wasteful_scale_fails_though_the_values_are_right(x_and_w):
    def kernel(x, w):
        return quantize(norms.normed(x, w), "e4m3", block=-1, amax_floor=40)

    report = compare_kernel(norm_quantize, kernel, *x_and_w)
    assert {name: x.ok for name, x in report.tensors.items()} == {"out": True, "out.descale": False}


def test_a_kernel_may_return_its_codes_and_descales_as_a_pair(x_and_w):
    def kernel(x, w):
        y = norms.normed(x, w).float()
        descale = y.abs().amax(-1) / 448
        return (y / descale[:, None]).to(torch.float8_e4m3fn), descale

    assert compare_kernel(norm_quantize, kernel, *x_and_w).verdict == "noise"
    with pytest.raises(TypeError, match="must come with its descales"):
        compare_kernel(norm_quantize, lambda x, w: kernel(x, w)[0], *x_and_w)


def test_a_sweep_passes_the_sound_kernel():
    report = sweep(norm_quantize, norms.sound_kernel, count=2)
    assert (report.verdict, report.cases_run) == ("noise", 5)


def test_a_sweep_shrinks_the_fault_and_writes_a_test_that_fails():
    report = sweep(norm_quantize, norms.centring_kernel)
    assert report.findings[0].kind == "centred"
    assert report.case.spec["rows"] * report.case.spec["width"] <= 128
    with pytest.raises(AssertionError, match="centred"):
        runpy.run_path(str(report.reproducer))["test_case"]()


def test_a_fault_with_a_fix_is_a_convention(x_and_w):
    def other_eps(x, w, eps=1e-6):
        return norms.exact(x, w, 0.5)

    known = Fault("epsilon", "the kernel has another epsilon", other_eps, fix={"eps": 0.5})
    operation = replace(norm_quantize, faults=lambda x, w, eps=1e-6: [known])

    def kernel(x, w, eps=None):
        return norms.sound_kernel(x, w, 0.5)

    report = compare_kernel(operation, kernel, *x_and_w)
    assert (report.verdict, report.findings[0].fix) == ("convention", "eps=0.5")
    assert compare_kernel(operation, kernel, *x_and_w, eps=0.5).ok


def test_faults_are_ranked_on_the_cropped_arguments(rng):
    shapes = []

    def doubled(x):
        shapes.append(x.shape)
        return {"out": np.tanh(2 * x)}

    operation = Operation(
        "tanh",
        lambda x: {"out": np.tanh(x)},
        outputs={"out": Output(("head", "row", "dim"))},
        faults=[Fault("doubled", "the input is doubled", doubled)],
        crop=lambda place, x: x[place["head"]][None],
    )
    x = rng.standard_normal((4, 30, 16), np.float32)
    assert compare_kernel(operation, lambda x: np.tanh(2 * x), x).findings[0].kind == "doubled"
    assert shapes[0] == (1, 30, 16)


def test_gradients_are_paired_with_their_inputs():
    def exact(x, scale, dout=None):
        return {"out": np.sin(x) * scale} | (
            {} if dout is None else {"slope": dout * np.cos(x) * scale}
        )

    outputs = {"out": Output(), "slope": Output(gradient_of="x")}
    operation = Operation("sine", exact, outputs=outputs)
    x, scale, dout = torch.randn(3, 8, 32)
    report = compare_kernel(operation, lambda x, scale: x.sin() * scale, x, scale, dout=dout)
    assert (report.verdict, list(report.tensors)) == ("noise", ["out", "slope"])


def test_a_variant_is_searched_as_a_convention(rng):
    y = rng.standard_normal((16, 16))
    negated = Variant("sign", "pass sign=-1", lambda place: Expected.rounded(-y))
    report = compare(-y.astype("f"), Expected(y, noise=1e-6, variants=[negated]))
    assert (report.verdict, report.findings[0].cause) == ("convention", "pass sign=-1")


@pytest.mark.parametrize(
    "name", ["attention", "attention_backward", "scaled_matmul", "grouped_matmul", "quantize"]
)
def test_our_own_references_are_operations(name):
    operation = getattr(reference, name)
    assert isinstance(operation, Operation)
    assert pickle.loads(pickle.dumps(operation)) is operation


def test_the_fields_of_a_built_in_operation_work_as_a_users_do(rng):
    q, k, v = rng.standard_normal((3, 1, 40, 1, 16))
    exact = reference.attention.exact(q, k, v)
    np.testing.assert_array_equal(exact["out"], reference.attention(q, k, v)["out"].exact)
    assert "lse_base" in {fault.kind for fault in reference.attention.faults(q, k, v)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Operation("x", None), "exact must be callable"),
        (lambda: Operation("x", np.sin, outputs={"out": ("row",)}), "outputs must map names to"),
        (lambda: Operation("x", np.sin, faults=[np.cos]), "faults must be a list of Fault"),
        (lambda: Output(cast={"fromat": "e4m3"}), "cast must be a mapping of quantize's"),
        (lambda: Fault("x", "y", None), "run must be callable"),
        (lambda: sweep(Operation("x", norms.exact), np.sin), "needs cases and inputs"),
        (
            lambda: Operation("x", norms.exact, outputs={"dy": Output(gradient_of="y")}),
            "gradient_of must be one of exact's parameters",
        ),
        (
            lambda: Operation("x", norms.exact, outputs={"y": Output()})(np.ones(4), np.ones(4)),
            "exact must give names among y, got out",
        ),
    ],
)
def test_bad_definitions_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
