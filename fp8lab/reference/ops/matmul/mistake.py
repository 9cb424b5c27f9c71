"""One way to get a matmul wrong, and its replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from ...contract.expected import Expected, Place
from ...contract.suspects import Clue
from ...numerics.arrays import Array
from ...numerics.casts import round_to, step_at
from ...numerics.formats import Format
from .emulate import dequantized, emulated_product
from .operands import Operand, step_depth
from .problem import Group, Problem
from .solve import solve

Edit = Callable[[Operand, Operand], tuple[Operand, Operand]]


@dataclass(frozen=True)
class Mistake:
    """The `problem` that the kernel solves instead, with each group's operands after an `edit`.
    `narrow_sum` rounds every so many products: the sum as "values" or "codes", or each "part"."""

    kind: str
    message: str
    problem: Problem
    edit: Edit | None = None
    narrow_sum: tuple[Format, int, str] | None = None


def _product(mistake: Mistake, a: Operand, b: Operand, with_step: bool) -> tuple[Array, Array]:
    """With the step of the roundings on the way, if that is asked for."""
    if mistake.problem.pinned:
        return emulated_product(a, b, mistake.problem.fast), np.zeros(())
    if mistake.narrow_sum is None:
        return dequantized(a) @ dequantized(b).T, np.zeros(())
    format, tile, what = mistake.narrow_sum
    total, largest = np.zeros(()), np.zeros(())
    if a.deep or b.deep:
        tile = min(tile, step_depth(a, b))
    left, right = a.codes.astype(np.float64), b.codes.astype(np.float64).T
    for at in range(0, len(right), tile):
        if not at or a.deep or b.deep:
            unit = a.descale_at(at)[:, None] * b.descale_at(at)
        part = left[:, at : at + tile] @ right[at : at + tile]
        if what == "part":
            part = round_to(part, format)
            total = total + part * unit
            if with_step:
                largest = np.hypot(largest, step_at(part, format) * unit / 2)
        else:
            grid = unit if what == "codes" else np.ones(())
            total = round_to((total + part * unit) / grid, format) * grid
            if with_step:
                largest = np.maximum(largest, step_at(total / grid, format) * np.abs(grid))
    return total, largest


def _edited(mistake: Mistake) -> Problem:
    if mistake.edit is None:
        return mistake.problem
    layout = mistake.problem.layout
    groups = [Group(g.number, *mistake.edit(g.a, g.b), g.rows) for g in layout.groups]
    return replace(mistake.problem, layout=replace(layout, groups=groups))


def glance_of(mistake: Mistake, clue: Clue) -> Array:
    problem, columns = mistake.problem, clue.index[-1][0]
    leading = problem.layout.shape[:-1]
    values, places = np.zeros(clue.index[0].shape), np.full(leading, -1)
    places[tuple(axis[:, 0] for axis in clue.index[:-1])] = np.arange(len(values))
    for group in problem.layout.groups:
        into = places[group.rows]
        rows = np.flatnonzero(into >= 0)
        if len(rows):
            a, b = group.a[rows], group.b[columns]
            edited = mistake.edit(a, b) if mistake.edit else (a, b)
            values[into[rows]] = _product(mistake, *edited, with_step=False)[0]
    epilogue = problem.epilogue
    if epilogue.bias is not None:
        epilogue = replace(epilogue, bias=epilogue.bias[columns])
    return epilogue.emulated(values)[1]


def results_of(
    mistake: Mistake, right: Expected, places: Sequence[tuple[str, Place]]
) -> dict[str, Expected]:
    """`right` is the output with no mistake."""
    problem = _edited(mistake)
    if not mistake.narrow_sum or right.noise is None:
        numbers = {place.get("group") for _, place in places}
        return {"out": solve(problem, numbers.pop() if len(numbers) == 1 else None)["out"]}
    # The tensor core's own errors decide some of the roundings.
    out = copy(right)
    out.exact, out.noise = right.exact.copy(), right.noise.copy()
    for group in problem.layout.groups:
        total, step = _product(mistake, group.a, group.b, with_step=True)
        out.exact[group.rows] = problem.epilogue.emulated(total)[1]
        step = step * abs(problem.epilogue.out_scale)
        out.noise[group.rows] = np.hypot(out.noise[group.rows], step)
    return {"out": out}
