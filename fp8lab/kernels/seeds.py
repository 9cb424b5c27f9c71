"""Seeds for a kernel's random numbers. They lie on the device, so a CUDA graph can draw anew."""

from numbers import Integral
from typing import Any

import torch


def draw_seed(device: torch.device | str) -> torch.Tensor:
    """A seed from torch's generator for `device`, drawn as the kernels draw one."""
    return torch.randint(2**62, (), dtype=torch.int64, device=device)


def as_seed(seed: Any, device: torch.device, name: str = "dropout_seed") -> torch.Tensor:
    if isinstance(seed, torch.Tensor) and seed.numel() == 1 and seed.dtype == torch.int64:
        return seed.reshape(()).to(device)
    if not isinstance(seed, Integral) or not -(2**63) <= int(seed) < 2**64:
        raise ValueError(
            f"{name} must be one integer of 64 bits, or an int64 tensor of one, got {seed!r}"
        )
    signed = int(seed) - 2**64 if int(seed) >= 2**63 else int(seed)
    return torch.full((), signed, dtype=torch.int64, device=device)
