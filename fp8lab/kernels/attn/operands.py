"""Decide how each input becomes the operands of the dots."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from ...reference.numerics.rounding import InputCast
from ...reference.ops.attention.operands import SECOND_COPIES
from ...reference.ops.attention.shapes import KEY_SIDE
from ..device import has_fnuz
from .cast import cast
from .plan import Plan
from .scheme import FNUZ_TWINS, TORCH_DTYPES, Scheme, is_mx

_FNUZ_DTYPES = [TORCH_DTYPES[format] for format in FNUZ_TWINS]
_RESTORED = (".e8m0", ".blocks")


class _Source(NamedTuple):
    """Copies that have the same source are made in one launch."""

    name: str
    cast: InputCast | None


def wide_dtype(tensors: Mapping[str, torch.Tensor], scheme: Scheme) -> torch.dtype | None:
    """The 16-bit dtype in which the dots must run, if any.

    FP8 dots need the device's own formats, and descales that are constant along each sum. bf16
    holds a code times a power of two exactly; fp16 holds one times any descale to 11 bits.
    """
    if restored := [name for name in tensors if name.endswith(".blocks")]:
        if scheme.block_scaled:
            raise ValueError(
                f"{restored[0].partition('.')[0]} must have E8M0 scales, or one scale for each "
                "head, under an MX recipe"
            )
        return torch.float16
    foreign = any(
        x.dtype in TORCH_DTYPES.values() and (x.dtype in _FNUZ_DTYPES) != has_fnuz(x.device)
        for name, x in tensors.items()
        if name.partition("_for_")[0] in SECOND_COPIES
    )
    mx_inputs = any(name.endswith(".e8m0") for name in tensors)
    return torch.bfloat16 if scheme.block_scaled or mx_inputs or foreign else None


def operands(plan: Plan, uses: Collection[str]) -> dict[str, torch.Tensor]:
    """Each use's padded copy, and its descales under "USE.descale"."""
    tensors, recipe = plan.call.tensors, plan.scheme.recipe
    launches: dict[_Source, dict[str, str]] = {}
    for use in uses:
        base = use.partition("_for_")[0]
        names = (stem + ending for stem in (use, base) for ending in ("", *_RESTORED))
        name = next(name for name in names if name in tensors)
        on_grid = name.endswith(_RESTORED) or tensors[name].dtype.itemsize == 1
        own = None if on_grid else recipe.cast_of(use)
        source = _Source(name, replace(own, block=None) if own and is_mx(own) else own)
        launches.setdefault(source, {})["by_token" if use == base else "by_channel"] = use

    made: dict[str, torch.Tensor] = {}
    for (name, how), layouts in launches.items():
        x, given = tensors[name], tensors.get(f"{name}.descale")
        if given is None and how and how.descale:
            given = x.new_full((1,), how.descale, dtype=torch.float32)
        dtype = plan.wide or (TORCH_DTYPES[how.element] if how else x.dtype)
        if x.dtype.itemsize == 1 and plan.wide:
            x = x.bfloat16()  # Triton reads only the device's own FP8
        of_keys = name.partition(".")[0].partition("_for_")[0] in KEY_SIDE
        codes = cast(
            plan.view(x),
            plan.keys if of_keys else plan.queries,
            {layout: how and recipe.cast_of(use) for layout, use in layouts.items()},
            dtype,
            None if given is None else given.contiguous(),
            1 if of_keys else plan.call.shape.group,
            plan.dry,
        )
        for layout, use in layouts.items():
            made |= {use: getattr(codes, layout), f"{use}.descale": codes.descale}
    return made
