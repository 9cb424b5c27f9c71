"""`reference.linear`, against float64 autograd, torchao's layers and the fault benchmark's."""

import dataclasses
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.faults.operations.linear import linear as their_linear
from fp8lab import compare, compare_kernel, reference, sweep
from fp8lab.reference import LINEAR_RECIPES, LinearCast, LinearRecipe
from fp8lab.reference.ops.linear.casts import rotated


def tensors(rng, leading=(2, 32), features=64, depth=96):
    """x, w, the bias and dout, in bf16."""
    shapes = (*leading, depth), (features, depth), (features,), (*leading, features)
    return [torch.tensor(rng.standard_normal(shape)).bfloat16() for shape in shapes]


def checked(arguments, theirs, ours, **options):
    *inputs, dout = (x.float().numpy() for x in arguments)
    actual = their_linear(*inputs, dout=dout, recipe=theirs, **options)
    return compare(actual, reference.linear(*inputs, dout=dout, recipe=ours))


@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (2, 1, 3), (0,)], ids=str)
def test_without_casts_it_is_autograd(leading, rng):
    *inputs, dout = (x.double().requires_grad_() for x in tensors(rng, leading, 7, 9))
    out = torch.nn.functional.linear(*inputs)
    wanted = (out, *torch.autograd.grad(out, inputs, dout))
    found = reference.linear(*inputs, dout=dout, recipe=None)
    assert list(found) == ["out", "dx", "dw", "dbias"]
    for got, x in zip(found.values(), wanted, strict=True):
        np.testing.assert_allclose(got.exact, x.detach(), atol=1e-12, strict=True)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mxfp8"])
def test_torchaos_layers_agree(recipe, rng):
    float8 = pytest.importorskip("torchao.float8")
    if recipe == "mxfp8":
        from torchao.prototype.moe_training.mxfp8_linear import KernelPreference, MXFP8Linear

        layer = MXFP8Linear(96, 64, kernel_preference=KernelPreference.EMULATED)
    else:
        config = replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
        layer = float8.convert_to_float8_training(torch.nn.Linear(96, 64), config=config)

    def theirs(x, w, bias):
        return torch.func.functional_call(layer, {"weight": w, "bias": bias}, x)

    x, w, bias, dout = tensors(rng)
    report = compare_kernel(reference.linear, theirs, x, w, bias, dout=dout, recipe=recipe)
    assert (report.verdict, report.logic, len(report.tensors)) == ("noise", "same", 4)
    assert all(result.sensitivity < 0.01 for result in report.tensors.values())
    if recipe != "mxfp8":  # with float32 parameters, as in mixed precision
        inputs = x, w.float() * 1.001, bias.float() * 1.001
        compare_kernel(reference.linear, theirs, *inputs, dout=dout, recipe=recipe).check()


@pytest.mark.parametrize("leading", [(), (1,), (2, 50)], ids=str)
@pytest.mark.parametrize("random_bits", [8, 23])
def test_any_unbiased_draw_passes(random_bits, leading, rng):
    arguments = tensors(rng, leading, 16, 256)  # few draws, which reach many outputs
    checked(arguments, "nvfp4", "nvfp4", random_bits=random_bits, rotate_in="fp32").check()


@pytest.mark.long
def test_the_rotation_is_torchaos(rng):
    utils = pytest.importorskip("torchao.prototype.moe_training.nvfp4_training.hadamard_utils")
    signs, x = LINEAR_RECIPES["nvfp4"].rotation, rng.standard_normal((3, 16))
    matrix = utils.get_rht_matrix(tuple(int(f"{s}1") for s in signs), "cpu", torch.bfloat16, 16)
    np.testing.assert_allclose(rotated(x, signs), x @ matrix.double().numpy())


