"""Draw the errors of kernels whose scales are not known.

Equal values round alike, so their errors do not average out. Replaying the casts at scales drawn
at random shows how large that makes the error on these very inputs.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..arrays import Array
from ..casts import round_to
from ..rounding import Rounding
from .accumulator import dot_error, score_error
from .exact import Strip, row_dot, strips, through_cap
from .noise import DRIFT
from .problem import Key, Problem
from .ranges import Ranges

DRAWS = 16
_TILE = 32
_SHARED = 0.5  # of `dot_error`, which is an upper estimate


def replay(problem: Problem, key: Key, ranges: Ranges, backward: bool) -> dict[str, Array]:
    """`DRAWS` errors of each of the unit's results."""
    unit = problem.unit(key) if backward else replace(problem.unit(key), results=("out", "lse"))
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

    def __init__(self, problem: Problem, key: Key, ranges: Ranges, strip: Strip) -> None:
        self.problem, self.recipe = problem, problem.recipe
        self.key, self.ranges, self.strip = key, ranges, strip
        model = self.recipe.accumulator
        self.s_error = score_error(strip, model)
        if strip.unit.backward:
            error = dot_error(strip["dout"], strip["v"], strip.undropped_dp, model)
            self.dp_error = strip.dropped(error)

    def results(self, draw: int) -> dict[str, Array]:
        recipe, strip = self.recipe, self.strip
        # Queries that share a large component share the accumulator's error on each key too.
        by_key = np.random.default_rng(draw).standard_normal((len(strip.k), 2)) * _SHARED
        by_key = np.asarray(by_key, like=strip.k)
        log_u = strip.log_u + self.s_error * by_key[:, 0]
        p, results = (np.exp(log_u), {}) if strip.unit.given else self._forward(log_u, draw)
        if not strip.unit.backward:
            return results

        delta = self._delta(results.get("out"), draw)
        ds = through_cap(p, strip.tanh) * (strip.dp + self.dp_error * by_key[:, 1] - delta)
        for_dq = for_dk = self._cast(recipe.ds_for_dq, "ds", ds, draw, 3)
        if recipe.ds_for_dk != recipe.ds_for_dq:
            for_dk = self._cast(recipe.ds_for_dk, "ds", ds, draw, 3)
        for_dv = self._cast(recipe.p_backward, "p", strip.masked(p), draw, 4)
        return results | strip.gradients(for_dq, for_dk, for_dv)

    def _forward(self, log_u: Array, draw: int) -> tuple[Array, dict[str, Array]]:
        strip, cast = self.strip, self.recipe.p_forward
        top = log_u.max(1, keepdims=True)
        u = np.exp(log_u - top)
        # Most kernels scale a row's largest P to a value that FP8 holds exactly.
        scale = np.float32(cast.scale or 1)
        exact = ((u == 1) | (strip.u == 1)) & (round_to(np.asarray(scale), cast.format) == scale)

        def rounded_u(site: int) -> Array:
            return np.where(exact, u, self._cast(cast, "u", u, draw, site))

        # The denominator gets a scale of its own, so that one draw stands both for kernels that
        # sum the rounded P, where the two errors partly cancel, and for those that do not.
        total = (rounded_u(5) if self.recipe.admits_rounded_sum else u).sum(1, keepdims=True)
        out = strip.dropped(rounded_u(0)) @ strip.v / total
        return u / total, {"out": out, "lse": strip.top + top + np.log(total)}

    def _delta(self, own_out: Array | None, draw: int) -> Array:
        strip, limit = self.strip, self.strip.unit.out_limit
        if not self.problem.rounds_out:
            return strip.delta
        format, least_step = self.ranges.of_out(strip)
        out = np.clip(strip.out if own_out is None else own_out, -limit, limit)
        stored = _round(out, format.mantissa_bits, least_step * 2.0 ** -_spaced(draw, 1))
        drift = 0 if own_out is None else DRIFT * (2 * _spaced(draw, 2) - 1)
        return row_dot(strip["dout_for_delta"], stored) * (1 + drift)

    def _cast(self, cast: Rounding, name: str, x: Array, draw: int, site: int) -> Array:
        phase: Array | float = _spaced(draw, site)
        if draw % 4 == 3:  # a scale for each tile
            rows, keys = (np.arange(n, like=x) // _TILE for n in x.shape)
            rng = np.random.default_rng([draw, site, self.strip.rows.start])
            phase = np.asarray(rng.random([-(-n // _TILE) for n in x.shape]), like=x)[rows][:, keys]
        where = cast, name, x, self.strip, self.key
        step = np.maximum(self.ranges.step(*where) * 2.0**-phase, 1e-300)
        rounded = _round(x, cast.mantissa_bits, step)
        if cast.scale is None and cast.rule == "amax" and cast.headroom == 1:
            return np.where(np.abs(x) == self.ranges.amax(*where), x, rounded)  # held exactly
        return rounded


def _spaced(draw: int, site: int) -> float:
    """In [0, 1). Irrational strides spread few draws more evenly than chance would."""
    return (draw + 1) * (2, 3, 5, 7, 11, 13)[site] ** 0.5 % 1


def _round(x: Array, mantissa_bits: int, least_step: Array | float) -> Array:
    steps = x / least_step
    exponent = np.maximum(np.frexp(steps)[1] - 1 - mantissa_bits, 0)
    return np.ldexp(np.rint(np.ldexp(steps, -exponent)), exponent) * least_step
