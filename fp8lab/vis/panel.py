"""One panel of a sheet: its cells, its rulers, and the marks of NaN and Inf."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ..reference.numerics.arrays import Array
from .canvas import add_axes, label
from .colours import INF_COLOUR, NAN_COLOUR
from .sheet import Ruler

SIZE, LEFT = (1040, 236), 110  # pixels
CELLS = (SIZE[1] // 2, SIZE[0] // 2)  # every cell gets two pixels each way
_LABEL_PIXELS = {"x": 90, "y": 13}
_MARKER_PIXELS = 30
_DOT: dict[str, Any] = {"markeredgecolor": "black", "markeredgewidth": 0.7, "linestyle": ""}
NONFINITE: dict[str, dict[str, Any]] = {
    "NaN": {"marker": "D", "color": NAN_COLOUR, "markersize": 6, **_DOT},
    "Inf": {"marker": "^", "color": INF_COLOUR, "markersize": 8, **_DOT},
}


def panel(
    figure: Figure,
    bottom: int,
    colours: Array,
    spans: tuple[int, int],
    rulers: tuple[Ruler, Ruler],
    *,
    first: bool,
    last: bool,
) -> tuple[Any, Any]:
    """The axes of the cells, and empty ones for a colour bar. The `first` of a stack of panels
    names the parts that lie across, and the `last` their axis."""
    axes = add_axes(figure, LEFT, bottom, *SIZE)
    down, across = (n * span for n, span in zip(colours.shape, spans, strict=False))
    extent = (-0.5, across - 0.5, down - 0.5, -0.5)
    pixels = np.rint(255 * colours).astype(np.uint8)
    axes.imshow(pixels, extent=extent, interpolation="nearest", aspect="auto")
    axes.set_autoscale_on(False)
    axes.spines[:].set_position(("outward", 2))  # a frame must not hide the outermost cells
    label(axes, rulers[0].title if last else "", rulers[1].title)
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.tick_params(labelsize=8)
    _rule(axes, rulers[1], "y", labelled=True)
    _rule(axes, rulers[0], "x", labelled=first)
    return axes, add_axes(figure, LEFT + SIZE[0] + 15, bottom, 16, SIZE[1])


def with_nonfinite(colours: Array, values: Array) -> Array:
    colours[np.isinf(values)] = to_rgba(INF_COLOUR)
    colours[np.isnan(values)] = to_rgba(NAN_COLOUR)
    return colours


def mark_nonfinite(axes: Any, values: Array, spans: tuple[int, int]) -> list[Line2D]:
    """Shapes on the cells of NaN and Inf, and the legend's entries for those that occur."""
    tests = {"NaN": np.isnan, "Inf": np.isinf}
    found = {name: cells for name, test in tests.items() if (cells := test(values)).any()}
    for name, cells in found.items():
        mark(axes, cells, spans, NONFINITE[name])
    return [Line2D([], [], label=name, **NONFINITE[name]) for name in found]


def mark(axes: Any, cells: Array, spans: tuple[int, int], style: dict[str, Any]) -> None:
    """A marker on the marked cells, but no more than one in each square of some pixels."""
    at = np.argwhere(cells)
    squares = at * (SIZE[1], SIZE[0]) // cells.shape // _MARKER_PIXELS
    chosen = at[np.unique(squares @ (SIZE[0], 1), return_index=True)[1]]
    down, across = ((chosen + 0.5) * spans - 0.5).T
    axes.plot(across, down, clip_on=False, **style)


def footer(figure: Figure, handles: list[Any], spans: tuple[int, int]) -> None:
    if handles:
        distinct = list({handle.get_label(): handle for handle in handles}.values())
        figure.legend(handles=distinct, loc="lower left", ncols=6, frameon=False, fontsize=9)
    if spans != (1, 1):
        words = f"each cell shows the largest of {spans[0]} × {spans[1]} elements"
        figure.text(0.99, 12 / figure.bbox.height, words, ha="right", fontsize=9)


def _rule(axes: Any, ruler: Ruler, side: str, labelled: bool) -> None:
    """Mark the parts' boundaries, and label as many parts as fit."""
    if not ruler.edges:
        return
    edges = np.array(ruler.edges) - 0.5
    per_pixel = ruler.edges[-1] / SIZE[side == "y"]
    drawn = len(edges) <= SIZE[side == "y"] / (12 if side == "y" else 24)
    if drawn and len(edges) > 2:
        along = np.repeat(edges[1:-1], 3)
        over = np.tile([0, 1, np.nan], len(edges) - 2)
        axes.plot(
            *((along, over) if side == "x" else (over, along)),
            transform=axes.get_xaxis_transform() if side == "x" else axes.get_yaxis_transform(),
            color="black",
            linewidth=0.7,
            alpha=0.9 if side == "x" else 0.35,
            linestyle=(0, (4, 2)),
        )
    if side == "x" and ruler.period:
        parts = len(ruler.labels)
        within = MaxNLocator(max(16 // parts, 1), integer=True).tick_values(0, ruler.period - 1)
        rows = [int(row) for row in within if 0 <= row < 0.9 * ruler.period]
        starts = ruler.edges[:-1] if parts <= 16 else ()
        axes.set_xticks([start + row for start in starts for row in rows], rows * len(starts))
    if not labelled:
        return
    centres: list[float] = []
    labels = []
    for centre, text in zip((edges[:-1] + edges[1:]) / 2, ruler.labels, strict=True):
        if not centres or centre - centres[-1] >= _LABEL_PIXELS[side] * per_pixel:
            centres.append(centre)
            labels.append(text)
    axis = axes.secondary_xaxis("top").xaxis if side == "x" else axes.yaxis
    axis.set_ticks(centres, labels, fontsize=8, parse_math=False)
    if side == "x" and drawn:
        axis.set_ticks(edges, minor=True)
        axis.set_tick_params(length=0)
        axis.set_tick_params(which="minor", length=5)
