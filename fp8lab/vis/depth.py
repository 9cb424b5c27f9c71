"""The error of a model by depth: each module's own, beside what has built up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from . import canvas
from .text import printable

_PLOT, _GAP, _BELOW, _ABOVE = 250, 45, 185, 70  # pixels
_MOST_TICKS, _NAME_WIDTH = 48, 40
_LEAST = 1e-3  # errors under this share of the median one are drawn next to zero


@dataclass(frozen=True)
class Series:
    """One plot, with a relative error or None for each module."""

    title: str
    own: Sequence[float | None]
    built_up: Sequence[float | None]


def draw_depth(names: Sequence[str], plots: Sequence[Series], wrong: Sequence[str]) -> Figure:
    height = _BELOW + len(plots) * (_PLOT + _GAP) - _GAP + _ABOVE
    title = (
        "Error by depth: rms error over the reference's rms, with the modules in the order in "
        "which they return. NaN and Inf are at the top."
    )
    figure = canvas.new_figure(height, [title])
    for row, plot in enumerate(reversed(plots)):
        axes = canvas.add_axes(figure, 130, _BELOW + row * (_PLOT + _GAP), 1140, _PLOT)
        _draw(axes, plot, {names.index(name): name for name in wrong})
        ticks = _ticks(names)
        labels = [printable(name)[-_NAME_WIDTH:] * (not row) for name in ticks.values()]
        axes.set_xticks(list(ticks), labels, rotation=55, ha="right", parse_math=False)
    figure.legend(
        *axes.get_legend_handles_labels(),
        loc="upper right",
        bbox_to_anchor=(0.98, 1 - (_ABOVE - 35) / height),
        ncols=3,
        frameon=False,
    )
    return figure


def _draw(axes: Any, plot: Series, wrong: dict[int, str]) -> None:
    own, built_up = (np.array(x, np.float64) for x in (plot.own, plot.built_up))
    sizes = [x for x in (*own, *built_up) if 0 < x < np.inf] or [1e-6]
    linear = 10 ** np.floor(np.log10(max(min(sizes), np.median(sizes) * _LEAST)))
    top = 3 * max(sizes)
    own, built_up = np.minimum(own, top), np.minimum(built_up, top)
    size = 3 if len(own) > 100 else 6
    axes.plot(built_up, ".-", color=canvas.ORANGE, linewidth=1, ms=size, label="built up")
    axes.plot(own, "o", color=canvas.BLUE, ms=size, label="the module's own, on the same input")
    if wrong:
        style = {"color": canvas.RED, "ms": 13, "mfc": "none", "mew": 2, "label": "wrong"}
        axes.plot(list(wrong), np.nan_to_num(own[list(wrong)]), "s", **style)
        first = min(wrong)
        right = first > len(own) / 2
        axes.axvline(first, color=canvas.RED, linewidth=0.8, zorder=1)
        axes.text(
            first, 0.98, f" {printable(wrong[first])} ", transform=axes.get_xaxis_transform(),
            ha="right" if right else "left", va="top", color=canvas.RED, parse_math=False,
        )  # fmt: skip
    axes.set_yscale("symlog", linthresh=linear, linscale=0.4)
    axes.set(ylim=(-linear / 3, 1.5 * top), xlim=(-1, len(own)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{100 * x:g}%"))
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    canvas.label(axes, title=plot.title)


def _ticks(names: Sequence[str]) -> dict[int, str]:
    """All the names if they fit, and otherwise those of the numbered layers."""
    ticks = dict(enumerate(names))
    if len(ticks) > _MOST_TICKS:
        layers = {i: x for i, x in ticks.items() if x.rpartition(".")[2].isdigit()}
        ticks = layers if len(layers) > 1 else ticks
    return dict(list(ticks.items())[:: -(-len(ticks) // _MOST_TICKS)])
