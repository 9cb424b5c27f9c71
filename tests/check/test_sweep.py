import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from benchmarks.faults.catalogue import FAULTS
from benchmarks.faults.sweeps import swept
from fp8lab import compare_kernel, reference, sweep, sweep_cases
from fp8lab.reference.ops.attention.faults import features

from .. import oracles

SMALL = {"max_length": 70, "dims": 16, "count": 3, "skip": ["packed"], "repeats": 1}
ENTRIES = {entry.name: entry for entry in FAULTS}


def dense_only(q, k, v, causal=False, scale_error=1):
    scale = scale_error * q.shape[-1] ** -0.5
    return oracles.attention(q.float(), k.float(), v.float(), causal=causal, softmax_scale=scale)[0]


def matmul(a, b, **options):
    return reference.scaled_matmul(a, b, **options)["out"].emulated


@pytest.mark.parametrize(
    "name",
    [
        "attention/delta_dropped",
        "attention/padding_chunk_dirty",
        "scaled_matmul/race_stale_scale",
        "grouped_matmul/empty_groups_not_counted",
        "quantize/ties_away_from_zero",
    ],
)
def test_benchmark_faults_are_found_and_named_with_no_inputs(name):
    report, _ = swept(ENTRIES[name], max_length=300)
    assert report.findings[0].kind in ENTRIES[name].kinds


def test_keywords_that_the_kernel_lacks_are_skipped_with_a_note():
    report = compare_kernel(reference.attention, dense_only, **SMALL | {"skip": ()})
    assert report.verdict == "noise"
    assert report.cases_run == 18
    for feature, keyword in (("packed", "cu_seqlens_q"), ("window", "window")):
        assert f"not swept: {feature}, as impl has no keyword {keyword}" in report.notes


def test_a_failure_is_shrunk_and_its_pytest_file_fails_too(tmp_path, capsys):
    wrong = partial(dense_only, scale_error=2)
    report = sweep(reference.attention, wrong, **SMALL, out_dir=tmp_path, progress=True)
    assert (report.findings[0].kind, report.case.spec["heads"]) == ("softmax_scale", [1, 1])
    assert max(report.case.spec["queries"] + report.case.spec["keys"]) <= 8
    assert "sweep 1/18" in capsys.readouterr().err
    assert f"pytest {report.reproducer}" in str(report)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "pytest", "-q", report.reproducer]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "1 failed" in done.stdout
    assert "softmax_scale: the scores are" in done.stdout

    report.reproducer.write_text("edited")
    assert (
        sweep(reference.attention, wrong, **SMALL, out_dir=tmp_path).reproducer == report.reproducer
    )
    assert report.reproducer.read_text() == "edited"


def test_an_exception_is_reported_with_its_smallest_case():
    def kernel(a, b, **options):
        if a.shape[1] > 128:
            raise IndexError("too deep")
        return matmul(a, b, **options)

    report = sweep(reference.scaled_matmul, kernel, device="numpy")
    assert report.findings[0].kind == "exception"
    assert "IndexError: too deep" in report.findings[0].cause
    assert (report.case.spec["rows"], report.case.spec["depth"] < 200) == ([1], True)
    assert "once it can import your code" in str(report)
    with pytest.raises(AssertionError, match=r"the case: .* depth=1\d\d"):
        report.check()


def test_reading_past_the_end_of_an_input_is_found():
    def kernel(a, b, **options):
        rows, depth = a.shape
        past = np.lib.stride_tricks.as_strided(a.codes, (rows + 1, depth))[-1]
        return matmul(a, b, **options) + 0 * reference.decode(past, a.format).sum()

    report = sweep(reference.scaled_matmul, kernel, device="numpy", max_length=40, count=0)
    assert "takes in memory outside the inputs" in report.findings[0].cause


def test_fresh_buffers_are_poisoned_only_while_the_kernel_runs():
    import torch

    seen, makers = [], (np.empty, torch.empty)

    def kernel(x, **options):
        seen.extend(
            [np.empty(3)[0], torch.empty(3)[0], x.new_empty(3)[0], torch.empty_like(x)[0, 0]]
        )
        return reference.quantize(x, **options)

    assert sweep(reference.quantize, kernel, format="e5m2", max_length=32, count=0).ok
    assert np.isnan([float(x) for x in seen]).all()
    assert (np.empty, torch.empty) == makers
    assert "new_empty" not in vars(torch.Tensor)


