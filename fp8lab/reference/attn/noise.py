"""The variance and the bias that a recipe's roundings give each result.

Roundings count as independent here; `replay` covers those that fall alike. docs/verdict.md derives
the terms. A name that starts with `v` is a variance.
"""

from __future__ import annotations

import numpy as np

from ..arrays import Array
from ..formats import FP16
from ..recipes import Rounding
from ..tensor_core import TensorCore
from .exact import Strip, row_dot
from .problem import Problem, Unit
from .ranges import Ranges

# A sound kernel's results may be this much too small or too large as a whole. The accumulator's cut
# toward zero takes up to 0.4% of a promoted sum, and rounding to nearest favours one side a little.
DRIFT = 0.005
_FLOAT32 = 2.0**-22  # a few roundings of float32 arithmetic


class Noise:
    """The budget of one unit, strip by strip."""

    def __init__(self, problem: Problem, unit: Unit, key: tuple[int, int], ranges: Ranges) -> None:
        self.recipe, self.half, self.key, self.ranges = problem.recipe, problem.half, key, ranges
        self.cut = 2.0**-self.recipe.accumulator.fraction_bits
        # Equal rows round alike, so their errors add up in full.
        self.equal_keys = _multiplicity(unit.k.values, unit.v.values)
        if unit.dout is not None:
            self.equal_queries = _multiplicity(unit.q.values, unit.dout.values)

    def of(self, strip: Strip) -> tuple[dict[str, Array], dict[str, Array]]:
        """The strip's part of each result's variance, and of its bias, DRIFT aside."""
        recipe, p, v, out = self.recipe, strip.p, strip.v, strip.out
        repeats = self.equal_keys[strip.keys]

        # Errors in the scores move P itself; its cast moves only the operand of P·V.
        s_error = score_error(strip, recipe.accumulator)
        raised = np.exp(np.minimum(strip.log_u + 3 * s_error - np.log(strip.total), np.log(3)))
        v_score = ((raised - p) / 3) ** 2
        step = self._step(recipe.p_forward, "p", p, strip) / strip.total
        v_cast, flushed = _rounding(p, recipe.p_forward, step)
        v_cast *= repeats
        v_moved = v_score * repeats

        v_out = v_cast @ v**2
        float32 = _FLOAT32 * (1 + np.abs(strip.top) + np.log(strip.total))
        v_lse = v_moved.sum(1, keepdims=True) + float32**2
        out_bias = flushed @ np.abs(v)
        lse_bias = 2 * (row_dot(p, s_error) + float32)
        if recipe.admits_rounded_sum:
            v_out = np.maximum(v_out, _scatter(v_cast, v, out))
            v_lse += row_dot(v_cast, strip.u < 1)
            lost = flushed.sum(1, keepdims=True)
            out_bias += lost * np.abs(out)
            lse_bias += lost
        v_out += _scatter(v_moved, v, out) + self._sum_variance(p, v)
        variance, bias = {"out": v_out, "lse": v_lse}, {"out": out_bias, "lse": lse_bias}
        if strip.unit.dout is not None:
            v_delta = self._delta_variance(strip, v_cast, v_moved, flushed)
            self._backward(strip, v_score, v_lse + lse_bias**2, v_delta, variance, bias)
        return variance, bias

    def _delta_variance(self, strip: Strip, v_cast: Array, v_moved: Array, flushed: Array) -> Array:
        """Delta comes from the kernel's own O. Its error is shared by a whole row of dS."""
        g2, dout, out = strip.g**2, strip.dout, strip.out
        v_delta = row_dot(v_cast, strip.dp**2)
        if self.recipe.admits_rounded_sum:
            v_delta = np.maximum(v_delta, row_dot(v_cast, g2))
        v_stored = (out * 2.0**-self.recipe.o_format.mantissa_bits) ** 2 / 12
        least_step = (FP16 if self.half else self.recipe.o_format).smallest_step
        v_stored += np.minimum(np.abs(out), least_step / 2) ** 2
        drifted = (DRIFT * row_dot(dout, out)) ** 2 / 3 + row_dot(flushed, strip.dp) ** 2
        return v_delta + row_dot(v_moved, g2) + row_dot(dout**2, v_stored) + drifted

    def _backward(
        self,
        strip: Strip,
        v_score: Array,
        v_lse: Array,
        v_delta: Array,
        variance: dict[str, Array],
        bias: dict[str, Array],
    ) -> None:
        recipe, p, q, k, dout = self.recipe, strip.p, strip.q, strip.k, strip.dout
        scale, p2, ds2 = strip.unit.softmax_scale, p**2, strip.ds**2
        equal_keys = self.equal_keys[strip.keys]
        equal_queries = self.equal_queries[strip.rows, strip.head, None]

        v_dp = dot_error(dout, strip.v, strip.dp, recipe.accumulator) ** 2
        v_delta = v_delta + row_dot(p, v_dp)
        v_own = p2 * v_dp + v_score * strip.g**2  # an element's own error, before the cast
        v_shared = p2 * v_delta + v_lse * ds2  # its part of the errors of its row
        size = np.sqrt(ds2 + v_own + v_shared)
        largest = np.sqrt(ds2 + 9 * (v_own + v_shared))

        def cast(rounding: Rounding, name: str) -> tuple[Array, Array]:
            usual, most = (p, p) if name == "p" else (size, largest)
            return _rounding(usual, rounding, self._step(rounding, name, most, strip))

        v_cast, flushed = cast(recipe.ds_for_dq, "ds")
        v_dq = ((v_cast + v_own) * equal_keys) @ k**2 + v_delta * (p @ k) ** 2
        v_dq += self._sum_variance(size, k)
        variance["dq"] = scale**2 * v_dq + v_lse * strip.results["dq"] ** 2
        bias["dq"] = scale * (flushed @ np.abs(k))

        if recipe.ds_for_dk != recipe.ds_for_dq:
            v_cast, flushed = cast(recipe.ds_for_dk, "ds")
        variance["dk"] = scale**2 * (((v_cast + v_own + v_shared) * equal_queries).T @ q**2)
        bias["dk"] = scale * (flushed.T @ np.abs(q))

        v_cast, flushed = cast(recipe.p_backward, "p")
        variance["dv"] = ((v_cast + v_score + p2 * v_lse) * equal_queries).T @ dout**2
        bias["dv"] = flushed.T @ np.abs(dout)

    def _step(self, cast: Rounding, name: str, x: Array, strip: Strip) -> Array:
        return cast.step(self.ranges.amax(cast, name, x, strip, self.key))

    def _sum_variance(self, weights: Array, b: Array) -> Array:
        """Of `weights @ b`, promoted. It matters only in long sums, where the casts average out."""
        return (2 * self.cut * (weights @ np.abs(b))) ** 2


