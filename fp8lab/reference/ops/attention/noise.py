"""The variance and the bias that a recipe's roundings give each result.

Roundings count as independent here; `replay` covers those that fall alike. docs/verdict.md derives
the terms. A name that starts with `v_` is a variance.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ...contract.expected import Expected
from ...contract.limits import ANY_FINITE_VALUE, ELEMENT_LIMIT
from ...cores.errors import FastSum, dot_error, fast_sum
from ...numerics.arrays import Array, on_host
from ...numerics.formats import BF16, Format
from ...numerics.rounding import Rounding
from .exact import HIDING_BIAS, Strip, Unit, row_dot, through_cap, weighted_mean
from .problem import Key, Problem
from .ranges import Ranges
from .recipes import Recipe

# A sound kernel's results may be this much too small or too large as a whole. The accumulator's cut
# toward zero takes up to 0.4% of a promoted sum, and rounding to nearest favours one side a little.
DRIFT = 0.005
_FLOAT32 = 2.0**-22  # a few roundings of float32 arithmetic
_TANH_ERROR = 2.0**-12  # the relative deviation of a GPU's fast tanh
_LEAST_P = 2.0**-120  # float32 may flush a smaller exponential to zero


class Amaxes:
    """The amaxes that cuDNN reports, each with the interval in which rounding may leave it."""

    def __init__(self) -> None:
        self._lowest_exact_highest: dict[str, Array] = defaultdict(lambda: np.zeros(3))

    def note(self, name: str, exact: Array, noise: Array, bias: Array | float = 0.0) -> None:
        """Include a part of the tensor `name` in its amax."""
        size, slack = np.abs(exact), ELEMENT_LIMIT * noise + bias
        found = [float((size + side * slack).max()) if size.size else 0 for side in (-1, 0, 1)]
        self._lowest_exact_highest[name] = np.maximum(self._lowest_exact_highest[name], found)

    def expected(self, name: str) -> Expected:
        lowest, exact, highest = self._lowest_exact_highest[name]
        return Expected(np.asarray(exact), bias=max(highest - exact, exact - lowest))


class Noise:
    """The budget of one unit, strip by strip. It notes the amaxes of P and dS on the way."""

    def __init__(
        self, problem: Problem, unit: Unit, key: Key, ranges: Ranges, amaxes: Amaxes | None
    ) -> None:
        self.problem, self.recipe, self.key = problem, problem.recipe, key
        self.ranges, self.amaxes, self.model = ranges, amaxes, problem.recipe.accumulator
        self.variance, self.bias = unit.zeros(), unit.zeros()
        if unit.sinks is not None:  # for the queries that no strip holds
            sizes = replace(unit, dlse=None if unit.dlse is None else np.abs(unit.dlse))
            for name, x in sizes.before_strips().items():
                self.bias[name] += 2 * _FLOAT32 * np.where(np.isfinite(x), np.abs(x), 0)
        self.signed_bias = unit.zeros() if self.recipe.fast_accumulator else {}
        self.so_far = unit.zeros() if self.recipe.operand_format else {}
        self.least_step = problem.o_format.smallest_step  # it matters in float16
        self.over_queries: dict[str, FastSum] = {}
        # Equal rows round alike, so their errors add up in full.
        values = {use: x.values for use, x in unit.operands.items()}
        self.equal_keys = _multiplicity(values["k"], values["v_for_out"])
        if unit.backward:
            self.equal_queries = _multiplicity(values["q"], values["dout"])
            if self.recipe.fast_accumulator:
                for name in ("dk", "dv"):
                    self.over_queries[name] = FastSum(self.bias[name][:, 0], self.model)

    def totals(self) -> tuple[dict[str, Array], dict[str, Array], dict[str, Array]]:
        """Each result's variance, its bias apart from DRIFT, and the signed part of that bias."""
        variance, signed_bias = dict(self.variance), dict(self.signed_bias)
        for name, fast in self.over_queries.items():
            variance[name] = variance[name] + fast.budget[0][:, None]
            signed_bias[name] = fast.budget[1][:, None]
        bias = {name: x + abs(signed_bias.get(name, 0)) for name, x in self.bias.items()}
        return variance, bias, signed_bias

    def add(self, strip: Strip) -> None:
        # Errors in the scores move P itself; its cast moves only the operand of P·V.
        s_error = score_error(strip, self.recipe)
        raised = np.exp(np.minimum(strip.log_u + 3 * s_error - np.log(strip.total), math.log(3)))
        v_score = ((raised - strip.p) / 3) ** 2
        finite_top = np.where(np.isfinite(strip.row_max), strip.row_max, 0)
        if strip.bias is not None:
            finite_top = np.maximum(finite_top, -HIDING_BIAS)
        float32 = _FLOAT32 * (1 + np.abs(finite_top) + np.log(strip.total))
        if strip.bias is not None:
            self._hidden_rows(strip)
        if strip.unit.given:
            v_lse, v_delta = (2 * float32) ** 2, np.zeros_like(float32)
        else:
            v_lse, v_delta = self._forward(strip, s_error, v_score, float32)
        if self.amaxes and not strip.unit.given:
            deviation = np.sqrt(v_score + strip.p**2 * v_lse)
            self.amaxes.note("p", strip.dropped(strip.p), strip.dropped(deviation))
        if strip.unit.backward and strip.unit.consistent_delta:
            # The forward's roundings do not reach this delta. Those of the scores move its weights.
            v_moved = v_score * self.equal_keys[strip.keys]
            total = np.maximum(strip.p.sum(1, keepdims=True) + strip.p_sink, 1e-100)
            v_delta = row_dot(v_moved, (strip.dp - strip.delta) ** 2) / total**2
            v_delta += (4 * _FLOAT32 * weighted_mean(strip.p, np.abs(strip.dp), strip.p_sink)) ** 2
            self._backward(strip, v_score, v_lse, v_delta)
        elif strip.unit.backward:
            self._backward(strip, v_score, v_lse, v_delta + self._stored_variance(strip))

    def _hidden_rows(self, strip: Strip) -> None:
        """Where a finite bias hides every key of a row, float32 loses the scores in it. Sound
        kernels then give any mean of V, or zeros, and their backward's P need not sum to 1."""
        top = np.maximum(strip.top_score, strip.sink)
        hidden = (top <= -HIDING_BIAS) & (top > -np.inf)
        if not hidden.any():
            return
        if strip.unit.backward:
            used = hidden & (strip["dout"].any(1, keepdims=True) | (strip.dlse != 0))
            if used.any():
                raise ValueError(
                    f"dout must be zero in a row whose keys are all hidden by a finite bias, as "
                    f"sound kernels' gradients differ there; query "
                    f"{strip.rows.start + int(used.argmax())} of a sequence is such a row. Set "
                    "dout to zero in padded rows, as a loss does, or hide keys by -inf or mask="
                )
        if not strip.unit.given:
            strip.add(self.bias, {"out": hidden * ANY_FINITE_VALUE})

    def _forward(
        self, strip: Strip, s_error: Array, v_score: Array, float32: Array
    ) -> tuple[Array, Array]:
        """Returns the mean square errors that the forward leaves in the LSE and in delta."""
        recipe, p, v, out = self.recipe, strip.p, strip.v, strip.out
        repeats = self.equal_keys[strip.keys]
        v_cast, lost = self._cast(recipe.p_forward, "u", strip.u, strip.u, strip)
        v_cast, lost = v_cast * (repeats / strip.total**2), lost / strip.total
        v_moved = v_score * repeats

        v_out = strip.dropped(v_cast, 2) @ v**2
        v_lse = v_moved.sum(1, keepdims=True)
        if recipe.operand_format:  # all keys share the rounding of q
            shared = row_dot(strip.q**2, (p @ strip.k) ** 2) * strip.unit.options.softmax_scale**2
            v_lse += shared * _relative_variance(recipe.operand_format)
        out_bias = strip.dropped(lost) @ np.abs(v)
        lse_bias = 2 * row_dot(p, s_error)
        if recipe.admits_rounded_sum:
            v_out = np.maximum(v_out, _scatter(v_cast, strip))
            v_lse += row_dot(v_cast, strip.u < 1)
            all_lost = lost.sum(1, keepdims=True)
            out_bias += all_lost * np.abs(out)
            lse_bias += all_lost
        v_sum, signed_bias = self._over_keys(strip.dropped(p), strip.dropped(p), v)
        v_out += _scatter(v_moved, strip) + v_sum
        share = strip.lse_share
        strip.add(self.variance, {"out": v_out, "lse": v_lse / share**2 + float32**2})
        strip.add(self.bias, {"out": out_bias, "lse": lse_bias / share + 2 * float32})
        v_lse, lse_bias = v_lse + float32**2, lse_bias + 2 * float32
        strip.add(self.signed_bias, {"out": signed_bias} if self.signed_bias else {})
        if not strip.unit.backward:
            return v_lse + lse_bias**2, np.zeros_like(v_lse)

        # Delta comes from the kernel's own O. Its error is shared by a whole row of dS.
        g2, dout = (strip.dp - strip.delta) ** 2, strip["dout_for_delta"]
        v_delta = row_dot(v_cast, strip.dp**2)
        if recipe.admits_rounded_sum:
            v_delta = np.maximum(v_delta, row_dot(v_cast, g2))
        v_delta += (DRIFT * row_dot(dout, out)) ** 2 / 3 + row_dot(lost, strip.dp) ** 2
        if recipe.fast_accumulator:
            v_delta += row_dot(dout**2, v_sum + signed_bias**2)
            v_delta += row_dot(dout, signed_bias) ** 2
        return v_lse + lse_bias**2, v_delta + row_dot(v_moved, g2)

    def _stored_variance(self, strip: Strip) -> Array:
        """The variance that delta gets from the rounding of the stored output."""
        if "delta" in strip.unit.given:
            return (_FLOAT32 * strip.delta) ** 2
        v_stored = (_FLOAT32 * strip.out) ** 2
        if self.problem.rounds_out:
            format, least_step = self.ranges.of_out(strip)
            v_stored += (strip.out * 2.0**-format.mantissa_bits) ** 2 / 12
            v_stored += np.minimum(np.abs(strip.out), least_step / 2) ** 2
        return row_dot(strip["dout_for_delta"] ** 2, v_stored)

    def _backward(self, strip: Strip, v_score: Array, v_lse: Array, v_delta: Array) -> None:
        recipe, p, factor = self.recipe, strip.p, strip.ds_factor
        q, k, dout = strip["q_for_dk"], strip["k_for_dq"], strip["dout_for_dv"]
        scale, factor2, ds2 = strip.unit.options.softmax_scale, factor**2, strip.ds**2
        equal_keys = self.equal_keys[strip.keys]
        equal_queries = self.equal_queries[strip.rows, strip.head, None]

        dp_error = product_error(strip["dout"], strip["v"], strip.undropped_dp, recipe)
        v_dp = strip.dropped(dp_error) ** 2
        v_dp += self.least_step**2 / 4 if recipe.score_format else 0
        v_delta = v_delta + row_dot(p, v_dp)
        # An element's own error before the cast, and its part of the errors of its row.
        v_own = factor2 * v_dp + self._ds_factor_variance(strip, v_score) * strip.dp_minus_delta**2
        v_shared = factor2 * v_delta + v_lse * ds2
        size = np.sqrt(ds2 + v_own + v_shared)
        largest = np.sqrt(ds2 + 9 * (v_own + v_shared))
        if self.amaxes:
            self.amaxes.note("ds", scale * strip.ds, scale * np.sqrt(v_own + v_shared))

        v_cast, lost = self._cast(recipe.ds_for_dq, "ds", size, largest, strip)
        v_sum, signed_bias = self._over_keys(strip.ds, size, k)
        v_dq = ((v_cast + v_own) * equal_keys) @ k**2 + v_delta * (factor @ k) ** 2 + v_sum
        variance = {"dq": scale**2 * v_dq + v_lse * strip.results["dq"] ** 2}
        bias = {"dq": scale * (lost @ np.abs(k))}
        strip.add(self.signed_bias, {"dq": scale * signed_bias} if self.signed_bias else {})

        if recipe.ds_for_dk != recipe.ds_for_dq:
            v_cast, lost = self._cast(recipe.ds_for_dk, "ds", size, largest, strip)
        variance["dk"] = scale**2 * (((v_cast + v_own + v_shared) * equal_queries).T @ q**2)
        bias["dk"] = scale * (lost.T @ np.abs(q))

        v_cast, lost = self._cast(recipe.p_backward, "p", p, p, strip)
        v_p = strip.dropped(v_cast + v_score + p**2 * v_lse, 2)
        variance["dv"] = (v_p * equal_queries).T @ dout**2
        bias["dv"] = strip.dropped(lost).T @ np.abs(dout)
        if recipe.operand_format:
            self._stored_sums(strip)
        strip.add(self.variance, variance)
        strip.add(self.bias, bias)
        if "dsinks" in self.variance:
            v_own = (v_lse + _relative_variance(BF16)) * (strip.delta - strip.dlse) ** 2
            v_rows = strip.p_sink**2 * (v_delta + v_own) * equal_queries
            lost = _LEAST_P * (1 + np.abs(strip.delta - strip.dlse))
            strip.add(self.variance, {"dsinks": v_rows.sum(0, keepdims=True)})
            strip.add(self.bias, {"dsinks": lost.sum(0, keepdims=True)})
        if "dbias" in self.variance:
            self._dbias(strip, p**2 * v_dp + v_score * strip.dp_minus_delta**2, v_lse, v_delta)
        if self.over_queries:
            self.over_queries["dk"].add(scale * strip.ds.T, q, strip.keys)
            self.over_queries["dv"].add(strip.dropped(p).T, dout, strip.keys)

    def _stored_sums(self, strip: Strip) -> None:
        """A 16-bit kernel may keep the gradients in its output's dtype, and add to them after each
        tile and each head. torch's does on a CPU, with tiles of these sizes."""
        queries = strip.unit.sizes[0]
        down = len(strip.q) / (32 if queries < 192 else 64 if queries < 768 else 256)
        for name, tiles in (("dq", len(strip.k) / 512), ("dk", down), ("dv", down)):
            part, total = strip.results[name], self.so_far[name][strip.index(name)]
            # The mean square of a random walk from `total` to `total + part`.
            squares = (total**2 + (total + part) ** 2) / 2 + np.mean(part**2, 1, keepdims=True) / 6
            total += part
            variance = squares * _relative_variance(self.problem.o_format) + self.least_step**2 / 4
            strip.add(self.variance, {name: tiles * variance})
            strip.add(self.bias, {name: np.minimum(np.abs(part), self.least_step / 2)})

    def _dbias(self, strip: Strip, v_own: Array, v_lse: Array, v_delta: Array) -> None:
        """dbias is taken before dS is cast, but each term may be stored in 16 bits and summed
        later. `v_own` is each term's own variance; the other two are shared by a row."""
        p, terms = strip.p, strip.p * strip.dp_minus_delta
        queries, _, keys = strip.unit.bias_shape
        v_own = v_own + terms**2 * _relative_variance(BF16)
        least = _LEAST_P * (1 + np.abs(strip.dp_minus_delta)) + self.least_step
        lost = np.where(np.abs(terms) < least * 2**10, least, 0) * (p > 0)
        if keys == 1:
            v_own = v_own * self.equal_keys[strip.keys]
            p, terms, v_own = (x.sum(1, keepdims=True) for x in (p, terms, v_own))
        variance = v_own + p**2 * v_delta + terms**2 * v_lse
        if queries == 1:
            variance *= self.equal_queries[strip.rows, strip.head, None]
        strip.add(self.variance, {"dbias": strip.summed_like_bias(variance)})
        strip.add(self.bias, {"dbias": strip.summed_like_bias(lost)})

    def _ds_factor_variance(self, strip: Strip, v_score: Array) -> Array:
        tanh, options = strip.tanh, strip.unit.options
        if tanh is None:
            return v_score
        error = product_error(strip.q, strip.k, strip.dots, self.recipe) * options.softmax_scale
        of_tanh = error / options.softcap * (1 - tanh**2) + _TANH_ERROR * np.abs(tanh)
        return through_cap(np.sqrt(v_score), tanh) ** 2 + (2 * strip.p * tanh * of_tanh) ** 2

    def _cast(
        self, cast: Rounding, name: str, size: Array, largest: Array, strip: Strip
    ) -> tuple[Array, Array]:
        """The variance of casting values of this size, and what may flush to zero or be clipped.
        A rounding of the matmul's other operand errs in the same proportion, so it is included."""
        half = self.ranges.step(cast, name, largest, strip, self.key) / 2
        relative = _relative_variance(cast) + _relative_variance(self.recipe.operand_format)
        variance = size**2 * relative + np.minimum(size, half) ** 2
        lost, limit = size * (size <= half), self.ranges.limit(cast, name)
        if limit < np.inf and size.max() > limit:
            lost = lost + np.maximum(size - limit, 0)
        return variance, lost

    def _over_keys(self, a: Array, size: Array, b: Array) -> tuple[Array, Array]:
        """The variance and the signed bias that the accumulator gives `a @ b`. For a promoted sum
        this matters only if it is long, so that the errors of the casts average out."""
        model = self.model if self.recipe.p_forward.format.bits <= 8 else self.model.half
        variance = (2 * model.unit * (size @ np.abs(b))) ** 2
        if not self.recipe.fast_accumulator:
            return variance, np.zeros_like(variance)
        fast_variance, signed_bias = fast_sum(a, b, self.model)
        return variance + fast_variance, signed_bias


