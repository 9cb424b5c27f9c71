"""Heat maps of one tensor, one above the other, with labelled sides and marks on NaN and Inf."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize, SymLogNorm, to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ..reference.numerics.arrays import Array
from .canvas import add_axes, colour_bar, label
from .layout import Side, shrink

PANEL_LEFT, PANEL_WIDTH, PANEL_HEIGHT, PANEL_PITCH = 110, 1040, 236, 268  # pixels
NAN_COLOUR, INF_COLOUR = "#ff00ff", "#00e676"
_MARKER_SPACING = 30  # pixels
_NONFINITE = {"NaN": (np.isnan, NAN_COLOUR, "D", 6), "Inf": (np.isinf, INF_COLOUR, "^", 8)}
_BOUNDARY = {"color": "black", "linewidth": 0.7, "linestyle": (0, (4, 2))}


class Panels:
    """Room for `count` panels, filled from the top. The last starts `bottom` pixels up."""

    def __init__(self, figure: Figure, count: int, bottom: int, across: Side, down: Side) -> None:
        self._figure, self._across, self._down = figure, across, down
        self._bottoms = [bottom + number * PANEL_PITCH for number in range(count)]
        self._count = count
        self.legend: dict[str, Any] = {}
        # How many elements, down and across, share a cell. Each cell gets two pixels each way.
        self.cell = -(-down.length // (PANEL_HEIGHT // 2)), -(-across.length // (PANEL_WIDTH // 2))

    def cells(self, x: Array) -> Array:
        return shrink(x, self.cell)

    def add(self, colours: Array, values: Array) -> tuple[Any, Any]:
        """Draw cells in these `colours`, but mark those whose `values` are NaN or Inf.

        Returns the panel's axes, and empty axes beside them for a colour bar.
        """
        is_first, bottom = len(self._bottoms) == self._count, self._bottoms.pop()
        axes = add_axes(self._figure, PANEL_LEFT, bottom, PANEL_WIDTH, PANEL_HEIGHT)
        for name, (test, colour, marker, size) in _NONFINITE.items():
            if (found := test(values)).any():
                colours[found] = to_rgba(colour)
                style = {"marker": marker, "color": colour, "ms": size, "mec": "black", "mew": 0.7}
                self.legend[name] = self.mark(axes, found, style)
        height, width = np.multiply(values.shape, self.cell)
        extent = (-0.5, width - 0.5, height - 0.5, -0.5)
        pixels = np.rint(255 * colours).astype(np.uint8)
        axes.imshow(pixels, extent=extent, interpolation="nearest", aspect="auto")
        axes.set_autoscale_on(False)
        axes.spines[:].set_position(("outward", 2))  # so that they hide no cell
        label(axes, "" if self._bottoms else self._across.title, self._down.title)
        axes.locator_params(integer=True, min_n_ticks=1)
        if self._down.edges:
            _divide_down(axes, self._down)
        if self._across.edges:
            _divide_across(axes, self._across, with_labels=is_first)
        bar = add_axes(self._figure, PANEL_LEFT + PANEL_WIDTH + 15, bottom, 16, PANEL_HEIGHT)
        return axes, bar

    def add_values(self, values: Array, name: str, like: Array) -> Any:
        """A panel in blue and red, on a scale that suits the values of `like`."""
        norm, colours = _value_scale(like), colormaps["RdBu_r"]
        axes, bar = self.add(colours(norm(plottable(values))), values)
        colour_bar(bar, norm, colours, name, "both")
        return axes

    def mark(self, axes: Any, cells: Array, style: dict[str, Any]) -> Line2D:
        """Put markers on the `cells` that are true, thinned out so that they do not pile up."""
        at = np.argwhere(cells)
        squares = at * (PANEL_HEIGHT, PANEL_WIDTH) // cells.shape // _MARKER_SPACING
        chosen = at[np.unique(squares @ (PANEL_WIDTH, 1), return_index=True)[1]]
        down, across = ((chosen + 0.5) * self.cell - 0.5).T
        return axes.plot(across, down, clip_on=False, linestyle="", **style)[0]

    def add_footer(self) -> None:
        if self.legend:
            entries = list(self.legend.values()), list(self.legend)
            self._figure.legend(*entries, loc="lower left", ncols=6, frameon=False, fontsize=9)
        if self.cell != (1, 1):
            words = f"each cell shows the largest of {self.cell[0]} × {self.cell[1]} elements"
            self._figure.text(0.99, 12 / self._figure.bbox.height, words, ha="right", fontsize=9)


def plottable(x: Array) -> Array:
    """Without NaN, Inf, and values so large that matplotlib's arithmetic would overflow."""
    return np.clip(np.nan_to_num(x.astype(np.float64)), -1e150, 1e150)


def _value_scale(values: Array) -> Normalize:
    """Symmetric about zero, and logarithmic if a few values dwarf the rest."""
    sizes = np.abs(plottable(values[np.isfinite(values) & (values != 0)]))
    top, usual = (float(sizes.max()), float(np.median(sizes))) if sizes.size else (1.0, 1.0)
    if top < 8 * usual or top < 1e-280:
        return Normalize(-top, top)
    return SymLogNorm(10 ** np.floor(np.log10(max(usual, top * 1e-5))), vmin=-top, vmax=top)


def _divide_down(axes: Any, side: Side) -> None:
    """Label the parts, and draw lines between them if there is room."""
    edges = np.array(side.edges) - 0.5
    if len(edges) <= PANEL_HEIGHT / 12:
        axes.hlines(edges[1:-1], *axes.get_xlim(), alpha=0.35, **_BOUNDARY)
    _label_parts(axes.yaxis, side, spacing=13 / PANEL_HEIGHT)


def _divide_across(axes: Any, side: Side, with_labels: bool) -> None:
    """Likewise, with the labels on top. Parts of equal length each count their rows from 0."""
    edges = np.array(side.edges) - 0.5
    has_room = len(edges) <= PANEL_WIDTH / 24
    if has_room:
        axes.vlines(edges[1:-1], *axes.get_ylim(), alpha=0.9, **_BOUNDARY)
    if side.period:
        parts = len(side.labels)
        ticks = MaxNLocator(max(16 // parts, 1), integer=True).tick_values(0, side.period - 1)
        rows = [int(row) for row in ticks if 0 <= row < 0.9 * side.period]
        starts = side.edges[:-1] if parts <= 16 else ()
        axes.set_xticks([start + row for start in starts for row in rows], rows * len(starts))
    if with_labels:
        top = axes.secondary_xaxis("top").xaxis
        _label_parts(top, side, spacing=90 / PANEL_WIDTH)
        if has_room:
            top.set_ticks(edges, minor=True)
            top.set_tick_params(length=0)
            top.set_tick_params(which="minor", length=5)


def _label_parts(axis: Any, side: Side, spacing: float) -> None:
    """Label as many parts as fit. `spacing` is the room for one, as a share of the side."""
    centres: list[float] = []
    labels = []
    for start, stop, text in zip(side.edges, side.edges[1:], side.labels, strict=False):
        centre = (start + stop - 1) / 2
        if not centres or centre - centres[-1] >= spacing * side.length:
            centres.append(centre)
            labels.append(text)
    axis.set_ticks(centres, labels, fontsize=8, parse_math=False)
