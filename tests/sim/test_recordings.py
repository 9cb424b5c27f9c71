"""Kernels under `simulate()` against what they gave on a Hopper GPU."""

import numpy as np
import pytest

from fp8lab import simulate

from ..recordings import cases

RECORDED = np.load(cases.RECORDING)


@pytest.mark.parametrize("name", cases.CASTS | cases.DOTS | cases.OTHER_DOTS | cases.ARITHMETIC)
def test_every_bit_is_the_gpus(name):
    with simulate():
        np.testing.assert_array_equal(cases.ALL[name]("cpu"), RECORDED[name])


@pytest.mark.parametrize("name", cases.ATTENTION)
def test_attention_equals_the_gpus_on_99_percent_of_elements(name):
    with simulate():
        same = cases.ALL[name]("cpu") == RECORDED[name]
    assert all(part.mean() >= 0.99 for part in np.array_split(same, 6))  # so in each tensor


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*cases.ATTENTION, "block scaled"])
def test_the_recording_is_up_to_date(name):
    assert (cases.ALL[name]("cuda") == RECORDED[name]).mean() > 0.999
