"""What all the images share: figures that are measured in pixels, their labels and their colours.

pyplot and the user's matplotlib settings are left alone. Every colour scale can be read by
lightness or shape alone, so none depends on telling red from green.
"""

from __future__ import annotations

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from ..reference.numerics.arrays import Array
from .text import printable

WIDTH, _DPI = 1300, 100
_TITLE_COLUMNS, _TITLE_LINES = 150, 4

# Okabe and Ito's colours.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = (
    "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9",
)  # fmt: skip
LINE_STYLES = list(zip((BLUE, ORANGE, GREEN, RED, PURPLE, SKY, "black"), "os^vDxP", strict=True))
FINDING_COLOUR = "#0050ff"
# Greys while the error is within the limit, then yellow to dark red.
ERROR_COLOURS = ListedColormap(
    [*colormaps["Greys"](np.linspace(0, 0.6, 128)), *colormaps["YlOrRd"](np.linspace(0.25, 1, 128))]
)
ERROR_TICKS = (0, 0.25, 0.5, 0.75, 1), ("0", "0.5", "1 (limit)", "10", "100+")


@dataclass(frozen=True)
class Picture:
    """An image that is drawn only when asked for. The HTML page shows `caption` above it."""

    name: str
    figure: Callable[[], Figure]
    caption: str = ""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        metadata = {"Software": "fp8lab"}  # only files with this mark may be overwritten later
        # A user's rcParams could blur or crop the cells.
        with matplotlib.style.context("default"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.figure().savefig(buffer, metadata=metadata, pil_kwargs={"compress_level": 3})
        return buffer.getvalue()


def new_figure(height: int, title: Sequence[str]) -> Figure:
    """Each item of `title` gets at least one of its lines, and is cut short if it needs more."""
    figure = Figure(figsize=(WIDTH / _DPI, height / _DPI), dpi=_DPI)
    lines: list[str] = []
    for number, words in enumerate(title[:_TITLE_LINES], 1):
        room = _TITLE_LINES - len(lines) - len(title[number:_TITLE_LINES])
        lines += textwrap.wrap(printable(words), _TITLE_COLUMNS, max_lines=room, placeholder=" …")
    figure.text(0.01, 1 - 10 / height, "\n".join(lines), va="top", fontsize=11, parse_math=False)
    return figure


def add_axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Any:
    across, up = figure.bbox.size
    axes = figure.add_axes((left / across, bottom / up, width / across, height / up))
    axes.tick_params(labelsize=8)
    # Fixing where the title and labels go saves matplotlib a second layout of every tick.
    axes.set_title("", y=1 + 1 / height)
    axes.xaxis.set_label_coords(0.5, -24 / height)
    axes.yaxis.set_label_coords(-58 / width, 0.5)
    return axes


def label(axes: Any, x: str = "", y: str = "", title: str = "") -> None:
    """These may hold a user's names, which must not be read as mathtext."""
    axes.set_xlabel(printable(x), fontsize=9, parse_math=False)
    axes.set_ylabel(printable(y), fontsize=9, parse_math=False)
    if title:
        style = {"fontsize": 10, "fontweight": "bold", "parse_math": False}
        axes.set_title(printable(title), loc="left", y=1, **style)


def label_log_counts(axes: Any, most: int) -> None:
    """Label a y axis on which log10 of counts up to `most` is drawn."""
    powers = range(len(str(most)) + 1)
    axes.set_yticks(powers, [f"{10**n:,}" if n < 6 else f"1e{n}" for n in powers])
    axes.set_ylim(-0.5, powers[-1] + 0.2)


def error_position(multiple: Array) -> Array:
    """Where an error lies on the scale from 0 to 1, given as a multiple of its limit.

    The lower half of the scale is linear up to the limit, and the upper half is logarithmic.
    """
    multiple = np.minimum(multiple.astype(np.float64), 100)
    return np.where(multiple > 1, 0.5 + np.log10(np.maximum(multiple, 1)) / 4, 0.499 * multiple)


def colour_bar(axes: Any, norm: Normalize, colours: Any, name: str, extend: str = "neither") -> Any:
    bar = axes.figure.colorbar(ScalarMappable(norm, colours), axes, extend=extend)
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_ylabel(name, fontsize=11, fontweight="bold", parse_math=False)
    axes.yaxis.set_label_coords(5.2, 0.5)
    if isinstance(norm, SymLogNorm):  # plain text, as mathtext is slow to typeset
        ticks = [tick for tick in bar.get_ticks() if abs(tick) <= (norm.vmax or 0)]
        bar.set_ticks(ticks, labels=[f"{tick:g}" for tick in ticks])
    return bar


def error_bar(axes: Any, name: str) -> None:
    colour_bar(axes, Normalize(0, 1), ERROR_COLOURS, name, "max")
    axes.set_yticks(*ERROR_TICKS)
