"""Read a recipe as the kernels' compile-time options, or say why they cannot follow it."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NoReturn

import torch
import triton.language as tl

from ...reference.cores.tensor_core import HOPPER
from ...reference.numerics.formats import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ
from ...reference.numerics.rounding import InputCast, Rounding
from ...reference.ops.attention.recipes import (
    BF16_RECIPE,
    OUTPUTS,
    ROUNDINGS,
    USES,
    Recipe,
    from_text,
)
from ..device import has_fnuz
from ..scales import Rule, rule_for
from .padding import PAD

TORCH_DTYPES = {
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    E4M3FNUZ: torch.float8_e4m3fnuz,
    E5M2FNUZ: torch.float8_e5m2fnuz,
}
TRITON_DTYPES = {
    BF16: tl.bfloat16,
    E4M3: tl.float8e4nv,
    E5M2: tl.float8e5,
    E4M3FNUZ: tl.float8e4b8,
    E5M2FNUZ: tl.float8e5b16,
}
FORMAT_OF = {dtype: format for format, dtype in TORCH_DTYPES.items()}
FNUZ_TWINS = {E4M3FNUZ: E4M3, E5M2FNUZ: E5M2}
PER_HEAD, MX = (-1, 1, -1), 32
_ROWS = 64  # the fewest that wgmma takes


@dataclass(frozen=True)
class TileCast:
    """One cast of P or dS, as constants for a kernel. Its `kind` says what shares a scale:

    "fixed": everything, at a scale known before the launch. "tile" and "row": a tile, or each of
    its rows. "mx": each 32 values along the sum. "strip": a tile of queries with all their keys.
    The dQ kernel sees a whole strip in one program, and hands its scale to the dK/dV kernel.
    """

    kind: str
    dtype: tl.dtype
    rule: Rule  # for "mx", and for "fixed" with a scale from the whole tensor's amax
    top: float  # the format's maximum
    floor: float  # the least amax
    floor_bits: int
    scale: float  # for "fixed", unless a tensor gives it
    log2_scale: float

    @classmethod
    def of(cls, kind: str, rounding: Rounding) -> TileCast:
        format, floor, scale = rounding.format, float(rounding.amax_floor), rounding.scale or 1
        rule = rule_for(
            format, "mx_rceil" if kind == "mx" else rounding.rule.replace("mx_rceil", "pow2")
        )
        numbers = format.max, floor, bits_of(floor), float(scale), math.log2(scale)
        return cls(kind, TRITON_DTYPES[format], rule, *numbers)

    @classmethod
    def of_result(cls, cast: InputCast) -> TileCast:
        scale = 1 / cast.descale if cast.descale else None
        rule = "amax" if cast.rule == "amax" else "pow2"
        return cls.of("fixed", Rounding(cast.element, scale, rule=rule, amax_floor=cast.amax_floor))


@dataclass(frozen=True)
class Scheme:
    """Tiles are (a program's rows, the columns of one step). Scales and promotions follow them, so
    they are part of the recipe and not tuning."""

    p_forward: TileCast
    p_backward: TileCast
    ds_for_dq: TileCast
    ds_for_dk: TileCast
    out_for_delta: TileCast | None  # if O goes through MX blocks on its way to delta
    forward_tile: tuple[int, int]
    dq_tile: tuple[int, int]
    dkdv_tile: tuple[int, int]
    promotes: bool  # each tile's product is added in float32, and not in the tensor core
    block_scaled: bool  # the dots run in bf16, as they do under the 16-bit recipe too


def bits_of(x: float) -> int:
    """Those of a float32."""
    return struct.unpack("i", struct.pack("f", x))[0]


def is_mx(cast: InputCast | None) -> bool:
    return cast is not None and cast.rule == "mx_rceil"


def is_foreign(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this is an FP8 dtype that Triton cannot read on the device."""
    return dtype in FORMAT_OF and (FORMAT_OF[dtype] in FNUZ_TWINS) != has_fnuz(device)


def on_device(recipe: Recipe, device: torch.device) -> Recipe:
    """A recipe in fnuz formats takes their OCP twins where the device has only those."""
    forward, gradients = recipe.p_forward.format, recipe.ds_for_dq.format
    if has_fnuz(device) or forward not in FNUZ_TWINS:
        return recipe
    return recipe.with_formats(FNUZ_TWINS[forward], FNUZ_TWINS.get(gradients, gradients))


def retiled(recipe: Recipe) -> Recipe:
    """A recipe that admits blocks of any size, with those that are fastest on Hopper. The forward's
    has all of a row's keys, and so an amax of 1."""
    if not all(getattr(recipe, name).any_tiling for name in ROUNDINGS):
        return recipe
    format, tile = recipe.p_forward.format, (_ROWS, _ROWS)
    return replace(
        recipe,
        p_forward=Rounding(format, scale=format.max),
        p_backward=replace(recipe.p_backward, block=(_ROWS, -1)),
        ds_for_dq=replace(recipe.ds_for_dq, block=tile),
        ds_for_dk=replace(recipe.ds_for_dk, block=tile),
    )


@lru_cache(64)
def scheme_of(text: str, device: torch.device, retile: bool) -> tuple[Recipe, Scheme]:
    """The recipe that has this text, in the device's formats, and its scheme."""
    recipe = on_device(from_text(text), device)
    recipe = retiled(recipe) if retile else recipe
    _check_casts(recipe, has_fnuz(device))
    keys, queries = min(recipe.key_tile, PAD.value), min(recipe.query_tile, PAD.value)
    p_forward, forward_tile = _tile_cast(recipe.p_forward, "p_forward")
    ds_for_dq, dq_tile = _tile_cast(recipe.ds_for_dq, "ds_for_dq")
    forward_tile, dq_tile = forward_tile or (_ROWS, keys), dq_tile or (_ROWS, keys)
    if ds_for_dq.kind != "tile" and recipe.p_backward.block == (PAD.value, -1):
        dq_tile = (PAD.value, dq_tile[1])  # the dQ kernel finds the amax of a strip
    p_backward, p_tile = _tile_cast(recipe.p_backward, "p_backward", dq_tile[0])
    ds_for_dk, ds_tile = _tile_cast(recipe.ds_for_dk, "ds_for_dk", dq_tile[0])
    if p_tile and ds_tile and p_tile != ds_tile:
        _refuse("p_backward and ds_for_dk have different tiles")
    dkdv_tile = p_tile or ds_tile or (_ROWS, queries)
    for rows, columns in (forward_tile, dq_tile, dkdv_tile):
        if rows not in (64, 128) or columns not in (32, 64, 128):
            _refuse(f"they have no tile of {rows} x {columns}")
    if dkdv_tile[1] > dq_tile[0]:
        _refuse("a tile of dK and dV has more queries than one of dQ")
    if any(x.scale is None and not x.block for x in (recipe.p_forward, recipe.p_backward)):
        _refuse("P has neither a scale nor a block")
    if not (recipe.ds_for_dq.block and recipe.ds_for_dk.block) and (
        recipe.ds_for_dq != recipe.ds_for_dk
    ):
        _refuse("ds_for_dq and ds_for_dk differ, and one has no block")
    casts, of_out = (p_forward, p_backward, ds_for_dq, ds_for_dk), recipe.cast_of("out_for_delta")
    in_bf16 = recipe.operand_format is not None
    mx_inputs = any(is_mx(recipe.cast_of(use)) for use in USES if not use.startswith("out"))
    return recipe, Scheme(
        *casts, TileCast.of("mx", Rounding(of_out.element)) if of_out and is_mx(of_out) else None,
        forward_tile, dq_tile, dkdv_tile, promotes=not recipe.fast_accumulator,
        block_scaled=in_bf16 or mx_inputs or any(cast.kind == "mx" for cast in casts),
    )  # fmt: skip


def _tile_cast(cast: Rounding, name: str, strip: int = 0) -> tuple[TileCast, Any]:
    """The cast, and the tile that it calls for, if any. With a `strip`, the dQ kernel's count of
    queries, the cast is in the dK/dV kernel, which sums over queries and whose rows are keys."""
    kind, tile = "tile", None
    if cast.block is None:
        kind = "fixed"
    elif cast.rule != "amax":
        kind, summed = "mx", "queries" if strip else "keys"
        if cast.block != ((MX, 1) if strip else (1, MX)) or cast.amax_floor:
            _refuse(f"{name} has power-of-two scales, but not in plain blocks of {MX} {summed}")
    elif strip and cast.block == (strip, -1):
        kind = "strip"
    elif not strip and cast.block[0] == 1:
        kind, tile = "row", (_ROWS, cast.block[1])
    else:
        tile = cast.block[::-1] if strip else cast.block
    return TileCast.of(kind, cast), tile


def _check_casts(recipe: Recipe, fnuz: bool) -> None:
    if recipe.accumulator != HOPPER:
        _refuse("their accumulator is the device's, and the recipe names another")
    if recipe.operand_format is not None:
        if replace(recipe, name="bf16") != BF16_RECIPE:
            _refuse("of the recipes with 16-bit operands, they have only 'bf16' itself")
        return
    formats = [getattr(recipe, name).format for name in ROUNDINGS]
    for use in USES:
        cast = recipe.cast_of(use)
        if cast is None:
            if use not in (*OUTPUTS, "out_for_delta"):
                _refuse(f"it does not say how {use} is cast")
            continue
        formats.append(cast.element)
        tokens, heads, channels = cast.block or PER_HEAD
        if is_mx(cast):
            known = heads == 1 and {tokens, channels} <= {1, MX} and not cast.per_kv_head
            known &= not cast.amax_floor and (use != "out_for_delta" or tokens == 1)
        else:
            known = (tokens, heads, channels) == PER_HEAD and cast.rule in ("amax", "pow2")
            known &= use != "out_for_delta" or cast == recipe.cast_of("out")
        if not known or cast.cast != "multiply":
            _refuse(f"{use} is not cast by tensor, by head or in MX blocks, by multiplying")
    for format in formats:
        if format not in TORCH_DTYPES or (format in FNUZ_TWINS) != fnuz:
            _refuse(f"this device has no {format.name} tensor cores")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        "recipe must be 'fp8lab', 'fp8lab_fast', 'fp8lab_train', 'rocm', 'cudnn', 'fa3', 'mxfp8', "
        f"'cudnn_mxfp8', 'bf16' or one like them. The kernels cannot follow this one: {reason}"
    )
