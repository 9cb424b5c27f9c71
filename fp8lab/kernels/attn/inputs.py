"""Users' tensors, `Quantized` and `fp8_params` as the `Tensors` of a call.

torch.compile traces this, so it uses no numpy.
"""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch

from ...reference.numerics.quantized import Quantized
from ...reference.ops.attention.cudnn import SUFFIXES, as_scale, check_params
from ...reference.ops.attention.operands import copies_of
from ...reference.ops.attention.options import check_score_terms
from ...reference.ops.attention.recipes import Recipe
from ...reference.ops.attention.shapes import KEY_SIDE, LAYOUT_AXES, AttentionShape
from ..device import check_float_tensor, may_wait
from ..offsets import read_offsets
from ..quantized import FP8_DTYPES, codes_of, descales_of, restored
from ..seeds import draw_seed
from .call import Scaled
from .scheme import FORMAT_OF

draw_dropout_seed = draw_seed  # its public name


def checked_inputs(given: Mapping[str, Any]) -> tuple[dict[str, Any], torch.device, Any]:
    """Each input by use, their device, and the dtype of those of q, k and v that are not FP8.

    Under autocast, floats take its dtype, as they do in torch's attention.
    """
    copies: dict[str, Any] = {}
    device, dtype, owner = None, None, "q"
    for name, argument in given.items():
        for use, x in copies_of(argument, name).items():
            tensor = codes_of(x, name) if isinstance(x, Quantized) else x
            if not (isinstance(tensor, torch.Tensor) and tensor.dtype in FP8_DTYPES):
                check_float_tensor(x, name)
                if name in ("q", "k", "v"):
                    kind = x.device.type
                    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
                        x = x.to(torch.get_autocast_dtype(kind))
                    if dtype is None:
                        dtype, owner = x.dtype, name
                    if x.dtype != dtype:
                        raise TypeError(f"{name} must have {owner}'s dtype {dtype}, got {x.dtype}")
            elif tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{name} is FP8 and must not require a gradient: use attention_backward"
                )
            device = tensor.device if device is None else device
            if tensor.device != device:
                raise ValueError(f"{name} must be on q's device {device}, got {tensor.device}")
            copies[use] = x
    assert device is not None
    return copies, device, dtype


def check_out_dtype(dtype: Any) -> None:
    if dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"out_dtype must be bfloat16, float16 or float32, got {dtype!r}")


def checked_on(device: torch.device, x: torch.Tensor | None, name: str) -> torch.Tensor | None:
    """Check an optional float tensor that must be on q's device."""
    if x is not None:
        check_float_tensor(x, name)
        if x.device != device:
            raise ValueError(f"{name} must be on q's device {device}, got {x.device}")
    return x


def checked_terms(
    shape: AttentionShape,
    device: torch.device,
    mask: Any = None,
    bias: Any = None,
    sinks: Any = None,
) -> tuple[Any, Any, Any]:
    """`mask`, `bias` and `sinks`, each of which may be None."""
    if mask is not None and not isinstance(mask, torch.Tensor):
        raise TypeError(f"mask must be a torch tensor, got {type(mask).__name__}")
    check_score_terms(shape, mask, bias, sinks)
    if mask is not None and mask.device != device:
        raise ValueError(f"mask must be on q's device {device}, got {mask.device}")
    bias, sinks = checked_on(device, bias, "bias"), checked_on(device, sinks, "sinks")
    return mask, bias, None if sinks is None else sinks.contiguous()


