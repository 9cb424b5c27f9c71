from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from fp8lab import compare, reference
from fp8lab.reference import CUDNN, E5M2, MXFP8, ROCM, InputCast, quantize
from fp8lab.reference.ops.attention.recipes import RECIPES, from_text
from tests import oracles
from tests.problems import gaussian, wide_range
from tests.sound.inputs import KINDS, make_case

from .test_attention import assert_exact

ALL = RECIPES | {
    "rocm in e4m3": ROCM.with_formats("e4m3"),
    "cudnn with e5m2": CUDNN.with_formats(gradients="e5m2"),
}


def expected_of(tensors, recipe, **options):
    return reference.attention(
        *tensors[: 3 if recipe.forward_only else 4], recipe=recipe, **options
    )


def emulation(expected):
    return {name: x.emulated for name, x in expected.items()}


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (gaussian(129, 300, heads=4, kv_heads=2, dim=68), {"causal": True}),
        (gaussian([130, 0, 1, 70], [127, 3, 1, 9]), {"dropout_p": 0.5, "dropout_seed": 1}),
        (gaussian(200, 150, v_dim=64), {"window": (40, 3), "softcap": 3, "alibi_slopes": [0.1, 1]}),
    ],
    ids=["causal", "packed dropout", "features"],
)
def test_each_emulation_passes_its_own_noise_test_and_uses_a_fair_part_of_it(
    name, problem, options
):
    expected = expected_of(problem[0], ALL[name], **problem[1], **options)
    report = compare(emulation(expected), expected)
    assert report.verdict == "noise", str(report)
    assert all(report.tensors[x].worst > 0.8 for x in expected if x != "lse")


@pytest.mark.parametrize("kind", KINDS)
def test_each_emulation_passes_on_degenerate_inputs(kind):
    case = make_case(kind, np.random.default_rng(10_000))
    tensors = [x.values for x in (case.q, case.k, case.v, case.dout)]
    for name in ("rocm", "cudnn", "fa3", "mxfp8", "cudnn_mxfp8"):
        expected = expected_of(tensors, ALL[name], **case.options)
        report = compare(emulation(expected), expected)
        assert report.verdict == "noise", f"{name}\n{report}"


def test_each_pair_of_recipes_differs():
    tensors, _ = gaussian(160, 300, heads=4, kv_heads=2, dim=64)
    results = {name: emulation(expected_of(tensors, recipe)) for name, recipe in ALL.items()}
    for a, b in combinations(ALL, 2):
        apart = [
            np.linalg.norm(results[a][x] - results[b][x]) / np.linalg.norm(results[a][x])
            for x in results[a].keys() & results[b].keys()
        ]
        # These two round only to 16 bits, so they differ far less than any FP8 recipe does.
        least = 0.002 if {a, b} == {"bf16", "bf16_eager"} else 0.01
        assert max(apart) > least, (a, b)


@pytest.mark.parametrize(
    ("recipe", "casts"),
    [
        ("rocm", [{"format": "e4m3fnuz", "block": (-1, 1, -1)}] * 4),
        ("fa3", [{"format": "e4m3", "block": (-1, heads, -1)} for heads in (2, 1, 1)]),
        (ALL["cudnn with e5m2"], [{"format": f, "rule": "pow2"} for f in ["e4m3"] * 3 + [E5M2]]),
    ],
)
def test_exact_values_are_those_of_the_cast_inputs(recipe, casts):
    tensors, _ = gaussian(40, 50, heads=4, kv_heads=2, batch=2)
    cast = [quantize(x, **c).dequantize(np.float64) for x, c in zip(tensors, casts, strict=False)]
    got = reference.attention(*tensors[: len(casts)], recipe=recipe)
    wanted = oracles.with_gradients(*(*cast, tensors[3])[:4])
    assert_exact(got, {name: wanted[name] for name in got})


@pytest.mark.parametrize(
    ("kernel", "judged_as", "argument"),
    [
        ("rocm in e4m3", "rocm", 'recipe=ROCM.with_formats("e4m3")'),
        ("cudnn with e5m2", "cudnn", 'recipe=CUDNN.with_formats(gradients="e5m2")'),
        ("rocm", "generic", 'recipe="rocm"'),
    ],
)
def test_another_recipe_is_a_convention(kernel, judged_as, argument):
    tensors, _ = gaussian(100, 100)
    actual = emulation(expected_of(tensors, ALL[kernel]))
    report = compare(actual, expected_of(tensors, ALL[judged_as]))
    assert report.verdict == "convention"
    assert argument in report.findings[0].message


@pytest.mark.parametrize("recipe", ["mxfp8", "cudnn_mxfp8"])
@pytest.mark.parametrize("tensors", [wide_range(), gaussian(96, 96, heads=1, dim=64)[0]])
def test_mx_emulations_equal_an_implementation_in_torch(recipe, tensors):
    actual = oracles.mx_attention(*tensors, cudnn="cudnn" in recipe, softmax_scale=0.7)
    expected = reference.attention(*tensors, softmax_scale=0.7, recipe=recipe)
    compare(actual, expected).check()
    for name, x in actual.items():
        assert np.isclose(x, expected[name].emulated, rtol=1e-4, atol=0).mean() > 0.9, name


