"""What to expect of an output that a kernel quantizes: its codes, and its descales."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..numerics.arrays import Array
from ..numerics.quantized import Quantized
from ..numerics.scaling import descales_for, quantize
from .expected import Expected, Storage
from .limits import ELEMENT_LIMIT, FLOAT32_ROUNDINGS


def code_for_code(cast: Quantized, theirs: Quantized | None = None) -> dict[str, Expected]:
    """The "codes" and the "descale" that a kernel must give for a cast. `theirs` is its result.

    Sound casts differ in three ways: by the last bits of a float32 descale, in how a tie then
    falls, and in what they store for a block that holds only zeros, or a NaN.
    """
    codes, descales = cast.decoded(), cast.descales()
    known = ~np.isnan(descales)
    if theirs is not None:
        codes = cast.catalogue.with_ties_of(theirs.decoded()) if cast.catalogue else codes
        all_zeros = cast.blocks.reduce(np.abs(codes)) == 0
        any_will_do = all_zeros & known & np.isfinite(theirs.descales())
        descales = np.where(any_will_do, theirs.descales(), descales)
    is_float32 = cast.scale_format is None or cast.tensor_descale is not None
    slack = FLOAT32_ROUNDINGS * np.abs(np.nan_to_num(descales)) if is_float32 else None
    valid = None if known.all() else cast.blocks.spread(known)
    return {
        "codes": Expected(codes, valid=valid, name="codes", catalogue=cast.catalogue),
        "descale": Expected(descales, bias=slack, name="descale", catalogue=cast.catalogue),
    }


def check_cast(cast: Any) -> None:
    try:
        inspect.signature(quantize).bind(None, **cast)
    except TypeError as error:
        raise TypeError(f"cast must be a mapping of quantize's keywords: {error}") from None
    if cast.get("rounding", "nearest_even") != "nearest_even" or not cast.get("saturate", True):
        raise ValueError("cast must round to nearest even and saturate: no other has a budget yet")


def with_cast(before: Expected, cast: Mapping[str, Any]) -> Expected:
    """`before` is the value that goes into `quantize(..., **cast)`.

    Its noise moves each block's amax, so the descale may be that of any amax within the budget.
    """
    made = quantize(before.exact, **cast)
    sizes = np.abs(before.exact)
    bias = np.zeros(()) if before.bias is None else before.bias
    slack = bias + ELEMENT_LIMIT * (0 if before.noise is None else before.noise)

    def descales(amax: Array) -> Array:
        amax = np.clip(amax, cast.get("amax_floor", 0), cast.get("amax_cap", np.inf))
        return descales_for(amax, made.format, cast.get("rule", "amax")).astype(np.float64)

    exact = descales(made.blocks.reduce(sizes))
    low, high = (made.blocks.reduce(x) for x in (np.maximum(sizes - slack, 0), sizes + slack))
    if made.tensor_descale is not None:
        low, high = _against_the_tensors_amax(low, high)
    least = np.minimum(descales(low), exact) * (1 - FLOAT32_ROUNDINGS)
    most = np.maximum(descales(high), exact) * (1 + FLOAT32_ROUNDINGS)
    below, above = exact - least, most - exact
    scales = Expected(
        exact,
        bias=np.maximum(below, above),
        signed_bias=above - below,
        axes=before.axes if exact.ndim else (),
        valid=low > 0,  # any descale serves a block that may be all zeros
    )
    # Some rules choose a descale that clips the largest values.
    clipped = np.fmax(sizes - made.format.max * made.blocks.spread(least), 0)
    signed = (0 if before.signed_bias is None else before.signed_bias) - np.copysign(
        clipped, before.exact
    )
    storage = Storage(made.format, block=made.block, descales=scales)
    return before.changed(bias=bias + clipped, signed_bias=signed, storage=storage)


def _against_the_tensors_amax(low: Array, high: Array) -> tuple[Array, Array]:
    """Widen the bounds on the blocks' amaxes for NVFP4. It rounds the ratio of each to the
    tensor's amax, and that may err the other way."""
    least, most = (x.max(initial=0, where=np.isfinite(x)) for x in (low, high))
    ratio = most / least if least else 1
    return np.where(low == least, low, low / ratio), np.minimum(high * ratio, most)


def with_descales(results: Mapping[str, Expected]) -> dict[str, Expected]:
    """The results, and after each one whose descales are judged too, those as "NAME.descale"."""
    flat = {}
    for name, x in results.items():
        flat[name] = x
        if x.storage and x.storage.descales:
            part = {"name": f"{x.name or name}.descale", "catalogue": x.catalogue}
            flat[f"{name}.descale"] = x.storage.descales.changed(**part)
    return flat
