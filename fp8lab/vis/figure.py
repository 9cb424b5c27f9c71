"""Draw a sheet: the reference, the kernel, and the error in units of noise."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, SymLogNorm, to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..reference.arrays import Array
from .sheet import Ruler, Sheet, shrink

NAN_COLOUR, INF_COLOUR = "#ff00ff", "#00e676"
_SIZE, _DPI = (1300, 1000), 100
_PANEL = (1040, 236)  # pixels
_LEFT, _BOTTOM, _PITCH = 110, 85, 268
_CELLS = (_PANEL[1] // 2, _PANEL[0] // 2)  # every cell gets two pixels each way
_LABEL_PIXELS = {"x": 78, "y": 13}
_VALUES = colormaps["RdBu_r"]
# Greys while the error is within the limit, then yellow to dark red.
_ERRORS = ListedColormap(
    [*colormaps["Greys"](np.linspace(0, 0.6, 128)), *colormaps["YlOrRd"](np.linspace(0.25, 1, 128))]
)


def draw(sheet: Sheet, title: str, unit: str, limit: float) -> Figure:
    figure = Figure(figsize=(_SIZE[0] / _DPI, _SIZE[1] / _DPI), dpi=_DPI)
    FigureCanvasAgg(figure)
    figure.text(0.01, 0.99, title, va="top", fontsize=11, parse_math=False)
    (exact, spans), (actual, _), (error, _) = (
        shrink(x, _CELLS) for x in (sheet.exact, sheet.actual, sheet.error)
    )
    norm = _value_norm(exact)
    panels = (
        ("reference", _VALUES(norm(_tamed(exact))), exact),
        ("kernel", _VALUES(norm(_tamed(actual))), actual),
        (
            f"error in units of {unit}",
            _ERRORS(_error_shade(error, limit)),
            np.where(np.isinf(error), actual, 0),
        ),
    )
    for number, (name, colours, values) in enumerate(panels):
        colours[np.isinf(values)] = to_rgba(INF_COLOUR)
        colours[np.isnan(values)] = to_rgba(NAN_COLOUR)
        bottom = _BOTTOM + (2 - number) * _PITCH
        axes = figure.add_axes(_box(_LEFT, bottom, *_PANEL))
        _image(axes, colours, sheet, spans)
        _rule(axes, sheet.down, "y", labelled=True)
        _rule(axes, sheet.across, "x", labelled=number == 0)
        bar = figure.add_axes(_box(_LEFT + _PANEL[0] + 15, bottom, 16, _PANEL[1]))
        if number < 2:
            figure.colorbar(ScalarMappable(norm, _VALUES), bar, extend="both")
        else:
            _error_bar(figure, bar, limit)
            _ring_worst(axes, sheet)
            axes.set_xlabel(sheet.across.title, parse_math=False)
        bar.set_ylabel(name, fontsize=11, fontweight="bold")
        bar.tick_params(labelsize=8)
    _legend(figure, spans)
    return figure


def _box(left: int, bottom: int, width: int, height: int) -> tuple[float, float, float, float]:
    return left / _SIZE[0], bottom / _SIZE[1], width / _SIZE[0], height / _SIZE[1]


def _tamed(x: Array) -> Array:
    return np.clip(np.nan_to_num(x.astype(np.float64)), -1e150, 1e150)


def _value_norm(exact: Array) -> Normalize:
    """The reference's range for both panels; logarithmic if a few values dwarf the rest."""
    sizes = np.abs(_tamed(exact[np.isfinite(exact) & (exact != 0)]))
    top, usual = (float(sizes.max()), float(np.median(sizes))) if sizes.size else (1.0, 1.0)
    if top < 8 * usual:
        return Normalize(-top, top)
    return SymLogNorm(10 ** np.floor(np.log10(max(usual, top * 1e-5))), vmin=-top, vmax=top)


