"""Read a recipe as the kernels' compile-time options, or say why they cannot follow it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import torch
import triton.language as tl

from ...reference.cores.tensor_core import HOPPER
from ...reference.numerics.formats import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ
from ...reference.numerics.rounding import InputCast, Rounding
from ...reference.ops.attention.recipes import OUTPUTS, ROUNDINGS, USES, Recipe, from_text
from ..device import has_fnuz
from ..scales import rule_for
from .padding import PAD

TORCH_DTYPES = {
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    E4M3FNUZ: torch.float8_e4m3fnuz,
    E5M2FNUZ: torch.float8_e5m2fnuz,
}
TRITON_DTYPES = {
    E4M3: tl.float8e4nv,
    E5M2: tl.float8e5,
    E4M3FNUZ: tl.float8e4b8,
    E5M2FNUZ: tl.float8e5b16,
}
FNUZ_TWINS = {E4M3FNUZ: E4M3, E5M2FNUZ: E5M2}
PER_HEAD, MX = (-1, 1, -1), 32
_ROWS = 64  # the fewest that wgmma takes


class Site(NamedTuple):
    """One cast of P or dS. Its `kind` says what shares a scale:

    "fixed": everything, at a scale known before the launch. "tile" and "row": a tile, or each of
    its rows. "mx": each 32 values along the sum. "strip": all that the dQ kernel sees in one
    program, which hands that scale to the dK/dV kernel.
    """

    kind: str
    rounding: Rounding

    def constants(self, prefix: str) -> dict[str, Any]:
        format = self.rounding.format
        return {
            f"{prefix}_KIND": self.kind,
            f"{prefix}_TYPE": TRITON_DTYPES[format],
            f"{prefix}_TOP": format.max,
            f"{prefix}_ADDEND": rule_for(format, "mx_rceil").addend,
            f"{prefix}_FLOOR": float(self.rounding.amax_floor),
        }


@dataclass(frozen=True)
class Scheme:
    """Tiles are (a program's rows, the columns of one step). Scales and promotions follow them, so
    they are part of the recipe and not tuning."""

    recipe: Recipe
    p_forward: Site
    p_backward: Site
    ds_for_dq: Site
    ds_for_dk: Site
    forward_tile: tuple[int, int]
    dq_tile: tuple[int, int]
    dkdv_tile: tuple[int, int]

    @property
    def block_scaled(self) -> bool:
        casts = (self.recipe.cast_of(use) for use in USES if not use.startswith("out"))
        sites = (getattr(self, name) for name in ROUNDINGS)
        return any(map(is_mx, casts)) or any(site.kind == "mx" for site in sites)


def is_mx(cast: InputCast | None) -> bool:
    return cast is not None and cast.rule == "mx_rceil"


def on_device(recipe: Recipe, device: torch.device) -> Recipe:
    """A recipe in fnuz formats takes their OCP twins where the device has only those."""
    forward, gradients = recipe.p_forward.format, recipe.ds_for_dq.format
    if has_fnuz(device) or forward not in FNUZ_TWINS:
        return recipe
    return recipe.with_formats(FNUZ_TWINS[forward], FNUZ_TWINS.get(gradients, gradients))


@lru_cache(64)
def scheme_of(text: str, device: torch.device) -> Scheme:
    recipe = on_device(from_text(text), device)
    _check_casts(recipe, has_fnuz(device))
    keys, queries = min(recipe.key_tile, PAD.value), min(recipe.query_tile, PAD.value)
    p_forward, forward_tile = _over_keys(recipe.p_forward, keys, "p_forward")
    ds_for_dq, dq_tile = _over_keys(recipe.ds_for_dq, keys, "ds_for_dq")
    if ds_for_dq.kind != "tile" and recipe.p_backward.block == (PAD.value, -1):
        dq_tile = (PAD.value, dq_tile[1])  # the dQ kernel finds the amax of a strip
    (p_backward, p_tile), (ds_for_dk, ds_tile) = (
        _over_queries(getattr(recipe, name), dq_tile[0], name)
        for name in ("p_backward", "ds_for_dk")
    )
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
    if not (recipe.ds_for_dq.block and recipe.ds_for_dk.block) and ds_for_dq != ds_for_dk:
        _refuse("ds_for_dq and ds_for_dk differ, and one has no block")
    sites = p_forward, p_backward, ds_for_dq, ds_for_dk
    return Scheme(recipe, *sites, forward_tile, dq_tile, dkdv_tile)


def _over_keys(cast: Rounding, keys: int, name: str) -> tuple[Site, tuple[int, int]]:
    if cast.block is None:
        return Site("fixed", cast), (_ROWS, keys)
    if cast.rule != "amax":
        if cast.block != (1, MX) or cast.amax_floor:
            _refuse(f"{name} has power-of-two scales, but not in plain blocks of {MX} keys")
        return Site("mx", cast), (_ROWS, keys)
    rows, keys = cast.block
    return (Site("row", cast), (_ROWS, keys)) if rows == 1 else (Site("tile", cast), cast.block)


def _over_queries(cast: Rounding, strip: int, name: str) -> tuple[Site, tuple[int, int] | None]:
    if cast.block is None:
        return Site("fixed", cast), None
    if cast.rule != "amax":
        if cast.block != (MX, 1) or cast.amax_floor:
            _refuse(f"{name} has power-of-two scales, but not in plain blocks of {MX} queries")
        return Site("mx", cast), None
    if cast.block == (strip, -1):
        return Site("strip", cast), None
    return Site("tile", cast), cast.block[::-1]


def _check_casts(recipe: Recipe, fnuz: bool) -> None:
    if recipe.accumulator != HOPPER:
        _refuse("their accumulator is the device's, and the recipe names another")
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
        "recipe must be 'fp8lab', 'rocm', 'cudnn', 'fa3', 'mxfp8', 'cudnn_mxfp8' or one like them. "
        f"The kernels cannot follow this one: {reason}"
    )
