import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

from fp8lab import compare, reference
from fp8lab.reference import Expected, quantize

from ..problems import gaussian


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_a_plain_array_allows_the_rounding_of_the_dtype(dtype, rng):
    exact = torch.tensor(rng.standard_normal((64, 200))).T
    assert compare(exact.clone().requires_grad_().to(dtype), exact).ok
    assert compare(exact, exact.to(dtype)).ok
    assert compare((exact * 1.1).to(dtype), exact).findings[0].kind == "gain"


def test_a_bf16_matmul_passes_and_one_dropped_term_does_not(rng):
    a, b = (torch.tensor(rng.standard_normal((64, 512))).bfloat16() for _ in range(2))
    exact = a.double() @ b.double().T
    assert compare(a @ b.T, exact).ok
    assert "expected is a plain array" in str(compare(a[:, 1:] @ b[:, 1:].T, exact))


def test_tolerances_replace_the_budget_and_never_excuse_nan():
    x = np.float32([1, 10, 100])
    assert compare(x + 0.5, x, atol=0.5).ok
    assert not compare(x + 0.5, x, atol=0.4).ok
    assert compare(x * 1.05, x, rtol=0.06).ok
    assert not compare(x * 1.05, Expected(x, noise=5), rtol=0.04).ok
    assert compare(x * np.nan, x, atol=1e9).findings[0].kind == "nonfinite"


def test_nonfinite_values_that_the_reference_shares_pass():
    x = np.float32([1, np.nan, -np.inf])
    assert compare(x, x).ok
    assert not compare(np.abs(x), x).ok


def test_two_fp8_arrays_go_code_for_code(rng):
    x = rng.standard_normal((8, 8)).astype(ml_dtypes.float8_e4m3fn)
    off = x.copy()
    off.view(np.uint8)[2, 3] += 1
    assert compare(x, x).ok
    assert compare(off, x).findings[0].where == {"row": [2], "column": [3]}


def test_two_quantized_go_code_for_code(rng):
    x = rng.standard_normal((8, 8))
    wanted = quantize(x, "e4m3", block=-1)
    assert compare(quantize(x, "e4m3", block=-1), wanted).ok
    report = compare(quantize(2 * x, "e4m3", block=-1), wanted)
    assert {name: x.ok for name, x in report.tensors.items()} == {"out": True, "out.descale": False}
    with pytest.raises(ValueError, match="must have block"):
        compare(quantize(x, "e4m3"), wanted)


def test_results_by_name_by_position_or_alone():
    expected = reference.attention(*gaussian(9, 9)[0])
    out, lse = expected["out"].exact, expected["lse"].exact
    assert compare(out, expected).not_checked == ("lse", "dq", "dk", "dv")
    assert list(compare((out, lse), expected).tensors) == ["out", "lse"]
    assert list(compare({"lse": lse}, expected).tensors) == ["lse"]
    assert "not checked" in str(compare(out, expected))
    assert not compare([out, lse], [out, lse + 1]).ok


@pytest.mark.parametrize("shape", [(), (1,), (5,), (0, 3), (2, 3, 4, 5, 6)])
def test_any_rank(shape, rng):
    x = np.asarray(rng.standard_normal(shape))
    verdicts = compare(x, x).verdict, compare(x + 1, x).verdict
    assert verdicts == (("noise", "fault") if x.size else ("inconclusive", "inconclusive"))


def test_options_name_the_axes_of_plain_arrays(rng):
    wanted = {"out": rng.standard_normal((10, 2, 4)), "lse": rng.standard_normal((2, 10))}
    got = {name: x.copy() for name, x in wanted.items()}
    got["out"][7, 1] += 1
    got["lse"][1, 7] += 1
    (finding,) = compare(got, wanted, cu_seqlens=torch.tensor([0, 4, 10])).findings
    assert finding.place == "sequence 1 (length 6), row 3; head 1"
    (finding,) = compare(got["out"][None], wanted["out"][None], layout="bhsd").findings
    assert finding.place == "head 7; row 1"


