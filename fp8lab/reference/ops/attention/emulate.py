"""Attention with a recipe's own roundings: what one kernel that follows it computes."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from ...cores.tensor_core import accumulate
from ...numerics.arrays import Array
from ...numerics.casts import round_to
from ...numerics.formats import FP16, Format
from ...numerics.rounding import InputCast, Rounding
from .exact import Strip, row_dot, strips, through_cap, weighted_mean
from .operands import Operand
from .problem import FORWARD, Key, Problem
from .ranges import Ranges
from .recipes import OUTPUTS, ROUNDINGS

# The tensor core in S and dP, the casts of P and of dS, the tensor core in the sums over tokens,
# and the rounding of the results, also of O on its way to delta.
SITES = ("scores", "p", "ds", "sums", "output")
_BELOW_ANY_LOGIT = -1e300


class Emulation:
    """Only the roundings at `sites` are made; the rest is float64."""

    def __init__(
        self, problem: Problem, keys: list[Key], ranges: Ranges, sites: Collection[str] = SITES
    ) -> None:
        self.problem, self.recipe = problem, problem.recipe
        self.keys, self.ranges, self.sites = keys, ranges, sites
        # Block-scaled matmuls do not go through Hopper's FP8 instruction.
        parts = (self.recipe.inputs, *(getattr(self.recipe, name) for name in ROUNDINGS))
        self.block_scaled = any(part and part.rule.startswith("mx_") for part in parts)

    def results(self) -> dict[str, Array]:
        """In the user's layout, with a natural LSE that is -inf where a row sees no key."""
        problem = self.problem
        results = {name: problem.zeros(name) for name in problem.results}
        if not problem.given:
            self._run(results, FORWARD, {})
        if "dq" in results:
            handed = {name: Operand.of(x).values for name, x in problem.given.items()} or results
            forward = {"lse": problem.view("lse", handed["lse"])}
            if "delta" not in handed:
                forward["out"] = self._for_delta(handed["out"])
            self._run(results, tuple(x for x in results if x not in FORWARD), forward)
        for name in results.keys() & OUTPUTS:
            if "output" in self.sites and (cast := self.recipe.cast_of(name)):
                problem.view(name, results[name])[:] = self._stored(name, results[name], cast)
        return results

    def _for_delta(self, out: Array) -> Array:
        if "output" not in self.sites or not self.problem.rounds_out:
            return self.problem.view("out", out)
        out = round_to(out, self.problem.o_format)
        return self._stored("out", out, self.recipe.cast_of("out_for_delta"))

    def _stored(self, name: str, x: Array, cast: InputCast | None) -> Array:
        return self.problem.cast(name, x, cast).values

    def _run(
        self, results: dict[str, Array], names: tuple[str, ...], forward: dict[str, Array]
    ) -> None:
        for key in self.keys:
            unit = self.problem.unit(key)
            totals = unit.before_strips()
            of_unit = {name: x[self.problem.index(name, key)] for name, x in forward.items()}
            for strip in strips(unit, self.recipe):
                if forward:
                    rows = {name: x[strip.index(name)] for name, x in of_unit.items()}
                    self._backward(strip, key, rows, totals)
                else:
                    strip.add(totals, self.forward(strip, key))
            for name in names:
                self.problem.store(name, key, results[name], totals[name])

    def forward(self, strip: Strip, key: Key) -> dict[str, Array]:
        s, _ = strip.logits(self._dot(strip.operand("q"), strip.operand("k"), "scores"))
        v, rounding = strip.operand("v_for_out"), self.recipe.p_forward
        top = np.full_like(strip.row_max, max(strip.first_maximum, _BELOW_ANY_LOGIT))
        out, total = np.zeros_like(strip.out), np.zeros_like(top)
        tile = self._tile(rounding, 1)
        for start in range(0, s.shape[1], tile)[:: -1 if self.recipe.keys_backward else 1]:
            keys = slice(start, start + tile)
            new_top = np.maximum(top, s[:, keys].max(1, keepdims=True))
            u, rescale, top = np.exp(s[:, keys] - new_top), np.exp(top - new_top), new_top
            total = total * rescale + u.sum(1, keepdims=True)
            u = u if strip.kept is None else u * strip.kept[:, keys]
            out = self._sum(out * rescale, self._cast(rounding, "u", u, strip, key), v[keys])
        total, lse = strip.denominator(top, total)
        return {"out": out * strip.dropout_gain / total, "lse": lse}

    def _backward(
        self, strip: Strip, key: Key, forward: dict[str, Array], totals: dict[str, Array]
    ) -> None:
        recipe, given, operand = self.recipe, strip.unit.given, strip.operand
        s, tanh = strip.logits(self._dot(operand("q"), operand("k"), "scores"))
        log_total = strip.row_max if given else strip.log_total(forward["lse"])
        p, p_sink = np.exp(s - log_total), strip.sink_term(log_total)
        dp = strip.dropped(self._dot(operand("dout"), operand("v"), "scores"))
        if "delta" in given:
            delta = strip.delta
        elif recipe.consistent_delta:
            delta = weighted_mean(p, dp, p_sink)
        else:
            delta = row_dot(strip["dout_for_delta"], forward["out"])
        dp_minus_delta, scale = dp - (delta - strip.dlse), strip.unit.options.softmax_scale
        strip.add(totals, strip.term_gradients(p, dp_minus_delta, p_sink, delta))
        ds = through_cap(p, tanh) * dp_minus_delta
        for result, rounding, name, x, use, factor in (
            ("dq", recipe.ds_for_dq, "ds", ds, "k_for_dq", scale),
            ("dk", recipe.ds_for_dk, "ds", ds, "q_for_dk", scale),
            ("dv", recipe.p_backward, "p", strip.masked(p), "dout_for_dv", strip.dropout_gain),
        ):
            a, b = self._cast(rounding, name, x, strip, key), operand(use)
            a = Operand(a.values * factor, a.descale * factor, a.format)
            tile = self._tile(rounding, int(result == "dq"))
            a, first = (a, 0) if result == "dq" else (a.T, strip.rows.start)
            total = totals[result][strip.index(result)]
            for start in range(-(first % tile), len(b.values), tile):
                part = slice(max(start, 0), start + tile)
                total[:] = self._sum(total, a[:, part], b[part], skipped=max(-start, 0))

    def _tile(self, rounding: Rounding, axis: int) -> int:
        """How many queries (axis 0) or keys go into one dot."""
        tile = self.recipe.key_tile if axis else self.recipe.query_tile
        size = rounding.block[axis] if rounding.block and not self.block_scaled else -1
        return size if 1 < size < tile else tile

    def _cast(self, rounding: Rounding, name: str, x: Array, strip: Strip, key: Key) -> Operand:
        if ("ds" if name == "ds" else "p") not in self.sites:
            return Operand.of(x)
        factor = self.ranges.ds_scale if name == "ds" else 1.0
        amax = self.ranges.amax(rounding, name, x, strip, key)
        descale = np.broadcast_to(rounding.descale(amax * factor) / factor, x.shape)
        format = rounding.format if rounding.format.bits <= 8 else None
        return Operand(round_to(x / descale, rounding.format) * descale, descale, format)

    def _sum(self, total: Array, a: Operand, b: Operand, skipped: int = 0) -> Array:
        """`total + a @ b`."""
        if self.recipe.fast_accumulator:
            return self._dot(a, b.T, "sums", skipped, total)
        return total + self._dot(a, b.T, "sums", skipped)

    def _float_dot(self, a: Array, b: Array, site: str) -> Array:
        def rounded(x: Array, format: Format | None) -> Array:
            if format is None or site not in self.sites:
                return x
            return round_to(x, FP16 if self.problem.half else format)

        b = rounded(b, self.recipe.operand_format)
        if site == "sums":  # `a` is P or dS, which is rounded already
            return a @ b.T
        return rounded(rounded(a, self.recipe.operand_format) @ b.T, self.recipe.score_format)

    def _dot(
        self, a: Operand, b: Operand, site: str, skipped: int = 0, start: Array | None = None
    ) -> Array:
        """`start + a @ b.T`, after `skipped` products of zero. Only FP8 codes with one descale
        along the sum go through the tensor core."""
        modelled = site in self.sites and not self.block_scaled
        left, right = (a.codes(), b.codes()) if modelled else (None, None)
        if not (left and right and a.format and b.format):
            return self._float_dot(a.values, b.values, site) + (0 if start is None else start)
        a_codes, b_codes = (np.pad(x, ((0, 0), (skipped, 0))) for x in (left[0], right[0]))
        descale = left[1] * right[1].T
        acc = None if start is None else start / descale
        formats = a.format, b.format
        return accumulate(a_codes, b_codes, formats, self.recipe.accumulator, acc) * descale
