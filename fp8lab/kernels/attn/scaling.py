"""Scales for whole tensors, as `fp8_params` gives them or from an amax. The host never waits."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...reference.numerics.formats import Format
from ...reference.numerics.rounding import InputCast
from ...reference.ops.attention.cudnn import SUFFIXES
from .plan import Plan
from .scheme import TORCH_DTYPES


class Scales(NamedTuple):
    """cuDNN applies each as it is given, even if one is not the other's reciprocal."""

    scale: torch.Tensor
    descale: torch.Tensor


def given_scales(plan: Plan, tensor: str) -> Scales | None:
    scale, descale = (
        plan.call.tensors.get(f"{kind}_{SUFFIXES[tensor]}") for kind in ("scale", "descale")
    )
    if scale is not None:
        return Scales(scale, 1 / scale if descale is None else descale)
    return None if descale is None else Scales(1 / descale, descale)


def amax_of(x: torch.Tensor) -> torch.Tensor:
    if not x.numel():
        return x.new_zeros((), dtype=torch.float32)
    return torch.linalg.vector_norm(x.detach(), torch.inf).float()


def scales_for(amax: torch.Tensor, format: Format, rule: str, amax_floor: float) -> Scales:
    amax = amax.clamp_min(amax_floor)
    descale = (amax / torch.full_like(amax, format.max)).clamp_min(2.0**-126)
    descale = descale.where(amax != 0, 1).where(amax.isfinite(), torch.nan)
    if rule != "amax":
        bits = (descale.view(torch.int32) + 0x7FFFFF) & 0x7F800000
        descale = bits.view(torch.float32).where(amax.isfinite(), torch.nan)
    return Scales(1 / descale, descale)


def cast_result(
    plan: Plan, name: str, x: torch.Tensor, cast: InputCast, amax: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the descale of a float32 result, which is overwritten."""
    scales, format = given_scales(plan, name), cast.element
    if scales is None and cast.descale:
        scales = Scales(amax.new_full((), 1 / cast.descale), amax.new_full((), cast.descale))
    scale, descale = scales or scales_for(amax, format, cast.rule, cast.amax_floor)
    return x.mul_(scale).clamp_(-format.max, format.max).to(TORCH_DTYPES[format]), descale.clone()
