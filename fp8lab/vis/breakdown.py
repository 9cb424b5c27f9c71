"""Draw which parts of the inputs, such as the pages of a cache, an output's error points at."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from ..reference.contract.fault import Breakdown
from .canvas import add_axes, colour_bar, label, new_figure
from .layout import reduce_at
from .text import printable

_LEFT, _WIDTH, _ROW_HEIGHT = 170, 980, 30  # pixels
_MOST_CELLS, _MOST_LABELLED = 480, 32


def draw_breakdown(breakdown: Breakdown, title: Sequence[str]) -> Figure:
    """A row of cells for each of its rows. Where cells are too narrow to hold their parts' numbers,
    only the largest of each row gets one."""
    noun, count = breakdown.noun, max(map(len, breakdown.shares))
    height = _ROW_HEIGHT * max(len(breakdown.rows), 5)
    figure = new_figure(height + 190, title)
    axes, colours = add_axes(figure, _LEFT, 60, _WIDTH, height), colormaps["YlOrRd"]
    grid = np.full((len(breakdown.rows), count), np.nan)
    for row, (shares, labels) in enumerate(zip(breakdown.shares, breakdown.labels, strict=True)):
        grid[row, : len(shares)] = shares
        style = {"ha": "center", "va": "center", "fontsize": 8}
        if count <= _MOST_LABELLED:
            for at, share in enumerate(shares):
                axes.text(at, row, labels[at], color="white" if share > 0.6 else "black", **style)
        else:
            at = int(shares.argmax())
            side = "left" if at < count / 2 else "right"
            beside = at + (0.5 + count / 200) * (1 if side == "left" else -1)
            axes.text(beside, row, f"{noun} {labels[at]}", **style | {"ha": side})
    cell = -(-count // _MOST_CELLS)
    cells = reduce_at(grid, np.arange(0, count, cell), 1, np.fmax)
    extent = (-0.5, cells.shape[1] * cell - 0.5, len(grid) - 0.5, -0.5)
    axes.imshow(colours(cells), extent=extent, interpolation="nearest", aspect="auto")
    axes.hlines(np.arange(1, len(grid)) - 0.5, *extent[:2], color="white", linewidth=2)
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.set_yticks(range(len(grid)), list(map(printable, breakdown.rows)), parse_math=False)
    heading = f"How much of the error a wrong weight on one {noun} would explain"
    label(axes, f"{breakdown.across}, with the {noun}'s own number in its cell", "", heading)
    bar = add_axes(figure, _LEFT + _WIDTH + 15, 60, 16, height)
    colour_bar(bar, Normalize(0, 1), colours, "share")
    return figure
