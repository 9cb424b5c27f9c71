"""Cast a matrix along its rows and along its columns, with one read for both casts.

A training step multiplies each tensor twice, over different axes, and scales must run along the
axis that is summed. So the transposed copy has scales of its own. Where an amax spans tiles, as a
whole row's does, a first launch gathers those of both copies.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...reference.numerics.blocks import Blocks
from ...reference.numerics.formats import as_format
from ...reference.ops.linear.recipes import ROTATED
from ..device import launching_on
from ..launching import launch
from ..registry import custom_op
from ..scales import bounds_bits, magnitude_bits, rule_for, scales_of
from .api import fill_for_no_values, new_codes, new_descales
from .nvfp4 import gather_largest, new_whole, two_level_scales
from .rounding import codes_for
from .tile import own_tile, scaled, store_matrix

_ROTATED = tl.constexpr(ROTATED)


class _Copy(NamedTuple):
    """One of the two casts, of a matrix of `height` by `width` codes. `amax` gathers the bits of
    whole rows' amaxes, and `whole` is NVFP4's; either may be None. A cast that is not wanted has
    no `codes`."""

    codes: tl.tensor
    descales: tl.tensor
    amax: tl.tensor
    whole: tl.tuple
    height: tl.tensor
    width: tl.tensor


@triton.jit
def _both_ways_kernel(
    x: tl.tensor, shape: tl.tuple, strides: tl.tuple, straight: _Copy, turned: _Copy,
    bounds: tl.tuple, seed: tl.tensor, RULE: tl.constexpr, WIDE: tl.constexpr, SIGNS: tl.constexpr,
    SIDE: tl.constexpr, GATHER: tl.constexpr,
) -> None:  # fmt: skip
    """`WIDE` values of a row share a scale, or with 0, all. `SIGNS` are the rotation's, as bits."""
    tile = own_tile(x, shape, strides, SIDE, SIDE)
    values = tl.load(tile.pointers, tile.mask, 0.0)
    if straight.codes is not None:
        _cast_tile(values, tile.row, tile.column, straight, bounds, seed, 0, RULE, WIDE, GATHER)
    if turned.codes is not None:
        swapped = values.T if SIGNS is None else _rotated(values.T, SIGNS)
        _cast_tile(swapped, tile.column, tile.row, turned, bounds, seed, 1, RULE, WIDE, GATHER)