def scaled_inputs(
    copies: Mapping[str, Any], shape: AttentionShape, params: Mapping[str, Any], *cu_seqlens: Any
) -> tuple[dict[str, Scaled], tuple[tuple[str, str], ...]]:
    """`Tensors.inputs` and `Call.formats`. `cu_seqlens` are those of the queries and the keys."""
    inputs, formats = {}, []
    for use, x in copies.items():
        name, format = use.partition("_for_")[0], "float"
        descale = params.get(f"descale_{SUFFIXES[name]}")
        if isinstance(x, Quantized) and descale is not None:
            descale, x = _agreed(x, name, descale), codes_of(x, name)
        elif isinstance(x, Quantized):
            exact = x.scale_format is not None and x.scale_format.mantissa_bits == 0
            format = "e8m0" if exact else "blocks"
            descale = _descales_by_head(x, name, shape, cu_seqlens[name in KEY_SIDE])
            x = restored(x, name) if descale is None else codes_of(x, name)
        elif x.dtype in FP8_DTYPES and descale is None:
            descale = x.new_ones((), dtype=torch.float32)
        elif name == "out" and x.dtype not in FP8_DTYPES:
            descale = None  # the forward has cast and restored it already
        inputs[use] = Scaled(x, descale)
        formats.append((use, FORMAT_OF[x.dtype].name if x.dtype in FP8_DTYPES else format))
    return inputs, tuple(formats)


def _agreed(x: Quantized, name: str, descale: torch.Tensor) -> torch.Tensor:
    """The descale from `fp8_params`. If that of `x` is another, and not the 1 of bare codes, this
    is an error, or NaN where the host must not wait to find out."""
    own = descales_of(x, name)
    agree = (own == 1).all() | torch.isclose(own, descale, rtol=1e-5, atol=0).all()
    if may_wait(descale.device) and not agree:
        raise ValueError(
            f"{name} must have the descale that fp8_params gives it, {float(descale):g}, got {own}"
        )
    return descale.where(agree, torch.nan)


def _descales_by_head(
    x: Quantized, name: str, shape: AttentionShape, cu_seqlens: Any
) -> torch.Tensor | None:
    """One descale, or one for each sequence and head. None if `x` has smaller blocks than that."""
    codes, axes = codes_of(x, name), LAYOUT_AXES[shape.layout]
    if x.block is None and x.cu_seqlens is None:
        return descales_of(x, name)
    sizes = dict(zip(axes, x.blocks.sizes, strict=True))
    lengths = dict(zip(axes, codes.shape, strict=True))
    rows = "token" if shape.packed else "seq"
    by_head = all(sizes[axis] == -1 or sizes[axis] >= lengths[axis] for axis in (rows, "dim"))
    if x.cu_seqlens is not None:  # its sequences are the call's only if the host can see so
        side = "cu_seqlens_k" if name in KEY_SIDE else "cu_seqlens_q"
        by_head = by_head and sizes[rows] == -1 and shape.packed and may_wait(codes.device)
        by_head = by_head and x.cu_seqlens == read_offsets(cu_seqlens, len(codes), side)
    if name == "out" or not by_head:
        return None
    descale = descales_of(x, name)
    descale = descale.reshape(descale.shape[0], -1)
    for at, (axis, count) in enumerate((("batch", shape.sequences), ("head", lengths["head"]))):
        size = 1 if x.cu_seqlens is not None and at == 0 else sizes.get(axis, -1)
        descale = descale.repeat_interleave(count if size == -1 else size, at).narrow(at, 0, count)
    return descale.contiguous()


def params_on(device: torch.device, fp8_params: Any, recipe: Recipe) -> dict[str, torch.Tensor]:
    """Each of `fp8_params` as a float32 scalar on the device."""
    if fp8_params is None:
        return {}
    check_params(fp8_params, recipe)
    params = {}
    for name, value in fp8_params.items():
        if isinstance(value, torch.Tensor) and value.device == device:
            params[name] = value.float().reshape(())
            if device.type == "cpu" and may_wait(device) and not name.startswith("amax"):
                as_scale(value, name)
            continue
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, Real):
            raise TypeError(f"fp8_params[{name!r}] must be a number or a tensor, got {value!r}")
        if not name.startswith("amax"):  # a placeholder that is no tensor can have no gradient
            if not 0 < float(number) < torch.inf:
                raise ValueError(f"fp8_params[{name!r}] must be positive and finite, got {number}")
            params[name] = torch.full((), float(number), dtype=torch.float32, device=device)
    return params
