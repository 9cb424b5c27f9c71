"""Casts with one descale for each sequence and head. Plain torch, so any device and any format."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...reference.numerics.arrays import check_choice
from ...reference.ops.attention.shapes import LAYOUT_AXES
from ..device import check_float_tensor
from ..offsets import device_offsets
from ..quantized import FP8_DTYPES


def cast_to_fp8(
    x: torch.Tensor,
    fp8_dtype: torch.dtype,
    layout: str,
    clamp_val: float = 1e-9,
    cu_seqlens: Any = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and float32 descales: (B, 1, H, 1) for "bshd", (B, H, 1, 1) for "bhsd" and (B, H)
    for "thd", which needs `cu_seqlens`. `clamp_val` is the least amax."""
    check_float_tensor(x, "x")
    if fp8_dtype not in FP8_DTYPES:
        raise TypeError(f"fp8_dtype must be one of {FP8_DTYPES}, got {fp8_dtype!r}")
    if not 0 < clamp_val < math.inf:
        raise ValueError(f"clamp_val must be positive and finite, got {clamp_val!r}")
    owners = _owners(x, layout, cu_seqlens)
    values = x.detach().float()
    sizes = torch.nn.functional.pad(values.abs(), (0, 1)).amax(-1, keepdim=True)
    if owners is None:
        seq = layout.index("s")
        amax = torch.cat([sizes, sizes.sum(seq, keepdim=True) * 0], seq).amax(seq, keepdim=True)
    else:
        amax = sizes.new_zeros(len(cu_seqlens) - 1, x.shape[1], 1)
        amax.scatter_reduce_(0, owners[:, None, None].expand_as(sizes), sizes, "amax")
    amax = amax.clamp_min(clamp_val)
    top = torch.full_like(amax, torch.finfo(fp8_dtype).max)  # so both are true divisions
    scale, descale = top / amax, amax / top
    if owners is None:
        return (values * scale).to(fp8_dtype), descale
    return (values * scale[owners]).to(fp8_dtype), descale[..., 0]


def cast_varlen_to_fp8(
    x: torch.Tensor, fp8_dtype: torch.dtype, cu_seqlens: Any, clamp_val: float = 1e-9
) -> tuple[torch.Tensor, torch.Tensor]:
    """`cast_to_fp8` for (token, head, dim)."""
    return cast_to_fp8(x, fp8_dtype, "thd", clamp_val, cu_seqlens)


def decast_fp8(
    x_fp8: torch.Tensor,
    descale_factor: torch.Tensor,
    original_dtype: torch.dtype,
    layout: str,
    cu_seqlens: Any = None,
) -> torch.Tensor:
    """The inverse of `cast_to_fp8`."""
    if getattr(x_fp8, "dtype", None) not in FP8_DTYPES:
        raise TypeError(f"x_fp8 must be an FP8 tensor, got {getattr(x_fp8, 'dtype', type(x_fp8))}")
    check_float_tensor(descale_factor, "descale_factor")
    owners = _owners(x_fp8, layout, cu_seqlens)
    wanted = tuple(n if axis in "bh" else 1 for axis, n in zip(layout, x_fp8.shape, strict=True))
    if owners is not None:
        wanted = (len(cu_seqlens) - 1, x_fp8.shape[1])
    if descale_factor.shape != wanted:
        raise ValueError(
            f"descale_factor must have shape {wanted}, got {tuple(descale_factor.shape)}"
        )
    descale = descale_factor if owners is None else descale_factor[owners][..., None]
    return (x_fp8.float() * descale).to(original_dtype)


def _owners(x: torch.Tensor, layout: str, cu_seqlens: Any) -> torch.Tensor | None:
    """The sequence of each packed token."""
    check_choice(layout, LAYOUT_AXES, "layout")
    if x.ndim != len(layout):
        raise ValueError(
            f"x must have shape ({', '.join(LAYOUT_AXES[layout])}), got {tuple(x.shape)}"
        )
    if (layout == "thd") != (cu_seqlens is not None):
        raise ValueError(f"cu_seqlens must be given for the layout 'thd' alone, got {layout!r}")
    if cu_seqlens is None:
        return None
    offsets = device_offsets(cu_seqlens, len(x), "cu_seqlens", x.device, check=True)
    tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)
    return torch.searchsorted(offsets[1:-1], tokens, right=True)
