"""Mistakes that only a backward pass can make."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ....numerics.arrays import Array
from ....numerics.rounding import Rounding
from ..exact import Strip
from ..operands import Operand
from ..problem import Key, Problem
from ..unit import Unit
from .mistake import Mistake, setting, truncated, unscaled

_OF_KEYS = ("dk", "dv")


def mistakes(problem: Problem) -> Iterator[Mistake]:
    """`problem` has the forward's results as given."""

    def times(name: str, factor: float, problem: Problem, key: Key, unit: Unit) -> Unit:
        source = "out" if name == "delta" and name not in unit.given else name
        return replace(unit, given={**unit.given, source: unit.given[source] * factor})

    formula = "dS = P * (dP - delta), with delta = rowsum(O * dO)"
    yield Mistake("missing_delta", f"delta is left out: {formula}", partial(times, "delta", 0))
    yield Mistake("missing_delta", f"delta is added: {formula}", partial(times, "delta", -1))
    for factor, which in ((1 / math.log(2), "base-2"), (math.log(2), "natural")):
        function = "exp" if which == "base-2" else "exp2"
        message = (
            f"P is recomputed by {function} against a {which} LSE: use one base in both passes"
        )
        yield Mistake("lse_base", message, partial(times, "lse", factor))
    own = problem.options.softmax_scale
    for scale in {problem.shape.dim**-0.5, own * math.log(2), own / math.log(2)} - {own}:
        message = f"the softmax scale is {scale:.4g}, not {own:.4g}: use the forward's"
        changes = {"options": problem.options._replace(softmax_scale=scale)}
        yield Mistake("softmax_scale", message, None, changes)
    if problem.shape.group > 1:
        yield from _groups(problem.shape.group)
    yield from _casts(problem)


def _groups(group: int) -> Iterator[Mistake]:
    def weighted(weights: Array, problem: Problem, key: Key, unit: Unit) -> Unit:
        changed = {
            use: Operand.of(unit.operands[use].values * weights[:, None])
            for use in ("q_for_dk", "dout_for_dv")
        }
        return replace(unit, operands={**unit.operands, **changed})

    for weights, what in (
        (np.eye(group)[-1], "hold only the last query head of each group"),
        (np.eye(group)[0], "hold only the first query head of each group"),
        (np.full(group, 1 / group), "are the mean over each group of query heads"),
        (1 - np.eye(group)[-1], "miss the last query head of each group"),
    )[: 3 + (group > 2)]:
        message = f"dK and dV {what}: they must be the sum over the whole group"
        yield Mistake("gqa_reduction", message, partial(weighted, weights), only=_OF_KEYS)


def _casts(problem: Problem) -> Iterator[Mistake]:
    def of(site: str, cast: Callable[[Array], Array]) -> Callable[..., Unit]:
        def spoil(strip: Strip, name: str, x: Array) -> Array:
            return cast(x) if name == site else x

        return setting(spoil=spoil)

    of_ds, scale = ("dq", "dk"), problem.options.softmax_scale
    # The kernel's own errors decide some of the roundings, so the budget has the coarse step too.
    scales = {x * (scale or 1.0) ** n: x for x in (1.0, 256.0) for n in (0, 1)}
    for factor, fixed in scales.items():
        coarse = Rounding(scale=factor)
        recipe = replace(
            problem.recipe, ds_for_dq=coarse, ds_for_dk=coarse, ds_includes_scale=False
        )
        edit = of("ds", partial(lambda factor, x: unscaled(x * factor) / factor, factor))
        how = "unscaled" if fixed == 1 else f"at a fixed scale of {fixed:g}"
        message = f"dS is cast to e4m3 {how}, and underflows: scale it by its amax first"
        yield Mistake("underflow", message, edit, {"recipe": recipe}, of_ds)
    message = "P is cast to e4m3 unscaled for dV, and underflows: multiply it by 256 first"
    recipe = replace(problem.recipe, p_backward=Rounding(scale=1))
    yield Mistake("underflow", message, of("p", unscaled), {"recipe": recipe}, ("dv",))
    message = "P's cast rounds toward zero: round to nearest even"
    yield Mistake("rounding_mode", message, of("p", truncated), only=("dv",))
    for exponent in range(-12, 3):
        limit = 448 / 256 * 2.0**exponent
        edit = of("ds", partial(lambda limit, x: np.clip(x, -limit, limit), limit))
        message = f"dS clips at about {limit:.2g}: lower its scale, or take that from its amax"
        yield Mistake("saturation", message, edit, only=of_ds)
