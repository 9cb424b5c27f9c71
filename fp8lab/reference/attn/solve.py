"""Solve a problem unit by unit, and gather the results as `Expected`."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, lru_cache, partial

import numpy as np

from ..arrays import Array
from ..expected import Expected, Place, Variant
from .emulate import emulate
from .exact import blind_rows, strips
from .noise import Noise, drift
from .problem import Problem
from .ranges import Ranges
from .replay import DRAWS, replay
from .variants import hint, other_readings

_REPLAY_CACHE_BYTES = 1 << 28


def solve(problem: Problem, only: tuple[int, int] | None = None) -> dict[str, Expected]:
    """With `only`, just that unit is solved, and the rest is marked as not valid."""
    keys = problem.unit_keys() if only is None else [only]
    ranges = Ranges(problem, keys)
    names = problem.results
    exact, noise, bias = ({name: problem.zeros(name) for name in names} for _ in range(3))
    valid = {name: problem.zeros(name, bool) for name in names if only}
    for key in keys:
        values, variances, biases = _solve_unit(problem, key, ranges)
        for name in names:
            problem.store(name, key, exact[name], values[name])
            problem.store(name, key, noise[name], np.sqrt(variances[name]))
            problem.store(name, key, bias[name], biases[name] + drift(name, values[name]))
            if only:
                problem.store(name, key, valid[name], True)

    @cache
    def emulated() -> dict[str, Array]:
        results = {name: problem.zeros(name) for name in names}
        for key in keys:
            values = _with_empty_lse(problem, key, emulate(problem, key, ranges))
            for name in names:
                problem.store(name, key, results[name], values[name])
        return results

    unit_bytes = 8 * DRAWS * sum(x.size for x in exact.values()) // len(problem.unit_keys() or [0])
    replay_unit = lru_cache(1 + _REPLAY_CACHE_BYTES // (1 + unit_bytes))(
        partial(replay, problem, ranges=ranges)
    )

    def replay_slice(name: str, place: Place) -> Array:
        key, head = problem.locate(name, place)
        errors = replay_unit(key, backward=name not in ("out", "lse"))[name][:, :, head]
        return errors[..., 0] if name == "lse" else errors

    readings = [(kind, words, _Reading(other)) for kind, words, other in other_readings(problem)]
    return {
        name: Expected(
            exact[name],
            noise=noise[name],
            bias=bias[name],
            axes=problem.axes(name),
            segments=problem.segments(name),
            valid=valid.get(name),
            emulate=partial(lambda name: emulated()[name], name),
            replay=partial(replay_slice, name),
            variants=[
                Variant(kind, message, partial(other.result, name))
                for kind, message, other in readings
            ],
            hint=None if name == "lse" else hint(problem),
        )
        for name in names
    }


class _Reading:
    """A variant of a problem. Only a solution of all of it is kept."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.whole = cache(partial(solve, problem))

    def result(self, name: str, place: Place | None) -> Expected:
        if place is None:
            return self.whole()[name]
        return solve(replace(self.problem), self.problem.locate(name, place)[0])[name]


def _solve_unit(
    problem: Problem, key: tuple[int, int], ranges: Ranges
) -> tuple[dict[str, Array], dict[str, Array], dict[str, Array]]:
    unit = problem.unit(key)
    exact, variance, bias = unit.zeros(), unit.zeros(), unit.zeros()
    noise = Noise(problem, unit, key, ranges)
    for strip in strips(unit, problem.recipe):
        for totals, parts in zip(
            (exact, variance, bias), (strip.results, *noise.of(strip)), strict=True
        ):
            strip.add(totals, parts)
    return _with_empty_lse(problem, key, exact), variance, bias


def _with_empty_lse(
    problem: Problem, key: tuple[int, int], values: dict[str, Array]
) -> dict[str, Array]:
    values["lse"][: blind_rows(problem.unit(key))] = problem.empty_lse
    return values
