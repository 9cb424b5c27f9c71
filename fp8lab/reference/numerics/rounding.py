"""The parts of a recipe: casts of whole tensors, and casts inside the kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .arrays import Array, check_choice
from .casts import coded_format
from .formats import E4M3, Format
from .scaling import CASTS, RULES, check_amax_bounds


@dataclass(frozen=True)
class InputCast:
    """How a kernel quantizes a whole tensor itself.

    `block` is (tokens, heads, channels) within one sequence, -1 for all; None is one scale for the
    whole tensor. With `per_kv_head`, the block counts KV heads, so query heads that read one KV
    head share its scale. `rule`, `cast` and `amax_floor` are those of `quantize`. A `descale` is
    fixed by the caller, and takes the rule's place.
    """

    format: Format | str = E4M3
    block: tuple[int, int, int] | None = None
    rule: str = "amax"
    cast: str = "multiply"
    amax_floor: float = 0.0
    per_kv_head: bool = False
    descale: float | None = None

    def __post_init__(self) -> None:
        coded_format(self.format)
        check_choice(self.rule, RULES, "rule")
        check_choice(self.cast, CASTS, "cast")
        check_amax_bounds(self.amax_floor, math.inf)
        _check_block(self.block, ("tokens", "heads", "channels"))
        if self.per_kv_head and self.block is None:
            raise ValueError("per_kv_head needs a block, got block=None")
        if self.descale is not None and not (0 < self.descale < math.inf and self.block is None):
            raise ValueError(
                f"descale must be positive and have no block, got {self.descale} with {self.block}"
            )

    @property
    def element(self) -> Format:
        return coded_format(self.format)


@dataclass(frozen=True)
class Rounding:
    """A cast inside the kernel, of P or dS.

    Values are multiplied by `scale`. If that is None, each `block` of (queries, keys) of a head,
    -1 for all, gets a scale from its amax, or from `amax_floor` if that is larger; no block means
    the whole tensor. The rule "amax" brings the amax to the format's maximum; "pow2" and
    "mx_rceil" take the largest power of two that clips nothing.

    A kernel may deviate from this and still pass: it may use a format in `admits`, a scale up to
    `headroom` times smaller, and with `any_tiling`, blocks of any size and origin within a head.
    """

    format: Format = E4M3
    scale: float | None = None
    block: tuple[int, int] | None = None
    admits: tuple[Format, ...] = ()
    headroom: float = 1.0
    rule: str = "amax"
    amax_floor: float = 0.0
    any_tiling: bool = False

    def __post_init__(self) -> None:
        for format in (self.format, *self.admits):
            if not isinstance(format, Format):
                raise TypeError(f"format and admits must be Formats such as E4M3, got {format!r}")
        _check_block(self.block, ("queries", "keys"))
        check_choice(self.rule, ("amax", "pow2", "mx_rceil"), "rule")
        check_amax_bounds(self.amax_floor, math.inf)
        if self.scale is not None and not (self.scale > 0 and self.block is None):
            raise ValueError(
                f"scale must be positive and have no block, got {self.scale} with {self.block}"
            )
        if not self.headroom >= 1:
            raise ValueError(f"headroom must be at least 1, got {self.headroom}")

    @property
    def mantissa_bits(self) -> int:
        """The fewest mantissa bits of any format that is admitted."""
        return min(format.mantissa_bits for format in (self.format, *self.admits))

    def descale(self, amax: Array) -> Array:
        """The descale of a block with this amax."""
        descale = np.maximum(amax, self.amax_floor) / self.format.max
        descale = np.where(descale > 0, descale, 1)
        if self.scale is None and self.rule != "amax":
            half, exponent = np.frexp(descale)
            return np.ldexp(np.ones_like(half), exponent - (half == 0.5))
        return descale

    def step(self, amax: Array) -> Array:
        """A bound on the gap between the smallest values of a block with this amax, over every
        format and scale that is admitted."""
        share = max(format.smallest_step / format.max for format in (self.format, *self.admits))
        unused = 2 if self.scale is None and self.rule != "amax" else 1
        return np.maximum(amax, self.amax_floor) * (share * self.headroom * unused)


def _check_block(block: tuple[int, ...] | None, axes: tuple[str, ...]) -> None:
    if block is not None and not (
        isinstance(block, tuple)
        and len(block) == len(axes)
        and all(isinstance(n, int) and (n > 0 or n == -1) for n in block)
    ):
        raise ValueError(f"block must be ({', '.join(axes)}), each positive or -1, got {block!r}")
