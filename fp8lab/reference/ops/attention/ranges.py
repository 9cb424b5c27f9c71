"""The scales that a recipe gives P, dS and the output from which delta is taken."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ...numerics.arrays import Array
from ...numerics.formats import Format
from ...numerics.rounding import Rounding
from .exact import Strip, row_dot, strips
from .problem import Key, Problem


class Ranges:
    """Finds the amax that sets each such scale, and the steps and limits that follow from it.

    An amax over a head or over the whole tensor takes an extra pass, which is made only on demand.
    In the methods, `name` is "u" for the forward's unnormalised P, "p" for the backward's P, or
    "ds". The dS that they take and give never includes the softmax scale.
    """

    def __init__(self, problem: Problem, keys: list[Key]) -> None:
        self._problem, self._keys = problem, keys
        self.ds_scale = problem.options.softmax_scale if problem.recipe.ds_includes_scale else 1.0
        self.ds_scale = self.ds_scale or 1.0  # with a scale of 0, dS is never used

    def amax(self, cast: Rounding, name: str, x: Array, strip: Strip, key: Key) -> Array:
        """The amax that sets the scale of each element of `x`, which is a matrix of the strip."""
        if cast.scale is not None:
            return np.zeros((1, 1), like=x) + self.limit(cast, name)
        if cast.block is None or cast.block[0] == -1:
            return self._whole(cast, name, x, strip, key)
        skipped = strip.rows.start % cast.block[0]  # rows of the first tile that see no key
        (rows, keys), (high, wide) = x.shape, cast.block
        wide = keys if wide == -1 else wide
        padding = (skipped, -(skipped + rows) % high), (0, -keys % wide)
        sizes = np.pad(np.abs(x), padding) if np.any(padding) else np.abs(x)
        tiles = sizes.reshape(len(sizes) // high, high, sizes.shape[1] // wide, wide)
        amax = tiles.max(3).max(1).repeat(high, 0)[skipped : skipped + rows]
        return amax if wide >= keys else amax.repeat(wide, 1)[:, :keys]

    def step(self, cast: Rounding, name: str, x: Array, strip: Strip, key: Key) -> Array:
        """An upper bound on the gap between the cast's subnormal values."""
        # The rows of a forward tile each have a running maximum of their own.
        unknown = cast.any_tiling or (name == "u" and cast.block and cast.block[0] != 1)
        find = self._whole if unknown and cast.scale is None else self.amax
        factor = self.ds_scale if name == "ds" else 1.0
        return cast.step(find(cast, name, x, strip, key) * factor) / factor

    def limit(self, cast: Rounding, name: str) -> float:
        """Where the cast saturates."""
        if cast.scale is None:
            return np.inf
        return cast.format.max / cast.scale / (self.ds_scale if name == "ds" else 1.0)

    def of_out(self, strip: Strip) -> tuple[Format, Array | float]:
        """The format in which O reaches delta, and its smallest step."""
        cast = self._problem.recipe.cast_of("out_for_delta")
        if cast is None:
            return self._problem.o_format, self._problem.o_format.smallest_step
        format = cast.element
        if cast.descale:
            return format, format.smallest_step * cast.descale
        by_row = cast.block and cast.block[:2] == (1, 1)
        amax = np.abs(strip.out).max(1, keepdims=True) if by_row else self._of_tensor["out"]
        return format, np.maximum(2 * amax * (format.smallest_step / format.max), 1e-300)

    def _whole(self, cast: Rounding, name: str, x: Array, strip: Strip, key: Key) -> Array:
        if name == "u":
            return np.zeros((1, 1), like=x) + 1
        amax = self._of_heads[name][key, strip.head] if cast.block else self._of_tensor[name]
        return np.zeros((1, 1), like=x) + amax

    @cached_property
    def _of_tensor(self) -> dict[str, float]:
        found = {name: max(heads.values(), default=0) for name, heads in self._of_heads.items()}
        if self._problem.sampled is None:
            return found
        # Heads outside the sample may set the scales. Their larger inputs bound by how much.
        problem = self._problem

        def growth(use: str) -> float:
            x = problem.operands.get(use)
            own = x and max(
                np.abs(x.values[problem.index(use, key)]).max(initial=0) for key in self._keys
            )
            return float(np.abs(x.values).max() / own) if x and own else 1.0

        of_v = 2 * growth("v_for_out")
        return {"p": 1.0, "ds": found["ds"] * of_v * growth("dout"), "out": found["out"] * of_v}

    @cached_property
    def _of_heads(self) -> dict[str, dict[tuple[Key, int], float]]:
        found: dict[str, dict[tuple[Key, int], float]] = {"p": {}, "ds": {}, "out": {}}
        problem = self._problem
        p_error = 2.0 ** -(problem.recipe.p_forward.mantissa_bits + 1)
        o_cast = problem.recipe.cast_of("out_for_delta") if problem.rounds_out else None
        for key in self._keys:
            for strip in strips(problem.unit(key, offloaded=True), problem.recipe, low=True):
                # Where dS is nearly zero, the error of the kernel's delta sets its amax.
                g = np.abs(strip.dp_minus_delta) + p_error * np.abs(strip.dp)
                if o_cast:
                    spread = np.sqrt(row_dot(strip["dout"] ** 2, strip.out**2))
                    g += spread * 2.0**-o_cast.element.mantissa_bits
                sizes = {"p": strip.p, "ds": strip.ds_factor * g, "out": abs(strip.out)}
                for name, x in sizes.items():
                    so_far = found[name].get((key, strip.head), 0.0)
                    found[name][key, strip.head] = max(so_far, float(x.max()))
        return found
