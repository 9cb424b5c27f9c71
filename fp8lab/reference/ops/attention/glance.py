"""A clue's few rows of one result, with no budget: a cheap test of a reading or a mistake."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...contract.suspects import Clue
from ...numerics.arrays import Array
from .exact import Strip, strips
from .problem import Problem

_RIGHT_LSE = 0.002


def strip_at(problem: Problem, clue: Clue) -> Strip | None:
    """The clue's queries that see a key, against all that they see."""
    key, head = problem.locate(clue.name, clue.place)
    unit = problem.unit(key)
    rows = slice(max(clue.rows.start, unit.seeing.start), min(clue.rows.stop, unit.seeing.stop))
    if rows.start >= rows.stop:
        return None
    if clue.name in ("out", "lse"):
        unit = replace(unit, results=("out", "lse"))
    return Strip(unit, head, rows, unit.keys_of(rows))


def glance(problem: Problem, clue: Clue) -> Array:
    values = np.zeros(clue.index[0].shape)
    if clue.name in ("dk", "dv"):
        return values + _of_keys(problem, clue)[:, clue.index[-1][0]]
    values += problem.options.empty_lse if clue.name == "lse" else 0
    if strip := strip_at(problem, clue):
        found = strip.results[clue.name]
        found = (
            found * problem.options.lse_unit if clue.name == "lse" else found[:, clue.index[-1][0]]
        )
        values[strip.rows.start - clue.rows.start :][: len(found)] = found
    return values


@np.errstate(invalid="ignore")
def has_right_lse(clue: Clue, exact: Mapping[str, Array]) -> bool:
    """Whether the LSE is too close for any score to be off. Its budget alone is wider than that."""
    if "lse" not in clue.actual or "lse" in clue.failing:
        return False
    return not (np.abs(clue.actual["lse"] - exact["lse"]) > _RIGHT_LSE).any()


def _of_keys(problem: Problem, clue: Clue) -> Array:
    unit = problem.unit(problem.locate(clue.name, clue.place)[0])
    totals = unit.zeros()
    keys = slice(clue.rows.start, min(clue.rows.stop, unit.sizes[2], unit.key_stop))
    if not unit.given:  # each row's LSE takes all of its keys
        parts = list(strips(unit, problem.recipe))
    elif keys.start < keys.stop and unit.seeing.start < unit.seeing.stop:
        parts = [Strip(unit, head, unit.seeing, keys) for head in range(unit.sizes[1])]
    else:
        parts = []
    for strip in parts:
        strip.add(totals, {clue.name: strip.results[clue.name]})
    return totals[clue.name][clue.rows, 0]
