"""Draw the errors of kernels whose scales are not known.

Equal values round alike, so their errors do not average out. Replaying the casts at scales drawn
at random shows how large that makes the error on these very inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, lru_cache

import numpy as np

from ...contract.limits import REPLAYS
from ...cores.errors import dot_error
from ...numerics.arrays import Array
from ...numerics.casts import round_to
from ...numerics.rounding import Rounding
from .exact import Strip, row_dot, strips, through_cap
from .noise import DRIFT, score_error
from .problem import FORWARD, SUMMED, Key, Problem
from .ranges import Ranges
from .recipes import Recipe

_TILE = 32
_LEAST_LOG = -60  # under this, float32 products would be subnormal, which is slow
_MOST_LOG = 20  # scores that round otherwise than in the forward can give a P far above 1
_FOR_GRADIENTS = ("k_for_dq", "q_for_dk", "dout_for_dv")
_SHARED = 0.5  # the share of `dot_error`, an upper estimate, that all queries have in common


class Replays:
    """A stack of errors for each of a unit's results. Each pass is drawn when first asked for."""

    def __init__(self, problem: Problem, key: Key, ranges: Ranges) -> None:
        self._problem, self._key, self._ranges = problem, key, ranges

    def of(self, name: str) -> Array:
        return (self._forward if name in FORWARD else self._backward)[name]

    @cached_property
    def _forward(self) -> dict[str, Array]:
        if self._problem.given:
            return {}
        return self._drawn(FORWARD, _Kernels.forward)

    @cached_property
    def _backward(self) -> dict[str, Array]:
        def errors(kernels: _Kernels, draw: int) -> dict[str, Array]:
            rows = kernels.strip.index("out")
            return kernels.backward(draw, {name: x[draw][rows] for name, x in forward.items()})

        forward = self._forward
        return self._drawn(tuple(x for x in self._problem.results if x not in FORWARD), errors)

    def _drawn(
        self, names: tuple[str, ...], errors: Callable[[_Kernels, int], dict[str, Array]]
    ) -> dict[str, Array]:
        unit = replace(self._problem.unit(self._key), results=names)
        found = unit.zeros(REPLAYS)
        for strip in strips(unit, self._problem.recipe):
            kernels = _Kernels(self._problem, self._key, self._ranges, strip)
            for draw in range(REPLAYS):
                strip.add({name: x[draw] for name, x in found.items()}, errors(kernels, draw))
        return found


