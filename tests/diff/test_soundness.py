"""No false alarm on implementations that were written apart from the noise model."""

import pytest

from ..sound.inputs import KINDS
from ..sound.judging import sound_run

SEEDS = range(10_000, 10_028)  # 532 runs in all; the model is calibrated on seeds under 10,000


@pytest.mark.parametrize("kind", KINDS)
def test_sound_implementations_pass(kind):
    for seed in SEEDS:
        report, case, policy = sound_run(kind, seed)
        assert report.verdict == "noise", f"seed {seed}, {case.options}, {policy}\n{report}"
