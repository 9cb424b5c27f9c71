"""Bring `cu_seqlens` to the device, checked."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..reference.numerics.arrays import as_offsets
from .device import uploaded

_checked: Any = WeakIdKeyDictionary()  # a GPU tensor -> its state when read, and its values


def device_offsets(
    cu_seqlens: Any, total: int, name: str, device: torch.device, check: bool
) -> torch.Tensor:
    """Offsets on the host are always checked. Reading those on a GPU waits for it, so that is
    done once for each tensor, only with `check`, and never while a CUDA graph is captured."""
    if not isinstance(cu_seqlens, torch.Tensor) or cu_seqlens.device.type == "cpu":
        return uploaded(as_offsets(cu_seqlens, total, name), device, torch.int32)
    if cu_seqlens.device != device:
        raise ValueError(f"{name} must be on the host or on {device}, got {cu_seqlens.device}")
    if cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64 on a GPU, got {cu_seqlens.dtype}")
    if check and not torch.cuda.is_current_stream_capturing():
        read_offsets(cu_seqlens, total, name)
    # A copy, so that the backward pass sees what the forward saw.
    return cu_seqlens.to(torch.int32, copy=True, memory_format=torch.contiguous_format)


def read_offsets(cu_seqlens: Any, total: int, name: str) -> tuple[int, ...]:
    """Checked. Those on a GPU are read again only when they have changed."""
    if not isinstance(cu_seqlens, torch.Tensor) or cu_seqlens.device.type == "cpu":
        return as_offsets(cu_seqlens, total, name)
    state = (None if cu_seqlens.is_inference() else cu_seqlens._version, total)
    if _checked.get(cu_seqlens, (None,))[0] != state:
        _checked[cu_seqlens] = state, as_offsets(cu_seqlens, total, name)
    return _checked[cu_seqlens][1]
