"""Cast one of a layer's tensors for its two matmuls."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...reference.numerics.formats import as_format
from ...reference.numerics.quantized import Quantized
from ...reference.ops.linear.recipes import LinearCast, LinearRecipe, as_linear_recipe
from ..quantization.api import as_quantized, quantize
from ..quantization.both_ways import quantize_both_ways

_SIDES = (16, 32, 64, 128)


def kernel_recipe(recipe: LinearRecipe | str) -> LinearRecipe:
    """The recipe, if the kernels can run it."""
    recipe = as_linear_recipe(recipe)
    for name, cast in (("x", recipe.x), ("w", recipe.w), ("dout", recipe.dout)):
        high, wide = cast.sides
        fits = wide in _SIDES or (wide == -1 and not cast.rule.startswith("nvfp4"))
        if cast.format not in ("e4m3", "e5m2", "e2m1"):
            raise ValueError(f"recipe.{name} must be e4m3, e5m2 or e2m1 in this kernel, got {cast}")
        if not fits or high not in (1, wide):
            raise ValueError(
                f"recipe.{name} must have blocks of 1 x n or n x n in this kernel, with n among "
                f"{_SIDES} or, unless its rule is NVFP4's, -1. Got {cast}"
            )
        if recipe.rotation and name != "w" and high != 1:
            raise ValueError(f"recipe.{name} must have blocks of one row to be rotated, got {cast}")
    return recipe


def cast_both_ways(
    x: Tensor, cast: LinearCast, rotation: str | None, wanted: tuple[bool, bool], seed: Any = None
) -> tuple[list[Tensor], list[Tensor]]:
    """The casts of the matrix x and of x.T. Each is the codes, the descales and the tensor's
    descale, or nothing if it is not `wanted`."""
    high, wide = cast.sides
    if not any(wanted):
        return [], []
    if high == 1:
        options = (cast.format, wide, cast.rule, float(cast.amax_floor), rotation)
        parts = quantize_both_ways(x, *options, wanted, seed)
        return parts[:3] if wanted[0] else [], parts[-3:] if wanted[1] else []
    # Square blocks are the same both ways, so the second copy only has to be transposed.
    made: Any = quantize(
        x, cast.format, block=cast.block, rule=cast.rule, amax_floor=cast.amax_floor,
        transposed=wanted[1], rounding=cast.rounding, seed=seed,
    )  # fmt: skip
    straight, turned = made if wanted[1] else (made, None)
    return _parts(straight) if wanted[0] else [], [] if turned is None else _parts(turned)


def from_parts(parts: Sequence[Tensor], cast: LinearCast) -> Quantized:
    block: Any = cast.block
    return as_quantized(parts[0], parts[1], as_format(cast.format), block, cast.rule, parts[2])


def _parts(x: Quantized) -> list[Tensor]:
    whole = x.descale.new_empty(0) if x.tensor_descale is None else x.tensor_descale
    return [x.codes, x.descale, whole]
