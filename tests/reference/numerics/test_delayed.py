import numpy as np
import pytest

from fp8lab.reference import DelayedScaling


def scales_after(amaxes, **options):
    state = DelayedScaling(**options)
    return [(state := state.observe(amax)).scale for amax in amaxes]


def test_the_scale_follows_the_history():
    assert scales_after([4, 1, 2, 1, 1], history_length=2) == [112, 112, 224, 224, 448]
    assert scales_after([4, 1], algorithm="most_recent") == [112, 448]
    assert scales_after([7], format="e5m2", margin=3) == [1024]


def test_the_scale_stays_while_the_amax_is_zero_or_not_finite():
    assert scales_after([0, 2, np.inf, 1, 1], history_length=2) == [1, 224, 224, 224, 448]
    assert scales_after([2, np.nan, 1], history_length=2) == [224, 224, 224]
    assert scales_after([1e-44]) == [np.finfo(np.float32).max]


def test_a_cast_uses_the_scale_from_before_its_own_amax():
    _, state = DelayedScaling().quantize([1.0, -2.0])
    clipped, state = state.quantize([1.0, -4.0])
    np.testing.assert_allclose(clipped.dequantize(), [1, -2], rtol=1e-6)
    np.testing.assert_allclose(state.quantize([1.0, -4.0])[0].dequantize(), [1, -4], rtol=1e-6)


@pytest.mark.parametrize(
    "options", [{"history_length": 0}, {"algorithm": "mean"}, {"scale": 0}, {"margin": np.nan}]
)
def test_bad_input(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        DelayedScaling(**options)
