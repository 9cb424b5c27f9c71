"""`kernels.quantize`: validate, allocate, launch."""

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch

from ...reference.numerics.arrays import check_choice
from ...reference.numerics.blocks import Block, Blocks, as_block
from ...reference.numerics.formats import E2M1, E4M3, E5M2, E8M0, Format, as_format
from ...reference.numerics.quantized import Quantized
from ...reference.numerics.scaling import RULES, check_amax_bounds, scale_format_of
from ..device import check_float_tensor, launching_on
from ..launching import launch, planned
from ..quantized import OCP_DTYPES
from ..registry import custom_op, without_gradient
from ..scales import bounds_bits, rule_for
from ..seeds import as_seed, draw_seed
from .nvfp4 import new_whole
from .one_pass import one_pass_kernel, tiling
from .two_pass import two_pass

_FIELDS = tuple(field.name for field in fields(Quantized))
_CODE_DTYPES = OCP_DTYPES | {"e2m1": torch.uint8}
_DESCALE_DTYPES = {E8M0.name: torch.uint8, E4M3.name: torch.float8_e4m3fn}


def quantize(
    x: torch.Tensor,
    format: Format | str,
    *,
    block: Sequence[int] | int | None = None,
    rule: str = "amax",
    amax_floor: float = 0.0,
    amax_cap: float = math.inf,
    transposed: bool = False,
    rounding: str = "nearest_even",
    seed: int | torch.Tensor | None = None,
) -> Quantized | tuple[Quantized, Quantized]:
    """`reference.quantize` on the GPU, code for code, to e4m3, e5m2 or e2m1. The host never waits.

    FP8 codes have torch's FP8 dtype, and e2m1 codes are packed in uint8. The descales are float32,
    or uint8 under an MX rule, or e4m3 under an NVFP4 rule. With `transposed`, the result is a pair,
    whose second holds the same codes and descales with the last two axes swapped, and its codes
    contiguous that way.

    `rounding="stochastic"` makes a draw of its own, and not the reference's. With no `seed`, one is
    drawn from torch's generator.
    """
    check_float_tensor(x, "x")
    check_choice(rounding, ("nearest_even", "stochastic"), "rounding")
    if rounding == "stochastic":
        seed = draw_seed(x.device) if seed is None else as_seed(seed, x.device, "seed")
    elif seed is not None:
        raise ValueError(f"seed needs rounding='stochastic', got rounding={rounding!r}")
    return _quantize(x, format, block, rule, amax_floor, amax_cap, transposed, seed)


@planned
def _quantize(
    x: torch.Tensor, format: Any, block: Any, rule: str, amax_floor: float, amax_cap: float,
    transposed: bool, seed: torch.Tensor | None,
) -> Any:  # fmt: skip
    format = kernel_format(format)
    check_choice(rule, RULES, "rule")
    check_amax_bounds(amax_floor, amax_cap)
    if transposed and x.ndim < 2:
        raise ValueError(f"x must have two or more axes to be transposed, got {tuple(x.shape)}")
    if format == E2M1 and (not x.ndim or x.shape[-1] % 2 or (transposed and x.shape[-2] % 2)):
        axes = "its last two axes" if transposed else "its last axis"
        raise ValueError(f"x must be even on {axes} to be packed as e2m1, got {tuple(x.shape)}")
    block = as_block(block, x.ndim)
    options = (format.name, block, rule, float(amax_floor), float(amax_cap), bool(transposed), seed)
    codes, descales, swapped, whole = without_gradient("quantize", _cast, x, *options)

    result = as_quantized(codes, descales, format, block, rule, whole)
    if not transposed:
        return result
    if block is None:
        return result, as_quantized(swapped, descales, format, None, rule, whole)
    *others, high, wide = (1,) * (x.ndim - len(block)) + block
    return result, as_quantized(swapped, descales.mT, format, (*others, wide, high), rule, whole)


def kernel_format(format: Format | str) -> Format:
    format = as_format(format)
    if format != E4M3 and format != E5M2 and format != E2M1:
        raise ValueError(f"format must be e4m3, e5m2 or e2m1 in this kernel, got {format.name}")
    return format


def as_quantized(
    codes: torch.Tensor, descale: torch.Tensor, format: Format, block: Block, rule: str,
    whole: torch.Tensor | None = None,
) -> Quantized:  # fmt: skip
    """Made without `Quantized`'s checks, which torch 2.11's compiler cannot trace."""
    result = object.__new__(Quantized)
    whole = whole if rule.startswith("nvfp4") else None
    values = (codes, descale, format, block, None, scale_format_of(rule), None, whole)
    for name, value in zip(_FIELDS, (*values, format.bits == 4), strict=True):
        object.__setattr__(result, name, value)
    return result


def new_codes(like: torch.Tensor, shape: Sequence[int], format: str) -> torch.Tensor:
    shape = (*shape[:-1], shape[-1] // 2) if format == E2M1.name else shape
    return like.new_empty(shape, dtype=_CODE_DTYPES[format])


def new_descales(
    like: torch.Tensor, blocks: Blocks, rule: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of the blocks, and that of the whole tensor, which is empty if the rule has none."""
    format = scale_format_of(rule)
    dtype = _DESCALE_DTYPES[format.name] if format else torch.float32
    descales = like.new_empty(blocks.scale_shape, dtype=dtype)
    return descales, like.new_empty(() if rule.startswith("nvfp4") else 0, dtype=torch.float32)


def fill_for_no_values(descales: torch.Tensor, whole: torch.Tensor) -> None:
    descales.fill_(1 if descales.dtype == torch.float32 else 0)
    whole.fill_(1)


def _results(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes, the descales, the transposed codes, which are empty if not wanted, and the
    tensor's descale."""
    x, format, block, rule, _, _, transposed, _ = arguments
    blocks = Blocks(tuple(x.shape), None if block is None else tuple(block))
    descales, whole = new_descales(x, blocks, rule)
    swapped = new_codes(x, x.mT.shape if transposed else (0,), format)
    return new_codes(x, x.shape, format), descales, swapped, whole


@custom_op("quantize", _results)
def _cast(
    x: torch.Tensor,
    format: str,
    block: Sequence[int] | None,
    rule: str,
    amax_floor: float,
    amax_cap: float,
    transposed: bool,
    seed: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    results = _results(x, format, block, rule, amax_floor, amax_cap, transposed, seed)
    codes, descales, swapped, whole = results
    copies = (codes, swapped if transposed else None)
    bounds, constants = bounds_bits(amax_floor, amax_cap), rule_for(as_format(format), rule)
    cast = (copies, descales, bounds, constants, seed, new_whole(whole))
    with launching_on(x.device, "fp8lab.kernels.quantize"):
        if not x.numel():
            fill_for_no_values(descales, whole)
            return results
        shape, sizes = _merged(Blocks(x.shape, None if block is None else tuple(block)), transposed)
        x = x.reshape(shape)
        if fits := tiling(shape, sizes, transposed, constants.fp4):
            tiles, options = fits
            for gather in (True, False) if constants.nvfp4 else (False,):
                launch(
                    one_pass_kernel, (tiles,), x, shape, x.stride(), *cast, **options, GATHER=gather
                )
        else:
            two_pass(x, sizes, *cast)
    return results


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
