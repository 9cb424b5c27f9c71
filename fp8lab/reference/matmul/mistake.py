"""One way to get a matmul wrong, and its replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Array
from ..casts import round_to, step_at
from ..expected import Expected, Place
from ..formats import Format
from ..suspects import Clue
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


def _product(mistake: Mistake, a: Operand, b: Operand) -> tuple[Array, Array]:
    """With the step of the roundings on the way."""
    if mistake.problem.pinned:
        return emulated_product(a, b, mistake.problem.fast), np.zeros(())
    if mistake.narrow_sum is None:
        return dequantized(a) @ dequantized(b).T, np.zeros(())
    format, tile, what = mistake.narrow_sum
    total, largest = np.zeros(()), np.zeros(())
    if a.deep or b.deep:
        tile = min(tile, step_depth(a, b))
    for at in range(0, a.codes.shape[1], tile):
        unit = a.descale_at(at)[:, None] * b.descale_at(at)
        part = a.codes[:, at : at + tile].astype(np.float64) @ b.codes[:, at : at + tile].T
        if what == "part":
            total = total + round_to(part, format) * unit
            largest = np.hypot(largest, step_at(round_to(part, format), format) * unit / 2)
        else:
            grid = unit if what == "codes" else np.ones(())
            total = round_to((total + part * unit) / grid, format) * grid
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
    wanted = np.ravel_multi_index([axis[:, 0] for axis in clue.index[:-1]], leading)
    values, numbers = np.zeros(clue.index[0].shape), np.arange(np.prod(leading)).reshape(leading)
    for group in problem.layout.groups:
        _, into, rows = np.intersect1d(wanted, numbers[group.rows], return_indices=True)
        if len(rows):
            a, b = group.a[rows], group.b[columns]
            values[into] = _product(mistake, *(mistake.edit(a, b) if mistake.edit else (a, b)))[0]
    bias = problem.epilogue.bias
    return replace(problem.epilogue, bias=None if bias is None else bias[columns]).emulated(values)[
        1
    ]


def results_of(mistake: Mistake, places: Sequence[tuple[str, Place]]) -> dict[str, Expected]:
    problem = _edited(mistake)
    numbers = {place.get("group") for _, place in places}
    out = solve(problem, numbers.pop() if len(numbers) == 1 else None)["out"]
    if mistake.narrow_sum and out.noise is not None:
        # The tensor core's own errors decide some of the roundings.
        out.exact, out.noise = out.exact.copy(), out.noise.copy()
        for group in problem.layout.groups:
            total, step = _product(mistake, group.a, group.b)
            out.exact[group.rows] = problem.epilogue.emulated(total)[1]
            step = step * abs(problem.epilogue.out_scale)
            out.noise[group.rows] = np.hypot(out.noise[group.rows], step)
    return {"out": out}
