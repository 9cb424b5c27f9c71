"""A layer's checked arguments, and the six casts that its three matmuls read."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ...cores.models import TensorCore
from ...numerics.arrays import Array
from ...numerics.formats import Format
from .casts import CastOperand, cast_operand, half_format
from .recipes import LinearRecipe


class Use(NamedTuple):
    """A tensor as an operand of `a @ b.T`."""

    tensor: str
    transposed: bool

    def __str__(self) -> str:
        return self.tensor + ".T" * self.transposed

    @property
    def other(self) -> Use:
        return Use(self.tensor, not self.transposed)


# The operands a and b of each result.
MATMULS = {
    "out": (Use("x", False), Use("w", False)),
    "dx": (Use("dout", False), Use("w", True)),
    "dw": (Use("dout", True), Use("x", True)),
}


@dataclass(frozen=True)
class Layer:
    """`tensors` has x, w and perhaps dout as matrices. `leading` is the shape of x's tokens. With
    no `recipe`, nothing is cast. Copies under other recipes share the casts that are the same."""

    tensors: dict[str, Array]
    bias: Array | None
    leading: tuple[int, ...]
    recipe: LinearRecipe | None
    core: TensorCore
    casts: dict[Any, CastOperand] = field(default_factory=dict)

    @property
    def matmuls(self) -> list[str]:
        return list(MATMULS) if "dout" in self.tensors else ["out"]

    def shape(self, name: str) -> tuple[int, ...]:
        features, depth = self.tensors["w"].shape
        return {"out": (*self.leading, features), "dx": (*self.leading, depth)}.get(
            name, (features, depth)
        )

    def matrix_shape(self, name: str) -> tuple[int, int]:
        *rows, columns = self.shape(name)
        return math.prod(rows), columns

    def values(self, use: Use) -> Array:
        return self.tensors[use.tensor].T if use.transposed else self.tensors[use.tensor]

    def rotation(self, use: Use) -> str | None:
        return self.recipe.rotation if self.recipe and use in MATMULS["dw"] else None

    def operand(self, use: Use) -> CastOperand:
        cast = getattr(self.recipe, use.tensor) if self.recipe else None
        values, rotation = self.values(use), self.rotation(use)
        if (key := (use, cast, rotation)) not in self.casts:
            made = cast_operand(values, cast, rotation) if cast else CastOperand.uncast(values)
            self.casts[key] = made
        return self.casts[key]

    def operands(self, name: str) -> list[CastOperand]:
        return [self.operand(use) for use in MATMULS[name]]

    @cached_property
    def half(self) -> Format | None:
        """The 16-bit format in which the layer may compute."""
        return half_format(self.tensors["x"])