def test_ties_may_fall_either_way(rng):
    x, w, bias, dout = tensors(rng)
    x[0, 0, 0] = w[0, 0] = 6.125  # this amax puts many values on ties
    orders = [reference.quantize(x, "e4m3", cast=cast).codes for cast in ("multiply", "divide")]
    assert (orders[0] != orders[1]).any()
    for arithmetic in ("x * s", "x / d", "x * (1 / d)"):
        checked((x, w, bias, dout), "tensorwise", "tensorwise", arithmetic=arithmetic).check()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("tensorwise", "rowwise"),
        ("nvfp4", "mxfp8"),
        ("tensorwise", LINEAR_RECIPES["tensorwise"].with_casts("dout", format="e4m3")),
        ("rowwise", LINEAR_RECIPES["rowwise"].with_casts(rule="amax")),
    ],
)
def test_another_recipe_is_a_convention_whose_fix_works(theirs, ours, rng):
    arguments = tensors(rng)
    report = checked(arguments, theirs, ours)
    assert report.verdict == "convention"
    names = {"LINEAR_RECIPES": LINEAR_RECIPES, "dataclasses": dataclasses, "recipe": ours}
    fixed = eval(report.findings[0].fix.removeprefix("recipe="), names)
    checked(arguments, theirs, fixed).check()


@pytest.mark.parametrize("core", ["hopper", "ada"])
def test_another_cores_sums_are_a_convention_but_a_gain_of_their_size_is_not(core, rng):
    x, w, dout = rng.random((16, 1024)), rng.random((32, 1024)), rng.random((16, 32))
    theirs, ours = (reference.linear(x, w, dout=dout, core=c) for c in (core, "blackwell"))
    report = compare({name: y.emulated.astype(np.float32) for name, y in theirs.items()}, ours)
    assert (report.verdict, report.findings[0].fix) == ("convention", f'core="{core}"')
    gain = theirs["out"].emulated.sum() / ours["out"].exact.sum()
    assert compare((gain * ours["out"].exact).astype(np.float32), ours).verdict == "fault"


@pytest.mark.parametrize(
    ("recipe", "fault", "options", "words"),
    [
        ("rowwise", "w_codes_reused", {}, "for w.T (in dx), the first matmul's codes"),
        ("mxfp8", "scales_transposed", {"sides": "b"}, "w (in out), w.T (in dx), x.T (in dw) are"),
        ("nvfp4", "global_scale_inverted", {"where": ["dx"], "sides": "a"}, "dout (in dx) is inv"),
        ("nvfp4", "x_not_rotated", {}, "rotation is left out for x.T"),
        (
            "rowwise",
            "token_tail_dropped",
            {},
            "for dw, whose K counts the tokens, the last tile",
        ),
    ],
)
def test_a_fault_is_named_with_its_operands(recipe, fault, options, words, rng):
    report = checked(tensors(rng, (2, 40)), recipe, recipe, fault=fault, **options)
    assert len(report.findings) == 1
    assert words in report.findings[0].message


@pytest.mark.long
def test_the_sweep_shows_a_reused_cast_that_mild_values_hide(rng):
    checked(tensors(rng), "rowwise", "rowwise", fault="x_cast_reused").check()

    def faulty(*inputs, dout):
        return their_linear(*inputs, dout=dout, recipe="rowwise", fault="x_cast_reused")

    report = sweep(reference.linear, faulty, device="numpy", grad="returned")
    assert (report.findings[0].kind, report.findings[0].tensors) == ("cast_reused", ("dw",))


def test_bad_input():
    x, w, cast = np.ones((3, 4)), np.ones((2, 4)), LinearCast()
    for call, message in [
        (lambda: reference.linear(x, w.T), r"x must have shape \(\.\.\., 2\)"),
        (lambda: reference.linear(x, w[0]), "w must have shape"),
        (lambda: reference.linear(x, w, w[0]), r"bias must have shape \(2,\)"),
        (lambda: reference.linear(x, w, dout=x), r"dout must have the output's shape \(3, 2\)"),
        (lambda: reference.linear(x, w, recipe="fp8lab"), "recipe must be a LinearRecipe or one"),
        (lambda: reference.linear(x, reference.quantize(w, "e4m3")), "w must be unquantized"),
        (lambda: LinearRecipe("own", cast, cast, "e5m2"), "dout must be a LinearCast"),
        (lambda: LinearRecipe("own", cast, cast, cast, rotation="+-"), "rotation must be 16"),
        (lambda: LINEAR_RECIPES["nvfp4"].with_casts(rounding="stochastic"), "only dout may be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
