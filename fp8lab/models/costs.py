"""The table and the plot of each recipe's error in each layer of a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import cycle
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..check import folders
from ..reference import RecipeCosts
from ..vis import page, text

_PLOT_PITCH = 290  # pixels from one row of plots to the next
_MOST_TICKS = 16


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
        recipes, rows = list(next(iter(self.values()))), []
        for tensor, by_layer in self._totals().items():
            if len(by_layer) > 1:
                layers = list(by_layer.values())
                by_layer["(mean)"] = {r: float(np.mean([x[r] for x in layers])) for r in layers[0]}
            for layer, x in by_layer.items():
                rows.append([tensor, layer, *(f"{x[r]:.2%}" if r in x else "-" for r in recipes)])
        table = text.columns([["tensor", "layer", *recipes], *rows], 2)
        notes = (f"{name} is left out, as it has {why}" for name, why in self.skipped.items())
        return "\n".join([table, *map(text.printable, notes)])

    def plot(self, path: str | PathLike[str]) -> Path:
        """Write the plot as a PNG. It overwrites only an image that fp8lab wrote."""
        path = Path(path).expanduser()
        if path.suffix != ".png":
            raise ValueError(f"path must end in .png, got {str(path)!r}")
        folders.check_free(path.parent, [path.name])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self._picture().png())
        return path

    def _repr_html_(self) -> str:
        return page.fragment(repr(self), [self._picture()])

    def _totals(self) -> dict[str, dict[str, dict[str, float]]]:
        """The total errors by tensor, then by layer, then by recipe."""
        totals: dict[str, dict[str, dict[str, float]]] = {}
        for layer, costs in self.items():
            for recipe, tensors in costs.items():
                for tensor, cost in tensors.items():
                    totals.setdefault(tensor, {}).setdefault(layer, {})[recipe] = cost.total
        return totals

    def _picture(self) -> Any:
        from ..vis.canvas import Picture  # only now, as it loads matplotlib

        return Picture("costs", self._draw, "Each layer's error under each recipe")

    def _draw(self) -> Any:
        from ..vis import canvas

        recipes, totals = list(next(iter(self.values()))), self._totals()
        rows = -(-len(totals) // 2)
        height = rows * _PLOT_PITCH + 100
        title = "Error of each layer against exact attention: relative L2 norm, in percent"
        figure = canvas.new_figure(height, [title])
        names, pattern = _shortened(list(self))
        ticks = range(0, len(names), -(-len(names) // _MOST_TICKS))
        slant = {"rotation": 20, "ha": "right"} if max(map(len, names)) * len(ticks) > 70 else {}
        for number, (tensor, by_layer) in enumerate(totals.items()):
            row, column = divmod(number, 2)
            bottom, width = (rows - 1 - row) * _PLOT_PITCH + 65, 540 if len(totals) > 1 else 1175
            axes = canvas.add_axes(figure, 90 + 635 * column, bottom, width, _PLOT_PITCH - 75)
            for recipe, (colour, marker) in zip(recipes, cycle(canvas.LINE_STYLES)):
                errors = [100 * by_layer.get(layer, {}).get(recipe, np.nan) for layer in self]
                axes.plot(errors, color=colour, marker=marker, mfc="none", linewidth=1.1)
            axes.set_xticks(ticks, [names[i][-24:] for i in ticks], parse_math=False, **slant)
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
            axes.grid(axis="y", color="0.9")
            canvas.label(axes, "" if slant else pattern, "error, %", tensor)
        labels = [f" {text.printable(recipe)}" for recipe in recipes]  # "_x" would be left out
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 1 - 35 / height)}
        for label in figure.legend(axes.lines, labels, ncols=8, frameon=False, **place).get_texts():
            label.set_parse_math(False)
        return figure


def _shortened(names: list[str]) -> tuple[list[str], str]:
    """The parts in which dotted names differ, and their pattern: "3" and "layers.*.attn"."""
    parts = [text.printable(name).split(".") for name in names]
    if len(names) < 2 or len(set(map(len, parts))) > 1:
        return [".".join(name) for name in parts], "attention call"
    differs = [len(set(column)) > 1 for column in zip(*parts, strict=True)]
    short = [".".join(x for x, d in zip(name, differs, strict=True) if d) for name in parts]
    return short, ".".join("*" if d else x for x, d in zip(parts[0], differs, strict=True))
