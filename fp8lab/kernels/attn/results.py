"""Scales for whole tensors, and the results' way out of the kernels. No amax visits the host."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...reference.ops.attention.cudnn import SUFFIXES
from ..launching import launch
from ..scales import INF_BITS, magnitude_bits, scales_of
from .call import Scaled
from .jobs import Job, job_pointers
from .padding import Strided
from .plan import Plan
from .scheme import TileCast

_BLOCK = tl.constexpr(8192)


class Scale(NamedTuple):
    """Pointers to where a whole tensor's scale comes from. The amax counts only if neither of the
    others is there. cuDNN applies those two as they are, even if they are not reciprocals."""

    scale: tl.tensor = None
    descale: tl.tensor = None
    amax: tl.tensor = None


def given_scale(params: Mapping[str, torch.Tensor], name: str) -> Scale:
    """What `fp8_params` gives a tensor."""
    return Scale(*(params.get(f"{kind}_{SUFFIXES[name]}") for kind in ("scale", "descale")))


@triton.jit
def scale_and_descale(source: Scale, CAST: tl.constexpr, gain: tl.tensor = 1.0) -> tl.tuple:
    """An empty `source` gives the scale of CAST, a `TileCast`. An amax is taken times `gain`."""
    if source.scale is None and source.descale is None and source.amax is None:
        scale = CAST.scale
        descale = tl.div_rn(1.0, scale)
    elif source.scale is not None:
        scale = tl.load(source.scale)
        descale = tl.div_rn(1.0, scale) if source.descale is None else tl.load(source.descale)
    else:
        if source.descale is not None:
            descale = tl.load(source.descale)
        else:
            RULE: tl.constexpr = CAST.rule
            bounds = CAST.floor_bits, INF_BITS
            _, descale = scales_of(_amax_bits(source.amax, gain), bounds, RULE)
        scale = tl.div_rn(1.0, descale)
    return scale, descale


@triton.jit
def _amax_bits(amax: tl.tensor, gain: tl.tensor) -> tl.tensor:
    return magnitude_bits(tl.load(amax).to(tl.float32, bitcast=True) * gain)


@triton.jit
def store_result(
    x: tl.tensor, result: Strided, job: Job, lanes: tl.tensor, channels: tl.tensor
) -> None:
    pointers, inside = job_pointers(result, job, lanes, channels)
    rounded = x.to(pointers.dtype.element_ty)
    tl.store(pointers, rounded, inside)
    if result.amax is not None:
        bits = tl.where(inside, magnitude_bits(rounded), 0)
        tl.atomic_max(result.amax, tl.max(tl.max(bits, 1), 0), sem="relaxed")
    if result.copy is not None:
        copy = Strided(result.copy, result.strides, result.dim, None, None)
        tl.store(job_pointers(copy, job, lanes, channels)[0], x, inside)


@triton.jit
def _cast_result_kernel(
    x: Strided,
    size: tl.tensor,
    own: Scale,
    summed: Scale,
    codes: tl.tuple,
    restored: tl.tensor,
    amax: tl.tensor,
    CAST: tl.constexpr,
) -> None:
    """`own` is the result's scale, and `summed` that of the P or dS which it was summed from."""
    offsets = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    inside, is_first, gain = offsets < size, tl.program_id(0) == 0, 1.0
    # The kernel divided by the scale, where cuDNN multiplies by the descale.
    if summed.scale is not None or summed.descale is not None:
        scale, descale = scale_and_descale(summed, CAST)
        gain = scale * descale
    scale, descale = scale_and_descale(own, CAST, gain)
    if restored is not None:
        rounded = (tl.load(x.base + offsets, inside) * gain * scale).to(CAST.dtype)
        tl.store(restored + offsets, rounded.to(tl.float32) * descale, inside)
    if codes is not None:  # with a load and a cast of its own: see the hazard in cast.py
        again = tl.load(x.base + offsets, inside, eviction_policy="evict_first")
        tl.store(codes.data + offsets, again * gain * scale, inside)
        tl.store(codes.descale, descale, is_first)
    if amax is not None:
        tl.store(amax, _amax_bits(x.amax, gain).to(tl.float32, bitcast=True), is_first)


def target_for(plan: Plan, name: str, result: torch.Tensor, amax: torch.Tensor | None) -> Strided:
    """Where a kernel writes a result and its amax: apart, if the recipe has yet to cast it."""
    if plan.recipe.cast_of(name):
        result = torch.empty_like(result, dtype=torch.float32)
        amax = result.new_zeros(())
    return plan.strided(result)._replace(amax=as_bits(amax))


def cast_result(
    plan: Plan,
    params: Mapping[str, torch.Tensor],
    name: str,
    target: Strided,
    result: Scaled,
    amax: torch.Tensor | None,
    saved: Scaled | None = None,
) -> None:
    """Fill `result` and `amax` from `target_for`'s, if the recipe casts this result. A result that
    is restored to a wider dtype may have its codes `saved` too."""
    if cast := plan.recipe.cast_of(name):
        own = given_scale(params, name)._replace(amax=None if cast.descale else target.amax)
        summed = given_scale(params, "p" if name in ("out", "dv") else "ds")
        codes, restored = (result, None) if plan.call.return_codes else (saved, result.data)
        size = result.data.numel()
        launch(
            _cast_result_kernel, (max(triton.cdiv(size, _BLOCK.value), 1),), target, size, own,
            summed, codes, restored, amax, TileCast.of_result(cast), num_warps=8,
            enable_fp_fusion=False,
        )  # fmt: skip


def as_bits(amax: torch.Tensor | None) -> torch.Tensor | None:
    return None if amax is None else amax.view(torch.int32)
