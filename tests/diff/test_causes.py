"""Causes named by replay. The kernels here are torch's arithmetic, done wrong on purpose."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from benchmarks.faults.catalogue import FAULTS, SOUND
from benchmarks.faults.running import run
from benchmarks.faults.summary import naming
from fp8lab import compare, compare_emulated, compare_kernel, reference
from fp8lab.reference import Expected, quantize

from .. import oracles
from ..matmuls import operands
from ..problems import gaussian

ENTRIES = {entry.name: entry for entry in (*FAULTS, *SOUND)}


def test_a_quick_part_of_the_fault_benchmark():
    seeds = (20_000, 20_001, 20_002)
    numpy_only = [entry for entry in (*FAULTS, *SOUND) if not entry.triton]
    runs = [(x, run(x, seed)) for at, seed in enumerate(seeds) for x in numpy_only[at::3]]
    assert all(found.verdict == "noise" for entry, found in runs if not entry.twin)
    named = [naming(found) for entry, found in runs if entry.twin and found.counts]
    assert len(named) > 40
    assert "wrong" not in named
    assert named.count("missed") <= 0.05 * len(named)
    assert named.count("right") + named.count("race") >= 0.85 * len(named)


def test_a_mistake_that_adds_keys_can_be_replayed():
    entry = ENTRIES["attention/key_tail_not_masked"]
    found = run(entry, 40_024)  # on this seed, dk is near enough to a wrong tile size for a replay
    assert (found.verdict, found.kind) == ("fault", "tail")


@pytest.mark.parametrize("seed", [80_005, 80_011])
def test_one_wrong_element_does_not_show_that_a_row_has_moved(seed):
    entry = ENTRIES["attention/p_normalised_then_unscaled"]
    found = run(entry, seed)  # the rows are nearly alike, so the wrong one is near another
    assert found.verdict == "fault"
    assert naming(found) != "wrong"


@pytest.mark.parametrize(
    ("name", "seed"), [("v_of_one_split_scaled", 110_006), ("half_the_channels_zero", 110_014)]
)
def test_a_scaled_tail_is_not_missing_and_large_values_are_not_flushed(name, seed):
    found = run(ENTRIES[f"attention/{name}"], seed)
    assert found.verdict == "fault"
    assert naming(found) != "wrong"


@pytest.mark.parametrize("seed", [80_000, 80_051])
def test_a_tied_block_scale_that_moves_a_whole_column_is_no_gain(seed):
    entry = ENTRIES["linear/sound_nvfp4_bf16"]
    assert run(entry, seed).verdict == "noise"


def test_a_float32_layer_may_round_its_rotation_to_bf16():
    entry = ENTRIES["linear/sound_nvfp4_bf16"]
    rng = np.random.default_rng(0)
    x, w, dout = (rng.standard_normal(n, np.float32) for n in ((1, 16), (48, 16), (1, 48)))
    x[0, 5:7] = 2 * 0.04821, 2 * 1.8723  # the first's block scale is 11.54, or from bf16 under 11.5
    expected = reference.linear(x, w, dout=dout, recipe="nvfp4")
    assert compare(entry.impl(x, w, dout=dout), expected).ok


def first(actual, expected):
    report = compare(actual, expected)
    assert report.verdict == "fault"
    return report.findings[0]


def test_a_dropped_tail_comes_with_its_tile_size_and_its_place():
    (q, k, v, dout), _ = gaussian(50, 230)
    wrong = oracles.with_gradients(q, k[:, :192], v[:, :192], dout)
    finding = first({x: wrong[x] for x in ("out", "lse", "dq")}, reference.attention(q, k, v, dout))
    assert (finding.kind, finding.tensors) == ("tail", ("out", "lse", "dq"))
    assert "the last partial tile of keys is skipped (tile size 64)" in finding.cause


def test_a_cause_that_other_sequences_refute_is_not_claimed():
    tensors, packing = gaussian([50, 50], [230, 230])
    q, k, v, _ = tensors
    expected = reference.attention(q, k, v, **packing)
    out = expected["out"].emulated.copy()
    out[:50] = oracles.with_gradients(q[None, :50], k[None, :192], v[None, :192], q[None, :50])[
        "out"
    ]
    finding = first(out, expected)
    assert (finding.kind, finding.where["sequence"]) == ("unexplained", [0])
    assert "times as large as the values" in finding.cause


def test_any_temperature_is_fitted():
    tensors, _ = gaussian(60, 60)
    finding = first(
        oracles.with_gradients(*tensors, softmax_scale=0.21), reference.attention(*tensors)
    )
    assert finding.kind == "softmax_scale"
    assert f"{0.21 * 32**0.5:.4g} times" in finding.cause


@pytest.mark.parametrize(
    ("name", "factor", "source"),
    [
        ("out", 2, "2, as between an fn format and its fnuz twin"),
        ("dq", np.log(2), "ln 2"),
        ("dk", 1 / 0.3, "1 over the softmax scale"),
        ("dv", 0.8, "1 - dropout_p"),
        ("dv", 1 / 0.013, "1 over dout's descale"),
        ("dk", 0.007 / 0.011, "1 over q's descale over k's"),
    ],
)
def test_a_gain_is_matched_to_its_source(name, factor, source):
    inputs = [
        reference.Quantized(reference.encode(x / descale, "e4m3"), descale, "e4m3")
        for x, descale in zip(gaussian(90, 90)[0], (0.011, 0.007, 0.017, 0.013), strict=True)
    ]
    expected = reference.attention(*inputs, softmax_scale=0.3, dropout_p=0.2, dropout_seed=0)
    actual = {x: y.emulated * (factor if x == name else 1) for x, y in expected.items()}
    finding = first(actual, expected)
    assert (finding.kind, finding.tensors) == ("gain", (name,))
    assert source in finding.cause


@pytest.mark.parametrize(("shape", "words"), [((200, 1), "row"), ((1, 256), "column")])
def test_each_row_or_column_may_have_a_gain_of_its_own(shape, words, rng):
    expected = reference.scaled_matmul(*operands(rng, (200, 128), (256, 128)))
    finding = first(expected["out"].emulated * rng.uniform(0.5, 2, shape), expected)
    assert finding.kind == "gain"
    assert f"each {words} is right but for a factor of its own" in finding.cause


def test_a_gain_on_one_block(rng):
    expected = reference.scaled_matmul(*operands(rng, (200, 128), (256, 128)))
    out = expected["out"].emulated.copy()
    out[128:, :128] *= 0.5
    finding = first(out, expected)
    assert (finding.kind, finding.place) == ("gain", "rows 128-199; columns 0-127")


@pytest.mark.parametrize(
    ("wrong", "blame"),
    [
        (["out"], "the forward pass is at fault: the LSE is right"),
        (["lse", "dq"], "the forward pass is at fault: out is right"),
        (["dq", "dk"], "the backward pass is at fault: dv is right, so P is too"),
        (["dk", "dv"], "the backward pass is at fault: dq is right"),
    ],
)
def test_the_tensors_that_fail_say_which_pass(wrong, blame, rng):
    expected = reference.attention(*gaussian(40, 40)[0])
    actual = {
        name: x.emulated + (name in wrong) * rng.random(x.shape) for name, x in expected.items()
    }
    report = compare(actual, expected)
    assert any(note.startswith(blame) for note in report.notes)
    assert {finding.kind for finding in report.findings} == {"unexplained"}
    assert report.findings[0].tensors[0] == wrong[0]


def test_a_cast_is_replayed_only_from_the_input_that_it_had(rng):
    x = rng.standard_normal((64, 64), np.float32)
    wanted, cut = (quantize(x, "e4m3", rounding=r) for r in ("nearest_even", "toward_zero"))
    assert "the cast rounds toward zero" in first(cut, wanted).cause
    wanted = quantize(x, "e4m3")
    x *= -1
    assert first(cut, wanted).kind == "unexplained"


def test_another_scale_rule_is_a_convention(rng):
    def kernel(x, **options):
        return quantize(x, **options | {"rule": "mx_floor"})

    x = rng.standard_normal((64, 64), np.float32)
    report = compare_kernel(quantize, kernel, x, format="e4m3", block=32, rule="mx_rceil")
    assert report.verdict == "convention"
    assert 'pass rule="mx_floor"' in report.findings[0].cause


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (lambda y: np.clip(y, -2, 2), "saturation"),
        (lambda y: y * (np.abs(y) > 0.1), "underflow"),
        (
            lambda y: (y.astype(np.float32).view(np.int32) & -65536).view(np.float32),
            "rounding_mode",
        ),
        (lambda y: np.roll(y, 3, 0), "misplaced"),
        (lambda y: y.T.reshape(y.shape), "misplaced"),
        (lambda y: np.where(np.arange(100)[:, None] < 96, y, np.nan), "tail"),
    ],
)
def test_causes_in_any_operation(spoil, kind, rng):
    y = rng.standard_normal((100, 64))
    assert first(spoil(y).astype(ml_dtypes.bfloat16), Expected.rounded(y)).kind == kind


def rms_norm(x, weight, epsilon=1e-6):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + epsilon) * weight


@pytest.mark.parametrize("via", [["bf16", "bf16"], ["bf16", "bf16", "e4m3"]])
@pytest.mark.parametrize("constant", [False, True])
def test_an_operation_of_ones_own(via, constant, rng):
    x, weight = rng.standard_normal((64, 256), np.float32), rng.uniform(1, 2, 256).astype("f")
    x, weight = (x * 0 + 3, weight * 0 + 1.3) if constant else (x, weight)
    expected = Expected.rounded(rms_norm(x.astype(np.float64), weight), via=via)

    def kernel(gain):
        normed = rms_norm(x, np.float32(gain)).astype(ml_dtypes.bfloat16)
        return quantize((normed * weight).astype(ml_dtypes.bfloat16), "e4m3", block=-1)

    assert compare(kernel(1), expected).verdict == "noise"
    assert first(kernel(1.5 if constant else 1.03), expected).kind == "gain"


def test_the_tight_check_counts_and_places_what_differs(rng):
    a, b = operands(rng, (40, 256), (50, 256))
    expected = reference.scaled_matmul(a, b)
    out = expected["out"].emulated.astype(ml_dtypes.bfloat16)
    assert compare_emulated(out, expected).notes == ("out: all 2,000 elements equal the emulation",)
    out.view(np.uint16)[7, 9] += 1
    report = compare_emulated(out, expected)
    assert not report.ok
    assert report.notes == (
        "out: 1,999 of 2,000 elements (99.95%) equal the emulation; the others are up to 1 steps "
        "off, the first at [7, 9]",
    )
    with pytest.raises(TypeError, match=r"expected\['out'\] must be a result of one of"):
        compare_emulated(out, out)


def test_a_matmul_keeps_the_descales_that_it_was_given(rng):
    a, b = operands(rng, (200, 384), (256, 384), "1x128 with 128x128")
    turned = replace(b, descale=b.descale.T.reshape(b.descale.shape))
    out, expected = a.dequantize() @ turned.dequantize().T, reference.scaled_matmul(a, b)
    b.descale[:] = 1
    assert "the descales of b are read transposed" in first(out, expected).cause


def test_masking_by_the_longest_sequence_is_named():
    (q, k, v, _), packing = gaussian([40, 40], [150, 100])
    expected = reference.attention(q, k, v, **packing)
    padded = (np.concatenate([x[150:], np.zeros_like(x[:50])])[None] for x in (k, v))
    out = expected["out"].emulated.copy()
    out[40:] = oracles.with_gradients(q[None, 40:], *padded, q[None, 40:])["out"]
    finding = first(out, expected)
    assert (finding.kind, finding.where["sequence"]) == ("tail", [1])
    assert "the longest sequence's length" in finding.cause


def test_a_fixed_scale_on_ds_is_named():
    (q, k, v, dout), _ = gaussian(100, 100)
    dout = dout * 1e-4
    fixed = reference.Rounding(scale=256)
    recipe = replace(reference.GENERIC, ds_for_dq=fixed, ds_for_dk=fixed)
    wrong = reference.attention(q, k, v, dout, recipe=recipe)
    finding = first({x: wrong[x].emulated for x in wrong}, reference.attention(q, k, v, dout))
    assert (finding.kind, finding.tensors) == ("underflow", ("dq", "dk"))
    assert "a fixed scale of 256" in finding.cause


def test_nothing_but_nan_gets_a_lead_and_no_cause(rng):
    a, b = (quantize(x, "e4m3", block=-1) for x in rng.standard_normal((2, 20, 64)))
    a.codes[:, 0] = 0x7E  # 448, which is NaN in e5m2
    report = compare(np.full((20, 20), np.nan), reference.scaled_matmul(a, b))
    assert [finding.kind for finding in report.findings] == ["nonfinite"]
    assert any("are read as e5m2" in note for note in report.notes)


def decode(q, k, v):
    heads_first = (x.float().transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True)
    return out.transpose(1, 2).bfloat16()


def decode_inputs(seed, keys):
    torch.manual_seed(seed)
    q = torch.randn(1, 1, 8, 64).bfloat16()
    return q, *torch.randn(2, 1, keys, 2, 64).to(torch.float8_e4m3fn)


@pytest.mark.parametrize("seed", range(8))
def test_a_fault_of_a_similar_shape_is_not_claimed(seed):
    """A wrong merge of splits moves the output along the same line as a scale on some of V."""
    q, k, v = decode_inputs(seed, 250)
    scaled = v.float()
    scaled[:, 64:128] *= 1.1
    assert first(decode(q, k, scaled), reference.attention(q, k, v)).kind in ("gain", "unexplained")


def test_stale_keys_in_decoding_are_not_blamed_on_a_scale():
    q, k, v = decode_inputs(0, 48)
    stale = v.float()
    stale[:, 37:] = 0
    report = compare(decode(q, k, stale), reference.attention(q, k[:, :37], v[:, :37]))
    assert [finding.kind for finding in report.findings] == ["unexplained"]
    assert "each row is right but for a factor of its own" in report.findings[0].cause


def test_no_temperature_is_claimed_where_any_larger_one_fits():
    (q, k, v, _), _ = gaussian(40, 4)
    one_hot = oracles.with_gradients(q * 1e5, k, v, q)["out"]
    assert first(one_hot, reference.attention(q, k, v)).kind != "softmax_scale"


def test_a_findings_place_covers_all_its_tensors():
    (q, k, v, dout), _ = gaussian(50, 230)
    expected = reference.attention(q, k, v, dout)
    wrong = oracles.with_gradients(q, k[:, :192], v[:, :192], dout)
    actual = {name: wrong[name] for name in ("out", "lse", "dq")}
    report = compare(actual, expected)
    (finding,) = report.findings
    for name in finding.tensors:
        result = report.tensors[name]
        for axis, indices in zip(result.expected.axes, np.nonzero(result.failing), strict=True):
            assert set(indices) <= set(finding.where[axis])
