"""`kernels.quantize`: validate, allocate, launch."""

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import torch

from ...reference.numerics.arrays import check_choice
from ...reference.numerics.blocks import Block, Blocks, as_block
from ...reference.numerics.formats import E4M3, E5M2, Format, as_format
from ...reference.numerics.quantized import Quantized
from ...reference.numerics.scaling import RULES, check_amax_bounds, scale_format_of
from ..device import check_float_tensor, launching_on
from ..launching import launch, planned
from ..quantized import OCP_DTYPES
from ..registry import custom_op, without_gradient
from ..scales import rule_for
from .one_pass import one_pass_kernel, tiling
from .two_pass import two_pass

_FIELDS = tuple(field.name for field in fields(Quantized))
_RULES = tuple(rule for rule in RULES if rule != "nvfp4")


def quantize(
    x: torch.Tensor,
    format: Format | str,
    *,
    block: Sequence[int] | int | None = None,
    rule: str = "amax",
    amax_floor: float = 0.0,
    amax_cap: float = math.inf,
    transposed: bool = False,
) -> Quantized | tuple[Quantized, Quantized]:
    """`reference.quantize` on the GPU, code for code, to e4m3 or e5m2. The host never waits.

    The codes have torch's FP8 dtype; the descales are float32, or uint8 under an MX rule. With
    `transposed`, the result is a pair, whose second holds the same codes and descales with the
    last two axes swapped, and its codes contiguous that way.
    """
    return _quantize(x, format, block, rule, amax_floor, amax_cap, transposed)


@planned
def _quantize(
    x: torch.Tensor, format: Any, block: Any, rule: str, amax_floor: float, amax_cap: float,
    transposed: bool,
) -> Any:  # fmt: skip
    check_float_tensor(x, "x")
    format = as_format(format)
    if format != E4M3 and format != E5M2:
        raise ValueError(f"format must be e4m3 or e5m2 in this kernel, got {format.name}")
    check_choice(rule, _RULES, "rule")
    check_amax_bounds(amax_floor, amax_cap)
    if transposed and x.ndim < 2:
        raise ValueError(f"x must have two or more axes to be transposed, got {tuple(x.shape)}")
    block = as_block(block, x.ndim)
    options = (format.name, block, rule, float(amax_floor), float(amax_cap), bool(transposed))
    codes, descales, swapped = without_gradient("quantize", _cast, x, *options)

    result = _quantized(codes, descales, format, block, rule)
    if not transposed:
        return result
    if block is None:
        return result, _quantized(swapped, descales, format, None, rule)
    *others, high, wide = (1,) * (x.ndim - len(block)) + block
    return result, _quantized(swapped, descales.mT, format, (*others, wide, high), rule)


def _quantized(
    codes: torch.Tensor, descale: torch.Tensor, format: Format, block: Block, rule: str
) -> Quantized:
    """Made without `Quantized`'s checks, which torch 2.11's compiler cannot trace."""
    result = object.__new__(Quantized)
    values = (codes, descale, format, block, None, scale_format_of(rule), None, None)
    for name, value in zip(_FIELDS, values, strict=True):
        object.__setattr__(result, name, value)
    return result


def _results(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes, the descales, and the transposed codes, which are empty if not wanted."""
    x, format, block, rule, _, _, transposed = arguments
    shape = Blocks(tuple(x.shape), None if block is None else tuple(block)).scale_shape
    codes = x.new_empty(x.shape, dtype=OCP_DTYPES[format])
    descales = x.new_empty(shape, dtype=torch.uint8 if scale_format_of(rule) else torch.float32)
    return codes, descales, codes.new_empty(codes.mT.shape if transposed else 0)


@custom_op("quantize", _results)
def _cast(
    x: torch.Tensor,
    format: str,
    block: Sequence[int] | None,
    rule: str,
    amax_floor: float,
    amax_cap: float,
    transposed: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    codes, descales, swapped = _results(x, format, block, rule, amax_floor, amax_cap, transposed)
    with np.errstate(over="ignore"):
        bounds = np.abs(np.array([amax_floor, amax_cap], np.float32)).view(np.int32).tolist()
    copies = (codes, swapped if transposed else None)
    cast = (copies, descales, tuple(bounds), rule_for(as_format(format), rule))
    with launching_on(x.device, "fp8lab.kernels.quantize"):
        if not x.numel():
            return codes, descales.fill_(0 if scale_format_of(rule) else 1), swapped
        shape, sizes = _merged(Blocks(x.shape, None if block is None else tuple(block)), transposed)
        x = x.reshape(shape)
        if fits := tiling(shape, sizes, transposed):
            tiles, options = fits
            launch(one_pass_kernel, (tiles,), x, shape, x.stride(), *cast, **options)
        else:
            two_pass(x, sizes, *cast)
    return codes, descales, swapped


def _merged(blocks: Blocks, transposed: bool) -> tuple[tuple[int, ...], ...]:
    """The shape and the block, with axes merged so that most blocks become those of a matrix."""
    pairs = zip(blocks.shape, blocks.sizes, strict=True)
    axes = [(n, n if size == -1 else min(size, n)) for n, size in pairs]
    kept = 2 if transposed else 0  # the transposed axes must stay apart
    merged = [(1, 1)]
    for length, size in axes[: len(axes) - kept]:
        outer, outer_size = merged[-1]
        if 1 in (outer, length) or outer_size == size == 1 or (outer_size > 1 and size == length):
            merged[-1] = (outer * length, outer_size * size)
        else:
            merged.append((length, size))
    merged = [(1, 1)] * 2 + merged + axes[len(axes) - kept :]
    while len(merged) > 3 and merged[0] == (1, 1):
        del merged[0]
    return tuple(zip(*merged, strict=True))
