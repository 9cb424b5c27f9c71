"""cuDNN's `fp8_params`: the scales that a caller fixes.

cuDNN calls the scores "P" and the softmax's output "S". So `scale_s` belongs to our P, and
`scale_dP` to our dS times the softmax scale.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...numerics.arrays import as_floats
from .recipes import OUTPUTS, ROUNDINGS, USES, Recipe

# cuDNN's name for each tensor that has a scale.
SUFFIXES = {"q": "q", "k": "k", "v": "v", "dout": "dO", "p": "s", "ds": "dP"}
SUFFIXES |= {"out": "o", "dq": "dQ", "dk": "dK", "dv": "dV"}
FORWARD_AMAXES = {"amax_s": "p", "amax_o": "out"}
BACKWARD_AMAXES = {"amax_dQ": "dq", "amax_dK": "dk", "amax_dV": "dv", "amax_dP": "ds"}
_NAMES = (
    *(f"descale_{suffix}" for suffix in ("q", "k", "v", "dO", "s", "dP", "o")),
    *(f"scale_{suffix}" for suffix in ("s", "dP", "o", "dQ", "dK", "dV")),
    *BACKWARD_AMAXES,
)


def check_params(fp8_params: Any, recipe: Recipe) -> None:
    """All that can be checked without reading a value."""
    if not isinstance(fp8_params, Mapping):
        raise TypeError(f"fp8_params must be a mapping, got {type(fp8_params).__name__}")
    for use in (*USES, *ROUNDINGS):
        part = recipe.cast_of(use) if use in USES else getattr(recipe, use)
        if part is None or part.block is not None:
            raise ValueError(
                "fp8_params needs a recipe with one scale for each tensor, such as 'cudnn', got "
                f"one ({recipe.name!r}) that has {'blocks' if part else 'no cast'} for {use}"
            )
    for name, value in fp8_params.items():
        if name not in _NAMES:
            raise ValueError(f"fp8_params' keys must be among {', '.join(_NAMES)}, got {name!r}")
        if any(size != 1 for size in getattr(value, "shape", ())):
            raise ValueError(
                f"fp8_params[{name!r}] must be one number, got shape {tuple(value.shape)}"
            )


def as_scale(value: Any, name: str) -> float:
    number = as_floats(value, f"fp8_params[{name!r}]", integers=True)
    if number.size != 1 or not 0 < number.item() < math.inf:
        raise ValueError(f"fp8_params[{name!r}] must be positive and finite, got {value!r}")
    return float(number.item())


def read_descales(fp8_params: Any, recipe: Recipe) -> dict[str, float]:
    """The descale of each tensor that `fp8_params` fixes, by our name for it."""
    if fp8_params is None:
        return {}
    check_params(fp8_params, recipe)
    descales = {}
    for tensor, suffix in SUFFIXES.items():
        scale, descale = (
            as_scale(fp8_params[name], name) if name in fp8_params else None
            for name in (f"scale_{suffix}", f"descale_{suffix}")
        )
        if scale and descale and not math.isclose(scale * descale, 1, rel_tol=1e-5):
            raise ValueError(
                f"fp8_params['descale_{suffix}'] must be 1 / scale_{suffix} = {1 / scale:g}, "
                f"got {descale:g}"
            )
        if scale:
            descales[tensor] = 1 / scale
        elif descale:
            descales[tensor] = float(np.float32(descale))
    return descales


def with_descales(recipe: Recipe, descales: Mapping[str, float]) -> Recipe:
    changes: dict[str, Any] = {}
    for tensor, names in (("p", ("p_forward", "p_backward")), ("ds", ("ds_for_dq", "ds_for_dk"))):
        if tensor in descales:
            changes |= {n: replace(getattr(recipe, n), scale=1 / descales[tensor]) for n in names}
    casts = {
        use: replace(cast, descale=descales[use])
        for use in ("q", "k", "v", "dout", *OUTPUTS)
        if use in descales and (cast := recipe.cast_of(use))
    }
    return replace(recipe, **changes).with_casts(**casts) if descales else recipe
