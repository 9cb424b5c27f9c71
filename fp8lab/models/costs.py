"""What each recipe costs in each layer of a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..check import folders
from ..reference import RecipeCosts, recipe_costs
from ..vis import page, text
from .calls import Call


class LayerCosts(Mapping[str, RecipeCosts]):
    """`costs[layer][recipe][tensor]` is a `Cost`. It prints as a table of the totals, and shows
    its plot too in a notebook. `skipped` has the reason for each call that is left out."""

    def __init__(self, costs: Mapping[str, RecipeCosts], skipped: Mapping[str, str]) -> None:
        self._costs, self.skipped = dict(costs), dict(skipped)

    def __getitem__(self, layer: str) -> RecipeCosts:
        return self._costs[layer]

    def __iter__(self) -> Iterator[str]:
        return iter(self._costs)

    def __len__(self) -> int:
        return len(self._costs)

    def __repr__(self) -> str:
        totals: dict[tuple[str, str], dict[str, float]] = {}
        for layer, costs in self.items():
            for recipe, tensors in costs.items():
                for tensor, cost in tensors.items():
                    totals.setdefault((tensor, layer), {})[recipe] = cost.total
        recipes, rows = list(next(iter(self.values()))), []
        for tensor in dict.fromkeys(tensor for tensor, _ in totals):
            found = {layer: x for (name, layer), x in totals.items() if name == tensor}
            having = [r for r in recipes if all(r in x for x in found.values())]
            if len(found) > 1:
                means = {r: float(np.mean([x[r] for x in found.values()])) for r in having}
                found["(mean)"] = means
            rows += [
                [tensor, layer, *(f"{x[r]:.2%}" if r in x else "-" for r in recipes)]
                for layer, x in found.items()
            ]
        notes = (
            f"\n{text.printable(f'left out: {n}, for {why}')}" for n, why in self.skipped.items()
        )
        return text.columns([["tensor", "layer", *recipes], *rows], 2) + "".join(notes)

    def plot(self, path: str | PathLike[str]) -> Path:
        """Write the plot as a PNG. Only an image of fp8lab's own is replaced."""
        from ..vis.costs import costs_picture

        path = Path(path)
        if path.suffix != ".png":
            raise ValueError(f"path must end in .png, got {str(path)!r}")
        folders.check_free(path.parent, [path.name])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(costs_picture(self).png())
        return path

    def _repr_html_(self) -> str:
        from ..vis.costs import costs_picture

        return page.fragment(repr(self), [costs_picture(self)])


def layer_costs(calls: Mapping[str, Call], recipes: Any) -> LayerCosts:
    skipped = {name: call.unsupported for name, call in calls.items() if call.unsupported}
    if len(skipped) == len(calls):
        reasons = "; ".join(dict.fromkeys(skipped.values())) or "there are none"
        raise ValueError(f"none of the calls can be given to the reference: {reasons}")
    costs = {}
    for name, call in calls.items():
        if name not in skipped:
            try:
                tensors = call.q, call.k, call.v, call.dout
                costs[name] = recipe_costs(*tensors, recipes=recipes, **call.options)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
    return LayerCosts(costs, skipped)
