"""NVFP4's two levels of scales: e4m3 for each block, under a float32 for the whole tensor.

The kernels take `whole`, a pair of pointers: the bits of the largest amax of any finite block,
which a first launch gathers, and the tensor's descale, which the second stores.
"""

import torch
import triton
import triton.language as tl

from ...reference.numerics.formats import E4M3
from ..scales import bounded

_E4M3_MAX = tl.constexpr(E4M3.max)
_E4M3_LEAST_NORMAL = tl.constexpr(2.0**E4M3.min_exponent)


def new_whole(descale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """None for the empty `descale` of a rule that has just one level."""
    return None if descale.ndim else (torch.zeros_like(descale, dtype=torch.int32), descale)


@triton.jit
def gather_largest(whole: tl.tuple, amax_bits: tl.tensor, bounds: tl.tuple) -> None:
    clamped, finite = bounded(amax_bits, bounds)
    tl.atomic_max(whole[0], tl.max(tl.where(finite, clamped, 0)), sem="relaxed")


@triton.jit
def two_level_scales(
    amax_bits: tl.tensor, whole: tl.tuple, bounds: tl.tuple, RULE: tl.constexpr
) -> tl.tuple:
    """As `scales_of`, with the arithmetic of `reference.quantize`. The descale is a float32 that
    e4m3 holds exactly."""
    clamped, finite = bounded(amax_bits, bounds)
    amax = clamped.to(tl.float32, bitcast=True)
    largest = tl.load(whole[0]).to(tl.float32, bitcast=True)
    span = tl.full((), _E4M3_MAX * RULE.top, tl.float32)
    of_tensor = tl.maximum(tl.where(largest == 0, 1.0, tl.div_rn(largest, span)), 2.0**-120)
    if tl.program_id(0) == 0:
        tl.store(whole[1], of_tensor)
    if RULE.floored:
        top = tl.full(amax.shape, RULE.top, tl.float32)
        wanted = tl.maximum(tl.div_rn(tl.div_rn(amax, top), of_tensor), _E4M3_LEAST_NORMAL)
    else:
        scale = tl.where(largest > 2.0**-108, tl.div_rn(span, largest), tl.div_rn(1.0, of_tensor))
        wanted = amax * (scale * (1 / RULE.top))
    descale = wanted.to(tl.float8e4nv).to(tl.float32)
    scales = tl.div_rn(1.0, tl.maximum(descale * of_tensor, 2.0**-126))
    return tl.where(finite, scales, 0.0), tl.where(finite, descale, float("nan"))