def product_error(a: Array, b: Array, dots: Array, recipe: Recipe) -> Array:
    """The deviation of `dots = a @ b.T`: the tensor core's, that of rounding both operands, and
    that of storing the result after each of up to four steps, such as its scale and its bias."""
    error = dot_error(a, b, dots, recipe.accumulator)
    if recipe.operand_format:
        error = np.sqrt(error**2 + 2 * _relative_variance(recipe.operand_format) * (a**2 @ b.T**2))
    if recipe.score_format:
        error = np.sqrt(error**2 + 4 * _relative_variance(recipe.score_format) * dots**2)
    return error


def score_error(strip: Strip, recipe: Recipe) -> Array:
    """The deviation of the logits."""
    options = strip.unit.options
    error = options.softmax_scale * product_error(strip.q, strip.k, strip.dots, recipe)
    if strip.tanh is not None:
        of_tanh = _TANH_ERROR * np.abs(strip.tanh) + _FLOAT32
        error = error * (1 - strip.tanh**2) + options.softcap * of_tanh
    if strip.bias is not None:  # the sum with it is rounded
        error += max(_FLOAT32, _relative_variance(recipe.score_format) ** 0.5) * np.minimum(
            np.abs(strip.bias), HIDING_BIAS
        )
    return error


def drift(name: str, exact: Array) -> Array:
    return np.zeros_like(exact) if name == "lse" else DRIFT * np.abs(exact)


def _relative_variance(rounding: Rounding | Format | None) -> float:
    """That of one rounding, over the square of the value."""
    return 4.0**-rounding.mantissa_bits / 12 if rounding else 0.0


def _scatter(weights: Array, strip: Strip) -> Array:
    """The sum over keys of `weights * (v - out) ** 2`, with each v as dropout leaves it."""
    v, out = strip.v, strip.out
    spread = strip.dropped(weights, 2) @ v**2 - 2 * out * (strip.dropped(weights) @ v)
    return np.maximum(spread + out**2 * weights.sum(1, keepdims=True), 0)


def _multiplicity(a: Array, b: Array) -> Array:
    """For each row of `a` and `b` side by side, how many rows are equal to it."""
    rows = np.concatenate([a, b], axis=-1)
    fingerprint = (rows * np.sqrt(np.arange(rows.shape[-1], like=a) + np.pi)).sum(-1)
    _, inverse, counts = np.unique(on_host(fingerprint), return_inverse=True, return_counts=True)
    return np.asarray(counts[inverse].reshape(fingerprint.shape), like=a)
