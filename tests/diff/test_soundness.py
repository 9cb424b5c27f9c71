"""No false alarm on implementations that were written apart from the noise model."""

import numpy as np
import pytest

from fp8lab import compare, reference

from ..sound.inputs import KINDS, make_case
from ..sound.judging import sound_run

SEEDS = range(10_000, 10_028)  # 532 runs in all; the model is calibrated on seeds under 10,000


@pytest.mark.parametrize("kind", KINDS)
def test_sound_implementations_pass(kind):
    for seed in SEEDS:
        report, case, policy = sound_run(kind, seed)
        assert report.verdict == "noise", f"seed {seed}, {case.options}, {policy}\n{report}"


def test_a_column_whose_rows_all_share_one_error():
    """Channel 55 of this dv is a difference of nearly equal P, and comes out 12% small."""
    case = make_case("sparse_integers", np.random.default_rng(5))
    tensors = [x.values.astype(np.float16) for x in (case.q, case.k, case.v, case.dout)]
    dv = reference.attention(*tensors, **case.options, recipe="fp8lab")["dv"]
    assert dv.emulated[0, :, 1, 55].sum() / dv.exact[0, :, 1, 55].sum() < 0.9
    compare(dv.emulated, dv).check()
