import ml_dtypes
import numpy as np
import pytest

from fp8lab import compare, reference
from fp8lab.reference import GENERIC, Expected, InputCast

from ..problems import gaussian

TENSORS, OPTIONS = gaussian([60, 0, 130, 40], [60, 0, 130, 40], heads=4, kv_heads=2)


@pytest.fixture(scope="module")
def expected():
    return reference.attention(*TENSORS, **OPTIONS, causal=True, recipe="fp8lab")


@pytest.fixture
def actual(expected):
    return {name: x.emulated.astype(np.float32) for name, x in expected.items()}


def only_finding(actual, expected):
    report = compare(actual, expected)
    assert report.verdict == "fault"
    (finding,) = report.findings
    assert [name for name, x in report.tensors.items() if not x.ok] == list(finding.tensors)
    return finding


def test_unwritten_rows_are_placed_and_merged_across_tensors(actual, expected):
    actual["dk"][188:190] = actual["dv"][188:190] = 0
    finding = only_finding(actual, expected)
    assert (finding.kind, finding.tensors) == ("unwritten", ("dk", "dv"))
    assert finding.place == "sequence 2 (length 130), rows 128-129; every head"
    assert finding.where == {
        "sequence": [2],
        "offset": [128, 129],
        "token": [188, 189],
        "head": [0, 1],
        "dim": list(range(32)),
    }


def test_a_buffers_fill_value_is_unwritten_too(actual, expected):
    actual["out"][190:] = 7
    finding = only_finding(actual, expected)
    assert (finding.kind, finding.where["sequence"]) == ("unwritten", [3])
    assert "hold 7" in finding.message


def test_unwritten_channels(actual, expected):
    actual["out"][..., 24:] = 0
    finding = only_finding(actual, expected)
    assert (finding.kind, finding.where["dim"]) == ("unwritten", list(range(24, 32)))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_nonfinite_element(actual, expected, value):
    actual["dq"][70, 3, 5] = value
    finding = only_finding(actual, expected)
    assert finding.kind == "nonfinite"
    assert finding.place == "sequence 2 (length 130), row 10; head 3; channel 5"


@pytest.mark.parametrize("factor", [0.25, -1, 1.03, 1000])
def test_a_gain_comes_with_its_factor(actual, expected, factor):
    actual["dq"] *= factor
    actual["dk"] *= factor
    finding = only_finding(actual, expected)
    assert (finding.kind, finding.tensors) == ("gain", ("dq", "dk"))
    assert finding.factor == pytest.approx(factor, rel=0.004)


def test_heads_may_have_gains_of_their_own(actual, expected):
    actual["out"][:, 1] *= 2
    actual["out"][:, 3] *= 0.5
    found = {
        (f.kind, *f.where["head"], round(f.factor, 2)) for f in compare(actual, expected).findings
    }
    assert found == {("gain", 1, 2), ("gain", 3, 0.5)}


def test_a_gain_too_small_for_any_one_head_shows_in_all_together(rng):
    exact = rng.standard_normal((400, 8, 8))
    expected = Expected(exact, noise=0.1, axes=("head", "seq", "dim"))
    noisy = exact + 0.1 * rng.standard_normal(exact.shape)
    assert compare(noisy, expected).ok
    assert only_finding(noisy * 1.01, expected).factor == pytest.approx(1.01, abs=0.002)


@pytest.mark.parametrize(
    ("name", "part", "factor", "place"),
    [
        ("out", np.s_[:, 70:100], 2, "rows 70-99; every head"),
        ("dq", np.s_[:, 224:], 1.1, "rows 224-255; every head"),
        ("dk", np.s_[:, 64:128, 1], 0.9, "rows 64-127; head 1"),
        ("out", np.s_[..., 63], 1.1, "every head; channel 63"),
    ],
)
def test_a_gain_on_one_tile_or_channel(name, part, factor, place):
    expected = reference.attention(*gaussian(256, 256, kv_heads=2, dim=64)[0])
    wrong = expected[name].emulated.copy()
    wrong[part] *= factor
    finding = only_finding({name: wrong}, expected)
    assert (finding.kind, finding.place) == ("gain", place)
    assert finding.factor == pytest.approx(factor, rel=0.01)


def test_a_gain_that_only_some_slices_can_show_is_still_everywhere():
    expected = reference.attention(*gaussian(64, 64, heads=4, kv_heads=4, batch=4)[0], causal=True)
    finding = only_finding({"dq": expected["dq"].emulated * 1.02}, expected)
    assert (finding.kind, finding.place) == ("gain", "everywhere")


def test_one_wild_element_leaves_the_other_slices_their_gain(actual, expected):
    actual["out"] *= 2
    actual["out"][5, 1, 3] += 3
    gain, wild = compare(actual, expected).findings
    assert gain.factor == pytest.approx(2, rel=0.004)
    assert gain.place.endswith("in 11 of those 12 combinations")
    assert (wild.kind, wild.where["sequence"], wild.where["head"]) == ("unexplained", [0], [1])


