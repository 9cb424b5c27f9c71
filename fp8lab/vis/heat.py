"""A heat map of one tensor's error in ASCII, for a terminal with no images and no colour."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from ..diff import TensorResult
from ..reference.numerics.arrays import Array
from .sheet import Layout, Ruler, largest, shown_failing

_COLUMNS, _ROWS, _MOST_PARTS = 52, 4, 12
_FEWEST = 16  # for fewer elements the words say it all
_KEY = {".": "ok", "x": "fails", "X": "10 x the limit", "#": "100 x the limit", "N": "NaN or Inf"}


def heat_map(result: TensorResult) -> list[str]:
    """A key, up to four rows of cells, and the axis that runs across them. It is laid out as the
    images are, and a cell shows its worst element."""
    if result.error.size < _FEWEST:
        return []
    layout = Layout(result.expected)
    across, down = layout.rulers()
    height, width = (math.prod(layout.sizes[a] for a in x) for x in (layout.down, layout.across))
    (rows, labels), (columns, bars) = _rows(down, height), _columns(across, width)

    def cells(x: Array) -> Array:
        return largest(largest(layout.flat(x), columns, 1), rows, 0)

    error, failing = cells(result.error) / result.limit, cells(shown_failing(result))
    shown = np.select([~failing, error < 10, error < 100], [".", "x", "X"], "#")
    if np.isinf(error).any():
        shown[cells(result.failing & ~np.isfinite(result.actual))] = "N"
    margin = max(map(len, labels))
    lines = [
        f"{text:>{margin}} |{'|'.join(''.join(part) for part in np.split(row, bars))}|"
        for text, row in zip(labels, shown, strict=True)
    ]
    key = "   ".join(f"{sign} {words}" for sign, words in _KEY.items() if sign in shown)
    parts = f", | between {_plural(across.labels[0].split()[0])}" if len(bars) else ""
    sides = f"across: {across.title}{parts}" + f"; down: {down.title}" * (height > 1)
    return [f"{result.name}:  {key}", *lines, sides.replace("×", "x")]


def _rows(ruler: Ruler, height: int) -> tuple[Array, list[str]]:
    """Whole parts, such as heads, where the side has them."""
    starts = np.array(ruler.edges[:-1]) if ruler.edges else np.arange(height)
    step = -(-len(starts) // _ROWS)
    spans = [(i, min(i + step, len(starts)) - 1) for i in range(0, len(starts), step)]
    noun = ruler.labels[0].removesuffix("0") if ruler.labels else ""
    labels = [noun + (f"{a}-{b}" if b > a else f"{a}") for a, b in spans]
    return starts[::step], labels if height > 1 else [""]


def _columns(ruler: Ruler, width: int) -> tuple[Array, Array]:
    """Where the cells start, and before which of them a new part does."""
    edges = (
        np.array(ruler.edges) if 2 < len(ruler.edges) <= _MOST_PARTS + 1 else np.array([0, width])
    )
    step = -(-width // (_COLUMNS - 2 * (len(edges) - 2)))
    parts = [np.arange(start, stop, step) for start, stop in pairwise(edges)]
    return np.concatenate(parts), np.cumsum([len(part) for part in parts])[:-1]


def _plural(noun: str) -> str:
    return noun + ("es" if noun.endswith("ch") else "s")
