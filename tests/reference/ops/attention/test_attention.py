import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

from fp8lab import compare, reference
from fp8lab.reference import GENERIC, InputCast, Quantized, Rounding, quantize
from tests import oracles
from tests.problems import gaussian

PROBLEMS = {
    "dense": gaussian(70, 70, kv_heads=2, batch=2),
    "gqa": gaussian(33, 90, heads=6, kv_heads=2, dim=68),
    "mqa, more queries": gaussian(200, 31, heads=3),
    "several strips": gaussian(700, 600, heads=1, dim=8),
    "one by one": gaussian(1, 1),
    "packed": gaussian([5, 0, 130, 9, 0, 1], [7, 0, 65, 0, 4, 1], heads=4, kv_heads=2),
}
MASKS = {
    "full": {"softmax_scale": 0.3},
    "causal": {"causal": True},
    "top left": {"causal": True, "causal_align": "top_left"},
}


def assert_exact(got, wanted):
    assert list(got) == list(wanted)
    for name, x in wanted.items():
        np.testing.assert_allclose(got[name].exact, x, rtol=0, atol=1e-10, err_msg=name)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_exact_values_equal_float64_autograd(problem, mask):
    tensors, options = PROBLEMS[problem]
    got = reference.attention(*tensors, **options, **MASKS[mask])
    assert_exact(got, oracles.with_gradients(*tensors, **options, **MASKS[mask]))


def test_exact_values_equal_torchs_own_attention_in_its_layout():
    q, k, v, dout = (torch.tensor(x).transpose(1, 2) for x in PROBLEMS["gqa"][0])
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True, enable_gqa=True)
    got = reference.attention(q, k, v, dout, causal=True, causal_align="top_left", layout="bhsd")
    wanted = (out.detach(), *torch.autograd.grad(out, leaves, dout))
    names = ("out", "dq", "dk", "dv")
    assert_exact({name: got[name] for name in names}, dict(zip(names, wanted, strict=True)))
    assert got["lse"].shape == (1, 6, 33)


@pytest.mark.parametrize("problem", ["dense", "packed"])
def test_the_fp8lab_recipe_is_exact_on_the_inputs_after_their_cast(problem):
    tensors, options = PROBLEMS[problem]
    offsets = [options.get(f"cu_seqlens_{x}") for x in "qkkq"]
    cast = [
        quantize(x, "e4m3", block=(-1, 1, -1), rule="pow2", cu_seqlens=cu)
        for x, cu in zip(tensors, offsets, strict=True)
    ]
    wanted = oracles.with_gradients(*(x.dequantize() for x in cast), **options)
    assert_exact(reference.attention(*tensors, **options, recipe="fp8lab"), wanted)
    assert_exact(reference.attention(*cast, **options), wanted)


def test_a_cast_follows_the_layout():
    tensors, _ = PROBLEMS["dense"]
    recipe = GENERIC.with_inputs(InputCast(block=(16, 1, -1)))
    turned = reference.attention(*(x.swapaxes(1, 2) for x in tensors), layout="bhsd", recipe=recipe)
    plain = reference.attention(*tensors, recipe=recipe)
    np.testing.assert_allclose(turned["dk"].exact.swapaxes(1, 2), plain["dk"].exact, atol=1e-12)


def test_fp8_arrays_are_not_cast_again():
    tensors = [x.astype(ml_dtypes.float8_e5m2) for x in PROBLEMS["dense"][0]]
    got = reference.attention(*tensors, recipe=GENERIC.with_inputs(InputCast()))
    assert_exact(got, oracles.with_gradients(*(x.astype(np.float64) for x in tensors)))


@pytest.mark.parametrize("recipe", ["generic", "fp8lab"])
@pytest.mark.parametrize("problem", ["gqa", "mqa, more queries", "packed"])
def test_the_emulation_has_fp8_errors_that_are_within_the_noise(problem, recipe):
    tensors, options = PROBLEMS[problem]
    expected = reference.attention(*tensors, **options, causal=True, recipe=recipe)
    assert compare({name: x.emulated for name, x in expected.items()}, expected).verdict == "noise"
    for name in ("out", "dq", "dk", "dv"):
        x = expected[name]
        assert 0.005 < np.linalg.norm(x.emulated - x.exact) / np.linalg.norm(x.exact) < 0.05


def test_the_noise_is_close_to_the_error_that_it_predicts():
    tensors, _ = gaussian(300, 300, dim=64)
    for name, x in reference.attention(*tensors, recipe="fp8lab").items():
        if name != "lse":
            assert 0.5 < np.sqrt(np.mean(((x.emulated - x.exact) / x.noise) ** 2)) < 1


