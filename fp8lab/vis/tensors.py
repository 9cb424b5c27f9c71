"""Draw a tensor with no comparison. An FP8 one shows its use of the range and its scales too."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize, to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..reference.numerics.arrays import Array
from ..reference.numerics.quantized import Quantized
from . import canvas
from .layout import Layout
from .panels import PANEL_LEFT, PANEL_PITCH, PANEL_WIDTH, Panels, plottable
from .usage import View

_BELOW_PANELS, _ABOVE_PANELS = 310, 75  # pixels for the histogram, and for the title
_FLUSHED, _CLIPPED = "#000000", canvas.ORANGE
_MOST_CROSSES = 40  # so few clipped cells would be missed, so each gets a cross


def tensor_picture(view: View) -> canvas.Picture:
    return canvas.Picture(view.name, partial(_draw, view), view.name)


def _draw(view: View) -> Figure:
    quantized, layout = view.quantized, Layout(view.frame)
    title, count = [f"{view.name}, of shape {view.frame.shape}, in {view.dtype}"], 1
    if quantized:
        descales = quantized.descales()
        if (descales != descales.flat[0]).any():
            title[0] += f", with {descales.size:,} descales for blocks of {quantized.block}"
            count = 3
        else:
            title[0] += f", with a descale of {descales.flat[0]:g}"
            count = 2
        title.append(view.range_words())
    figure = canvas.new_figure(_BELOW_PANELS + count * PANEL_PITCH + _ABOVE_PANELS, title)
    panels = Panels(figure, count, _BELOW_PANELS, layout.across, layout.down)
    values = panels.cells(layout.flat(view.frame.exact))
    panels.add_values(values, "value", like=values)
    if quantized:
        _draw_codes(panels, layout, view, quantized)
    if count == 3:
        _draw_descales(panels, panels.cells(layout.flat(np.abs(view.element_descales()))))
    _draw_histogram(canvas.add_axes(figure, PANEL_LEFT, 80, PANEL_WIDTH, 150), view)
    panels.add_footer()
    return figure


def _draw_codes(panels: Panels, layout: Layout, view: View, quantized: Quantized) -> None:
    format, blues = quantized.format, colormaps["Blues"]
    sizes = panels.cells(layout.flat(np.abs(quantized.decoded())))
    norm = Normalize(math.log2(format.smallest_step) - 1, math.log2(format.max) + 3)
    colours = blues(norm(np.log2(np.maximum(plottable(sizes), format.smallest_step / 2))))
    high, low = (panels.cells(layout.flat(marked)) for marked in view.extremes.values())
    colours[low], colours[high] = to_rgba(_FLUSHED), to_rgba(_CLIPPED)
    axes, bar = panels.add(colours, sizes)
    if view.original is not None and 0 < high.sum() <= _MOST_CROSSES:
        panels.mark(axes, high, {"marker": "X", "color": _CLIPPED, "mec": "white", "ms": 7})
    for name, colour in zip(view.extremes, (_CLIPPED, _FLUSHED), strict=True):
        panels.legend[name] = Patch(color=colour)
    canvas.colour_bar(bar, norm, blues, "magnitude of the code")
    ticks = sorted({format.smallest_step, 2.0**format.min_exponent, 1, format.max})
    bar.set_yticks(np.log2(ticks), [f"{tick:.3g}" for tick in ticks])
    bar.set_ylim(norm.vmin, math.log2(format.max))


def _draw_descales(panels: Panels, descales: Array) -> None:
    usable = np.isfinite(descales) & (descales > 0)
    powers = np.log2(np.where(usable, descales, 1))
    low, high = (powers[usable].min(), powers[usable].max()) if usable.any() else (0, 0)
    norm, colours = Normalize(low - 0.01, high + 0.01), colormaps["viridis"]
    _, bar = panels.add(colours(norm(np.where(usable, powers, low))), descales)
    canvas.colour_bar(bar, norm, colours, "log2 of the descale")


def _draw_histogram(axes: Any, view: View) -> None:
    """Count the magnitudes that are finite and not zero, in bins that are a factor of two wide."""
    filled = {"color": canvas.BLUE, "fill": True}
    if view.quantized is None:
        title = "Magnitudes of the values that are not zero"
        most = _draw_counts(axes, view.frame.exact, 1.0, **filled)
    else:
        format = view.quantized.format
        title = f"Use of {format.name}'s range"
        edge = format.max * (1 + 2.0**-20)  # so that only clipped values lie in the bins above
        most = _draw_counts(axes, view.quantized.decoded(), edge, label="codes", **filled)
        if view.original is not None:
            with np.errstate(all="ignore"):
                scaled = view.original / view.element_descales()
            most = max(most, _draw_counts(axes, scaled, edge, label="before the cast", color="k"))
        low, high = math.log2(format.smallest_step / 2), math.log2(format.max)
        shading = {"color": canvas.SKY, "alpha": 0.25, "zorder": 0}
        axes.axvspan(low, format.min_exponent, label="subnormal", **shading)
        axes.axvline(low, color=_FLUSHED, linestyle="--", label="smaller values become 0")
        axes.axvline(high, color=_CLIPPED, linewidth=2, label=f"maximum, {format.max:g}")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=5, frameon=False, fontsize=9)
    canvas.label_log_counts(axes, most)
    axes.locator_params("x", integer=True, nbins=20)
    canvas.label(axes, "log2 of the magnitude", "elements", title)


def _draw_counts(axes: Any, x: Array, edge: float, **style: Any) -> int:
    """One histogram, with an `edge` between two of its bins. Returns its largest count."""
    exponents = np.frexp(x[np.isfinite(x) & (x != 0)] / np.float64(edge))[1] - 1
    low = int(exponents.min()) if exponents.size else 0
    counts = np.bincount(exponents - low, minlength=1)
    edges = math.log2(edge) + low + np.arange(len(counts) + 1)
    axes.stairs(np.log10(np.maximum(counts, 0.1)), edges, baseline=-1, **style)
    return int(counts.max())
