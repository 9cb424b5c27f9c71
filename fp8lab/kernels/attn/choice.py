"""Which calls the Hopper kernels take. The portable ones take all the rest."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
import triton

from ...reference.ops.attention.recipes import FP8LAB, FP8LAB_128
from .plan import Plan

# Gluon's interface changes with each release, and the kernels lean on what its ptxas does.
GLUON_RELEASES = ("3.6.",)


def suits_hopper(plan: Plan) -> bool:
    """fp8lab's own recipes on e4m3, with any mask or packing, but no other feature."""
    call, options = plan.call, plan.call.options
    return (
        not plan.dry
        and call.recipe in (FP8LAB.text, FP8LAB_128.text)
        and plan.widths in ((64, 64), (128, 128))
        and plan.wide is None
        and all(x.dtype == torch.float8_e4m3fn for x in call.tensors.values() if x.itemsize == 1)
        and not (options.softcap or options.dropout_p or "amax" in call.flags)
        and not call.tensors.keys() & {"alibi_slopes", "delta", "out.descale"}
        and hopper_processors(next(iter(call.tensors.values())).device) > 0
    )


def in_place_backward(plan: Plan) -> dict[str, torch.Tensor]:
    """All four inputs `in_place`, or none. Not if packed: a NaN next door would reach the sums."""
    found = {} if plan.call.shape.packed else in_place(plan, ("q", "k", "v", "dout"))
    return found if len(found) == 8 else {}


def in_place(plan: Plan, uses: Sequence[str] = ("q", "k")) -> dict[str, torch.Tensor]:
    """The inputs that the Hopper kernels can read as they lie, as (batch, head, token, dim), and
    their descales. They are codes, of the full width, with strides that TMA can follow."""
    found: dict[str, torch.Tensor] = {}
    for use in uses:
        x = plan.call.tensors.get(use)
        if x is None or x.itemsize > 1 or x.shape[-1] != plan.widths[0] or x.stride(-1) != 1:
            continue
        x = (x[None] if plan.call.shape.packed else plan.view(x)).transpose(1, 2)
        if x.data_ptr() % 16 == 0 and all(n > 0 and n % 16 == 0 for n in x.stride()[:3]):
            found |= {use: x, f"{use}.descale": plan.call.tensors[f"{use}.descale"].contiguous()}
    return found


def hopper_processors(device: torch.device) -> int:
    """0 where the Hopper kernels cannot run."""
    simulated = getattr(triton.JITFunction, "fp8lab_needs_no_gpu", False)
    return 0 if simulated else _of_gpu(device)


@cache
def _of_gpu(device: torch.device) -> int:
    gpu = torch.cuda.get_device_properties(device)
    hopper = gpu.major == 9 and not torch.version.hip  # AMD's gfx9 has that number too
    return gpu.multi_processor_count * (hopper and triton.__version__.startswith(GLUON_RELEASES))