class _Kernels:
    """Sound kernels with random scales, run on one strip. Kernel number `draw` has the same scales
    in every unit, as a real one may.

    Matrices are float32, for speed, in units of their largest element.
    """

    def __init__(self, problem: Problem, key: Key, ranges: Ranges, strip: Strip) -> None:
        self.problem, self.recipe = problem, problem.recipe
        self.key, self.ranges, self.strip = key, ranges, strip
        model = self.recipe.accumulator
        self.log_u = _single(np.where(strip.log_u < _LEAST_LOG, -np.inf, strip.log_u))
        # The roundings of the operands are not drawn as noise, but made.
        self.s_error = _single(score_error(strip, _without_operand_format(self.recipe)))
        uses = _FOR_GRADIENTS if strip.unit.backward else ("v_for_out",)
        self.operands = {use: _normalised(strip[use]) for use in uses}
        self.tops = strip.u == 1
        if strip.unit.backward:
            error = dot_error(strip["dout"], strip["v"], strip.undropped_dp, model)
            largest = max(np.abs(strip.dp).max(), np.abs(strip.delta).max(), error.max())
            self.dp_size = float(largest) or 1.0
            self.dp_error = _single(strip.dropped(error) / self.dp_size)
            self.dp_minus_delta = _single(strip.dp_minus_delta / self.dp_size)
            self.ds = _single(strip.ds / self.dp_size)
            self.p = _single(strip.p)
            self.tanh = None if strip.tanh is None else _single(strip.tanh)

    def backward(self, draw: int, forward: dict[str, Array]) -> dict[str, Array]:
        """`forward` has that pass's errors in this draw, unless its results were given."""
        recipe, strip = self.recipe, self.strip
        p, p_sink = self._log_u(draw, 1), strip.p_sink
        if forward:
            lse_error = forward["lse"] * strip.lse_share
            p -= _single(lse_error + np.log(strip.total))
            p_sink = p_sink * np.exp(-lse_error)
        np.exp(np.minimum(p, _MOST_LOG, out=p), out=p)
        ds = self.dp_error * self._by_key(draw)[1]
        ds += self.dp_minus_delta
        if recipe.operand_format:
            dp = self._rounded("dout", draw, 1) @ self._rounded("v", draw, 1).T
            ds += _single(strip.dropped(dp - strip.undropped_dp) / self.dp_size)
        delta_error = self._delta_error(forward.get("out"), draw)
        ds -= _single(delta_error / self.dp_size)
        of_terms = {}
        if set(strip.unit.results) & set(SUMMED):
            dp_minus_delta, delta = ds * np.float64(self.dp_size), strip.delta + delta_error
            found = strip.term_gradients(p, dp_minus_delta, p_sink, delta)
            exact = strip.term_gradients(self.p, strip.dp_minus_delta, strip.p_sink, strip.delta)
            of_terms = {name: x - exact[name] for name, x in found.items()}
        ds *= through_cap(p, self.tanh)
        for_dq = for_dk = self._cast(recipe.ds_for_dq, "ds", ds, draw, 3) - self.ds
        if recipe.ds_for_dk != recipe.ds_for_dq:
            for_dk = self._cast(recipe.ds_for_dk, "ds", ds, draw, 3) - self.ds
        for_dv = strip.masked(self._cast(recipe.p_backward, "p", strip.masked(p), draw, 4) - self.p)
        scale = strip.unit.options.softmax_scale * self.dp_size
        errors = {
            "dq": self._times(for_dq, "k_for_dq", scale),
            "dk": self._times(for_dk.T, "q_for_dk", scale),
            "dv": self._times(for_dv.T, "dout_for_dv", strip.dropout_gain),
        }
        if recipe.operand_format:
            k, q, dout = (self._rounded(use, draw, 1) - strip[use] for use in _FOR_GRADIENTS)
            errors["dq"] += scale * (self.ds @ k)
            errors["dk"] += scale * (self.ds.T @ q)
            errors["dv"] += strip.dropped(self.p).T @ dout
        return errors | of_terms

    def forward(self, draw: int) -> dict[str, Array]:
        strip, cast, log_u = self.strip, self.recipe.p_forward, self._log_u(draw, 0)
        top = np.maximum(log_u.max(1, keepdims=True), strip.first_maximum - strip.row_max)
        top = _single(np.where(strip.empty, 0, top))
        log_u -= top
        u = np.exp(log_u, out=log_u)
        # Most kernels scale a row's largest P to a value that FP8 holds exactly.
        exact = (u == 1) | self.tops if _holds_scale(cast) else False

        def rounded_u(site: int) -> Array:
            rounded = self._cast(cast, "u", u, draw, site)
            np.copyto(rounded, u, where=exact)
            return rounded

        # The denominator gets a scale of its own, so that one draw stands both for kernels that
        # sum the rounded P, where the two errors partly cancel, and for those that do not.
        total = (rounded_u(5) if self.recipe.admits_rounded_sum else u).sum(1, keepdims=True)
        total, lse = strip.denominator(strip.row_max + top, total.astype(np.float64))
        out = self._times(strip.masked(rounded_u(0)), "v_for_out", strip.dropout_gain) / total
        if self.recipe.operand_format:
            out += strip.dropped(strip.p) @ (self._rounded("v_for_out", draw, 0) - strip.v)
        with np.errstate(invalid="ignore"):
            return {"out": out - strip.out, "lse": np.where(strip.empty, 0, lse - strip.lse)}

    def _by_key(self, draw: int) -> Array:
        """Queries that share a large component share the accumulator's error on each key too."""
        return np.asarray(_key_errors(draw, len(self.strip.k)), like=self.strip.k)

    def _log_u(self, draw: int, backward: int) -> Array:
        strip, log_u = self.strip, self.s_error * self._by_key(draw)[0]
        log_u += self.log_u
        if self.recipe.operand_format:
            dots = self._rounded("q", draw, backward) @ self._rounded("k", draw, backward).T
            log_u += through_cap((dots - strip.dots) * strip.unit.options.softmax_scale, strip.tanh)
        return log_u

    def _rounded(self, use: str, draw: int, backward: int) -> Array:
        """An operand that was scaled and rounded to `operand_format`. Each pass has its scales."""
        assert self.recipe.operand_format
        scale = 2.0 ** _spaced(draw + REPLAYS * backward, "qkvd".index(use[0]))
        return round_to(self.strip[use] * scale, self.recipe.operand_format) / scale

    def _times(self, x: Array, use: str, factor: float) -> Array:
        values, unit = self.operands[use]
        return (x @ values) * np.float64(unit * factor)

    def _delta_error(self, out_error: Array | None, draw: int) -> Array:
        strip, limit = self.strip, self.strip.unit.out_limit
        if not self.problem.rounds_out:
            return np.zeros_like(strip.delta)
        format, least_step = self.ranges.of_out(strip)
        out = np.clip(strip.out if out_error is None else strip.out + out_error, -limit, limit)
        least_step = least_step * 2.0 ** -_spaced(draw, 1)
        exponent = np.maximum(np.frexp(out / least_step)[1] - 1 - format.mantissa_bits, 0)
        step = np.ldexp(np.ones_like(out) * least_step, exponent)
        drift = 0 if out_error is None else DRIFT * (2 * _spaced(draw, 2) - 1)
        delta = row_dot(strip["dout_for_delta"], np.rint(out / step) * step)
        return delta * (1 + drift) - strip.delta

    def _cast(self, cast: Rounding, name: str, x: Array, draw: int, site: int) -> Array:
        dither: Array | float = 2.0 ** -_spaced(draw, site)
        if draw % 4 == 3:  # a scale for each tile
            rng = np.random.default_rng([draw, site, self.strip.rows.start])
            tiles = np.asarray(2.0 ** -rng.random([-(-n // _TILE) for n in x.shape], "f"), like=x)
            dither = tiles.repeat(_TILE, 0).repeat(_TILE, 1)[: len(x), : x.shape[1]]
        unit = np.float64(self.dp_size if name == "ds" else 1)
        where = cast, name, x * unit if cast.block else np.ones((), like=x), self.strip, self.key
        step = _single(np.clip(self.ranges.step(*where) / unit, 1e-28, 1e28))
        if cast.scale is None and cast.rule != "amax":  # the grid does not follow each amax
            step = np.exp2(np.floor(np.log2(step)))
        step = step * dither
        rounded = _round(x / step, cast.mantissa_bits)
        rounded *= step
        if cast.scale is None and cast.rule == "amax" and cast.headroom == 1:
            amax = _single(self.ranges.amax(*where) / unit)  # it is held exactly
            np.copyto(rounded, x, where=np.abs(x) == amax)
        return rounded


@lru_cache(16)
def _without_operand_format(recipe: Recipe) -> Recipe:
    return replace(recipe, operand_format=None)


def _single(x: Array) -> Array:
    return x.astype(np.float32)


def _normalised(x: Array) -> tuple[Array, float]:
    unit = float(np.abs(x).max(initial=0)) or 1.0
    return _single(x / unit), unit


@cache
def _holds_scale(cast: Rounding) -> bool:
    scale = np.asarray(cast.scale or 1, np.float32)
    return bool(round_to(scale, cast.format) == scale)


@lru_cache(4 * REPLAYS)
def _key_errors(draw: int, keys: int) -> Array:
    return _single(np.random.default_rng(draw).standard_normal((keys, 2)).T * _SHARED).copy()


def _spaced(draw: int, site: int) -> float:
    """In [0, 1). Irrational strides spread few draws more evenly than chance would."""
    return (draw + 1) * (2, 3, 5, 7, 11, 13)[site] ** 0.5 % 1


def _round(steps: Array, mantissa_bits: int) -> Array:
    """Round float32 counts of the smallest step in place, by adding a number whose last bit is
    the step at their size."""
    magic = (steps.view(np.int32) & 0x7F800000).view(np.float32)
    np.maximum(magic, 2.0**mantissa_bits, out=magic)
    magic *= 1.5 * 2.0 ** (23 - mantissa_bits)
    steps += magic
    steps -= magic
    return steps