@pytest.mark.parametrize(
    ("recipe", "wrong", "tensor"),
    [
        ("mxfp8", "v_for_out", "out"),
        ("mxfp8", "p", "dv"),
        ("mxfp8", "ds_for_dq", "dq"),
        ("mxfp8", "ds_for_dk", "dk"),
        ("cudnn_mxfp8", "v_for_out", "out"),
        ("cudnn_mxfp8", "dout", "dq"),
        ("cudnn_mxfp8", "ds_for_dq", "dq"),
        ("cudnn_mxfp8", "ds_for_dk", "dk"),
    ],
)
def test_a_wrong_block_axis_shows_on_a_wide_range_alone(recipe, wrong, tensor):
    def passes(tensors, scale):
        cudnn = "cudnn" in recipe
        actual = oracles.mx_attention(*tensors, cudnn=cudnn, softmax_scale=scale, wrong=wrong)
        expected = reference.attention(*tensors, softmax_scale=scale, recipe=recipe)
        return compare({tensor: actual[tensor]}, expected).ok

    assert passes(gaussian(96, 96, heads=1, dim=64)[0], 0.125)
    assert not passes(wide_range(), 1)


def test_a_pair_of_quantized_gives_the_two_copies():
    tensors = wide_range()
    q, k, v, dout = (
        tuple(quantize(x, "e4m3", block=block, rule="mx_rceil") for block in (32, (32, 1, 1)))
        for x in tensors
    )
    recipe = replace(reference.CUDNN_MXFP8, delta_from_uncast_dout=False)
    wanted = reference.attention(*tensors, recipe=recipe)
    assert_exact(reference.attention(q, k, v, dout), {n: x.exact for n, x in wanted.items()})


@pytest.mark.parametrize("name", ALL)
def test_a_recipe_survives_as_text(name):
    assert from_text(ALL[name].text) == ALL[name]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MXFP8.with_casts(w=InputCast()), "with_casts' keywords must be one of"),
        (lambda: CUDNN.with_casts(dq=MXFP8.inputs), "the cast of dq must have block=None"),
        (lambda: CUDNN.with_casts(q="e4m3"), "the cast of q must be an InputCast"),
        (lambda: ROCM.with_formats("fp8"), "forward must be a Format or one of"),
        (lambda: replace(ROCM, fast_accumulator=True), "fast_accumulator needs P and dS with no"),
        (lambda: InputCast(descale=0), "descale must be positive"),
        (lambda: InputCast(per_kv_head=True), "per_kv_head needs a block"),
    ],
)
def test_bad_recipes(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("name", ["fp8lab", "rocm", "mxfp8", "cudnn_mxfp8"])
def test_a_gain_of_three_percent_is_a_fault(name):
    expected = expected_of(gaussian(512, 512, heads=1, dim=64)[0], ALL[name])
    for tensor in ("out", "dq", "dk", "dv"):
        report = compare({tensor: expected[tensor].emulated * 1.03}, expected)
        assert (report.verdict, report.findings[0].kind) == ("fault", "gain"), tensor


@pytest.mark.parametrize("judged_as", ["generic", "fp8lab", "fa3"])
def test_sums_that_may_shrink_excuse_no_other_gain(judged_as):
    q, k, v, _ = gaussian(32, 2048, heads=1)[0]
    out = reference.attention(q, k, v + 2, recipe="fp8lab")["out"].emulated
    assert (
        compare(out * 1.03, reference.attention(q, k, v + 2, recipe=judged_as)).verdict == "fault"
    )


def tiled_forward(q, k, v, tile, order, p_scale):
    """One head, with its sum left in the tensor core."""

    def dot(a, b, acc=None):
        return reference.tensor_core_dot(a, b, formats=("e4m3", "e4m3"), acc=acc)

    q8, k8, v8 = (x.codes[0, :, 0] for x in (q, k, v))
    s = dot(q8, k8) * (q.descale * k.descale).item() * q.shape[-1] ** -0.5
    top, total, acc = np.full((len(s), 1), -np.inf, "f"), 0, np.zeros(q8.shape, "f")
    for at in range(0, s.shape[1], tile)[::order]:
        new = np.maximum(top, s[:, at : at + tile].max(1, keepdims=True))
        kept, top = np.exp(top - new), new
        p = np.exp(s[:, at : at + tile] - top) * p_scale
        total = total * kept + p.sum(1, keepdims=True)
        acc = dot(reference.encode(p, "e4m3"), v8[at : at + tile].T, (acc * kept).astype("f"))
    return (acc / total * v.descale.item())[None, :, None]


@pytest.mark.parametrize(("dim", "tile"), [(64, 160), (128, 224)])
def test_fa3_walks_its_keys_backward(dim, tile, rng):
    q, k, v = (
        reference.quantize(rng.standard_normal((1, n, 1, dim)), "e4m3") for n in (32, 500, 500)
    )
    emulated = reference.attention(q, k, v, recipe="fa3")["out"].emulated
    same = np.isclose(tiled_forward(q, k, v, tile, -1, 256), emulated, rtol=1e-3)
    assert same.mean() > 0.99


def test_rocms_present_forward_casts_p_unscaled(rng):
    q, k, v = rng.standard_normal((3, 1, 1024, 1, 128))
    q[..., 0], k[:, 0, :, 0] = 4, 25  # key 0 is a sink
    q, k, v = (reference.quantize(x, "e4m3") for x in (q[:, :64], k, v))
    out = tiled_forward(q, k, v, 64, 1, p_scale=1)
    for recipe, verdict in ((reference.ROCM_MAIN, "noise"), (reference.ROCM, "fault")):
        expected = reference.attention(q, k, v, recipe=recipe.with_formats("e4m3"))
        assert compare(out, expected).verdict == verdict


def test_every_preset_goes_by_its_name():
    x = np.ones((1, 4, 1, 32))
    for preset in vars(reference).values():
        if isinstance(preset, reference.Recipe):
            assert reference.attention(x, x, x, recipe=preset.name)["out"].shape == x.shape
