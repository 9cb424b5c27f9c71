"""Verdicts on matmuls: no alarm for a sound one, and the right finding for the rest."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from fp8lab import compare, reference
from fp8lab.reference import grouped_matmul, scaled_matmul

from ..matmuls import operands
from ..sound.matmul import INPUTS, matmul
from ..sound.matmul_runs import faulty_runs, sound_run

BF16 = ml_dtypes.bfloat16


def only_finding(report):
    (finding,) = report.findings
    return report.verdict, finding.kind


@pytest.mark.parametrize("kind", INPUTS)
def test_sound_matmuls_raise_no_alarm(kind):
    first = 10_000 + 100 * list(INPUTS).index(kind)
    for seed in range(first, first + 8):
        report, drawn = sound_run(seed, kind, sides=(7, 64, 100))
        assert report.ok, f"{drawn}\n{report}"


@pytest.mark.parametrize("accumulator", ["promoted", "fast"])
def test_planted_faults_are_caught_and_placed(accumulator):
    reports = dict(faulty_runs(10_000, accumulator, shape=(40, 256, 2048)))
    assert {report.verdict for report in reports.values()} == {"fault"}
    assert only_finding(reports["one zeroed row"]) == ("fault", "unwritten")
    assert reports["a gain of 1.005"].findings[0].factor == pytest.approx(1.005, abs=5e-4)
    where = reports["one row for the wrong expert"].findings[0].where
    assert (where["group"], where["offset"]) == ([1], [0])


def test_inputs_whose_size_changes_along_k_keep_a_tight_fast_budget():
    a, b = operands(np.random.default_rng(0), (128, 512), (256, 512))
    expected = scaled_matmul(a, b, accumulator="fast")
    assert compare(matmul(a, b, every=None, backwards=True), expected).ok
    assert only_finding(compare(matmul(a, b, every=None) * 1.005, expected)) == ("fault", "gain")


def test_one_zeroed_row_in_4096(rng):
    a, b = operands(rng, (4096, 128), (16, 128))
    out = matmul(a, b).astype(BF16)
    out[2049] = 0
    (finding,) = compare(out, scaled_matmul(a, b)).findings
    assert (finding.kind, finding.where["row"]) == ("unwritten", [2049])


@pytest.mark.parametrize("gain", [0.995, 1.005])
@pytest.mark.parametrize("kind", ["uniform", "padding tokens", "outlier channels"])
def test_a_slight_gain_is_not_taken_for_the_fast_accumulator(kind, gain, rng):
    a, b = (reference.quantize(INPUTS[kind](rng, 64, 2048), "e4m3") for _ in range(2))
    report = compare((matmul(a, b) * gain).astype(BF16), scaled_matmul(a, b))
    assert only_finding(report) == ("fault", "gain")


def test_a_fast_accumulator_is_a_convention_with_a_caveat(rng):
    a, b = (reference.quantize(rng.random((40, 2048)), "e4m3") for _ in range(2))
    out = matmul(a, b, every=None).astype(BF16)
    assert only_finding(compare(out, scaled_matmul(a, b))) == ("convention", "accumulator")
    report = compare(out, scaled_matmul(a, b, accumulator="fast"))
    assert report.ok
    assert "would pass too" in report.notes[0]
    assert "would pass too" not in str(compare(matmul(a, b), scaled_matmul(a, b)))


def test_the_other_gelu_is_a_convention(rng):
    a, b = operands(rng, (64, 32), (64, 32))
    a = replace(a, descale=a.descale / 16)
    out = torch.nn.functional.gelu(torch.tensor(matmul(a, b)), approximate="tanh")
    report = compare(out, scaled_matmul(a, b, activation="gelu"))
    assert only_finding(report) == ("convention", "activation")


def test_an_unfused_kernel_needs_its_product_format(rng):
    a, b = operands(rng, (64, 64), (64, 64))
    bias = 10 * rng.standard_normal(64).astype(BF16)
    out = matmul(a, b).astype(BF16) + bias
    assert "product_format" in compare(out, scaled_matmul(a, b, bias=bias)).notes[0]
    assert compare(out, scaled_matmul(a, b, bias=bias, product_format="bf16")).ok


def test_faults_of_the_epilogue(rng):
    a, b = operands(rng, (64, 256), (64, 256))
    y, expected = matmul(a, b), scaled_matmul(a, b, out_scale=8, out_format="e4m3")
    amax, out = np.abs(y).max(), np.clip(8 * y, -448, 448).astype(ml_dtypes.float8_e4m3fn)
    assert compare((out, amax), expected).ok
    assert compare(out.astype(np.float32), expected).ok
    for wrong_amax in (8 * amax, 0.995 * amax):
        assert not compare((out, np.float32(wrong_amax)), expected).tensors["amax"].ok
    assert only_finding(compare((8 * y).astype(out.dtype), expected)) == ("fault", "saturation")
    cut = reference.encode(8 * y, "e4m3", rounding="toward_zero").view(out.dtype)
    assert compare(cut, expected).verdict == "fault"


def test_padding_is_judged_only_if_it_must_be_zero(rng):
    a, b = operands(rng, (3, 10, 64), (3, 16, 64))
    expected = grouped_matmul(a, b, valid_rows=[10, 0, 4])
    out = np.where(expected["out"].valid, expected["out"].emulated, np.nan)
    assert compare(out, expected).ok
    zero = grouped_matmul(a, b, valid_rows=[10, 0, 4], padding="zero")
    assert compare(np.nan_to_num(out), zero).ok
    (finding,) = compare(np.nan_to_num(out, nan=1e-6), zero).findings
    assert finding.where["group"] == [1, 2]


@pytest.mark.parametrize("form", ["group_sizes", "valid_rows", "group_ids", "lists"])
def test_reports_and_images_go_group_by_group(form, rng, tmp_path):
    a, b = operands(rng, (3, 10, 64) if form == "valid_rows" else (20, 64), (3, 16, 64))
    index = np.repeat([0, -1, 2], [10, 2, 8]) if form == "group_ids" else [10, 0, 10]
    if form == "lists":
        expected = grouped_matmul([a] * 3, [a] * 3)
    else:
        expected = grouped_matmul(a, b, **{form: index})
    outs = [x.emulated for x in expected.values()]
    (outs[-1] if form == "lists" else outs[0].reshape(-1, 16)[-10:])[...] *= 2
    report = compare(outs, expected)
    (finding,) = report.findings
    assert (finding.kind, finding.where["group"]) == ("gain", [2])
    assert ".group2" in report.save(tmp_path)[-1].name
