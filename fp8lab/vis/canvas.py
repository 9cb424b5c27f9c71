"""Figures measured in pixels, which leave pyplot and the user's settings alone."""

from __future__ import annotations

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from .text import printable

WIDTH, _DPI = 1300, 100
SOFTWARE = "fp8lab"  # in each PNG's metadata, so that it is told from a user's own
_TITLE_COLUMNS, _TITLE_LINES = 150, 4


@dataclass(frozen=True)
class Picture:
    """`caption` says what it shows, to a reader of the page."""

    name: str
    figure: Callable[[], Figure]
    caption: str = ""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        # A user's rcParams could blur or crop cells, and names must not be read as mathtext.
        with matplotlib.style.context("default"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            canvas: Any = self.figure().canvas
            canvas.print_png(
                buffer, metadata={"Software": SOFTWARE}, pil_kwargs={"compress_level": 3}
            )
        return buffer.getvalue()


def page(height: int, title: Sequence[str]) -> Figure:
    figure = Figure(figsize=(WIDTH / _DPI, height / _DPI), dpi=_DPI)
    FigureCanvasAgg(figure)
    lines: list[str] = []
    for number, words in enumerate(title[:_TITLE_LINES], 1):  # each gets a line at least
        room = _TITLE_LINES - len(lines) - len(title[number:_TITLE_LINES])
        lines += textwrap.wrap(printable(words), _TITLE_COLUMNS, max_lines=room, placeholder=" …")
    figure.text(0.01, 1 - 10 / height, "\n".join(lines), va="top", fontsize=11, parse_math=False)
    return figure


def add_axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Any:
    across, up = figure.bbox.size
    axes = figure.add_axes((left / across, bottom / up, width / across, height / up))
    axes.tick_params(labelsize=8)
    # Set in place, a title and labels spare matplotlib a second layout of every tick.
    axes.set_title("", y=1 + 1 / height)
    axes.xaxis.set_label_coords(0.5, -24 / height)
    axes.yaxis.set_label_coords(-62 / width, 0.5)
    return axes


def label(axes: Any, x: str = "", y: str = "", title: str = "") -> None:
    axes.set_xlabel(printable(x), fontsize=9, parse_math=False)
    axes.set_ylabel(printable(y), fontsize=9, parse_math=False)
    if title:
        style = {"fontsize": 10, "fontweight": "bold", "parse_math": False}
        axes.set_title(printable(title), loc="left", y=1, **style)
