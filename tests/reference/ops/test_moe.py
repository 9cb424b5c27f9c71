"""`reference.moe`, against plain torch and planted faults."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.faults.operations.moe import ENTRIES
from benchmarks.faults.sweeps import swept
from fp8lab import compare, reference
from fp8lab.reference.contract.membership import Membership
from fp8lab.vis.layout import sorted_by_group

from ...experts import BLOCKS, layer, to_e4m3, torch_moe


def sound(*inputs):
    return torch_moe(*inputs, cast=to_e4m3).bfloat16()


@pytest.mark.parametrize("scaling", BLOCKS)
def test_the_exact_values_are_torchs(scaling, rng):
    inputs = layer(rng, sides=(160, 144), scaling=scaling)
    ids = inputs[-1]
    ids[ids == 1], ids[0], ids[1] = -1, -1, 3  # an empty expert, a token with none, and one twice
    expected = reference.moe(*inputs)
    np.testing.assert_allclose(expected["out"].exact, torch_moe(*inputs), rtol=1e-9, atol=1e-11)
    compare(sound(*inputs), expected).check()


def test_the_noise_is_near_the_real_error(rng):
    """The budget takes each cast at its worst scale, which is 1.4 times the usual error."""
    inputs = layer(rng, tokens=64, sides=(256, 128))
    expected = reference.moe(*inputs)["out"]
    errors = (sound(*inputs).double().numpy() - expected.exact) / expected.noise
    assert 0.6 < errors.std() < 0.85


def test_a_quantized_x_narrows_the_budget(rng):
    x, *rest = layer(rng)
    cast = reference.quantize(x, "e4m3", block=-1)
    wide, narrow = (np.median(reference.moe(t, *rest)["out"].noise) for t in (x, cast))
    assert narrow < 0.7 * wide


@pytest.mark.parametrize("kind", ["outlier", "constant", "repeated", "positive", "same_experts"])
def test_errors_that_fall_alike_raise_no_alarm(kind, rng):
    x, w1, w2, *routing = layer(rng, tokens=40)
    if kind == "outlier":
        x[:, 3:5] *= 300
    elif kind == "constant":
        x[:], x[:, 0] = 0.77, 1
    elif kind == "repeated":
        x[:] = x[0].clone()
    elif kind == "positive":
        x = x.abs()
        w1, w2 = (replace(w, codes=w.codes.view(torch.uint8) & 0x7F) for w in (w1, w2))
    else:
        w1, w2 = (replace(w, codes=w.codes[[0] * 4], descale=w.descale[[0] * 4]) for w in (w1, w2))
    compare(sound(x, w1, w2, *routing), reference.moe(x, w1, w2, *routing)).check()


@pytest.mark.parametrize(
    ("factor", "kind", "words"),
    [(0, "group_mapping", "no term from expert 2"), (1.5, "gain", "for expert 2")],
)
def test_one_bad_expert_is_named(factor, kind, words, rng):
    *operands, weights, ids = layer(rng, tokens=40, experts=5)
    out = sound(*operands, weights * torch.where(ids == 2, factor, 1), ids)
    (finding,) = compare(out, reference.moe(*operands, weights, ids)).findings
    assert (finding.kind, finding.where["expert"]) == (kind, [2])
    assert finding.place.startswith("expert 2 (")
    assert words in finding.cause


def test_the_expert_that_was_read_is_found(rng):
    *operands, ids = layer(rng, tokens=40, experts=6)
    report = compare(sound(*operands, torch.where(ids == 1, 4, ids)), reference.moe(*operands, ids))
    assert "tokens go to another expert (4 for 1)" in report.findings[0].cause


def test_a_slight_gain_of_one_expert_is_caught(rng):
    *operands, weights, ids = layer(rng, tokens=256, experts=8, top_k=1)
    out = sound(*operands, weights * torch.where(ids == 5, 1.06, 1), ids)
    expected = reference.moe(*operands, weights, ids)["out"]
    assert compare(out, expected).findings[0].where["expert"] == [5]
    assert compare(out, expected.changed(membership=None)).ok  # only its own rows' gain shows it


def test_pictures_are_sorted_by_expert(rng, tmp_path):
    *operands, ids = layer(rng)
    ids[0] = -1
    report = compare(
        sound(*operands, torch.where(ids == 2, -1, ids)), reference.moe(*operands, ids)
    )
    shown, order = sorted_by_group(report.tensors["out"])
    start, stop = shown.expected.segments.offsets[2:4]
    assert sorted(order) == list(range(1, 24))
    assert order[start:stop].tolist() == (ids == 2).any(1).nonzero()[:, 0].tolist()
    assert shown.affected.any(1).nonzero()[0].tolist() == list(range(start, stop))
    assert "sorted by expert" in str(report)
    drawn = {path.name for path in report.save(tmp_path) if path.suffix == ".png"}
    assert drawn == {"out.png", "out.summary.png", "out.expert2.png"}


@pytest.mark.parametrize(
    ("failing", "blamed"),
    [([0, 1, 2], [0]), ([0, 1], [0]), ([4], [2, 3]), ([0, 1, 2, 4], [0, 2, 3]), ([5], [])],
)
def test_failures_point_to_the_experts_that_they_share(failing, blamed):
    ids = np.array([[0, 1], [0, 2], [0, 3], [1, 2], [2, 3], [-1, -1]])
    found = Membership("token", "expert", ids).blamed(np.isin(np.arange(6), failing))
    assert np.flatnonzero(found).tolist() == blamed


def test_a_layer_that_does_nothing_does_not_pass(rng):
    x, *operands, ids = layer(rng)
    assert compare(x, reference.moe(x, *operands, ids * 0 - 1)).verdict == "fault"
    none = reference.moe(x[:0], *operands[:2], operands[2][:0], ids[:0])
    assert compare(x[:0], none).verdict == "inconclusive"


@pytest.mark.parametrize(
    "entry",
    [
        x if x.name == "moe/weight_early" else pytest.param(x, marks=pytest.mark.long)
        for x in ENTRIES
    ],
    ids=lambda entry: entry.name,
)
def test_a_sweep_names_each_fault_of_the_benchmark(entry):
    report, _ = swept(entry, repeats=1, count=8)
    assert report.findings[0].kind in entry.kinds if entry.twin else report.ok


@pytest.mark.parametrize("bad", [4, -2])
def test_a_bad_id_is_pointed_at(bad, rng):
    inputs = layer(rng)
    inputs[-1][7, 1] = bad
    with pytest.raises(
        ValueError, match=f"from 0 to 3, or -1 for none, got {bad} at token 7, slot 1"
    ):
        reference.moe(*inputs)


@pytest.mark.parametrize(
    ("at", "value", "error", "words"),
    [
        (0, np.ones((2, 12, 128)), ValueError, r"x must have shape \(T, H\)"),
        (1, np.ones((4, 127, 128)), ValueError, r"w1 must have shape \(E, 2 \* I, 128\)"),
        (2, np.ones((4, 64, 128)), ValueError, r"w2 must have shape \(E, H, I\)"),
        (3, np.ones((24, 3)), ValueError, "topk_weights must have topk_ids' shape"),
        (4, np.ones((23, 2), int), ValueError, r"topk_ids must have shape \(24, k\)"),
        (4, np.ones((24, 2)), TypeError, "topk_ids must hold integers"),
    ],
)
def test_bad_arguments_are_named(at, value, error, words, rng):
    inputs = layer(rng)
    inputs[at] = value
    with pytest.raises(error, match=words):
        reference.moe(*inputs)
