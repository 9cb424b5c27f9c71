"""These run on a Hopper GPU if there is one, and otherwise in the simulator."""

import copy
import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8lab import compare, kernels, reference, sweep
from fp8lab.reference import LINEAR_RECIPES

OWN = {
    "rotated rows": replace(LINEAR_RECIPES["rowwise"], rotation="+-" * 8),
    "stochastic": LINEAR_RECIPES["tensorwise"].with_casts("dout", rounding="stochastic"),
    "mxfp4": LINEAR_RECIPES["mxfp8"].with_casts(format="e2m1"),
}
RECIPES = LINEAR_RECIPES | OWN


def tensors(device, leading, features, depth, dtype=torch.bfloat16):
    """x, w, the bias and dout. Sizes vary along every axis."""
    torch.manual_seed(0)
    shapes = (*leading, depth), (features, depth), (features,), (*leading, features)
    made = [torch.randn(s) * 4 ** torch.rand(s[-1]) * 4 ** torch.rand(*s[:-1], 1) for s in shapes]
    return [x.to(device, dtype) for x in made]


def results(function, *inputs, dout, wanted=("x", "w", "bias")):
    names = ("x", "w", "bias")[: len(inputs)]
    given = {k: x.detach().requires_grad_(k in wanted) for k, x in zip(names, inputs, strict=True)}
    out = function(*given.values())
    out.backward(dout)
    return {"out": out.detach()} | {f"d{k}": x.grad for k, x in given.items() if k in wanted}


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_on_ragged_tiles(name, device):
    *inputs, dout = tensors(device, (3, 45), 34, 136)
    actual = results(partial(kernels.linear, recipe=RECIPES[name]), *inputs, dout=dout)
    compare(actual, reference.linear(*inputs, dout=dout, recipe=RECIPES[name])).check()


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "nvfp4"])
def test_only_the_wanted_gradients_are_computed_from_strided_inputs(recipe, device):
    x, w, bias, dout = tensors(device, (20,), 16, 32, torch.float32)
    x, w, dout = (y.T.contiguous().T for y in (x, w, dout))
    expected = reference.linear(x, w, bias, dout=dout, recipe=recipe)
    for name in ("x", "w", "bias"):
        actual = results(
            partial(kernels.linear, recipe=recipe), x, w, bias, dout=dout, wanted=[name]
        )
        compare(actual, {key: expected[key] for key in actual}).check()


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "nvfp4"])
def test_one_token_and_none(recipe, device):
    *inputs, dout = tensors(device, (), 16, 32, torch.float16)
    actual = results(partial(kernels.linear, recipe=recipe), *inputs, dout=dout)
    compare(actual, reference.linear(*inputs, dout=dout, recipe=recipe)).check()
    *inputs, dout = tensors(device, (2, 0), 16, 32)
    actual = results(partial(kernels.linear, recipe=recipe), *inputs, dout=dout)
    assert (actual["out"].shape, actual["dx"].shape) == ((2, 0, 16), (2, 0, 32))
    assert not actual["dw"].any()


def small_model(device):
    torch.manual_seed(0)
    layers = nn.Linear(32, 48), nn.ReLU(inplace=True), nn.Linear(48, 16, bias=False)
    return nn.Sequential(*layers).to(device)


@pytest.mark.parametrize(
    ("recipe", "backend"),
    [
        ("rowwise", "aot_eager"),
        pytest.param("nvfp4", "aot_eager", marks=pytest.mark.long),
        pytest.param("tensorwise", "inductor", marks=pytest.mark.long),
        pytest.param("blockwise", "inductor", marks=pytest.mark.long),
    ],
)
def test_compiled_and_checkpointed_under_autocast(recipe, backend, device):
    model, x = kernels.convert(small_model(device), recipe), torch.randn(2, 9, 32, device=device)

    def run(function):
        torch.manual_seed(1)
        with torch.autocast(device, torch.bfloat16):
            out = function(x)
        return out, *torch.autograd.grad(out, list(model.parameters()), out.detach())

    plain = run(model)
    assert [y.dtype for y in plain] == [torch.bfloat16] + [torch.float32] * 3
    compiled = torch.compile(model, fullgraph=True, dynamic=recipe != "rowwise", backend=backend)
    for function in (compiled, partial(checkpoint, model, use_reentrant=False)):
        torch.testing.assert_close(run(function), plain)


def test_convert_keeps_parameters_ties_and_the_state_dict():
    embedding, head, shared = nn.Embedding(8, 4), nn.Linear(4, 8, bias=False), nn.Linear(4, 4)
    head.weight = embedding.weight
    blocks = nn.ModuleList([nn.Linear(4, 4) for _ in range(11)])
    parts = {"embedding": embedding, "a": shared, "b": shared, "blocks": blocks, "head": head}
    model = nn.ModuleDict(parts)
    before, parameters = copy.deepcopy(model), list(model.parameters())

    assert kernels.convert(model, "mxfp8", skip=["blocks.1", "b"]) is model
    left = [name for name, x in model.named_modules() if type(x) is nn.Linear]
    assert left == ["a", "blocks.1"]
    assert head.weight is embedding.weight
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    torch.testing.assert_close(model.state_dict(), before.state_dict())
    assert pickle.loads(pickle.dumps(model))["head"].recipe.text == LINEAR_RECIPES["mxfp8"].text
    assert "recipe=tensorwise" in repr(kernels.convert(head, "tensorwise"))
    kernels.Linear(4, 4).load_state_dict(shared.state_dict())


def test_convert_says_what_it_leaves():
    model = nn.TransformerEncoderLayer(8, 2, 16)
    with pytest.warns(UserWarning, match=r"left self_attn\.out_proj"):
        kernels.convert(model)
    assert isinstance(model.linear1, kernels.Linear)
    kernels.convert(model, skip="self_attn")


def test_bad_input():
    x, w, rows = torch.ones(3, 4), torch.ones(3, 4), LINEAR_RECIPES["rowwise"]
    for call, message in [
        (lambda: kernels.linear(x, w), r"kernels.linear is a GPU kernel.*fp8lab.simulate\(\)"),
        (lambda: kernels.linear(x, w.T), r"x must have shape \(\.\.\., 3\)"),
        (lambda: kernels.linear(x, w.double()), "w must be bfloat16, float16 or float32"),
        (lambda: kernels.linear(x, w, x[0]), r"bias must have shape \(3,\)"),
        (lambda: kernels.linear(x, w, recipe="nvfp4"), "w must have even sides"),
        (lambda: kernels.Linear(4, 4, recipe=None), "recipe must be a LinearRecipe or one of"),
        (lambda: kernels.linear(x, w, recipe=rows.with_casts(block=48)), "recipe.x must have blo"),
        (lambda: kernels.convert(nn.ReLU()), "model must have a torch.nn.Linear"),
        (lambda: kernels.convert(small_model("cpu"), skip="head"), "skip must name modules"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            call()


@pytest.mark.long
@pytest.mark.parametrize("recipe", LINEAR_RECIPES)
def test_the_sweep_passes(recipe, device):
    kernel = partial(kernels.linear, recipe=recipe)
    limits = {"max_length": 160, "count": 6, "repeats": 1} if device == "cpu" else {}
    sweep(reference.linear, kernel, recipe=recipe, device=device, **limits).check()