def test_rows_that_see_no_key():
    (q, k, v, _), _ = gaussian(5, 2)
    got = reference.attention(q, k, v, causal=True, empty_lse=0)
    assert list(got) == ["out", "lse"]
    assert not got["out"].exact[:, :3].any()
    assert not got["out"].noise[:, :3].any()
    assert not np.asarray(got["lse"])[..., :3].any()


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 4, 1), (4, 0, 1), (4, 4, 0)])
def test_empty_tensors(queries, keys, batch):
    tensors, _ = gaussian(queries, keys, batch=batch)
    expected = reference.attention(*tensors, recipe="fp8lab")
    assert compare(oracles.with_gradients(*tensors), expected).ok


def test_later_changes_to_the_inputs_do_not_reach_the_result():
    tensors, _ = gaussian(20, 20)
    wanted = reference.attention(*tensors)["out"].emulated
    got = reference.attention(*tensors)
    tensors[2][:] = 0
    np.testing.assert_array_equal(got["out"].emulated, wanted)


def test_memory_grows_with_the_length():
    def peak(length):
        tensors, _ = gaussian(length, length, heads=1, dim=8)
        tracemalloc.start()
        reference.attention(*tensors, causal=True)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(3072) < 3.5 * peak(1024)


Q, KV = np.ones((1, 6, 4, 8)), np.ones((1, 5, 2, 8))
PACKED = {"q": Q[0], "k": KV[0], "v": KV[0], "cu_seqlens_q": [0, 2, 6], "cu_seqlens_k": [0, 2, 5]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q[0]}, r"q must have shape \(batch, seq, head, dim\), got \(6, 4, 8\); packed"),
        ({"k": KV[..., :4]}, "k must have q's dim size 8, got 4"),
        ({"k": np.ones((2, 5, 2, 8))}, "k must have q's batch size 1, got 2"),
        ({"v": KV[:, :3]}, r"v must have k's shape \(1, 5, 2, 8\), got \(1, 3, 2, 8\)"),
        ({"dout": KV}, r"dout must have q's shape \(1, 6, 4, 8\), got \(1, 5, 2, 8\)"),
        ({"q": Q[:, :, :3]}, "k must have a number of heads that divides q's 3, got 2"),
        ({"v": KV.astype(np.uint8)}, "v must hold floats, got uint8. .* Quantized"),
        ({"k": KV * np.nan}, r"k must be finite, got 80 NaN or Inf, the first at \(0, 0, 0, 0\)"),
        ({"q": Quantized(Q.astype(np.uint8) * 127, 1.0, "e4m3")}, "q must be finite"),
        ({"layout": "sbhd"}, "layout must be one of 'bshd', 'bhsd', 'thd', got 'sbhd'"),
        ({"recipe": "best"}, "recipe must be a Recipe or one of generic, fp8lab, .*, got 'best'"),
        ({"causal": "yes"}, "causal must be True or False, got 'yes'"),
        ({"causal_align": "left"}, "causal_align must be one of"),
        ({"softmax_scale": np.nan}, "softmax_scale must be a finite number"),
        (PACKED | {"cu_seqlens_q": [1, 2, 6]}, "cu_seqlens_q must start at 0, got 1"),
        (PACKED | {"cu_seqlens_k": [0, 7, 5]}, "cu_seqlens_k must never fall, got 5 after 7"),
        (PACKED | {"cu_seqlens_k": [0, 2, 6]}, "cu_seqlens_k must end at the token count 5, got 6"),
        (PACKED | {"cu_seqlens_k": [0, 5]}, "cu_seqlens_k must have as many entries .* 3, got 2"),
        (PACKED | {"cu_seqlens_k": None}, "cu_seqlens_k must be given"),
        (PACKED | {"cu_seqlens_q": [0.0, 2.0, 6.0]}, "cu_seqlens_q must hold integers"),
        (PACKED | {"layout": "bhsd"}, "layout must be 'thd' or None"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        reference.attention(**{"q": Q, "k": KV, "v": KV} | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: InputCast(block=(1, -1)), r"block must be \(tokens, heads, channels\)"),
        (lambda: Rounding(scale=256, block=(1, 1)), "scale must be positive and have no block"),
        (lambda: Rounding(headroom=0.5), "headroom must be at least 1"),
    ],
)
def test_bad_recipes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
