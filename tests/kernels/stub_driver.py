"""Launch Triton kernels on a driver that only notes the bytes that a GPU would be given."""

import ctypes
import re
import subprocess
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from fp8lab.kernels import device, recording
from fp8lab.kernels.hopper import support
from fp8lab.kernels.launching import forget_plans

from .offline import TARGETS

_widths = {}  # of each loaded function's parameters, in bytes
_POINTER = ctypes.c_void_p
_OnLaunch = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), _POINTER, _POINTER, ctypes.POINTER(_POINTER)
)


class Launch(NamedTuple):
    function: int
    sizes: list  # of the grid, the block and shared memory
    stream: int
    words: list  # the parameters, with a TMA descriptor as 16 of them


class _AnyDevice(int):
    """A tensor on the CPU has no device index, so this one differs from none."""

    def __ne__(self, other):
        return False


def build(folder):
    library = folder / "libcuda.so.1"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True
    )
    (folder / "libcuda.so").symlink_to(library)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


@contextmanager
def stub_gpu(library):
    """Inside, CPU tensors count as an H100's. Yields the `launches`, and the `stream` to change."""
    gpu = SimpleNamespace(launches=[], stream=7)

    def on_load(module, function, name, files, digest):
        ptx = Path(next(path for key, path in files.items() if key.endswith(".ptx"))).read_text()
        parameters = re.findall(r"\.param .*?\.[bsuf](\d+) .*?(\[128\])?,?\n", ptx)
        _widths[function] = [128 if array else int(bits) // 8 for bits, array in parameters]

    def on_launch(sizes, stream, function, parameters):
        words = []
        for i, width in enumerate(_widths[function]):
            raw = ctypes.string_at(parameters[i], width)
            words += [int.from_bytes(raw[at : at + 8], "little") for at in range(0, width, 8)]
        gpu.launches.append(Launch(function, sizes[:7], stream, words))

    callback = _OnLaunch(on_launch)
    _POINTER.in_dll(library, "on_launch").value = ctypes.cast(callback, _POINTER).value
    h100 = SimpleNamespace(major=9, minor=0, multi_processor_count=4, name="a stub")
    with ExitStack() as stack:
        stack.enter_context(triton.knobs.nvidia.scope())
        triton.knobs.nvidia.libcuda_path = str(Path(library._name).parent)
        driver = CudaDriver()
        driver.get_current_device = _AnyDevice
        driver.get_current_stream = lambda index: gpu.stream
        driver.get_current_target = lambda: TARGETS["sm_90"]
        for owner, name, value in [
            (triton.runtime.driver, "_active", driver),
            (triton.knobs.runtime, "kernel_load_end_hook", on_load),
            (device, "properties", lambda _: h100),
            (device, "_obstacle", lambda _: None),
            (support, "properties", lambda _: h100),
            (support, "RUN_ON_A_GPU", (support.RELEASE,)),
            (recording, "_on_one_gpu", lambda _: True),
            (torch.cuda, "device", nullcontext),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.callback(forget_plans)
        forget_plans()
        yield gpu
