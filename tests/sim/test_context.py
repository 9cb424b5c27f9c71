import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon

from fp8lab import simulate
from fp8lab.reference import ADA
from fp8lab.sim import SimulationError

from ..kernels.offline import compiling_for, matrix_instructions
from ..recordings import cases, programs


def attributes():
    """Of every module of Triton, of every class in them, and of the kernels' own module."""
    modules = [m for name, m in sys.modules.items() if name.split(".")[0] == "triton"] + [programs]
    classes = [x for m in modules for x in vars(m).values() if isinstance(x, type)]
    owners = modules + [c for c in classes if c.__module__.startswith("triton.")]
    return {
        (id(o), name): id(x)
        for o in owners
        for name, x in vars(o).items()
        if "__" not in name[:2] or callable(x)
    }


def test_triton_is_restored_after_an_error_too_and_still_compiles(tmp_path, monkeypatch):
    @triton.jit
    def failing(x):
        tl.store(x + 99, tl.load(x + tl.arange(0, 4)).max())

    before = attributes()
    with simulate():
        cases.ALL["mxfp8"]("cpu")
        with simulate(), pytest.raises(SimulationError):
            failing[1,](torch.ones(4))
        cases.ALL["added"]("cpu")
    assert attributes() == before

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with compiling_for("sm_90") as compiled:
        cases.matmul(cases.E4M3S, "normal", "cpu", enable_fp_fusion=True)
        failing[1,](torch.ones(4), enable_fp_fusion=True)
    assert all("wgmma" in instruction for instruction in matrix_instructions(compiled[0]))
    assert compiled[1].asm["cubin"]


@pytest.mark.gpu
def test_gpu_tensors_can_be_simulated_and_then_really_run():
    with simulate():
        simulated = cases.matmul(cases.E4M3S, "normal", "cuda", IMPRECISE=64)
    assert (cases.matmul(cases.E4M3S, "normal", "cuda", IMPRECISE=64) == simulated).all()


def test_the_model_decides_the_bits():
    with simulate():
        hopper = cases.ALL["added"]("cpu")
    with simulate(ADA):
        assert (cases.ALL["added"]("cpu") != hopper).any()


def test_an_untested_triton_gets_a_clear_message(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.99.0")
    with pytest.warns(UserWarning, match=r"tested with Triton 3.6, .* this is 3.99.0"), simulate():
        pass
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    with pytest.raises(SimulationError, match="upgrade Triton"), simulate():
        pass


def test_tritons_own_interpreter_must_be_off(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(SimulationError, match="unset TRITON_INTERPRET"), simulate():
        pass


def test_gluon_is_refused():
    @gluon.jit
    def kernel(x):
        pass

    with simulate(), pytest.raises(SimulationError, match="kernel is a Gluon kernel"):
        kernel[1,](torch.ones(1))
