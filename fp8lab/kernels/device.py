"""What a kernel can take, and where it can run."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import triton

_FIRST_WITH_FP8 = (8, 9)
_SIMULATED_PROCESSORS = 3
properties = cache(torch.cuda.get_device_properties)
_captured: list[torch.Tensor] = []  # a CUDA graph reads these again at each replay


def check_float_tensor(x: object, name: str, device: torch.device | None = None) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(x).__name__}")
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {x.dtype}")
    check_device(x, name, device or x.device)


def check_device(x: torch.Tensor, name: str, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"{name} must be on the first operand's device {device}, got {x.device}")


def uploaded(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """A small table from the host, copied to the device without waiting for it."""
    table = torch.tensor(values, dtype=dtype)
    if device.type != "cuda":
        return table.to(device)
    table = table.pin_memory()
    if torch.cuda.is_current_stream_capturing():
        _captured.append(table)
    return table.to(device, non_blocking=True)


def is_simulated() -> bool:
    """Whether this runs inside `simulate()`."""
    return getattr(triton.JITFunction, "fp8lab_needs_no_gpu", False)


def processor_count(device: torch.device) -> int:
    return _SIMULATED_PROCESSORS if is_simulated() else properties(device).multi_processor_count


def has_fnuz(device: torch.device) -> bool:
    """Whether the device's FP8 formats are the fnuz ones, as on AMD's MI300, and not OCP's."""
    if device.type != "cuda" or not torch.version.hip:
        return False
    return bool(torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx94"))


def may_wait(device: torch.device) -> bool:
    """Whether the host can read a tensor: not while a graph is being traced or captured."""
    if torch.compiler.is_compiling():
        return False
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def launching_on(device: torch.device, operation: str) -> AbstractContextManager[object]:
    """The context in which to launch `operation`'s kernels on tensors of `device`."""
    if is_simulated():
        return nullcontext()
    if obstacle := _obstacle(device):
        raise RuntimeError(
            f"{operation} is a GPU kernel, and {obstacle}. Move them to a Hopper GPU, or run it on "
            "the CPU, backward pass included, inside `with fp8lab.simulate():`"
        )
    return torch.cuda.device(device)


def _obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"its tensors are on {device}"
    gpu = properties(device)
    return (
        f"{gpu.name} has no FP8 tensor cores" if (gpu.major, gpu.minor) < _FIRST_WITH_FP8 else None
    )
