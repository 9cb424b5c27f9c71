"""Draw the errors of kernels whose scales are not known.

Equal values round alike, so their errors do not average out. Replaying the casts at scales drawn
at random shows how large that makes the error on these very inputs.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..arrays import Array
from ..recipes import Rounding
from .exact import Strip, row_dot, strips
from .noise import DRIFT, dot_error, score_error
from .problem import Problem
from .ranges import Ranges

DRAWS = 16
_TILE = 32
_SHARED = 0.5  # of `dot_error`, which is an upper estimate


def replay(
    problem: Problem, key: tuple[int, int], ranges: Ranges, backward: bool
) -> dict[str, Array]:
    """`DRAWS` errors of each of the unit's results."""
    unit = problem.unit(key) if backward else replace(problem.unit(key), dout=None)
    errors = unit.zeros(DRAWS)
    for strip in strips(unit, problem.recipe):
        kernels = _Kernels(problem, key, ranges, strip)
        for number in range(DRAWS):
            strip.add(
                {name: x[number] for name, x in errors.items()},
                {name: x - strip.results[name] for name, x in kernels.results(number).items()},
            )
    return errors


class _Kernels:
    """Imagined kernels on one strip. Each has the same scales in every unit, as a real one may."""

    def __init__(
        self, problem: Problem, key: tuple[int, int], ranges: Ranges, strip: Strip
    ) -> None:
        self.recipe, self.key, self.ranges, self.strip = problem.recipe, key, ranges, strip
        self.s_error = score_error(strip, self.recipe.accumulator)
        if strip.unit.dout is not None:
            self.dp_error = dot_error(strip.dout, strip.v, strip.dp, self.recipe.accumulator)

    def results(self, draw: int) -> dict[str, Array]:
        recipe, strip = self.recipe, self.strip
        # Queries that share a large component share the accumulator's error on each key too.
        by_key = np.random.default_rng(draw).standard_normal((len(strip.k), 2)) * _SHARED
        by_key = np.asarray(by_key, like=strip.k)
        log_u = strip.log_u + self.s_error * by_key[:, 0]
        top = log_u.max(1, keepdims=True)
        u = np.exp(log_u - top)
        # Kernels scale a row's largest P to a value that FP8 holds exactly.
        inexact = (u < 1) & (strip.u < 1)

        def rounded_u(site: int) -> Array:
            return np.where(inexact, self._cast(recipe.p_forward, "p", u, draw, site), u)

        # The denominator gets a scale of its own, so that one draw stands both for kernels that
        # sum the rounded P, where the two errors partly cancel, and for those that do not.
        total = (rounded_u(5) if recipe.admits_rounded_sum else u).sum(1, keepdims=True)
        out = rounded_u(0) @ strip.v / total
        results = {"out": out, "lse": strip.top + top + np.log(total)}
        if strip.unit.dout is None:
            return results

        least_step = recipe.o_format.smallest_step * 2.0 ** -_spaced(draw, 1)
        stored = _round(out, recipe.o_format.mantissa_bits, least_step)
        delta = row_dot(strip.dout, stored) * (1 + DRIFT * (2 * _spaced(draw, 2) - 1))
        p = u / total
        ds = p * (strip.dp + self.dp_error * by_key[:, 1] - delta)
        for_dq = for_dk = self._cast(recipe.ds_for_dq, "ds", ds, draw, 3)
        if recipe.ds_for_dk != recipe.ds_for_dq:
            for_dk = self._cast(recipe.ds_for_dk, "ds", ds, draw, 3)
        results["dq"] = strip.unit.softmax_scale * (for_dq @ strip.k)
        results["dk"] = strip.unit.softmax_scale * (for_dk.T @ strip.q)
        results["dv"] = self._cast(recipe.p_backward, "p", p, draw, 4).T @ strip.dout
        return results

    def _cast(self, cast: Rounding, name: str, x: Array, draw: int, site: int) -> Array:
        phase: Array | float = _spaced(draw, site)
        if draw % 4 == 3:  # a scale for each tile
            rows, keys = (np.arange(n, like=x) // _TILE for n in x.shape)
            rng = np.random.default_rng([draw, site, self.strip.rows.start])
            phase = np.asarray(rng.random([-(-n // _TILE) for n in x.shape]), like=x)[rows][:, keys]
        amax = self.ranges.amax(cast, name, x, self.strip, self.key)
        rounded = _round(x, cast.mantissa_bits, np.maximum(cast.step(amax) * 2.0**-phase, 1e-300))
        if cast.scale is None and cast.headroom == 1:  # the amax itself is then held exactly
            return np.where(np.abs(x) == amax, x, rounded)
        return rounded


def _spaced(draw: int, site: int) -> float:
    """In [0, 1). Irrational strides spread few draws more evenly than chance would."""
    return (draw + 1) * (2, 3, 5, 7, 11, 13)[site] ** 0.5 % 1


def _round(x: Array, mantissa_bits: int, least_step: Array | float) -> Array:
    steps = x / least_step
    exponent = np.maximum(np.frexp(steps)[1] - 1 - mantissa_bits, 0)
    return np.ldexp(np.rint(np.ldexp(steps, -exponent)), exponent) * least_step
