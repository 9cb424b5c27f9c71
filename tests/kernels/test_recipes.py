"""Each recipe's kernels against the reference, on a Hopper GPU or else in the simulator."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from fp8lab import compare, compare_kernel, kernels, reference
from fp8lab.kernels.attn.scheme import retiled
from fp8lab.reference import CUDNN, FP8LAB, FP8LAB_128, MXFP8, InputCast, Rounding

from .. import oracles
from ..problems import gaussian, wide_range
from ..sound import inputs as sound_inputs
from .running import RECIPES, assert_same, checked, on, run, share_emulated, with_lse

DROPOUT = {"dropout_p": 0.2, "dropout_seed": 2**63 + 5}
PROBLEMS = {
    "dense": (gaussian(129, 127, dim=64), {}),
    "packed dropout": (gaussian([0, 129, 9, 1], [0, 65, 0, 127]), {"causal": True} | DROPOUT),
}
# On a GPU, or with `--long` in the simulator: every combination, and long lengths.
LENGTHS = [(1, 1), (127, 129), (129, 127), (2753, 1528), ([1, 127, 0, 129], [129, 1, 0, 127])]
LENGTHS += [([2753, 127], [1528, 129])]


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_within_noise_and_equal_to_the_emulation(recipe, problem, device):
    (arrays, packing), options = PROBLEMS[problem]
    actual, expected = checked(on(device, arrays), recipe, **packing, **options)
    if (recipe, problem, device) == ("rocm", "dense", "cuda"):  # Hopper has tiles of its own
        expected = reference.attention(*on(device, arrays), recipe=retiled(RECIPES[recipe]))
    for name in ("out", "dq", "dk", "dv"):
        assert share_emulated(actual[name], expected[name]) > 0.95, name


@pytest.mark.parametrize("problem", PROBLEMS)
def test_strips_of_128_queries_follow_their_own_emulation(problem, device):
    (arrays, packing), options = PROBLEMS[problem]
    tensors = on(device, arrays)
    actual, expected = checked(tensors, FP8LAB_128, **packing, **options)
    default = reference.attention(*tensors, recipe="fp8lab", **packing, **options)
    for name in ("dk", "dv"):
        assert share_emulated(actual[name], expected[name]) > 0.95, name
        assert packing or share_emulated(actual[name], default[name]) < 0.7, name


@pytest.mark.long
@pytest.mark.parametrize(
    ("lengths", "dim"), [(LENGTHS[3], 128), (LENGTHS[4], 64), ((150, 200), 256)]
)
def test_strips_of_128_queries_at_other_sizes(lengths, dim, device):
    arrays, packing = gaussian(*lengths, dim=dim)
    checked(on(device, arrays), FP8LAB_128, causal=True, **packing)


@pytest.mark.long
@pytest.mark.parametrize("dropout", [{}, DROPOUT], ids=["plain", "dropout"])
@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_compare_kernel_at_every_length(recipe, lengths, dropout, device):
    arrays, packing = gaussian(*lengths, dim=128 if device == "cuda" else 32)
    *qkv, dout = on(device, arrays)
    options = {"causal": bool(packing) != bool(dropout), **packing, **dropout}
    kernel = partial(with_lse, recipe=recipe)
    compare_kernel(
        reference.attention, kernel, *qkv, dout=dout, recipe=RECIPES[recipe], **options
    ).check()


@pytest.mark.long
@pytest.mark.parametrize("kind", sound_inputs.KINDS)
@pytest.mark.parametrize("recipe", [*list(RECIPES)[1:], pytest.param(FP8LAB_128, id="fp8lab_128")])
def test_degenerate_inputs(recipe, kind, device):
    case = sound_inputs.make_case(kind, np.random.default_rng(10_000))
    tensors = on(device, [x.values for x in (case.q, case.k, case.v, case.dout)])
    checked(tensors, recipe, **case.options)


@pytest.mark.long
@pytest.mark.parametrize(("dim", "v_dim"), [(1, 1), (68, 68), (192, 128), (64, 256), (256, 256)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_head_dims(recipe, dim, v_dim, device):
    checked(on(device, gaussian(150, 200, dim=dim, v_dim=v_dim)[0]), recipe, causal=True)


@pytest.mark.parametrize("recipe", ["mxfp8", "cudnn_mxfp8"])
def test_mx_blocks_lie_along_the_right_axes(recipe, device):
    checked(on(device, wide_range()), recipe, softmax_scale=1)


FEATURES = {
    "window": ((300, 330), {"window": (200, 70)}),
    "causal window": ((150, 70), {"window": (9, 4), "causal": True, "lse_layout": "bsh"}),
    "blind at the end": ((150, 70), {"window": (3, -1), "causal_align": "top_left"}),
    "softcap": ((70, 70), {"softcap": 1.5, "softmax_scale": 0.5, "lse_base": 2}),
    "packed": (([70, 5], [9, 0]), {"window": (2, 2), "lse_layout": "th", "empty_lse": 0.0}),
}


@pytest.mark.parametrize("name", FEATURES)
def test_features(name, device):
    lengths, options = FEATURES[name]
    arrays, packing = gaussian(*lengths, heads=1)
    for recipe in RECIPES if device == "cuda" else ["fp8lab"]:
        checked(on(device, arrays), recipe, **packing, **options)


@pytest.mark.parametrize("recipe", RECIPES)
def test_all_features_at_once(recipe, device):
    tensors = on(device, gaussian(70, 40, dim=40, v_dim=20, batch=2)[0])
    slopes = torch.tensor([[0.1, 0.02], [0.5, 0]], device=device)
    checked(tensors, recipe, window=(30, 5), softcap=2.0, alibi_slopes=slopes, **DROPOUT)


def test_dropout_is_the_references_mask_and_follows_torchs_generator(device):
    """With equal logits and V an identity, the output is the mask itself."""
    q, v = torch.zeros(2, 40, 2, 32, device=device), torch.eye(40, device=device)
    masked = partial(kernels.attention, q, q, v[:, None].expand(2, -1, 2, -1), dropout_p=0.3)
    torch.manual_seed(1)
    first, second = masked(), masked()
    torch.manual_seed(1)
    wanted = reference.dropout_mask(kernels.draw_dropout_seed(device), 0.3, (2, 2, 40, 40))
    np.testing.assert_array_equal(first.cpu().transpose(1, 2) != 0, wanted)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("recipe", list(RECIPES)[1:])
def test_nan_spreads_and_empty_tensors_work(recipe, device):
    tensors = on(device, gaussian(9, 9, heads=1)[0])
    tensors[3][0, 3, 0, 5] = torch.inf
    results = run(*tensors, recipe=recipe)
    assert all(results[name].isnan().all() for name in ("dq", "dk", "dv"))
    checked(on(device, gaussian(4, 0)[0]), recipe)


@pytest.mark.parametrize(
    "recipe",
    [
        FP8LAB.with_formats(gradients="e5m2"),
        FP8LAB.with_inputs(MXFP8.inputs),
        replace(FP8LAB, p_forward=Rounding(block=(1, 64)), p_backward=Rounding(scale=128)),
    ],
    ids=["e5m2 gradients", "mx inputs", "other casts of P"],
)
def test_recipes_of_ones_own(recipe, device):
    actual, expected = checked(on(device, gaussian(70, 130, heads=1)[0]), recipe)
    assert share_emulated(actual["out"], expected["out"]) > 0.95


@pytest.mark.parametrize("dim", [64, 24, 33])
def test_fp8lab_train_has_accurate_gradients_when_keys_and_values_have_a_mean(dim, device):
    q, k, v, dout = gaussian(100, 130, dim=dim)[0]
    tensors = on(device, (q, k + 3, v + 3, dout))
    (actual, expected), true = checked(tensors, "fp8lab_train"), oracles.with_gradients(*tensors)
    default = run(*tensors)
    for name in ("dq", "dk"):
        assert share_emulated(actual[name], expected[name]) > 0.95, name
        assert (actual[name] - true[name]).norm() < 0.08 * true[name].norm(), name
    assert (default["dq"] - true["dq"]).norm() > 0.15 * true["dq"].norm()


def test_fa3_has_a_forward_alone(device):
    q, k, v, _ = on(device, gaussian(70, 130, heads=4, kv_heads=2)[0])
    out = kernels.attention(q, k, v, recipe="fa3")
    compare(out, reference.attention(q, k, v, recipe="fa3")).check()
    in_order = replace(reference.FA3, keys_backward=False, key_tiles=())  # as our kernels walk
    assert share_emulated(out, reference.attention(q, k, v, recipe=in_order)["out"]) > 0.95
    with pytest.raises(ValueError, match="recipe 'fa3' has no backward pass"):
        kernels.attention(q.requires_grad_(), k, v, recipe="fa3")


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_same_bits_every_run(recipe):
    tensors = on("cuda", gaussian(1500, 1100, heads=4, dim=128)[0])
    first = run(*tensors, recipe=recipe, causal=True)
    for _ in range(3):
        assert_same(run(*tensors, recipe=recipe, causal=True), first)


Q = torch.ones(1, 6, 2, 32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"recipe": FP8LAB.with_inputs(InputCast(block=(1, 1, -1)))}, "q is not cast by tensor"),
        ({"recipe": replace(FP8LAB, ds_for_dq=Rounding(block=(8, 8)))}, "no tile of 8 x 8"),
        ({"recipe": replace(MXFP8, ds_for_dk=MXFP8.ds_for_dq)}, "blocks of 32 queries"),
        ({"recipe": replace(CUDNN, accumulator=reference.ADA)}, "accumulator is the device's"),
        ({"fp8_params": {}}, "fp8_params needs a recipe with one scale for each tensor"),
        ({"window": (1,)}, "window must be"),
        ({"dropout_seed": 3}, "dropout_seed needs a dropout_p"),
        ({"dropout_p": 0.1, "dropout_seed": torch.ones(2)}, "dropout_seed must be one integer"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes must have shape"),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, "alibi_slopes must not require"),
        ({"alibi_slopes": torch.ones(2, device="meta")}, "alibi_slopes must be on q's device"),
        ({"out_dtype": torch.float64}, "out_dtype must be bfloat16, float16 or float32"),
        ({"v": torch.ones(1, 6, 2, 264)}, "v must have a head dim of at most 256"),
        ({"k": Q.to(torch.float8_e5m2).requires_grad_()}, "k is FP8 and must not require"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kernels.attention(**{"q": Q, "k": Q, "v": Q} | change)
