"""Where a kernel can run."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
import triton

_FIRST_WITH_FP8 = (8, 9)


def launching_on(device: torch.device, operation: str) -> AbstractContextManager[object]:
    """The context in which to launch `operation`'s kernels on tensors of `device`."""
    if getattr(triton.JITFunction, "fp8lab_launcher", None):  # set inside simulate()
        return nullcontext()
    if device.type != "cuda":
        problem = f"its tensors are on {device}"
    elif torch.cuda.get_device_capability(device) < _FIRST_WITH_FP8:
        problem = f"{torch.cuda.get_device_name(device)} has no FP8 tensor cores"
    else:
        return torch.cuda.device(device)
    raise RuntimeError(
        f"{operation} is a GPU kernel, and {problem}. Move them to a Hopper GPU, or run it on the "
        "CPU, backward pass included, inside `with fp8lab.simulate():`"
    )