@pytest.mark.parametrize("format", ["e4m3", "e4m3fnuz"])
def test_any_amax_cast_keeps_attentions_inputs(format):
    limits = {"device": "numpy", "grad": "returned", "max_length": 40, "skip": "packed", "count": 6}
    for case in sweep_cases(reference.attention, input_format=format, **limits):
        for x in case.arguments()[0]:
            for block, rule in (
                (None, "amax"),
                ((-1, 1, -1), "amax"),
                (-1, "amax"),
                (32, "mx_floor"),
            ):
                cast = reference.quantize(x, format, block=block, rule=rule)
                np.testing.assert_array_equal(cast.dequantize(), x, err_msg=f"{case}, {block}")


def test_limits_hold_and_cases_are_seeded():
    limits = {"multiple_of": 64, "max_length": 256, "dims": [32], "causal": True}
    cases = sweep_cases(
        reference.attention, skip=["gqa", "unequal", "empty"], also="alibi", **limits
    )
    lengths = {n for case in cases for n in case.spec["queries"]}
    assert lengths == {64, 128, 192, 256}
    assert all(case.spec["queries"] == case.spec["keys"] for case in cases)
    assert all(
        len(set(case.spec["heads"])) == 1 and case.spec["dims"] == [32, 32] for case in cases
    )
    assert all(case.arguments()[1]["causal"] for case in cases[:4])
    assert any(case.spec.get("alibi") for case in cases)
    assert len({str(case) for case in cases}) == len(cases)
    assert sweep_cases(reference.attention) == sweep_cases(reference.attention)
    assert sweep_cases(reference.attention) != sweep_cases(reference.attention, seed=1)


@pytest.mark.parametrize(
    "case", sweep_cases(reference.attention_backward, **SMALL, quantized=True)[3:7], ids=str
)
def test_cases_parametrize_a_test(case):
    def kernel(*inputs, **options):
        expected = reference.attention_backward(*inputs, **options)
        return [x.emulated for x in expected.values()]

    case.check(kernel)
    with pytest.raises(AssertionError, match="gain"):
        case.check(lambda *inputs, **options: [3 * x for x in kernel(*inputs, **options)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ref": matmul}, "ref must be one of fp8lab's references"),
        ({"impl": None}, "impl must be callable"),
        ({"skip": ["windows"]}, "skip must hold features among .* got 'windows'"),
        ({"max_length": 8, "multiple_of": 16}, "max_length must be an integer of at least 16"),
        ({"dims": []}, "dims must be an integer"),
        ({"dtype": "float64"}, "dtype must be one of"),
        ({"device": "numpy"}, 'grad must be "returned"'),
        ({"max_lenght": 9}, "unexpected keyword argument 'max_lenght'"),
        ({"ref": reference.quantize}, "format must be given"),
        ({"ref": reference.scaled_matmul, "dims": 8}, "dims and quantized are for attention"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(**{"ref": reference.attention, "impl": dense_only} | change)


def test_a_sum_that_overflows_float16_is_found():
    def kernel(q, k, v):
        q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
        scores = q @ k.mT / q.shape[-1] ** 0.5
        p = (scores - scores.amax(-1, keepdim=True)).exp()
        return ((p @ v).half() / p.sum(-1, keepdim=True)).transpose(1, 2)

    cases = sweep_cases(reference.attention, skip="backward", dims=16, count=0, device="cpu")
    (case,) = (case for case in cases if case.spec["pattern"] == "large_v")
    (finding,) = case.run(kernel).findings
    assert (finding.kind, "float16" in finding.cause) == ("accumulator", True)


def test_a_convention_that_fits_one_case_alone_is_not_claimed(monkeypatch):
    """On rising logits, a cast of the inputs to e4m3fnuz happens to look like a missing softcap."""

    def kernel(q, k, v, softcap):
        q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
        return ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(1, 2).bfloat16()

    skip = ("backward", "gqa", "causal", "window", "packed", "softmax_scale")
    limits = {"skip": skip, "max_length": 130, "dims": 32, "device": "cpu", "softcap": 30.0}
    assert sweep(reference.attention, kernel, **limits).findings[0].kind == "softcap"
    monkeypatch.setattr(features, "of_either_pass", lambda _: ())  # as if that fault were unknown
    assert sweep(reference.attention, kernel, **limits).findings[0].kind == "unexplained"
