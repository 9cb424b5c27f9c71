"""Budgets follow the tensor core."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fp8lab
from fp8lab import reference
from fp8lab.check.core import core_of
from fp8lab.reference import ADA, AMPERE, BLACKWELL, BLACKWELL_MMA, CDNA3, HOPPER
from fp8lab.reference.cores.models import ANY

CORES = [HOPPER, ADA, AMPERE, BLACKWELL, BLACKWELL_MMA, CDNA3]
DATA = {
    "gaussian": lambda rng, shape: rng.normal(size=shape),
    "positive": lambda rng, shape: rng.random(shape),
    "constant": lambda rng, shape: np.where(np.arange(shape[1]), 0.3, 1) * np.ones(shape),
    "outliers": lambda rng, shape: np.exp(rng.normal(0, 3, shape)),
}


def operands(rng, data="gaussian", depth=2048, **cast):
    return [
        reference.quantize(DATA[data](rng, (24, depth)), "e4m3", **{"block": -1} | cast)
        for _ in "ab"
    ]


def matmul(a, b, core, promote_every=128):
    sums = reference.tensor_core_dot(
        a.codes, b.codes, formats="e4m3", model=core, promote_every=promote_every
    )
    return sums * a.descale * b.descale.T


@pytest.mark.parametrize("core", CORES, ids=lambda core: core.name)
@pytest.mark.parametrize("data", DATA)
def test_a_cores_matmul_passes_under_its_own_budget_and_under_any(core, data, rng):
    a, b = operands(rng, data)
    for accumulator, promote_every in (("promoted", 128), ("fast", None)):
        out = matmul(a, b, core, promote_every)
        for budget in (core, "any"):
            expected = reference.scaled_matmul(a, b, accumulator=accumulator, core=budget)
            assert fp8lab.compare(out, expected).verdict == "noise", (accumulator, budget)


def test_a_core_that_keeps_float32_needs_no_promotion_and_shows_a_finer_gain(rng):
    a, b = operands(rng, "positive")
    out = matmul(a, b, BLACKWELL, None)
    tight, loose = (reference.scaled_matmul(a, b, core=x) for x in ("blackwell", "hopper"))
    assert fp8lab.compare(out, tight).ok
    assert fp8lab.compare(out * np.float32(0.9995), loose).ok
    assert fp8lab.compare(out * np.float32(0.9995), tight).findings[0].kind == "gain"


def test_mx_scales_in_the_instruction_pass_and_are_emulated(rng):
    a, b = operands(rng, "outliers", 256, block=32, rule="mx_rceil")
    out = reference.tensor_core_dot(
        a.codes, b.codes, formats="e4m3", model=BLACKWELL, scales=(a.descale, b.descale)
    )
    expected = reference.scaled_matmul(a, b, core="blackwell")["out"]
    assert fp8lab.compare(out, expected).ok
    np.testing.assert_array_equal(out, expected.emulated)


@pytest.mark.parametrize(
    ("ran_on", "promote_every", "budget", "fix"),
    [
        (HOPPER, 128, "blackwell", 'core="hopper"'),
        (ADA, 128, "cdna3", 'core="ada"'),
        (ADA, None, None, 'core="ada", accumulator="fast"'),
    ],
)
def test_a_result_that_only_another_core_explains_is_a_convention(
    ran_on, promote_every, budget, fix, rng
):
    a, b = operands(rng, "positive")
    out = matmul(a, b, ran_on, promote_every)
    report = fp8lab.compare(out, reference.scaled_matmul(a, b, core=budget))
    assert (report.verdict, report.findings[0].fix) == ("convention", fix)
    assert fp8lab.compare(
        out, eval(f"f(a, b, {fix})", locals() | {"f": reference.scaled_matmul})
    ).ok


@pytest.mark.parametrize(
    ("hip", "gpu", "core"),
    [
        (None, {"major": 8, "minor": 6}, AMPERE),
        (None, {"major": 8, "minor": 9}, ADA),
        (None, {"major": 9, "minor": 0}, HOPPER),
        (None, {"major": 12, "minor": 0}, BLACKWELL),
        (None, {"major": 14, "minor": 0}, ANY),
        ("6.4", {"gcnArchName": "gfx942:sramecc+:xnack-"}, CDNA3),
        ("7.0", {"gcnArchName": "gfx950:sramecc+:xnack-"}, ANY),
    ],
)
def test_the_core_is_that_of_the_inputs_gpu(hip, gpu, core, monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**gpu))
    assert core_of([torch.ones(1), {"b": torch.ones(1).as_subclass(OnGpu)}]) is core
    assert core_of([torch.ones(1), np.ones(1)]) is HOPPER


def test_checks_follow_the_simulated_core_unless_they_are_given_one(rng):
    a, b = operands(rng, "positive")
    check = partial(fp8lab.compare_kernel, reference.scaled_matmul, lambda a, b: out, a, b)
    out = matmul(a, b, HOPPER)
    assert check().ok
    assert check(core="sm_100").verdict == "convention"
    with fp8lab.simulate(BLACKWELL):
        assert check().verdict == "convention"
        assert check(core="hopper").ok


def test_a_sampled_budget_follows_the_core(rng):
    a, b = operands(rng, "positive", 8192)
    codes = [torch.from_numpy(x.codes).view(torch.float8_e4m3fn) for x in (a, b)]
    out = reference.tensor_core_dot(a.codes, b.codes, formats="e4m3")

    def judged(core):
        expected = fp8lab.expect(lambda a, b: a.float() @ b.float().T, *codes, core=core)
        return fp8lab.compare(out, expected)

    assert judged(None).ok
    assert judged("blackwell").findings[0].factor == pytest.approx(0.856, abs=0.005)


def test_a_core_that_cannot_be_used_is_an_error(rng):
    a, b = operands(rng, depth=32)
    with pytest.raises(ValueError, match=r"core must be a TensorCore, one of hopper, .*'volta'"):
        reference.scaled_matmul(a, b, core="volta")
    with pytest.raises(TypeError, match="core must be left out"):
        fp8lab.compare_kernel(reference.quantize, reference.quantize, np.ones(4), core="ada")
    with pytest.raises(TypeError, match="nothing would use core"):
        fp8lab.compare_kernel(np.ones(4), np.ones(4), core="ada")
