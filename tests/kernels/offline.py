"""Compile Triton kernels for a GPU that is not there."""

import re
import subprocess
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from fp8lab.kernels import device
from fp8lab.kernels.hopper import support

TARGETS = {
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx950": GPUTarget("hip", "gfx950", 64),
}
_ALL_TARGETS = TARGETS | {"gfx942": GPUTarget("hip", "gfx942", 64)}


def _as_hopper(operation, device, obstacle=None):
    return not obstacle


@contextmanager
def compiling_for(target, hopper_processors=0):
    """Inside, a launch compiles its kernel and runs nothing. Yields the compiled kernels. These
    are the portable ones, unless a Hopper GPU's number of processors is given."""
    compiled = []
    real_run = triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda index: 0,
        get_current_target=lambda: _ALL_TARGETS[target],
    )

    def compile_only(self, *args, warmup, **kwargs):
        compiled.append(real_run(self, *args, warmup=True, **kwargs))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(triton.JITFunction, "fp8lab_needs_no_gpu", True, create=True),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(support, "is_supported", _as_hopper)
        if hopper_processors
        else nullcontext(),
        mock.patch.object(device, "_SIMULATED_PROCESSORS", hopper_processors or 3),
    ):
        yield compiled


def ptxas_report(kernel, folder):
    """What `ptxas -v` says of a kernel compiled for sm_90."""
    source = folder / "kernel.ptx"
    source.write_text(kernel.asm["ptx"])
    command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", source]
    done = subprocess.run(
        [*command, "-o", folder / "kernel.cubin"], capture_output=True, text=True, check=True
    )
    return done.stderr


def matrix_instructions(kernel):
    return set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)\S*", kernel.asm["ptx"]))


def idle_barriers(kernel):
    """The mbarriers that no worker partition is handed. Triton gives their memory to others."""
    text = kernel.asm["ttgir"]
    made = re.findall(r"(%\w+) = ttg.local_alloc : \(\) -> !ttg.memdesc<\d+x1xi64", text)
    assert made
    return set(made) - set(re.search(r"ttg.warp_specialize\((.*?)\)", text)[1].split(", "))
