"""Scales for whole tensors, and the cast of the results. The host never waits for an amax."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...reference.numerics.formats import Format
from ...reference.ops.attention.cudnn import SUFFIXES
from .call import Scaled
from .plan import Plan
from .scheme import TORCH_DTYPES


class Scales(NamedTuple):
    """cuDNN applies each as it is given, even if one is not the other's reciprocal."""

    scale: Tensor
    descale: Tensor


def given_scales(params: Mapping[str, Tensor], name: str) -> Scales | None:
    scale, descale = (params.get(f"{kind}_{SUFFIXES[name]}") for kind in ("scale", "descale"))
    if scale is not None:
        return Scales(scale, 1 / scale if descale is None else descale)
    return None if descale is None else Scales(1 / descale, descale)


def amax_of(x: Tensor) -> Tensor:
    if not x.numel():
        return x.new_zeros((), dtype=torch.float32)
    return torch.linalg.vector_norm(x.detach(), torch.inf).float()


def scales_for(amax: Tensor, format: Format, rule: str, amax_floor: float) -> Scales:
    amax = amax.clamp_min(amax_floor)
    descale = (amax / torch.full_like(amax, format.max)).clamp_min(2.0**-126)
    descale = descale.where(amax != 0, 1).where(amax.isfinite(), torch.nan)
    if rule != "amax":
        bits = (descale.view(torch.int32) + 0x7FFFFF) & 0x7F800000
        descale = bits.view(torch.float32).where(amax.isfinite(), torch.nan)
    return Scales(1 / descale, descale)


def finish(
    plan: Plan,
    params: Mapping[str, Tensor],
    name: str,
    x: Tensor,
    result: Scaled,
    amax: Tensor | None,
) -> Scaled:
    """Fill `result` and `amax` from `x`, as a kernel wrote it. Returns what the recipe makes of
    `x`, before it is restored to the result's dtype."""
    cast, rounded = plan.recipe.cast_of(name), Scaled(x)
    if scales := given_scales(params, "p" if name in ("out", "dv") else "ds"):
        x *= scales.scale * scales.descale  # the kernel divided by the scale
    found = amax_of(x) if cast or amax is not None else x
    if amax is not None:
        amax.copy_(found)
    if cast:
        scales, format = given_scales(params, name), cast.element
        if scales is None and cast.descale:
            scales = Scales(x.new_full((), 1 / cast.descale), x.new_full((), cast.descale))
        scale, descale = scales or scales_for(found, format, cast.rule, cast.amax_floor)
        codes = x.mul_(scale).clamp_(-format.max, format.max).to(TORCH_DTYPES[format])
        x, rounded = (
            codes if plan.call.return_codes else codes.float() * descale,
            Scaled(codes, descale),
        )
        if result.descale is not None:
            result.descale.copy_(descale)
    if x is not result.data:
        result.data.copy_(x)
    return rounded
