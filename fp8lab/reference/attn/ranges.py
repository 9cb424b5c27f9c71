"""The scales that a recipe gives P and dS."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ..arrays import Array
from ..blocks import Blocks
from ..recipes import Rounding
from .exact import Strip, strips
from .problem import Problem


class Ranges:
    """An amax over a head or the whole tensor takes a pass of its own, made only if asked for."""

    def __init__(self, problem: Problem, keys: list[tuple[int, int]]) -> None:
        self._problem, self._keys = problem, keys

    def amax(
        self, cast: Rounding, name: str, x: Array, strip: Strip, key: tuple[int, int]
    ) -> Array:
        """What the cast brings to the format's maximum. `x` is the strip's "p" or "ds"."""
        if cast.scale is not None:
            return np.full((1, 1), cast.format.max / cast.scale, like=x)
        if cast.block is None:
            return np.full((1, 1), self._of_tensor[name], like=x)
        if cast.block[0] == -1:
            return np.full((1, 1), self._of_heads[name][key, strip.head], like=x)
        skipped = strip.rows.start % cast.block[0]  # rows of the first tile that see no key
        magnitudes = np.pad(np.abs(x), ((skipped, 0), (0, 0)))
        blocks = Blocks(magnitudes.shape, cast.block)
        amax = blocks.spread(blocks.reduce(magnitudes))
        return amax[skipped:] if len(amax) > 1 else amax

    @cached_property
    def _of_tensor(self) -> dict[str, float]:
        return {name: max(heads.values()) for name, heads in self._of_heads.items()}

    @cached_property
    def _of_heads(self) -> dict[str, dict[tuple[tuple[int, int], int], float]]:
        found: dict[str, dict[tuple[tuple[int, int], int], float]] = {"p": {}, "ds": {}}
        delta_error = 2.0 ** -(self._problem.recipe.p_forward.mantissa_bits + 1)
        for key in self._keys:
            for strip in strips(self._problem.unit(key), self._problem.recipe):
                # Where dS is nearly zero, the error of the kernel's delta sets its amax.
                ds = strip.p * (np.abs(strip.g) + delta_error * np.abs(strip.dp))
                for name, x in (("p", strip.p), ("ds", ds)):
                    so_far = found[name].get((key, strip.head), 0.0)
                    found[name][key, strip.head] = max(so_far, float(x.max()))
        return found
