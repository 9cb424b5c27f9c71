"""What each recipe costs on a user's own tensors, by rounding site."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...numerics.arrays import Array
from ...numerics.casts import round_to
from .arguments import attention_problem
from .emulate import SITES, Emulation
from .problem import Problem
from .ranges import Ranges
from .recipes import GENERIC, OUTPUTS, RECIPES, Recipe, as_recipe

_SIDE_VARIANTS = ("fp8lab_128", "fp8lab_fast", "rocm_main")  # left out unless they are asked for


class Cost(NamedTuple):
    """Errors of one tensor, each as an L2 norm over that of the exact tensor.

    The five sites' errors add up to the total error element by element. Being nearly independent,
    their norms add up roughly in squares.
    """

    inputs: float
    p: float
    ds: float
    accumulator: float
    output: float
    total: float


class RecipeCosts(Mapping[str, Mapping[str, Cost]]):
    """`costs[recipe][tensor]` is a `Cost`. It prints as a table."""

    def __init__(self, costs: dict[str, dict[str, Cost]]) -> None:
        self._costs = costs

    def __getitem__(self, recipe: str) -> Mapping[str, Cost]:
        return self._costs[recipe]

    def __iter__(self) -> Iterator[str]:
        return iter(self._costs)

    def __len__(self) -> int:
        return len(self._costs)

    def __repr__(self) -> str:
        width = max(map(len, ("recipe", *self)))
        titles = ("inputs", "P", "dS", "accumulator", "output", "total")
        lines = [f"{'recipe':{width}}  tensor" + "".join(f"{title:>12}" for title in titles)]
        for recipe, tensors in self.items():
            for name, cost in tensors.items():
                lines.append(f"{recipe:{width}}  {name:6}" + "".join(f"{x:12.2%}" for x in cost))
        return "\n".join(lines)


def recipe_costs(
    q: Any,
    k: Any,
    v: Any,
    dout: Any = None,
    *,
    recipes: Sequence[Recipe | str] | Mapping[str, Recipe | str] | None = None,
    **options: Any,
) -> RecipeCosts:
    """Each recipe's error against float64 attention on the tensors as they are, by rounding site.

    `recipes` is a list, or a mapping from labels of your own; by default, every preset that casts
    its inputs. One with no backward pass gets `out` alone. The options are those of `attention`.
    """
    for name in ("recipe", "return_amax", "sample_heads", "like"):
        if name in options:
            raise TypeError(f"recipe_costs takes recipes= and gives errors, got {name}=")
    problems = {
        label: attention_problem(
            {"q": q, "k": k, "v": v, "dout": None if recipe.forward_only else dout},
            {},
            recipe=recipe,
            **options,
        )
        for label, recipe in _labelled(recipes).items()
    }
    fullest = max(problems.values(), key=lambda problem: len(problem.results))
    exact = _emulated(replace(fullest, recipe=GENERIC), ())
    return RecipeCosts({label: _costs(problem, exact) for label, problem in problems.items()})


def _labelled(recipes: Any) -> dict[str, Recipe]:
    if recipes is None:
        return {name: x for name, x in RECIPES.items() if x.inputs and name not in _SIDE_VARIANTS}
    if isinstance(recipes, str | Recipe):
        recipes = [recipes]
    if isinstance(recipes, Mapping):
        labelled = {str(label): as_recipe(recipe) for label, recipe in recipes.items()}
    else:
        labelled = {recipe.name: recipe for recipe in map(as_recipe, recipes)}
    if not labelled or len(labelled) < len(recipes):
        raise ValueError(
            "recipes must be one or more with different names, or a mapping from labels to "
            f"recipes, got {len(recipes)} named {', '.join(labelled) or 'nothing'}"
        )
    return labelled


def _emulated(problem: Problem, sites: Sequence[str]) -> dict[str, Array]:
    keys = problem.unit_keys()
    return Emulation(problem, keys, Ranges(problem, keys), sites).results()


def _costs(problem: Problem, exact: dict[str, Array]) -> dict[str, Cost]:
    """The sites are switched on one after another, in the order in which a kernel meets them."""
    stages = [exact, *(_emulated(problem, SITES[:n]) for n in range(len(SITES) + 1))]
    costs = {}
    for name in (name for name in OUTPUTS if name in problem.results):
        values = [stage[name] for stage in stages]
        values[-1] = round_to(values[-1], problem.o_format)
        inputs, scores, p, ds, sums, output = np.diff(values, axis=0)
        errors = (inputs, p, ds, scores + sums, output, values[-1] - values[0])
        costs[name] = Cost(*(_relative(error, values[0]) for error in errors))
    return costs


def _relative(error: Array, exact: Array) -> float:
    size, whole = float(np.linalg.norm(error)), float(np.linalg.norm(exact))
    return size / whole if whole else np.inf if size else 0.0
