"""Launch the Hopper kernel. It often runs for less time than Triton takes to launch it, so what
does not change from call to call is kept."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .hopper import hopper_kernel
from .hopper_ring import HALF
from .plan import Plan

_STAGED_BYTES, _STAGED_COLUMNS = 256, 128  # of each row of the output, at a time
_OPTIONS = {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": False}


class _Memory(NamedTuple):
    """All that a descriptor needs of a tensor. Keeping this keeps no memory alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def launch_hopper(
    tiles: int,
    processors: int,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    arguments: tuple[Any, ...],
    plan: Plan,
) -> None:
    """`arguments` are the kernel's, from the descales to the sizes."""
    columns, size = out.shape[-1], out.element_size()
    staged = min(_STAGED_BYTES // size, _STAGED_COLUMNS, plan.tiles.width)
    out_tiles = None
    if columns * size % 16 == 0:
        shape = (out.numel() // columns, columns)
        out_tiles = _descriptor(out.data_ptr(), out.dtype, shape, columns, HALF.value, staged)
    left, right = (
        _descriptor(x.data_ptr(), x.dtype, x.shape, x.stride(0), rows, plan.depth)
        for x, rows in ((a, HALF.value), (b, plan.tiles.columns))
    )
    programs = min(tiles, processors)
    if plan.form == "dense":  # as few as take no more rounds: they compete for the L2 cache
        programs = -(-tiles // -(-tiles // programs))
    grid = (programs, 1, 1)
    flat = (*arguments[0], *arguments[1], *arguments[2:])
    traits = [(x.dtype, x.data_ptr() % 16) if isinstance(x, torch.Tensor) else x for x in flat]
    kept = _kernel_for(plan, out.device, a.dtype, b.dtype, out.dtype, *traits)
    arguments = (left, right, out, out_tiles, *arguments, plan, staged)
    if kept:
        kept[0][grid](*arguments)
    elif compiled := hopper_kernel[grid](*arguments, **_OPTIONS):
        kept.append(compiled)


@lru_cache(1024)
def _kernel_for(*traits: Any) -> list[Any]:
    """A place for the compiled kernel. `traits` must cover all that Triton specialises on."""
    return []


@lru_cache(4096)
def _descriptor(
    address: int, dtype: torch.dtype, shape: tuple[int, ...], stride: int, rows: int, columns: int
) -> TensorDescriptor:
    layout = NVMMASharedLayout(min(columns * dtype.itemsize, 128), 8 * dtype.itemsize, rank=2)
    return TensorDescriptor(_Memory(address, dtype), shape, (stride, 1), [rows, columns], layout)
