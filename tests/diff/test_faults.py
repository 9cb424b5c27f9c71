"""Faults planted in the sound implementations."""

import pytest

from ..sound.judging import faulty_runs

KINDS = {
    "gain of 2%": "gain",
    "one zeroed row": "unwritten",
    "all NaN": "nonfinite",
    "all zeros": "unwritten",
}


@pytest.mark.parametrize("seed", range(10_000, 10_012))
def test_every_fault_is_caught_and_named(seed):
    for fault, report in faulty_runs(seed):
        assert report.verdict == "fault", fault
        kinds = [finding.kind for finding in report.findings]
        if fault in KINDS:
            assert kinds == [KINDS[fault]], f"{fault}\n{report}"
        elif not fault.endswith("out alone"):  # the keys that are left do gain in dk and dv
            assert "check the scales" not in str(report), f"{fault}\n{report}"
        else:
            assert "gain" not in kinds, f"{fault}\n{report}"
