"""The `rocm` recipe on a device whose FP8 formats are the fnuz ones. No such device has run it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from fp8lab import compare, kernels, reference, simulate
from fp8lab.kernels.attn import plan, scheme

from ..problems import gaussian
from .offline import compiling_for
from .running import on, run, share_emulated


def _pretend_fnuz(assign):
    for module in (scheme, plan):
        assign(module, "has_fnuz", lambda device: True)
    scheme.scheme_of.cache_clear()


@pytest.fixture(autouse=True)
def _fnuz_device(monkeypatch):
    _pretend_fnuz(monkeypatch.setattr)
    yield
    scheme.scheme_of.cache_clear()


def test_in_the_simulator_it_follows_the_recipe_in_fnuz():
    tensors = on("cpu", gaussian(40, 70, heads=1)[0])
    with simulate():
        actual = run(*tensors, recipe="rocm")
    expected = reference.attention(*tensors, recipe="rocm")
    compare(actual, expected).check()
    assert share_emulated(actual["out"], expected["out"]) > 0.9


def _compiled_for_gfx942():
    _pretend_fnuz(setattr)
    x = torch.zeros(1, 128, 1, 32, dtype=torch.bfloat16, requires_grad=True)
    with compiling_for("gfx942") as compiled:
        kernels.attention(x, x, x, recipe="rocm").backward(x)
    return [dict(kernel.asm) for kernel in compiled]


def test_it_compiles_for_gfx942():
    # Triton 3.6 keeps the FP8 conversions of a process's first AMD target, and others use gfx950.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        compiled = fresh.submit(_compiled_for_gfx942).result()
    assert all("f8E4M3FNUZ" in asm["ttir"] for asm in compiled[-2:])
    assert compiled
    assert all(asm["hsaco"] for asm in compiled)


def test_a_recipe_in_other_formats_is_refused():
    x = torch.zeros(1, 4, 1, 32)
    with pytest.raises(ValueError, match="this device has no e4m3 tensor cores"):
        kernels.attention(x, x, x)
