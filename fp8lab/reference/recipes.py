"""Recipes: what an attention kernel rounds, where and how."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .arrays import Array, check_choice
from .casts import coded_format
from .formats import BF16, E4M3, E5M2, Format
from .scaling import CASTS, RULES
from .tensor_core import HOPPER, TensorCore


@dataclass(frozen=True)
class InputCast:
    """How a kernel quantizes q, k, v and dout itself.

    `block` is (tokens, heads, channels) within one sequence, -1 for all; None is one scale for the
    whole tensor. `rule` and `cast` are those of `quantize`.
    """

    format: Format | str = E4M3
    block: tuple[int, int, int] | None = None
    rule: str = "amax"
    cast: str = "multiply"

    def __post_init__(self) -> None:
        coded_format(self.format)
        check_choice(self.rule, RULES, "rule")
        check_choice(self.cast, CASTS, "cast")
        _check_block(self.block, ("tokens", "heads", "channels"))


@dataclass(frozen=True)
class Rounding:
    """A cast inside the kernel, of P or dS.

    Values are multiplied by `scale`. If that is None, each `block` of (queries, keys) of a head,
    -1 for all, has its amax brought to the format's maximum; no block means the whole tensor.
    The noise budget also admits the formats in `admits`, and scales up to `headroom` times smaller.
    """

    format: Format = E4M3
    scale: float | None = None
    block: tuple[int, int] | None = None
    admits: tuple[Format, ...] = ()
    headroom: float = 1.0

    def __post_init__(self) -> None:
        for format in (self.format, *self.admits):
            if not isinstance(format, Format):
                raise TypeError(f"format and admits must be Formats such as E4M3, got {format!r}")
        _check_block(self.block, ("queries", "keys"))
        if self.scale is not None and not (self.scale > 0 and self.block is None):
            raise ValueError(
                f"scale must be positive and have no block, got {self.scale} with {self.block}"
            )
        if not self.headroom >= 1:
            raise ValueError(f"headroom must be at least 1, got {self.headroom}")

    @property
    def mantissa_bits(self) -> int:
        """The fewest of any admitted format."""
        return min(format.mantissa_bits for format in (self.format, *self.admits))

    def step(self, amax: Array) -> Array:
        """The largest that the smallest step may be, in the admitted format of least range."""
        share = max(format.smallest_step / format.max for format in (self.format, *self.admits))
        return amax * (share * self.headroom)


@dataclass(frozen=True)
class Recipe:
    """The roundings of one attention kernel, or of a family of them.

    `p_forward` rounds `exp(S - running max)`, `p_backward` the normalised P for dV, and `ds_for_dq`
    and `ds_for_dk` round dS before the softmax scale. The forward and dQ promote their sums to
    float32 after each `key_tile`, dK and dV after each `query_tile`. Delta is taken from O in
    `o_format`. With `admits_rounded_sum`, the softmax denominator may sum the rounded P.
    """

    name: str
    inputs: InputCast | None
    p_forward: Rounding
    p_backward: Rounding
    ds_for_dq: Rounding
    ds_for_dk: Rounding
    accumulator: TensorCore = HOPPER
    query_tile: int = 64
    key_tile: int = 128
    o_format: Format = BF16
    admits_rounded_sum: bool = False

    def __post_init__(self) -> None:
        for name, tile in (("query_tile", self.query_tile), ("key_tile", self.key_tile)):
            if not isinstance(tile, int) or tile < 1:
                raise ValueError(f"{name} must be a positive integer, got {tile!r}")
        if self.p_forward.scale is None:
            raise ValueError("p_forward must have a fixed scale, got scale=None")

    def with_inputs(self, inputs: InputCast | None) -> Recipe:
        """This recipe, for a kernel that casts its inputs in another way."""
        return replace(self, inputs=inputs)


def _check_block(block: tuple[int, ...] | None, axes: tuple[str, ...]) -> None:
    if block is not None and not (
        isinstance(block, tuple)
        and len(block) == len(axes)
        and all(isinstance(n, int) and (n > 0 or n == -1) for n in block)
    ):
        raise ValueError(f"block must be ({', '.join(axes)}), each positive or -1, got {block!r}")


_ANY_P = Rounding(scale=256, headroom=2)
_ANY_DS = Rounding(admits=(E5M2,), headroom=2)  # twice the amax, as delayed scaling leaves
GENERIC = Recipe(
    "generic",
    inputs=None,
    p_forward=_ANY_P,
    p_backward=_ANY_P,
    ds_for_dq=_ANY_DS,
    ds_for_dk=_ANY_DS,
    admits_rounded_sum=True,
)
FP8LAB = Recipe(
    "fp8lab",
    inputs=InputCast(E4M3, block=(-1, 1, -1), rule="pow2"),
    p_forward=Rounding(scale=256),
    p_backward=Rounding(block=(64, -1)),
    ds_for_dq=Rounding(block=(1, 128)),
    ds_for_dk=Rounding(block=(64, -1)),
)
RECIPES = {recipe.name: recipe for recipe in (GENERIC, FP8LAB)}


def as_recipe(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str) and recipe in RECIPES:
        return RECIPES[recipe]
    raise ValueError(f"recipe must be a Recipe or one of {', '.join(RECIPES)}, got {recipe!r}")
