"""Attention with a recipe's own roundings: what one kernel that follows it computes."""

from __future__ import annotations

import numpy as np

from ..arrays import Array
from ..casts import round_to
from ..formats import FP16
from ..recipes import Recipe, Rounding
from ..tensor_core import accumulate
from .exact import Strip, row_dot, strips
from .operands import Operand
from .problem import Problem
from .ranges import Ranges


def emulate(problem: Problem, key: tuple[int, int], ranges: Ranges) -> dict[str, Array]:
    unit = problem.unit(key)
    totals = unit.zeros()
    for strip in strips(unit, problem.recipe):
        strip.add(totals, _emulate_strip(problem, key, ranges, strip))
    return totals


def _emulate_strip(
    problem: Problem, key: tuple[int, int], ranges: Ranges, strip: Strip
) -> dict[str, Array]:
    recipe, unit = problem.recipe, strip.unit
    q, k, v = unit.q[strip.rows, strip.head], unit.k[strip.keys], unit.v[strip.keys]
    s = np.where(strip.seen, unit.softmax_scale * _dot(q, k, recipe), -np.inf)

    def cast(rounding: Rounding, name: str, x: Array) -> Operand:
        amax = ranges.amax(rounding, name, x, strip, key)
        descale = np.broadcast_to(np.where(amax > 0, amax, 1) / rounding.format.max, x.shape)
        return Operand(round_to(x / descale, rounding.format) * descale, descale, rounding.format)

    top, total, out = np.full_like(strip.top, -np.inf), np.zeros_like(strip.top), 0 * strip.out
    for start in range(0, s.shape[1], recipe.key_tile):
        keys = slice(start, start + recipe.key_tile)
        new_top = np.maximum(top, s[:, keys].max(1, keepdims=True))
        u, rescale, top = np.exp(s[:, keys] - new_top), np.exp(top - new_top), new_top
        total = total * rescale + u.sum(1, keepdims=True)
        out = out * rescale + _dot(cast(recipe.p_forward, "p", u), v[keys].T, recipe)
    results = {"out": out / total, "lse": top + np.log(total)}
    if unit.dout is None:
        return results

    dout = unit.dout[strip.rows, strip.head]
    stored = round_to(results["out"], FP16 if problem.half else recipe.o_format)
    p = np.exp(s - results["lse"])
    ds = p * (_dot(dout, v, recipe) - row_dot(dout.values, stored))
    by_key, by_query = (recipe.key_tile, 0), (recipe.query_tile, strip.rows.start)
    scale = unit.softmax_scale
    results["dq"] = scale * _promoted(cast(recipe.ds_for_dq, "ds", ds), k, *by_key, recipe)
    results["dk"] = scale * _promoted(cast(recipe.ds_for_dk, "ds", ds).T, q, *by_query, recipe)
    results["dv"] = _promoted(cast(recipe.p_backward, "p", p).T, dout, *by_query, recipe)
    return results


def _promoted(a: Operand, b: Operand, tile: int, first: int, recipe: Recipe) -> Array:
    """`a @ b` in tiles of the summed axis, whose first index is `first`."""
    total = np.zeros_like(a.values, shape=(len(a.values), b.values.shape[1]))
    for start in range(-(first % tile), len(b.values), tile):
        part = slice(max(start, 0), start + tile)
        total += _dot(a[:, part], b[part].T, recipe, skipped=max(-start, 0))
    return total


def _dot(a: Operand, b: Operand, recipe: Recipe, skipped: int = 0) -> Array:
    """`a @ b.T`, after `skipped` products of zero. Only FP8 codes go through the tensor core."""
    left, right = a.codes(), b.codes()
    if not (left and right and a.format and b.format):
        return a.values @ b.values.T
    a_codes, b_codes = (np.pad(x, ((0, 0), (skipped, 0))) for x in (left[0], right[0]))
    sums = accumulate(a_codes, b_codes, (a.format, b.format), recipe.accumulator)
    return sums * left[1] * right[1].T