X = np.ones((4, 2, 8))
PACKED = Expected(X, segments=[0, 1, 4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compare(X[:3], X), r"actual\['out'\] must have shape \(4, 2, 8\), got \(3, 2, 8"),
        (lambda: compare(X.astype(np.uint8), X), r"actual\['out'\] must hold floats, got uint8"),
        (lambda: compare({"o": X}, X), "actual must hold one or more of 'out', got 'o'"),
        (lambda: compare({}, X), "actual must hold one or more of 'out', got none"),
        (lambda: compare(None, X), "actual must be an array"),
        (lambda: compare((X, X), X), "actual must have at most 1 parts"),
        (lambda: compare(PACKED, X), r"the order is \(actual, expected\)"),
        (lambda: compare(X, X, atol=-1), "atol must be a finite number"),
        (lambda: compare(X, X, cu_seqlens=[0, 3]), "cu_seqlens must end at the token count 4"),
        (lambda: compare(X[0], X[0], layout="bshd"), "must have shape .batch, seq, head, dim."),
        (lambda: compare(X, PACKED, cu_seqlens=[0, 4]), "cu_seqlens must be left out or equal"),
        (lambda: compare(X, PACKED, layout="bshd"), "layout must be left out or match"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_tuple_of_scalars_is_several_results():
    t = torch.tensor
    assert compare((t(1e6), t(1e-3)), (t(1e6), t(5e-3))).verdict == "fault"
    assert compare((t(1.0).bfloat16(), t(2.0).bfloat16()), (1.0, 2.0)).verdict == "noise"


def test_expected_keeps_the_values_that_it_was_given(rng):
    buffer = rng.standard_normal((8, 8))
    expected = Expected(buffer, noise=1e-3)
    buffer *= 1.5
    assert compare(buffer, expected).verdict == "fault"


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64])
def test_integers_and_booleans_must_be_equal(dtype):
    x = torch.eye(4).to(dtype)
    assert compare(x.clone(), x).ok
    assert compare(x.roll(1, 0), x).verdict == "fault"


def test_large_integers_are_told_apart():
    assert not compare(np.array([2**60 + 1]), np.array([2**60])).ok


def test_packed_fp4_is_compared_value_for_value():
    packed = torch.full((4, 8), 0x21, dtype=torch.uint8)
    other = packed.clone()
    other[2, 3] = 0x31
    packed, other = (x.view(torch.float4_e2m1fn_x2) for x in (packed, other))
    assert compare(packed, packed).ok
    assert compare(other, packed).findings[0].where == {"row": [2], "column": [7]}


def test_the_byte_order_does_not_change_the_format(rng):
    x = rng.standard_normal((64, 128), np.float32)
    assert compare(x.astype(">f2"), x).ok


def test_the_text_the_json_and_the_page_count_the_elements_over_the_limit(rng):
    exact = rng.standard_normal((100, 192))
    report = compare((exact + 0.037 * rng.standard_normal(exact.shape)).astype("bfloat16"), exact)
    over = int((report.tensors["out"].error > 6.5).sum())
    assert 0 < over < exact.size / 2
    assert json.loads(report.to_json())["tensors"]["out"]["failing"] == over
    page = report.save("here", max_tensors=0)[2].read_text()
    assert all(f"{over:,} of 19,200" in text for text in (str(report), page))


def test_a_passing_comparison_takes_few_bytes_for_each_element(rng):
    exact = rng.standard_normal((2000, 2048), np.float32)
    actual = exact.astype(ml_dtypes.bfloat16)
    tracemalloc.start()
    assert compare(actual, exact).ok
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 28 * exact.size


def test_scalars_beside_a_vector_are_its_elements():
    assert compare((1.0, 2.0, 3.0), np.array([1.0, 2.0, 3.0])).ok
    assert not compare(np.array([1.0, 2.0]), [torch.tensor(1.0), torch.tensor(2.5)]).ok


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(-1),
        lambda x: (1.3 * x).exp(),
        lambda x: x @ x.T,
        torch.nn.functional.gelu,
        lambda x: torch.nn.functional.layer_norm(x, x.shape[-1:]),
    ],
)
def test_float32_arithmetic_passes_against_float64(function, rng):
    x = torch.tensor(3 * rng.standard_normal((64, 128), np.float32))
    compare(function(x), function(x.double())).check()
    assert not compare(function(x) * 1.00002, function(x.double())).ok
