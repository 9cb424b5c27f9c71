from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from fp8lab import compare, reference
from fp8lab.reference import Quantized, grouped_matmul, scaled_matmul
from fp8lab.reference.ops.matmul.activations import activate
from tests.matmuls import SCALINGS, operands, uneven

FUNCTIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}


def product(a, b):
    return a.dequantize(np.float64) @ b.dequantize(np.float64).swapaxes(-1, -2)


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_exact_is_the_float64_product(scaling, rng):
    a, b = operands(rng, (130, 300), (140, 300), scaling, formats=("e5m2", "e4m3"))
    expected = scaled_matmul(a, b)
    assert list(expected) == ["out", "amax"]
    assert_close(expected["out"], product(a, b))
    assert_close(expected["amax"], np.abs(product(a, b)).max())


@pytest.mark.parametrize(
    "options",
    [
        {"format": "e2m1", "block": 16, "rule": "nvfp4"},
        {"format": "e4m3fnuz", "block": (3, 24)},
        {"format": "e4m3", "block": (-1, 1)},
        {"format": "e4m3", "block": (-1, -1), "cu_seqlens": [0, 4, 9]},
        {"format": "bf16", "block": -1},
    ],
)
def test_any_format_and_block(options, rng):
    a, b = (reference.quantize(uneven(rng, (9, 70)), **options) for _ in range(2))
    expected = scaled_matmul(a, b)
    assert_close(expected["out"], product(a, b))
    assert compare(expected["out"].emulated, expected).ok


def test_floats_and_fp8_arrays_are_taken_as_they_are(rng):
    x, y = rng.standard_normal((2, 6, 40)) * [[[1e30]], [[1e-30]]]
    assert_close(scaled_matmul(x, y)["out"], x @ y.T)
    codes = rng.standard_normal((6, 40)).astype(ml_dtypes.float8_e4m3fn)
    assert_close(scaled_matmul(codes, codes)["out"], codes.astype(float) @ codes.astype(float).T)


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_the_amax_precedes_the_scale_and_the_clamp(activation, rng):
    a, b = operands(rng, (20, 8), (30, 8))
    bias = rng.standard_normal(30)
    y = FUNCTIONS[activation](torch.tensor(product(a, b) + bias)).numpy()
    options = {"bias": bias, "activation": activation, "out_scale": 200}
    expected = scaled_matmul(a, b, out_format="e4m3", **options)
    assert_close(expected["out"], np.clip(200 * y, -448, 448))
    assert_close(expected["amax"], np.abs(y).max())
    assert_close(scaled_matmul(a, b, **options)["out"], 200 * y)
    assert list(scaled_matmul(a, b, return_amax=False)) == ["out"]


def test_gelu_keeps_its_digits_far_into_the_tail():
    x = torch.linspace(-29, 10, 4001, dtype=torch.float64)
    wanted = x * torch.special.erfc(-x / 2**0.5) / 2
    np.testing.assert_allclose(activate(x.numpy(), "gelu"), wanted, rtol=1e-11)


def test_nan_and_inf_spread_as_in_ieee_754():
    values = np.array([[np.inf, 1], [-np.inf, 1], [np.nan, 1], [2, 1]])
    a = values.astype(ml_dtypes.float8_e5m2)
    expected = scaled_matmul(a, a[3:], activation="relu", out_format="e4m3")
    np.testing.assert_array_equal(np.asarray(expected["out"])[:, 0], [448, 0, np.nan, 5])
    assert compare((expected["out"].emulated, np.float32(np.nan)), expected).ok


def test_each_grouped_form_gives_each_groups_product(rng):
    a, b = operands(rng, (12, 200), (3, 5, 200), "1x128 with 128x128")
    every, rows = product(a, b), np.arange(12)
    out = grouped_matmul(a, b, group_sizes=[5, 0, 7])["out"]
    assert_close(out, every[np.repeat([0, 2], [5, 7]), rows])
    assert (out.segments.name, out.segments.offsets, out.valid) == ("group", (0, 5, 5, 12), None)

    ids = np.array([-1, 1, 1, -1, 1, -1, 2, 2, 2, -1, -1, -1])
    for order, offsets in ((ids, (0, 1, 6, 12)), (ids[::-1], None)):
        out = grouped_matmul(a, b, group_ids=order)["out"]
        assert_close(out, every[order, rows] * (order >= 0)[:, None])
        assert out.valid[:, 0].tolist() == (order >= 0).tolist()
        assert (out.segments and out.segments.offsets) == offsets

    a, _ = operands(rng, (3, 4, 200), (1, 1))
    found = grouped_matmul(a, b, valid_rows=[4, 0, 1], padding="zero", return_amax=True)
    wanted = product(a, b) * (np.arange(4) < np.c_[[4, 0, 1]])[..., None]
    assert_close(found["out"], wanted)
    assert_close(found["amax"], np.abs(wanted).max())
    assert (found["out"].axes, found["out"].valid) == (("group", "row", "column"), None)


def test_lists_give_one_result_for_each_group(rng):
    pairs = [operands(rng, (m, k), (n, k)) for m, n, k in [(3, 4, 50), (0, 2, 8), (6, 1, 200)]]
    expected = grouped_matmul(*zip(*pairs, strict=True))
    assert list(expected) == ["out[0]", "out[1]", "out[2]"]
    for pair, out in zip(pairs, expected.values(), strict=True):
        assert_close(out, product(*pair))


A, B = np.ones((6, 16)), np.ones((2, 4, 16))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: scaled_matmul(A, A.T), ValueError, r"b must have shape \(N, 16\)"),
        (lambda: scaled_matmul(1.0, A), ValueError, r"a must have shape \(M, K\)"),
        (lambda: scaled_matmul(A.astype(np.uint8), A), TypeError, "a must hold floats"),
        (lambda: scaled_matmul(A, A, bias=A), ValueError, r"bias must have shape \(6,\)"),
        (lambda: scaled_matmul(A, A, out_scale=[1, 2]), ValueError, "out_scale must be one"),
        (lambda: scaled_matmul(A, A, out_format="e8m0"), ValueError, "out_format must be a signed"),
        (lambda: scaled_matmul(A, A, accumulator="slow"), ValueError, "accumulator must be"),
        (lambda: grouped_matmul(A, B, group_sizes=[2, 2]), ValueError, "must add up to the 6"),
        (lambda: grouped_matmul(A, B, group_sizes=[3.0, 3]), TypeError, "must hold integers"),
        (lambda: grouped_matmul(A, A, group_sizes=[6]), ValueError, r"b must have shape \(G,"),
        (lambda: grouped_matmul(A, B, group_ids=[-2] * 6), ValueError, "from -1 to 1"),
        (lambda: grouped_matmul([A], [A], return_amax=True), ValueError, "return_amax must"),
        (lambda: replace(Quantized(A.astype("u1"), 1.0, "e4m3"), block=-1), ValueError, "descale"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
