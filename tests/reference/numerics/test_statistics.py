import numpy as np
import pytest

from fp8lab.reference import cast_statistics, quantize


def test_shares_clipped_flushed_and_nonfinite():
    x = np.float32([[500, 1, 1e-5, 0], [np.nan, 1, 1, 1]])
    found = cast_statistics(x, quantize(x, "e4m3", block=-1, rule="mx_floor"))
    assert (found.clipped, found.flushed, found.nonfinite) == (1 / 8, 1 / 8, 1 / 2)
    assert found.sqnr_db == pytest.approx(10 * np.log10((500**2 + 1) / 52**2))


@pytest.mark.parametrize(("format", "decibels"), [("e4m3", 31.5), ("e5m2", 25.5)])
def test_an_amax_scale_clips_nothing_and_a_bit_is_worth_six_decibels(format, decibels, rng):
    x = rng.standard_normal((300, 512), np.float32)
    found = cast_statistics(x, quantize(x, format, block=-1))
    assert found.clipped == 0
    assert found.sqnr_db == pytest.approx(decibels, abs=0.3)


def test_a_lossless_cast_and_a_wrong_shape():
    zeros = quantize(np.zeros(4), "e4m3")
    assert cast_statistics(np.zeros(4), zeros).sqnr_db == np.inf
    with pytest.raises(ValueError, match=r"x must have quantized's shape \(4,\), got \(3,\)"):
        cast_statistics(np.zeros(3), zeros)
