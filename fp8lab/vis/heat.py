"""A heat map of one tensor's error in ASCII, for a terminal with no images and no colour."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from ..diff import TensorResult
from ..reference.numerics.arrays import Array
from .layout import LIMIT_WORDS, Layout, Side, reduce_at, shown_failing, sorted_by_group

_COLUMNS, _ROWS, _MOST_PARTS = 52, 4, 12
_FEWEST_ELEMENTS = 16  # for a smaller tensor, the report's words say it all
_KEY = {
    ".": "ok",
    "x": "fails",
    "N": "NaN or Inf",
    "X": "off by 10+ times",
    "#": "off by 100+ times",
}


def heat_map(result: TensorResult) -> list[str]:
    """The lines of the map: a key, up to four rows of cells, and the names of the axes.

    It is laid out as the images are, and each cell shows its worst element.
    """
    if result.error.size < _FEWEST_ELEMENTS:
        return []
    result, order = sorted_by_group(result)
    layout = Layout(result.expected)
    row_starts, labels = _rows(layout.down)
    column_starts, dividers = _columns(layout.across)

    def cells(x: Array) -> Array:
        return reduce_at(reduce_at(layout.flat(x), column_starts, 1), row_starts, 0)

    error, failing = cells(result.error) / result.limit, cells(shown_failing(result))
    signs = np.select([~failing, error < 10, error < 100], [".", "x", "X"], "#")
    if np.isinf(error).any():
        signs[cells(result.failing & ~np.isfinite(result.actual))] = "N"
    margin = max(map(len, labels))
    rows = [
        f"{text:>{margin}} |{'|'.join(''.join(part) for part in np.split(row, dividers))}|"
        for text, row in zip(labels, signs, strict=True)
    ]
    key = "   ".join(f"{sign} {words}" for sign, words in _KEY.items() if sign in signs)
    if "X" in signs or "#" in signs:
        key += f" {LIMIT_WORDS[result.unit]}"
    sides = f"across: {layout.across.title}"
    if order is not None:
        sides += f", sorted by {layout.part_name}"
    if len(dividers):
        sides += f", with | before each {layout.across.labels[0].split()[0]}"
    if layout.down.length > 1:
        sides += f"; down: {layout.down.title}"
    return [f"{result.name}:  {key}", *rows, sides.replace("×", "x")]


def _rows(side: Side) -> tuple[Array, list[str]]:
    """Where the rows start, and their labels. A row holds whole parts, such as heads."""
    starts = np.array(side.edges[:-1]) if side.edges else np.arange(side.length)
    step = -(-len(starts) // _ROWS)
    spans = [(i, min(i + step, len(starts)) - 1) for i in range(0, len(starts), step)]
    noun = side.labels[0].removesuffix("0") if side.labels else ""
    labels = [
        f"{noun}{first}-{last}" if last > first else f"{noun}{first}" for first, last in spans
    ]
    return starts[::step], labels if side.length > 1 else [""]


def _columns(side: Side) -> tuple[Array, Array]:
    """Where the columns start, and which of them begin a new part, such as a sequence."""
    edges = side.edges if 2 < len(side.edges) <= _MOST_PARTS + 1 else (0, side.length)
    step = -(-side.length // (_COLUMNS - 2 * (len(edges) - 2)))
    parts = [np.arange(start, stop, step) for start, stop in pairwise(edges)]
    return np.concatenate(parts), np.cumsum([len(part) for part in parts])[:-1]
