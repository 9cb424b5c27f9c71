"""Answer a wrapper's questions about the device as an H100 would, so that it runs unedited."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from .language import restoring

_NAME, _CAPABILITY, _PROCESSORS, _SHARED_MEMORY = "NVIDIA H100 (simulated)", (9, 0), 132, 232_448
_PROPERTIES = SimpleNamespace(
    name=_NAME,
    major=_CAPABILITY[0],
    minor=_CAPABILITY[1],
    multi_processor_count=_PROCESSORS,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    warp_size=32,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=49_152,
    shared_memory_per_block_optin=_SHARED_MEMORY,
    shared_memory_per_multiprocessor=233_472,
    gcnArchName=_NAME,
)
# For functions of torch.cuda whose first argument, if any, is a device.
_ANSWERS = {
    "current_device": 0,
    "current_stream": SimpleNamespace(cuda_stream=0, synchronize=lambda: None),
    "get_device_capability": _CAPABILITY,
    "get_device_name": _NAME,
    "get_device_properties": _PROPERTIES,
    "is_current_stream_capturing": False,
    "set_device": None,
    "synchronize": None,
}
_DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device=None: 0,
    get_active_torch_device=lambda: torch.device("cpu"),
    utils=SimpleNamespace(
        get_device_properties=lambda device: {
            "multiprocessor_count": _PROCESSORS,
            "max_shared_mem": _SHARED_MEMORY,
            "max_num_regs": 65_536,
            "warpSize": 32,
        }
    ),
)


@contextmanager
def answering() -> Iterator[None]:
    """A real GPU still answers for itself, and torch and fp8lab still get the truth."""
    has_gpu = torch.cuda.is_available()
    with restoring(torch.Tensor, torch.cuda.device, triton.runtime.driver), ExitStack() as stack:
        for name, answer in _ANSWERS.items():
            ask = _answered(getattr(torch.cuda, name), answer, has_gpu)
            stack.enter_context(patch.object(torch.cuda, name, ask))
        _let_any_device_be_selected(has_gpu)
        is_cuda = torch.Tensor.is_cuda
        torch.Tensor.is_cuda = property(  # type: ignore[assignment]
            lambda x: is_cuda.__get__(x) or (x.is_cpu and _asked_by_a_wrapper())  # type: ignore[attr-defined]
        )
        if not has_gpu:
            triton.runtime.driver.set_active(_DRIVER)
        yield


def _answered(original: Callable[..., Any], answer: Any, has_gpu: bool) -> Callable[..., Any]:
    def ask(*args: Any, **kwargs: Any) -> Any:
        if _asked_by_a_wrapper() and (not has_gpu or _is_cpu(*args, *kwargs.values())):
            return answer
        return original(*args, **kwargs)

    return ask


def _let_any_device_be_selected(has_gpu: bool) -> None:
    """`torch.cuda.device` does nothing when it is given a negative index."""
    initialise = torch.cuda.device.__init__

    def select(self: Any, device: Any) -> None:
        initialise(self, -1 if not has_gpu or _is_cpu(device) else device)

    torch.cuda.device.__init__ = select  # type: ignore[method-assign]


def _is_cpu(device: Any = None, *_: Any) -> bool:
    return str(device) == "cpu"


def _asked_by_a_wrapper() -> bool:
    """Whether the function that calls this was itself called from outside torch and fp8lab."""
    module = sys._getframe(2).f_globals.get("__name__", "")
    return module.partition(".")[0] not in ("torch", "fp8lab")
