"""Answer a wrapper's questions about the device as the simulated GPU would, so that it runs
unedited."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from ..reference.cores.models import HOPPER, TensorCore
from ..running import simulated_models
from .patching import restoring


@dataclass(frozen=True)
class _Gpu:
    """`shared_memory` is the most that one block may ask for, in bytes."""

    name: str
    target: GPUTarget
    capability: tuple[int, int]
    processors: int
    shared_memory: int

    @property
    def properties(self) -> SimpleNamespace:
        return SimpleNamespace(
            name=self.name,
            major=self.capability[0],
            minor=self.capability[1],
            multi_processor_count=self.processors,
            total_memory=80 << 30,
            L2_cache_size=50 << 20,
            warp_size=self.target.warp_size,
            regs_per_multiprocessor=65_536,
            max_threads_per_multi_processor=2048,
            shared_memory_per_block=49_152,
            shared_memory_per_block_optin=self.shared_memory,
            shared_memory_per_multiprocessor=self.shared_memory + 1024,
            gcnArchName=self.target.arch if self.target.backend == "hip" else self.name,
        )


_GPUS = {
    "sm_80": _Gpu("NVIDIA A100 (simulated)", GPUTarget("cuda", 80, 32), (8, 0), 108, 166_912),
    "sm_89": _Gpu("NVIDIA L40S (simulated)", GPUTarget("cuda", 89, 32), (8, 9), 142, 101_376),
    "sm_90": _Gpu("NVIDIA H100 (simulated)", GPUTarget("cuda", 90, 32), (9, 0), 132, 232_448),
    "sm_100": _Gpu("NVIDIA B200 (simulated)", GPUTarget("cuda", 100, 32), (10, 0), 148, 232_448),
    "gfx942": _Gpu("AMD MI300X (simulated)", GPUTarget("hip", "gfx942", 64), (9, 4), 304, 65_536),
}


OWN_MODEL: ContextVar[TensorCore | None] = ContextVar("model", default=None)


def simulated_model() -> TensorCore:
    """That of this thread's innermost block, or else of the latest block in any thread."""
    return OWN_MODEL.get() or [HOPPER, *simulated_models][-1]


def simulated_gpu() -> _Gpu:
    return _GPUS[simulated_model().target]


_STREAM = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
# For functions of torch.cuda whose first argument, if any, is a device.
_ANSWERS: dict[str, Callable[[], Any]] = {
    "current_device": lambda: 0,
    "current_stream": lambda: _STREAM,
    "get_device_capability": lambda: simulated_gpu().capability,
    "get_device_name": lambda: simulated_gpu().name,
    "get_device_properties": lambda: simulated_gpu().properties,
    "is_current_stream_capturing": lambda: False,
    "set_device": lambda: None,
    "synchronize": lambda: None,
}
_DRIVER = SimpleNamespace(
    get_current_target=lambda: simulated_gpu().target,
    get_current_device=lambda: 0,
    get_current_stream=lambda device=None: 0,
    get_active_torch_device=lambda: torch.device("cpu"),
    utils=SimpleNamespace(
        get_device_properties=lambda device: {
            "multiprocessor_count": simulated_gpu().processors,
            "max_shared_mem": simulated_gpu().shared_memory,
            "max_num_regs": 65_536,
            "warpSize": simulated_gpu().target.warp_size,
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


def _answered(
    original: Callable[..., Any], answer: Callable[[], Any], has_gpu: bool
) -> Callable[..., Any]:
    def ask(*args: Any, **kwargs: Any) -> Any:
        if _asked_by_a_wrapper() and (not has_gpu or _is_cpu(*args, *kwargs.values())):
            return answer()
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