def dot_error(a: Array, b: Array, dots: Array, model: TensorCore) -> Array:
    """The deviation of `dots = a @ b.T`, summed in the tensor core with no promotion.

    Each of n products is cut to a step set by the largest product, or by the sum. The cuts add at
    random if the products' signs are mixed, and in line if they are not.
    """
    n = a.shape[1]
    return 2.0**-model.fraction_bits * np.sqrt(n / 8 * (a**2 @ b.T**2) + (n / 10 * dots) ** 2)


def score_error(strip: Strip, model: TensorCore) -> Array:
    return strip.unit.softmax_scale * dot_error(strip.q, strip.k, strip.dots, model)


def drift(name: str, exact: Array) -> Array:
    return np.zeros_like(exact) if name == "lse" else DRIFT * np.abs(exact)


def _rounding(size: Array, cast: Rounding, step: Array) -> tuple[Array, Array]:
    """The variance of casting values of this size, and those of them that may flush to zero."""
    half = step / 2
    variance = size**2 * (4.0**-cast.mantissa_bits / 12) + np.minimum(size, half) ** 2
    return variance, size * (size <= half)


def _scatter(weights: Array, v: Array, out: Array) -> Array:
    """The sum over keys of `weights * (v - out) ** 2`."""
    spread = weights @ v**2 - 2 * out * (weights @ v) + out**2 * weights.sum(1, keepdims=True)
    return np.maximum(spread, 0)


def _multiplicity(a: Array, b: Array) -> Array:
    """For each row of `a` and `b` side by side, how many rows are equal to it."""
    rows = np.concatenate([a, b], axis=-1)
    fingerprint = (rows * np.sqrt(np.arange(rows.shape[-1], like=a) + np.pi)).sum(-1)
    _, inverse, counts = np.unique(fingerprint, return_inverse=True, return_counts=True)
    return counts[inverse].reshape(fingerprint.shape)
