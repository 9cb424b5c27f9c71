"""Masks, bias, sinks and the LSE's gradient, on a Hopper GPU or in the simulator."""

from functools import partial
from unittest import mock

import pytest
import torch

from fp8lab import compare, compare_kernel, kernels, reference, sweep
from fp8lab.kernels.attn import launch

from ..problems import gaussian
from .running import RECIPES, assert_same, on, run, with_lse


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def padding(starts, stops, length):
    keys = torch.arange(length)
    return ((keys >= torch.tensor(starts)[:, None]) & (keys < torch.tensor(stops)[:, None]))[
        :, None, None
    ]


def with_terms(tensors, attention=with_lse, dlse=None, **options):
    """The results by name, with the gradients of the bias and the sinks."""
    names = ["q", "k", "v", *(name for name in ("bias", "sinks") if name in options)]
    given = dict(zip("qkv", tensors, strict=False)) | options
    given |= {name: given[name].detach().requires_grad_() for name in names}
    out, lse = attention(**given, **{} if dlse is None else {"differentiable_lse": True})
    roots = ([out], [tensors[3]]) if dlse is None else ([out, lse], [tensors[3], dlse])
    grads = torch.autograd.grad(roots[0], [given[name] for name in names], roots[1])
    found = {f"d{name}": grad for name, grad in zip(names, grads, strict=True)}
    return {"out": out.detach(), "lse": lse.detach(), **found}


def case(name, problem, long=True, **options):
    return pytest.param(problem, options, id=name, marks=[pytest.mark.long] * long)


HOLES = torch.block_diag(torch.ones(64, 140), torch.ones(70, 150)).bool() | (torch.arange(290) < 3)
GQA = gaussian(70, 140, heads=4, kv_heads=2, batch=2)
PACKED = gaussian([70, 0, 9, 3], [130, 4, 0, 20])
EVERYTHING = {"mask": noise(2, 20, 30) > -1, "bias": noise(20, 30), "sinks": noise(2)}
CASES = [
    case("padding", gaussian(140, 140, heads=1, batch=2), False, causal=True,
         mask=padding([0, 130], [20, 140], 140)),
    case("everything", gaussian(20, 30, batch=2), False, **EVERYTHING, softcap=3.0, window=(15, 2),
         dlse=noise(2, 2, 20), dropout_p=0.2, dropout_seed=1, lse_base=2),
    case("packed", PACKED, False, bias=noise(4, 1, 1, 130), sinks=noise(2), recipe="fp8lab_train"),
    case("bf16", gaussian(20, 30), False, **EVERYTHING, recipe="bf16"),
    case("holes", gaussian(134, 290, heads=1), mask=HOLES),
    case("by head", GQA, mask=noise(4, 70, 140) > 1.5, causal=True, causal_align="top_left"),
    case("by query", GQA, mask=noise(2, 1, 70, 1) > 0, bias=noise(4, 70, 1)),
    case("dense bias", GQA, bias=noise(2, 4, 70, 140).bfloat16(), alibi_slopes=noise(4).abs()),
    case("transposed bias", GQA, bias=noise(140, 70).T, causal=True),
    case("hiding bias", GQA, bias=noise(70, 140).masked_fill(~HOLES[20:90, :140], -torch.inf)),
    case("packed, by token", PACKED, mask=noise(4, 2, 75, 130) > 0, bias=noise(2, 70, 133),
         causal=True, dlse=noise(82, 2), lse_layout="th"),
    case("far sinks", GQA, sinks=torch.tensor([-torch.inf, -30, 9, 40]), window=(-1, 0)),
    case("only sinks", gaussian(70, 3), sinks=noise(2), causal=True, dlse=noise(1, 2, 70)),
    case("no keys", gaussian(5, 0), sinks=noise(2), bias=noise(5, 1), dlse=noise(1, 2, 5)),
    *(
        case(name, gaussian(70, 140), mask=HOLES[20:90, 60:200], bias=noise(2, 70, 140),
             sinks=noise(2) + 3, dlse=noise(1, 2, 70), recipe=recipe)
        for name, recipe in (RECIPES | {"fp8lab_128": "fp8lab_128"}).items()
    ),
]  # fmt: skip


@pytest.mark.parametrize(("problem", "options"), CASES)
def test_within_the_references_noise(problem, options, device):
    tensors, options = on(device, problem[0]), {"recipe": "fp8lab"} | problem[1] | options
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    compare(with_terms(tensors, **options), reference.attention(*tensors, **options)).check()