@triton.jit
def _cast_tile(
    values: tl.tensor, row: tl.tensor, column: tl.tensor, copy: _Copy, bounds: tl.tuple,
    seed: tl.tensor, DRAW: tl.constexpr, RULE: tl.constexpr, WIDE: tl.constexpr,
    GATHER: tl.constexpr,
) -> None:  # fmt: skip
    """The tile at (`row`, `column`) of one copy. `DRAW` keeps the copies' random numbers apart."""
    SIDE: tl.constexpr = values.shape[0]
    ACROSS: tl.constexpr = SIDE // WIDE if WIDE else 1
    rows = row * SIDE + tl.arange(0, SIDE)[:, None]
    if WIDE or GATHER:
        amax = tl.max(magnitude_bits(values).reshape(SIDE, ACROSS, SIDE // ACROSS), 2)
    else:
        amax = tl.load(copy.amax + rows, rows < copy.height, 0)
    if GATHER and WIDE:
        gather_largest(copy.whole, amax, bounds)
    elif GATHER:
        tl.atomic_max(copy.amax + rows, amax, rows < copy.height, sem="relaxed")
    else:
        if RULE.nvfp4:
            scale, descale = two_level_scales(amax, copy.whole, bounds, RULE)
        else:
            scale, descale = scales_of(amax, bounds, RULE)
        count = tl.cdiv(copy.width, WIDE) if WIDE else 1  # in a row, whose first tile stores one
        blocks = column * ACROSS + tl.arange(0, ACROSS)[None, :]
        tl.store(
            copy.descales + (rows * count + blocks),
            descale,
            (rows < copy.height) & (blocks < count),
        )
        scale = tl.broadcast_to(scale[:, :, None], SIDE, ACROSS, SIDE // ACROSS).reshape(SIDE, SIDE)
        index = 2 * (rows * copy.width + column * SIDE + tl.arange(0, SIDE)[None, :]) + DRAW
        codes = codes_for(scaled(values, scale), seed, index, RULE)
        store_matrix(copy.codes, 0, codes, row, column, copy.height, copy.width, RULE)


@triton.jit
def _rotated(values: tl.tensor, SIGNS: tl.constexpr) -> tl.tensor:
    """Each 16 values of a row, times the signs and Sylvester's Hadamard matrix over 4. Transformer
    Engine rounds the result to the input's dtype."""
    i, j = tl.arange(0, _ROTATED)[:, None], tl.arange(0, _ROTATED)[None, :]
    common = i & j
    odd = (common ^ common >> 1 ^ common >> 2 ^ common >> 3 ^ tl.full((), SIGNS, tl.int32) >> i) & 1
    matrix = tl.where(odd == 1, -0.25, 0.25).to(values.dtype)
    runs = values.reshape(values.shape[0] * values.shape[1] // _ROTATED, _ROTATED)
    return tl.dot(runs, matrix, input_precision="ieee").to(values.dtype).reshape(values.shape)


def _shapes(x: Tensor, format: str, rotation: str | None) -> tuple[tuple[int, int], ...]:
    """Those of both copies. Zeros fill the last pair of FP4 codes, and the last rotated run."""
    rows, columns = x.shape
    pair = 2 if as_format(format).bits == 4 else 1
    run = ROTATED if rotation else pair
    return (rows, (columns + pair - 1) // pair * pair), (columns, (rows + run - 1) // run * run)


def _results(*arguments: Any) -> list[Tensor]:
    x, format, wide, rule, _, rotation, wanted, _ = arguments
    results: list[Tensor] = []
    for shape, is_wanted in zip(_shapes(x, format, rotation), wanted, strict=True):
        if is_wanted:
            results += new_codes(x, shape, format), *new_descales(x, Blocks(shape, (wide,)), rule)
    return results


@custom_op("quantize_both_ways", _results)
def quantize_both_ways(
    x: Tensor, format: str, wide: int, rule: str, amax_floor: float, rotation: str | None,
    wanted: Sequence[bool], seed: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    """For x and then for x.T, if it is `wanted`: the codes, the descales and the tensor's descale.

    `wide` values of a row share a scale: a power of two up to 128, or -1 for all under a
    rule with one level. With the signs of a `rotation`, x.T is rotated before its cast.
    """
    results = _results(x, format, wide, rule, amax_floor, rotation, wanted, seed)
    constants, copies, parts = rule_for(as_format(format), rule), [], iter(results)
    for shape, is_wanted in zip(_shapes(x, format, rotation), wanted, strict=True):
        copy = _Copy(None, None, None, None, *shape)
        if is_wanted:
            codes, descales, whole = next(parts), next(parts), next(parts)
            if not x.numel():
                fill_for_no_values(descales, whole)
            amax = torch.zeros_like(descales, dtype=torch.int32) if wide == -1 else None
            copy = _Copy(codes, descales, amax, new_whole(whole), *shape)
        copies.append(copy)
    signs = rotation and sum(1 << at for at, sign in enumerate(rotation) if sign == "-")
    side = 128 if wide in (-1, 128) else 64  # small blocks take many registers for their scales
    grid = (triton.cdiv(x.shape[0], side) * triton.cdiv(x.shape[1], side),)
    with launching_on(x.device, "fp8lab.kernels.linear"):
        for gather in (True, False) if wide == -1 or constants.nvfp4 else (False,):
            if x.numel():
                launch(
                    _both_ways_kernel, grid,
                    x, (1, *x.shape), (0, *x.stride()), *copies,
                    bounds_bits(amax_floor, float("inf")), seed, constants, max(wide, 0), signs,
                    side, gather, num_warps=8, enable_fp_fusion=False,
                )  # fmt: skip
    return results
