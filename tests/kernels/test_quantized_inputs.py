"""Inputs that are quantized already, and `attention_backward`."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from fp8lab import compare, compare_kernel, kernels, reference
from fp8lab.reference import Quantized

from ..problems import gaussian, wide_range
from .running import RECIPES, on, run, with_lse


def quantized(x, device, format="e4m3", swizzle=False, **options):
    own = reference.quantize(x, format, **options)
    own = own.swizzled() if swizzle else own
    return replace(
        own, **{name: torch.tensor(getattr(own, name)).to(device) for name in ("codes", "descale")}
    )


def check_both_passes(inputs, recipe="fp8lab", **options):
    options = options | {"recipe": RECIPES[recipe]}
    out, lse = with_lse(*inputs[:3], **options | {"recipe": recipe})
    compare((out, lse), reference.attention(*inputs[:3], **options)).check()
    kernel = partial(kernels.attention_backward, recipe=recipe)
    compare_kernel(
        reference.attention_backward, kernel, *inputs, out=out, lse=lse, **options
    ).check()


@pytest.mark.parametrize(
    "cast",
    [
        {},
        {"format": "e5m2", "block": (-1, 1, -1)},
        {"format": "e4m3fnuz", "block": (-1, -1, 2, -1)},
        {"block": -1},
        {"block": 32, "rule": "mx_rceil", "swizzle": True},
    ],
    ids=["tensor", "head", "fnuz", "row", "swizzled mx"],
)
def test_any_scaling(cast, device):
    arrays, _ = gaussian(40, 50, batch=2, dim=64)
    sizes = torch.tensor([1, 30])[:, None, None, None].numpy()
    arrays = [arrays[0] / sizes, *(x * sizes for x in arrays[1:])]
    check_both_passes([quantized(x, device, **cast) for x in arrays], causal=True)


@pytest.mark.parametrize(
    "cast", [{"block": (-1, 1, -1)}, {"block": (32, 1, 32), "rule": "mx_rceil"}]
)
@pytest.mark.parametrize("recipe", ["rocm", "cudnn"])
def test_packed_sequences_with_scales_of_their_own(recipe, cast, device):
    arrays, packing = gaussian([40, 0, 9], [7, 3, 70])
    arrays[0][:, 1] *= 3
    inputs = [
        quantized(x, device, cu_seqlens=packing[f"cu_seqlens_{side}"], **cast)
        for x, side in zip(arrays, "qkkq", strict=True)
    ]
    check_both_passes(inputs, recipe, **packing)


def test_cudnn_mxfp8_takes_two_copies(device):
    inputs = [
        tuple(quantized(x, device, block=b, rule="mx_rceil") for b in (32, (32, 1, 1)))
        for x in wide_range()
    ]
    check_both_passes(inputs, "cudnn_mxfp8", softmax_scale=1)


def test_a_float_q_beside_an_fp8_cache_gets_its_gradient(device):
    q, k, v, dout = on(device, gaussian(20, 70)[0])
    k, v = k.to(torch.float8_e4m3fn), Quantized(v.to(torch.float8_e4m3fn), -0.3, "e4m3")
    out = kernels.attention(q.requires_grad_(), k, v)
    actual = {"out": out, "dq": torch.autograd.grad(out, q, dout)[0]}
    compare(actual, reference.attention(q, k, v, dout, recipe="fp8lab")).check()


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_backward_alone_gives_autograds_gradients(recipe, device):
    tensors = on(device, gaussian(70, 40, heads=1)[0], torch.float32)
    options = {"causal": True, "dropout_p": 0.1, "dropout_seed": 3, "lse_base": 2}
    whole = run(*tensors, recipe=recipe, **options)
    forward = {"out": whole["out"], "lse": whole["lse"], **options}
    grads = kernels.attention_backward(*tensors, **forward, recipe=recipe)
    compare(
        grads, reference.attention_backward(*tensors, **forward, recipe=RECIPES[recipe])
    ).check()
    for name, grad in zip(("dq", "dk", "dv"), grads, strict=True):
        assert (grad - whole[name]).norm() < 0.005 * grad.norm()


def test_the_backward_takes_lse_and_delta_as_given(device):
    arrays, packing = gaussian([40, 9], [7, 70])
    tensors = on(device, arrays)
    given = {name: torch.rand(49, 2, device=device) + 4 for name in ("lse", "delta")}
    compare_kernel(
        reference.attention_backward, kernels.attention_backward, *tensors, out=None, **given,
        **packing, lse_layout="th", recipe="fp8lab",
    ).check()  # fmt: skip


Q = torch.ones(1, 6, 2, 32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": reference.quantize(Q, "e4m3")}, "q must hold its codes in a torch tensor"),
        ({"q": quantized(Q, "cpu", "e2m1")}, "q must be in an FP8 format, got e2m1"),
        ({"k": (quantized(Q, "cpu"), Q)}, "k must be one tensor, or two Quantized"),
        ({"v": quantized(Q, "cpu", block=-1), "recipe": "mxfp8"}, "v must have E8M0 scales"),
        ({"lse": torch.ones(1, 6, 2)}, r"lse must have shape \(1, 2, 6\)"),
        ({"out": Q[:, :3]}, r"out must have shape \(1, 6, 2, 32\)"),
        ({"dout": None}, "dout must be a torch tensor"),
        ({"dropout_p": 0.1}, "dropout_seed must be that of the forward pass"),
    ],
)
def test_bad_input(change, message):
    arguments = dict.fromkeys(("q", "k", "v", "dout", "out"), Q) | {"lse": torch.ones(1, 2, 6)}
    with pytest.raises((ValueError, TypeError), match=message):
        kernels.attention_backward(**arguments | change)


def test_a_quantized_that_is_cut_into_other_sequences_keeps_its_values(device):
    arrays, packing = gaussian([20, 20], [30, 10], heads=1)
    q, k, _, dout = on(device, arrays)
    arrays[2][20:] *= 9
    v = quantized(arrays[2], device, block=(-1, 1, -1), cu_seqlens=[0, 20, 40])
    report = compare_kernel(
        reference.attention, kernels.attention, q, k, v, dout=dout, recipe="fp8lab", **packing
    )
    assert (report.verdict, report.not_checked) == ("noise", ("lse", "dv"))
