"""Draw the errors of kernels whose scales are not known.

Equal values round alike, so their errors do not average out. Replaying the casts at scales drawn
at random shows how large that makes the error on these very inputs.
"""

from __future__ import annotations

import numpy as np

from ..arrays import Array
from ..recipes import Rounding
from .exact import Strip, row_dot, strips
from .noise import DRIFT
from .problem import Problem
from .ranges import Ranges

DRAWS = 16
_TILE = 32


def replay(problem: Problem, key: tuple[int, int], ranges: Ranges) -> dict[str, Array]:
    """`DRAWS` errors of each of the unit's results."""
    unit = problem.unit(key)
    errors = unit.zeros(DRAWS)
    for strip in strips(unit, problem.recipe):
        for draw in range(DRAWS):
            results = _Draw(problem, key, ranges, strip, draw).results()
            strip.add(
                {name: x[draw] for name, x in errors.items()},
                {name: x - strip.results[name] for name, x in results.items()},
            )
    return {name: x.astype(np.float32) for name, x in errors.items()}


class _Draw:
    """One imagined kernel. A draw picks the same scales in every unit, as a real kernel may."""

    def __init__(
        self, problem: Problem, key: tuple[int, int], ranges: Ranges, strip: Strip, draw: int
    ) -> None:
        self.recipe, self.key, self.ranges, self.strip = problem.recipe, key, ranges, strip
        self.draw = draw
        self.rng = np.random.default_rng([draw, strip.rows.start])

    def results(self) -> dict[str, Array]:
        recipe, strip = self.recipe, self.strip

        def rounded_u(site: int) -> Array:
            """Kernels scale a row's largest P to a value that FP8 holds exactly."""
            return np.where(strip.u < 1, self._cast(recipe.p_forward, "p", strip.u, site), 1)

        # The denominator gets a scale of its own, so that one draw stands both for kernels that
        # sum the rounded P, where the two errors partly cancel, and for those that do not.
        total = rounded_u(5).sum(1, keepdims=True) if recipe.admits_rounded_sum else strip.total
        out = rounded_u(0) @ strip.v / total
        results = {"out": out, "lse": strip.top + np.log(total)}
        if strip.unit.dout is None:
            return results

        dither = self._dither(1)
        stored = _round(out, recipe.o_format.mantissa_bits, recipe.o_format.smallest_step * dither)
        delta = row_dot(strip.dout, stored) * (1 + DRIFT * (2 * self._spaced(2) - 1))
        p = strip.u / total
        ds = p * (strip.dp - delta)
        for_dq = for_dk = self._cast(recipe.ds_for_dq, "ds", ds, 3)
        if recipe.ds_for_dk != recipe.ds_for_dq:
            for_dk = self._cast(recipe.ds_for_dk, "ds", ds, 3)
        results["dq"] = strip.unit.softmax_scale * (for_dq @ strip.k)
        results["dk"] = strip.unit.softmax_scale * (for_dk.T @ strip.q)
        results["dv"] = self._cast(recipe.p_backward, "p", p, 4).T @ strip.dout
        return results

    def _cast(self, cast: Rounding, name: str, x: Array, site: int) -> Array:
        dither: Array | float = self._dither(site)
        if self.draw % 4 == 3:  # a scale for each tile
            rows, keys = (np.arange(n, like=x) // _TILE for n in x.shape)
            tiles = 2.0 ** -self.rng.random([-(-n // _TILE) for n in x.shape])
            dither = np.asarray(tiles, like=x)[rows][:, keys]
        step = self.ranges.step(cast, name, x, self.strip, self.key)
        return _round(x, cast.mantissa_bits, np.maximum(step * dither, 1e-300))

    def _dither(self, site: int) -> float:
        return float(2.0 ** -self._spaced(site))

    def _spaced(self, site: int) -> float:
        """In [0, 1). Irrational strides spread few draws more evenly than chance would."""
        return float((self.draw + 1) * (2, 3, 5, 7, 11, 13)[site] ** 0.5 % 1)


def _round(x: Array, mantissa_bits: int, least_step: Array | float) -> Array:
    steps = x / least_step
    exponent = np.maximum(np.frexp(steps)[1] - 1 - mantissa_bits, 0)
    return np.asarray(np.ldexp(np.rint(np.ldexp(steps, -exponent)), exponent) * least_step)
