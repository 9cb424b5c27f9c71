"""Colour scales. Each can be read by lightness or shape alone, as with red-green blindness."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, SymLogNorm
from matplotlib.ticker import NullLocator

from ..reference.numerics.arrays import Array

NAN_COLOUR, INF_COLOUR, MARK_COLOUR = "#ff00ff", "#00e676", "#0050ff"
# Okabe and Ito's set.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = (
    "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9",
)  # fmt: skip
VALUES = colormaps["RdBu_r"]
# Greys while the error is within the limit, then yellow to dark red.
ERRORS = ListedColormap(
    [*colormaps["Greys"](np.linspace(0, 0.6, 128)), *colormaps["YlOrRd"](np.linspace(0.25, 1, 128))]
)
SHADE_TICKS = (0, 0.25, 0.5, 0.75, 1)


def tamed(x: Array) -> Array:
    return np.clip(np.nan_to_num(x.astype(np.float64)), -1e150, 1e150)


def value_norm(values: Array) -> Normalize:
    """Symmetric about zero, and logarithmic if a few values dwarf the rest."""
    sizes = np.abs(tamed(values[np.isfinite(values) & (values != 0)]))
    top, usual = (float(sizes.max()), float(np.median(sizes))) if sizes.size else (1.0, 1.0)
    if top < 8 * usual or top < 1e-280:
        return Normalize(-top, top)
    return SymLogNorm(10 ** np.floor(np.log10(max(usual, top * 1e-5))), vmin=-top, vmax=top)


def error_shade(error: Array, limit: float) -> Array:
    """The lower half is linear up to the limit; the upper half spans two decades above it."""
    ratio = np.minimum(error.astype(np.float64) / limit, 100)
    return np.where(ratio > 1, 0.5 + np.log10(np.maximum(ratio, 1)) / 4, 0.499 * ratio)


def shade_labels(limit: float) -> list[str]:
    return ["0", f"{limit / 2:g}", f"{limit:g} limit", f"{10 * limit:g}", f"{100 * limit:g}+"]


def colour_bar(axes: Any, norm: Normalize, colours: Any, name: str, extend: str) -> Any:
    bar = axes.figure.colorbar(ScalarMappable(norm, colours), axes, extend=extend)
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_ylabel(name, fontsize=11, fontweight="bold", parse_math=False)
    axes.yaxis.set_label_coords(5.2, 0.5)
    axes.tick_params(labelsize=8)
    if isinstance(norm, SymLogNorm):  # plain text, as mathtext is slow to set
        ticks = [tick for tick in bar.get_ticks() if abs(tick) <= (norm.vmax or 0)]
        bar.set_ticks(ticks, labels=[f"{tick:g}" for tick in ticks])
    return bar


def error_bar(axes: Any, limit: float, name: str) -> None:
    bar = colour_bar(axes, Normalize(0, 1), ERRORS, name, "max")
    bar.set_ticks(SHADE_TICKS, labels=shade_labels(limit))
