"""One tensor's error summed up: by part, by size, and along each axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..diff import TensorResult
from .canvas import WIDTH, add_axes, label, page
from .colours import BLUE, ERRORS, SHADE_TICKS, error_bar, error_shade, shade_labels
from .overview import draw_overview
from .profiles import draw_profile, profiles

_BINS = 26  # on each side of the limit
_MOST_PROFILES = 6
_ROW, _TOP = 215, 470  # pixels


def draw_summary(result: TensorResult, title: Sequence[str], tile: int | None) -> Figure:
    every = list(profiles(result))
    shown = every[-_MOST_PROFILES:]
    rows = -(-len(shown) // 2)
    base = 20 + rows * _ROW
    figure = page(base + _TOP, title)
    name = f"error in units of {result.unit}"
    draw_overview(add_axes(figure, 90, base + 65, 500, 280), result, tile)
    error_bar(add_axes(figure, 602, base + 65, 14, 280), result.limit, "")
    _histogram(add_axes(figure, 770, base + 65, 495, 280), result, name)
    for number, profile in enumerate(shown):
        row, column = divmod(number, 2)
        width = WIDTH - 125 if len(shown) == 1 else 540
        axes = add_axes(figure, 90 + 635 * column, base - (row + 1) * _ROW + 35, width, _ROW - 55)
        draw_profile(axes, profile, result.limit, tile)
        if not number:
            left_out = f" ({len(every) - len(shown)} more are left out)" * (
                every[0] is not shown[0]
            )
            label(axes, axes.get_xlabel(), name, f"Error along each axis{left_out}")
            corner = (1265 / WIDTH, (base - 22) / figure.bbox.height)
            style: dict[str, Any] = {"ncols": 3, "frameon": False, "fontsize": 9, "borderpad": 0}
            figure.legend(handles=axes.patches, loc="lower right", bbox_to_anchor=corner, **style)
    return figure


def counts(result: TensorResult) -> Any:
    """How many judged elements fall in each bin: evenly up to the limit, then by logarithm."""
    valid, limit = result.expected.valid, result.limit
    error = result.error.reshape(-1) if valid is None else result.error[valid]
    beyond = error > limit
    within = np.minimum(error[~beyond] * np.float32(_BINS / limit), _BINS - 1).astype(np.uint8)
    over = np.minimum(error_shade(error[beyond], limit) * 2 * _BINS, 2 * _BINS - 1).astype(np.uint8)
    return np.bincount(within, minlength=2 * _BINS) + np.bincount(over, minlength=2 * _BINS)


def _histogram(axes: Any, result: TensorResult, name: str) -> None:
    found, edges = counts(result), np.linspace(0, 1, 2 * _BINS + 1)
    total, centres = int(found.sum()), (edges[:-1] + edges[1:]) / 2
    filled = found > 0
    style = {"color": ERRORS(centres[filled]), "edgecolor": "0.3", "linewidth": 0.5}
    axes.bar(centres[filled], np.log10(found[filled]) + 0.5, edges[1], bottom=-0.5, **style)
    if result.unit == "noise":
        tails = [math.erfc(x / math.sqrt(2)) for x in np.linspace(0, result.limit, _BINS + 1)]
        usual = np.log10(np.maximum(-np.diff(tails) * total, 1e-9))
        axes.plot(centres[:_BINS], usual, color=BLUE, label="rounding that used all its budget")
        axes.legend(loc="upper right", frameon=False, fontsize=8)
    axes.axvline(0.5, color="black", linewidth=0.8, linestyle="--")
    decades = range(math.ceil(math.log10(total + 1)) + 1)
    axes.set_yticks(decades, [f"{10**n:,}" if n < 6 else f"1e{n}" for n in decades])
    axes.set_xticks(SHADE_TICKS, shade_labels(result.limit))
    axes.set(xlim=(-0.01, 1.01), ylim=(-0.5, decades[-1] + 0.2))
    over = f"{int(found[_BINS:].sum()):,} of {total:,} over the limit"
    label(axes, name, "elements", f"Sizes of the errors: {over}")
