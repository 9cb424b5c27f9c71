"""What a forward pass keeps for its backward, carved from one allocation."""

import math
from typing import Any

import torch
from torch import Tensor

from .call import Scaled
from .plan import Plan
from .scheme import TORCH_DTYPES

USES = ("q", "k", "v", "q_for_dk", "k_for_dq")
_ALIGNMENT = 256


def _parts(plan: Plan, with_out: bool) -> dict[str, Any]:
    """Each array's shape and dtype, by name."""
    parts: dict[str, Any] = {"row_stats": ((plan.shape.heads, 2, plan.padded("q")), torch.float32)}
    for use in USES:
        parts[use] = plan.copy(use).shape, plan.copy(use).dtype
        parts[f"{use}.descale"] = (plan.shape.sequences, plan.heads(use)), torch.float32
    if with_out:
        cast = plan.recipe.cast_of("out")
        dtype = TORCH_DTYPES[cast.element] if cast else torch.float32
        parts |= {"out": (plan.shape.of("out"), dtype), "out.descale": ((1,), torch.float32)}
    return parts


def _room_for(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return (math.prod(shape) * dtype.itemsize + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def new_saved(plan: Plan, like: Tensor) -> Tensor:
    size = sum(_room_for(*part) for part in _parts(plan, plan.saves_out).values())
    return like.new_empty(size, dtype=torch.uint8)


class Saved:
    """Views of that allocation. With no allocation, they are None or empty."""

    def __init__(self, plan: Plan, memory: Tensor | None, with_out: bool) -> None:
        arrays, start = {}, 0
        for name, (shape, dtype) in _parts(plan, with_out).items() if memory is not None else ():
            assert memory is not None
            size = math.prod(shape) * dtype.itemsize
            arrays[name] = memory[start : start + size].view(dtype).view(*shape)
            start += _room_for(shape, dtype)
        self.row_stats = arrays.get("row_stats")
        self.copies = {use: Scaled(arrays[use], arrays[f"{use}.descale"]) for use in USES if arrays}
        self.out = Scaled(arrays["out"], arrays["out.descale"]) if "out" in arrays else None
