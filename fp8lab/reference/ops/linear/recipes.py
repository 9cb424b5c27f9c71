"""How a Linear layer quantizes its three matmuls.

`out = x @ w.T` sums over the input features, `dx = dout @ w` over the output features, and
`dw = dout.T @ x` over the tokens. Scales run along the summed axis, so each of x, w and dout is
cast twice, both times from its unquantized values.
"""

from __future__ import annotations

import json
import math
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import cache
from typing import Any, ClassVar

from ...numerics.arrays import check_choice
from ...numerics.blocks import Block, as_block
from ...numerics.casts import coded_format
from ...numerics.scaling import RULES, check_amax_bounds
from ..matmul.shapes import ACCUMULATORS

TENSORS = ("x", "w", "dout")
ROTATED = 16  # the tokens that are rotated together


@dataclass(frozen=True)
class LinearCast:
    """`quantize`'s arguments for an operand whose last axis is the one that its matmul sums."""

    format: str = "e4m3"
    block: Block | int = None
    rule: str = "amax"
    _: KW_ONLY
    rounding: str = "nearest_even"
    amax_floor: float = 0.0

    def __post_init__(self) -> None:
        vars(self)["format"] = coded_format(getattr(self.format, "name", self.format)).name
        check_choice(self.rule, RULES, "rule")
        check_choice(self.rounding, ("nearest_even", "stochastic"), "rounding")
        check_amax_bounds(self.amax_floor, math.inf)
        block = as_block(self.block, 2)
        vars(self)["block"] = None if block is None else (1, 1, *block)[-2:]

    @property
    def sides(self) -> tuple[int, ...]:
        """A block's rows and columns, with -1 for all."""
        return self.block if isinstance(self.block, tuple) else (-1, -1)

    @property
    def is_square(self) -> bool:
        """Whether a matrix and its transpose have the same blocks."""
        return self.sides[0] == self.sides[1]

    @property
    def is_stochastic(self) -> bool:
        return self.rounding == "stochastic"

    @property
    def has_exact_scales(self) -> bool:
        """Whether they are powers of two."""
        return self.rule == "pow2" or self.rule.startswith("mx_")


@dataclass(frozen=True)
class LinearRecipe:
    """The casts of x, w and dout.

    `forward_accumulator` and `backward_accumulator` are `scaled_matmul`'s `accumulator`. With a
    `rotation`, which is 16 signs, both operands of dw are rotated before their casts: each run of
    16 tokens is multiplied by those signs and then by a Hadamard matrix, which spreads outliers.
    """

    name: str
    x: LinearCast
    w: LinearCast
    dout: LinearCast
    _: KW_ONLY
    forward_accumulator: str = "promoted"
    backward_accumulator: str = "promoted"
    rotation: str | None = None
    text: ClassVar[str]  # each recipe's own, for a torch op, which takes no objects

    def __post_init__(self) -> None:
        for name in TENSORS:
            if not isinstance(cast := getattr(self, name), LinearCast):
                raise TypeError(f"{name} must be a LinearCast, got {cast!r}")
            if name != "dout" and cast.is_stochastic:
                raise ValueError(f"{name} must round to nearest even: only dout may be stochastic")
        for name in ("forward_accumulator", "backward_accumulator"):
            check_choice(getattr(self, name), ACCUMULATORS, name)
        signs = self.rotation
        if signs is not None and not (
            isinstance(signs, str) and len(signs) == ROTATED and not signs.strip("+-")
        ):
            raise ValueError(f"rotation must be {ROTATED} of '+' and '-', or None, got {signs!r}")
        vars(self)["text"] = json.dumps(asdict(self))

    def with_casts(self, *tensors: str, **changes: Any) -> LinearRecipe:
        """A copy in which the casts of these tensors, or else of all three, have other fields."""
        for name in tensors:
            check_choice(name, TENSORS, "tensors")
        casts: Any = {x: replace(getattr(self, x), **changes) for x in tensors or TENSORS}
        return replace(self, name=f"{self.name}, changed", **casts)


_TENSOR = LinearCast(amax_floor=1e-12)
_ROW = LinearCast(block=-1, rule="pow2", amax_floor=1e-12)
_BLOCK = LinearCast(block=128, rule="pow2")
_MX = LinearCast(block=32, rule="mx_rceil")
_FP4 = LinearCast("e2m1", block=16, rule="nvfp4_te")

# The first two are torchao's, and the others Transformer Engine's.
LINEAR_RECIPES = {
    recipe.name: recipe
    for recipe in (
        LinearRecipe(
            "tensorwise",
            x=_TENSOR,
            w=_TENSOR,
            dout=replace(_TENSOR, format="e5m2"),
            forward_accumulator="fast",
        ),
        LinearRecipe("rowwise", x=_ROW, w=_ROW, dout=_ROW, forward_accumulator="fast"),
        LinearRecipe("blockwise", x=_BLOCK, w=replace(_BLOCK, block=(128, 128)), dout=_BLOCK),
        LinearRecipe("mxfp8", x=_MX, w=_MX, dout=_MX),
        LinearRecipe(
            "nvfp4",
            x=_FP4,
            w=replace(_FP4, block=(16, 16)),
            dout=replace(_FP4, rounding="stochastic"),
            rotation="+++-+------+-+--",
        ),
    )
}


@cache
def from_text(text: str) -> LinearRecipe:
    fields = json.loads(text)
    return LinearRecipe(**fields | {name: LinearCast(**fields[name]) for name in TENSORS})


def as_linear_recipe(recipe: LinearRecipe | str) -> LinearRecipe:
    if isinstance(recipe, LinearRecipe):
        return recipe
    if isinstance(recipe, str) and recipe in LINEAR_RECIPES:
        return LINEAR_RECIPES[recipe]
    raise ValueError(
        f"recipe must be a LinearRecipe or one of {', '.join(LINEAR_RECIPES)}, got {recipe!r}"
    )
