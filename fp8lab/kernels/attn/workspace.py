"""Many arrays in one allocation."""

import math
from collections.abc import Mapping, Sequence

import torch

Parts = Mapping[str, tuple[Sequence[int], torch.dtype]]  # each array's shape and dtype, by name
_ALIGNMENT = 256


def _bytes_of(shape: Sequence[int], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def _aligned(size: int) -> int:
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def new_workspace(parts: Parts, like: torch.Tensor) -> torch.Tensor:
    size = sum(_aligned(_bytes_of(*part)) for part in parts.values())
    return like.new_empty(size, dtype=torch.uint8)


def carved(parts: Parts, workspace: torch.Tensor) -> dict[str, torch.Tensor]:
    arrays, start = {}, 0
    for name, (shape, dtype) in parts.items():
        size = _bytes_of(shape, dtype)
        arrays[name] = workspace[start : start + size].view(dtype).view(*shape)
        start += _aligned(size)
    return arrays