def test_a_tensor_keeps_its_variants_under_any_name(actual):
    expected = reference.attention(*TENSORS, **OPTIONS, causal=True)
    assert compare(actual["dv"], expected["dv"]).verdict == "convention"
    mixed = compare({"a": actual["dq"], "b": [1.0]}, {"a": expected["dq"], "b": [1.0]})
    assert mixed.verdict == "convention"


def test_no_gain_is_claimed_where_it_does_not_explain_the_error(actual, expected):
    actual["out"][:, [0, 1]] = 2 * actual["out"][:, [1, 0]]
    finding = only_finding(actual, expected)
    assert (finding.kind, finding.where["head"]) == ("unexplained", [0, 1])


def test_two_faults_in_one_tensor(actual, expected):
    actual["out"] *= 2
    actual["out"][5] = 0
    actual["out"][100, 0, 0] = np.nan
    kinds = [finding.kind for finding in compare(actual, expected).findings]
    assert kinds == ["nonfinite", "unwritten", "gain"]


def test_too_much_noise_fails_though_no_element_does(rng):
    exact = rng.standard_normal((200, 64))
    finding = only_finding(exact + rng.uniform(-0.3, 0.3, exact.shape), Expected(exact, noise=0.1))
    assert finding.kind == "unexplained"
    assert "together" in finding.cause


def test_an_fp8_output_is_allowed_half_a_step_and_no_gain(expected):
    out = expected["out"].emulated
    assert compare(out.astype(ml_dtypes.float8_e4m3fn), expected).ok
    assert compare(reference.quantize(out, "e5m2", block=-1), expected).ok
    assert only_finding(reference.quantize(1.03 * out, "e4m3"), expected).kind == "gain"


def test_a_finite_lse_on_rows_that_see_no_key_is_a_fault():
    expected = reference.attention(*gaussian(9, 5)[0][:3], causal=True)
    finding = only_finding({"lse": np.maximum(expected["lse"].exact, -5e4)}, expected)
    assert (finding.kind, finding.where["seq"]) == ("nonfinite", [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("theirs", "kind"),
    [
        ({"recipe": "fp8lab"}, "input_quantization"),
        ({"recipe": GENERIC.with_inputs(InputCast())}, "input_quantization"),
        ({"recipe": GENERIC.with_inputs(InputCast(block=(-1, 1, -1)))}, "input_quantization"),
        ({"causal_align": "top_left"}, "causal_alignment"),
        ({"empty_lse": 0}, "empty_lse"),
    ],
)
def test_another_convention_is_named_with_an_argument_that_passes(theirs, kind):
    tensors, _ = gaussian(100, 80, kv_heads=2)
    emulated = reference.attention(*tensors, causal=True, **theirs)
    actual = {name: x.emulated for name, x in emulated.items()}
    report = compare(actual, reference.attention(*tensors, causal=True))
    assert (report.verdict, report.ok, report.findings[0].kind) == ("convention", False, kind)
    argument = eval(
        f"dict({report.findings[0].cause.rpartition('pass ')[2]})", vars(reference).copy()
    )
    assert compare(actual, reference.attention(*tensors, causal=True, **argument)).ok


def test_a_fault_is_not_excused_as_a_convention(actual):
    actual["dv"][3] = 0
    report = compare(actual, reference.attention(*TENSORS, **OPTIONS, causal=True))
    assert report.verdict == "fault"
    assert "pass its recipe=" in str(report)


def test_a_check_that_zeros_would_pass_is_inconclusive(rng):
    x = rng.standard_normal((8, 8))
    for report in (compare(x, Expected(x, noise=50)), compare(x, x, atol=10)):
        assert (report.verdict, report.ok) == ("inconclusive", False)
    mixed = compare({"a": x, "b": x}, {"a": Expected(x, noise=50), "b": Expected(x, noise=0.01)})
    assert mixed.ok
    assert "zeros would pass too for a" in str(mixed)
    assert compare(0 * x, 0 * x).verdict == "noise"


def test_elements_that_are_not_valid_are_not_judged(rng):
    exact = rng.standard_normal((6, 4))
    actual, valid = exact.copy(), np.arange(6)[:, None] < 4
    actual[4:] = np.nan
    assert compare(actual, Expected(exact, noise=0.01, valid=valid)).ok
    assert not compare(actual, Expected(exact, noise=0.01)).ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"noise": np.nan}, "noise must be finite and not negative, got nan"),
        ({"bias": np.ones(3)}, r"bias must broadcast to exact's shape \(2, 2\), got \(3,\)"),
        ({"axes": ("row",)}, "axes must be 2 different names"),
        ({"segments": [0, 3]}, "segments must end at the token count 2, got 3"),
    ],
)
def test_bad_expected(arguments, message):
    with pytest.raises(ValueError, match=message):
        Expected(np.ones((2, 2)), **arguments)
