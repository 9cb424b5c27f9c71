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
from .canvas import Picture, add_axes, label, page
from .colours import BLUE, ORANGE, SKY, VALUES, colour_bar, tamed, value_norm
from .panel import CELLS, LEFT, SIZE, footer, mark, mark_nonfinite, panel, with_nonfinite
from .sheet import Layout, shrink
from .usage import View

_PITCH, _HISTOGRAM, _TITLE = 268, 310, 105  # pixels
_FEW = 40  # clipped cells that get a cross each, as they would be missed
_FLUSHED, _CLIPPED = "#000000", ORANGE
_CROSS: dict[str, Any] = {
    "marker": "X", "color": _CLIPPED, "markeredgecolor": "white", "markersize": 7, "linestyle": "",
}  # fmt: skip


def tensor_picture(view: View) -> Picture:
    return Picture(view.name, partial(_draw, view), view.name)


def _draw(view: View) -> Figure:
    quantized, layout = view.quantized, Layout(view.frame)
    title = [f"{view.name} {view.frame.shape}, {view.dtype}"]
    count = 1
    if quantized:
        descales = quantized.descales()
        count = 2 + bool((descales != descales.flat[0]).any())
        if count == 3:
            title[0] += f", {descales.size:,} descales for blocks of {quantized.block}"
        else:
            title[0] += f", descale {descales.flat[0]:g}"
        title.append(view.range_words())
    figure = page(_HISTOGRAM + count * _PITCH + _TITLE - 30, title)

    def add(number: int, colours: Array) -> tuple[Any, Any]:
        bottom = _HISTOGRAM + (count - 1 - number) * _PITCH
        ends = {"first": number == 0, "last": number == count - 1}
        return panel(figure, bottom, colours, spans, layout.rulers(), **ends)

    values, spans = shrink(layout.flat(view.frame.exact), CELLS)
    norm = value_norm(values)
    axes, bar = add(0, with_nonfinite(VALUES(norm(tamed(values))), values))
    colour_bar(bar, norm, VALUES, "value", "both")
    handles: list[Any] = mark_nonfinite(axes, values, spans)
    if quantized:
        handles += _codes_panel(view, layout, partial(add, 1))
    if count == 3:
        _descales_panel(view, layout, partial(add, 2))
    _histogram(add_axes(figure, LEFT, 80, SIZE[0], 150), view)
    footer(figure, handles, spans)
    return figure


def _codes_panel(view: View, layout: Layout, add: Any) -> list[Any]:
    assert view.quantized is not None
    format, colours = view.quantized.format, colormaps["Blues"]
    sizes, spans = shrink(layout.flat(np.abs(view.quantized.decoded())), CELLS)
    norm = Normalize(math.log2(format.smallest_step) - 1, math.log2(format.max) + 3)
    cells = colours(norm(np.log2(np.maximum(tamed(sizes), format.smallest_step / 2))))
    (high, over), (low, under) = (
        (name, shrink(layout.flat(marked), CELLS)[0]) for name, marked in view.extremes.items()
    )
    cells[under], cells[over] = to_rgba(_FLUSHED), to_rgba(_CLIPPED)
    axes, bar = add(with_nonfinite(cells, sizes))
    if view.original is not None and 0 < over.sum() <= _FEW:
        mark(axes, over, spans, _CROSS)
    ticks = sorted({format.smallest_step, 2.0**format.min_exponent, 1, format.max})
    colour_bar(bar, norm, colours, "size of the code", "neither").set_ticks(
        np.log2(ticks).tolist(), labels=[f"{tick:.3g}" for tick in ticks]
    )
    bar.set_ylim(norm.vmin, math.log2(format.max))
    return [Patch(color=_CLIPPED, label=high), Patch(color=_FLUSHED, label=low)]


def _descales_panel(view: View, layout: Layout, add: Any) -> None:
    descales, spans = shrink(layout.flat(np.abs(view.descale())), CELLS)
    usable = np.isfinite(descales) & (descales > 0)
    powers = np.log2(np.where(usable, descales, 1))
    low, high = (powers[usable].min(), powers[usable].max()) if usable.any() else (0, 0)
    norm, colours = Normalize(low - 0.01, high + 0.01), colormaps["viridis"]
    axes, bar = add(with_nonfinite(colours(norm(np.where(usable, powers, low))), descales))
    mark_nonfinite(axes, descales, spans)
    colour_bar(bar, norm, colours, "log2 of the descale", "neither")


def _histogram(axes: Any, view: View) -> None:
    """Of the magnitudes that are finite and not zero, by powers of two."""
    sizes = view.quantized.decoded() if view.quantized else view.frame.exact
    edge = view.quantized.format.max * (1 + 2.0**-20) if view.quantized else 1.0
    series = {"codes" if view.quantized else "values": _binades(sizes, edge)}
    if view.quantized and view.original is not None:
        with np.errstate(all="ignore"):
            series["before the cast"] = _binades(view.original / view.descale(), edge)
    for number, (name, (found, edges)) in enumerate(series.items()):
        style = {"color": "black"} if number else {"color": BLUE, "fill": True}
        axes.stairs(np.log10(np.maximum(found, 0.1)), edges, baseline=-1, label=name, **style)
    title = "Sizes of the values that are not zero"
    if view.quantized:
        format = view.quantized.format
        low, high = math.log2(format.smallest_step / 2), math.log2(format.max)
        axes.axvspan(low, format.min_exponent, color=SKY, alpha=0.25, zorder=0, label="subnormal")
        axes.axvline(low, color=_FLUSHED, linestyle="--", label="flushed below")
        axes.axvline(high, color=_CLIPPED, linewidth=2, label=f"maximum, {format.max:g}")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=5, frameon=False, fontsize=9)
        title = f"Use of {format.name}'s range"
    decades = range(len(str(max(found.max() for found, _ in series.values()))) + 1)
    axes.set_yticks(decades, [f"{10**n:,}" if n < 6 else f"1e{n}" for n in decades])
    axes.set_ylim(-0.5, decades[-1])
    axes.locator_params("x", integer=True, nbins=20)
    label(axes, "log2 of the magnitude", "elements", title)


def _binades(x: Array, edge: float) -> tuple[Array, Array]:
    """Counts, and the logarithms of the bins' edges, of which one is `edge`."""
    exponents = np.frexp(x[np.isfinite(x) & (x != 0)] / np.float64(edge))[1] - 1
    low = int(exponents.min()) if exponents.size else 0
    found = np.bincount(exponents - low, minlength=1)
    return found, math.log2(edge) + low + np.arange(len(found) + 1)
