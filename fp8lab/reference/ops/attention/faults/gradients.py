"""Faults that only a backward pass can have."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ....contract.fault import Fault
from ....numerics.arrays import Array
from ....numerics.rounding import Rounding
from ..exact import Strip, Unit
from ..operands import Operand
from ..problem import Key, Problem
from .rerun import as_subclass, fault
from .softmax import truncated, unscaled

_LN2 = math.log(2)


@dataclass(frozen=True)
class _OtherCasts(Unit):
    """dS and P go through these functions on their way into the gradients' matmuls."""

    cast_ds: Callable[[Array], Array] = np.asarray
    cast_p: Callable[[Array], Array] = np.asarray

    def strip(self, head: int, rows: slice, keys: slice) -> Strip:
        strip = super().strip(head, rows, keys)
        ds, p = self.cast_ds(strip.ds), self.cast_p(strip.masked(strip.p))
        of_terms = strip.term_gradients(strip.p, strip.dp_minus_delta, strip.p_sink, strip.delta)
        strip.results = strip.gradients(ds, p) | of_terms
        return strip


def faults(problem: Problem) -> Iterator[Fault]:
    """The problem must have the forward's results as given."""

    def times(name: str, factor: float, unit: Unit, problem: Problem, key: Key) -> Unit:
        source = "out" if name == "delta" and name not in unit.given else name
        return replace(unit, given={**unit.given, source: unit.given[source] * factor})

    for factor, how in ((0.0, "left out"), (-1.0, "added")):
        message = f"delta is {how}: dS = P * (dP - delta), with delta = rowsum(O * dO)"
        yield fault(problem, "missing_delta", how, message, partial(times, "delta", factor))
    for factor, function, base in ((1 / _LN2, "exp", "base-2"), (_LN2, "exp2", "natural")):
        message = f"P is recomputed by {function} against a {base} LSE: use one base in both passes"
        yield fault(problem, "lse_base", function, message, partial(times, "lse", factor))
    if problem.dlse is not None:
        message = "the LSE's gradient is ignored: dS = P * (dP - delta + dlse)"
        yield fault(problem, "missing_delta", "dlse", message, dlse=None)
    own = problem.options.softmax_scale
    for scale in {problem.shape.dim**-0.5, own * _LN2, own / _LN2} - {own}:
        message = f"the softmax scale is {scale:.4g}, not {own:.4g}: use the forward's"
        options = problem.options._replace(softmax_scale=scale)
        yield fault(problem, "softmax_scale", "backward", message, options=options)
    if problem.shape.group > 1:
        yield from _sums_over_groups(problem)
    yield from _casts(problem)


def _sums_over_groups(problem: Problem) -> Iterator[Fault]:
    def weighted(weights: Array, unit: Unit, problem: Problem, key: Key) -> Unit:
        changed = {
            use: Operand.of(unit.operands[use].values * weights[:, None])
            for use in ("q_for_dk", "dout_for_dv")
        }
        return replace(unit, operands={**unit.operands, **changed})

    group = problem.shape.group
    ways = {
        "hold only the last query head of each group": np.eye(group)[-1],
        "hold only the first query head of each group": np.eye(group)[0],
        "are the mean over each group of query heads": np.full(group, 1 / group),
    }
    if group > 2:
        ways["miss the last query head of each group"] = 1 - np.eye(group)[-1]
    for what, weights in ways.items():
        message = f"dK and dV {what}: they must be the sum over the whole group"
        edit = partial(weighted, weights)
        yield fault(problem, "gqa_reduction", what, message, edit, only=("dk", "dv"))


def _casts(problem: Problem) -> Iterator[Fault]:
    of_ds, scale = ("dq", "dk"), problem.options.softmax_scale or 1.0
    # dS may be cast before or after it is multiplied by the softmax scale.
    for factor, fixed in {x * scale**n: x for x in (1.0, 256.0) for n in (0, 1)}.items():
        # The kernel's own errors decide some of the roundings, so the budget has the coarse step.
        cast = Rounding(scale=factor)
        recipe = replace(problem.recipe, ds_for_dq=cast, ds_for_dk=cast, ds_includes_scale=False)
        edit = as_subclass(_OtherCasts, cast_ds=lambda x, by=factor: unscaled(x * by) / by)
        how = "unscaled" if fixed == 1 else f"at a fixed scale of {fixed:g}"
        message = f"dS is cast to e4m3 {how}, and underflows: scale it by its amax first"
        yield fault(problem, "underflow", f"ds {how}", message, edit, only=of_ds, recipe=recipe)
    message = "P is cast to e4m3 unscaled for dV, and underflows: multiply it by 256 first"
    recipe = replace(problem.recipe, p_backward=Rounding(scale=1))
    edit = as_subclass(_OtherCasts, cast_p=unscaled)
    yield fault(problem, "underflow", "p_unscaled", message, edit, only=("dv",), recipe=recipe)
    message = "P's cast rounds toward zero: round to nearest even"
    edit = as_subclass(_OtherCasts, cast_p=truncated)
    yield fault(problem, "rounding_mode", "p_truncated", message, edit, only=("dv",))
    for limit in (448 / 256 * 2.0**exponent for exponent in range(-12, 3)):
        edit = as_subclass(_OtherCasts, cast_ds=lambda x, top=limit: np.clip(x, -top, top))
        message = f"dS clips at about {limit:.2g}: lower its scale, or take that from its amax"
        yield fault(problem, "saturation", "ds_clipped", message, edit, only=of_ds)
