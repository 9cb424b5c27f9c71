"""What a passing report claims must be true, and what it cannot see it must say."""

import ml_dtypes
import numpy as np
import pytest
import torch

from fp8lab import compare, reference
from fp8lab.reference import Expected, quantize

from ..matmuls import operands
from ..sound.inputs import KINDS, make_case
from ..sound.judging import expected_of

NAN = np.full((8, 8), np.nan)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (NAN, NAN),
        (np.full(4, np.inf), np.full(4, np.inf)),
        (np.zeros((0, 8)), np.zeros((0, 8))),
        (np.zeros((10**9, 0)), np.zeros((10**9, 0))),
        (np.ones(8), Expected(np.arange(8.0), valid=False)),
        ({"out": NAN, "lse": np.ones(8)}, {"out": NAN, "lse": np.ones(8)}),
    ],
)
def test_what_judged_nothing_is_inconclusive(actual, expected):
    report = compare(actual, expected)
    assert report.verdict == "inconclusive"
    assert "judged" in str(report)


def drawn_pair(kind, rng):
    """A sound result, and what it is judged against."""
    if kind in KINDS:
        expected = expected_of(make_case(kind, rng))[rng.choice(["out", "dq", "dk", "dv"])]
        return expected.emulated.astype(ml_dtypes.bfloat16), expected
    if kind == "matmul":
        expected = reference.scaled_matmul(*operands(rng, (70, 256), (48, 256)))["out"]
        return expected.emulated.astype(ml_dtypes.bfloat16), expected
    y = rng.standard_normal((48, 64)) * 2.0 ** rng.integers(-14, 6, (48, 1))
    y[:, rng.integers(64)] *= 10.0 ** rng.integers(0, 5)
    if kind == "rounded":
        return quantize(y, "e4m3").dequantize(), Expected.rounded(y, via=["e4m3"])
    return np.clip(y, -448, 448).astype(kind), np.clip(y, -448, 448)


SOME = ("gaussian", "sink_key", "constant_v", "extreme_logits", "repeated_tokens", "matmul")
PLAIN = ("rounded", "float32", "bfloat16", "float8_e4m3fn")


@pytest.mark.parametrize("kind", SOME + PLAIN)
@pytest.mark.parametrize("seed", range(10_000, 10_003))
def test_a_zeroed_row_or_channel_fails_or_the_report_says_that_it_could_not(kind, seed):
    rng = np.random.default_rng(seed)
    sound, expected = drawn_pair(kind, rng)
    assert not compare(sound, expected).findings
    places = np.argwhere(sound.astype(float) * np.asarray(expected))
    for *row, channel in rng.permutation(places)[:3]:
        for index in (tuple(row), (..., channel)):
            actual = sound.copy()
            actual[index] = 0
            report = compare(actual, expected)
            assert not report.ok or any("could not have failed" in x for x in report.notes)


@pytest.mark.parametrize("kind", SOME + PLAIN)
def test_every_stated_sensitivity_is_true(kind):
    rng = np.random.default_rng(10_000)
    sound, expected = drawn_pair(kind, rng)
    result = compare(sound, expected).tensors["out"]
    one_channel = np.arange(sound.shape[-1]) == rng.integers(sound.shape[-1])
    assert result.sensitivity or kind in ("constant_v", "extreme_logits")
    for size, where in ((result.sensitivity, 1), (result.channel_sensitivity, one_channel)):
        for sign in (1, -1) if size else ():
            scaled = sound.astype(float) * (1 + sign * 1.02 * size * where)
            assert not compare(scaled.astype(sound.dtype), expected).ok


@pytest.mark.parametrize("channel", [5, 17, 40])
def test_three_percent_on_one_channel_is_caught(channel):
    rng = np.random.default_rng(0)
    q, k, v = (quantize(x, "e4m3") for x in rng.standard_normal((3, 1, 1024, 1, 64)))
    expected = reference.attention(q, k, v, causal=True, recipe="fp8lab")["out"]
    out = expected.emulated.astype(np.float32)
    out[..., channel] *= 1.03
    assert compare(out, expected).findings[0].where["dim"] == [channel]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("outlier", [16, 400])
def test_an_outlier_channel_excuses_no_other(dtype, outlier, rng):
    exact = torch.tensor(rng.standard_normal((64, 128)))
    exact[:, 7] = outlier
    assert compare(exact.to(dtype), exact).ok
    half = exact * (torch.arange(128) < 64)
    assert compare(half.to(dtype), exact).findings[0].place == "columns 64-127"


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.bfloat16).min])
def test_a_mask_excuses_nothing(mask, rng):
    hidden = torch.ones(64, 64, dtype=torch.bool).triu(1)
    exact = torch.tensor(rng.standard_normal((64, 64))).masked_fill(hidden, mask)
    assert compare(exact.bfloat16(), exact).ok
    assert compare((exact * hidden).bfloat16(), exact).verdict == "fault"


def test_large_channels_keep_the_noise_of_their_own_terms(rng):
    x, residual = torch.tensor(rng.standard_normal((2, 256, 512)) * np.resize([300] + [1] * 9, 512))
    assert compare((x.bfloat16() + residual).bfloat16(), x + residual).ok


def test_a_scale_that_flushes_most_values_is_not_trusted(rng):
    y = rng.standard_normal((64, 512))
    stale, roomy = (quantize(y, "e4m3", block=-1, amax_floor=floor) for floor in (5e5, 500))
    for expected in (Expected.rounded(y), y):
        assert compare(roomy, expected).ok
        assert compare(stale, expected).verdict == "fault"
    assert compare(stale, Expected.rounded(y)).findings[0].kind == "underflow"