def _error_shade(error: Array, limit: float) -> Array:
    """The lower half is linear up to the limit; the upper half spans two decades above it."""
    ratio = np.minimum(error.astype(np.float64) / limit, 100)
    return np.where(ratio > 1, 0.5 + np.log10(np.maximum(ratio, 1)) / 4, 0.499 * ratio)


def _error_bar(figure: Figure, axes: Any, limit: float) -> None:
    bar = figure.colorbar(ScalarMappable(Normalize(0, 1), _ERRORS), axes, extend="max")
    labels = ["0", f"{limit / 2:g}", f"{limit:g} limit", f"{10 * limit:g}", f"{100 * limit:g}"]
    bar.set_ticks([0, 0.25, 0.5, 0.75, 1], labels=labels)


def _image(axes: Any, colours: Array, sheet: Sheet, spans: tuple[int, int]) -> None:
    down, across = (n * span for n, span in zip(colours.shape, spans, strict=False))
    extent = (-0.5, across - 0.5, down - 0.5, -0.5)
    axes.imshow(colours, extent=extent, interpolation="nearest", aspect="auto")
    axes.spines[:].set_position(("outward", 2))  # a frame must not hide the outermost cells
    axes.set_ylabel(sheet.down.title, fontsize=9, parse_math=False)
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.tick_params(labelsize=8)


def _rule(axes: Any, ruler: Ruler, side: str, labelled: bool) -> None:
    """Mark the parts' boundaries, and label as many parts as fit."""
    if not ruler.edges:
        return
    edges = np.array(ruler.edges) - 0.5
    per_pixel = ruler.edges[-1] / _PANEL[side == "y"]
    if len(edges) <= _PANEL[side == "y"] / 4:
        for edge in edges[1:-1]:
            line = axes.axvline if side == "x" else axes.axhline
            line(
                edge,
                color="black",
                linewidth=0.7,
                alpha=0.9 if side == "x" else 0.35,
                linestyle=(0, (4, 2)),
            )
    if side == "x" and ruler.period:
        parts = len(ruler.labels)
        within = MaxNLocator(max(16 // parts, 1), integer=True).tick_values(0, ruler.period - 1)
        rows = [int(row) for row in within if 0 <= row < 0.9 * ruler.period]
        starts = ruler.edges[: -1 : -(-parts // 16)]
        axes.set_xticks([start + row for start in starts for row in rows], rows * len(starts))
    if not labelled:
        return
    centres: list[float] = []
    labels = []
    for centre, label in zip((edges[:-1] + edges[1:]) / 2, ruler.labels, strict=True):
        if not centres or centre - centres[-1] >= _LABEL_PIXELS[side] * per_pixel:
            centres.append(centre)
            labels.append(label)
    axis = axes.secondary_xaxis("top").xaxis if side == "x" else axes.yaxis
    axis.set_ticks(centres, labels, fontsize=8, parse_math=False)
    if side == "x":
        axis.set_ticks(edges, minor=True)
        axis.set_tick_params(length=0)
        axis.set_tick_params(which="minor", length=5)


def _ring_worst(axes: Any, sheet: Sheet) -> None:
    down, across = np.unravel_index(
        np.where(sheet.failing == sheet.failing.max(), sheet.error, -1).argmax(), sheet.error.shape
    )
    axes.plot(across, down, scalex=False, scaley=False, clip_on=False, **_RING)


_RING: dict[str, Any] = {
    "marker": "o", "markersize": 16, "markerfacecolor": "none", "color": "#0050ff", "linestyle": "",
}  # fmt: skip


def _legend(figure: Figure, spans: tuple[int, int]) -> None:
    handles = [
        Patch(color=NAN_COLOUR, label="NaN"),
        Patch(color=INF_COLOUR, label="Inf"),
        Line2D([], [], label="worst element", **_RING),
    ]
    figure.legend(handles=handles, loc="lower left", ncols=3, frameon=False, fontsize=9)
    if spans != (1, 1):
        words = f"each cell shows the largest of {spans[0]} × {spans[1]} elements"
        figure.text(0.99, 0.012, words, ha="right", fontsize=9)
