"""Plot each layer's error under each recipe."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..reference import RecipeCosts
from .canvas import Picture, add_axes, label, page
from .colours import BLUE, GREEN, ORANGE, PURPLE, RED, SKY
from .text import printable

_STYLES = list(zip((BLUE, ORANGE, GREEN, RED, PURPLE, SKY, "black"), "os^vDxP", strict=True))
_ROW, _MOST_TICKS = 290, 16


def costs_picture(costs: Mapping[str, RecipeCosts]) -> Picture:
    return Picture("costs", partial(_draw, costs), "Each layer's error under each recipe")


def _draw(costs: Mapping[str, RecipeCosts]) -> Figure:
    recipes = list(dict.fromkeys(recipe for layer in costs.values() for recipe in layer))
    tensors = list(dict.fromkeys(t for x in costs.values() for found in x.values() for t in found))
    rows = -(-len(tensors) // 2)
    height = rows * _ROW + 100
    figure = page(height, ["Error of each layer against exact attention: relative L2, in percent"])
    styles: dict[str, dict[str, Any]] = {
        recipe: {"color": colour, "marker": marker, "markerfacecolor": "none", "linewidth": 1.1}
        for recipe, (colour, marker) in zip(recipes, cycle(_STYLES))
    }
    names, common = _short(list(costs))
    for number, tensor in enumerate(tensors):
        row, column = divmod(number, 2)
        width = 540 if len(tensors) > 1 else 1175
        axes = add_axes(figure, 90 + 635 * column, (rows - 1 - row) * _ROW + 65, width, _ROW - 75)
        for recipe, style in styles.items():
            found = [layer.get(recipe, {}).get(tensor) for layer in costs.values()]
            axes.plot([100 * cost.total if cost else np.nan for cost in found], **style)
        at = range(0, len(names), -(-len(names) // _MOST_TICKS))
        long = max(map(len, names)) * len(at) > 70
        turned = {"rotation": 20, "ha": "right"} if long else {}
        axes.set_xticks(at, [names[i][-24:] for i in at], parse_math=False, **turned)
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(axis="y", color="0.9")
        label(axes, "" if long else common, "error, %", tensor)
    handles = [Line2D([], [], **style) for style in styles.values()]
    legend = figure.legend(
        handles, [f" {printable(recipe)}" for recipe in recipes], loc="upper center",
        bbox_to_anchor=(0.5, 1 - 35 / height), ncols=8, frameon=False,
    )  # fmt: skip
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _short(names: list[str]) -> tuple[list[str], str]:
    """What differs between dotted names, and their pattern: "3" of "layers.*.attn"."""
    parts = [printable(name).split(".") for name in names]
    if len(names) < 2 or len(set(map(len, parts))) > 1:
        return [".".join(name) for name in parts], "attention call"
    differs = [len(set(column)) > 1 for column in zip(*parts, strict=True)]
    short = [".".join(x for x, d in zip(name, differs, strict=True) if d) for name in parts]
    return short, ".".join("*" if d else x for x, d in zip(parts[0], differs, strict=True))
