"""The largest error of each sequence or group and head, or else of each tile."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..diff import TensorResult
from ..reference.contract.axes import SLICED_AXES
from ..reference.contract.expected import Expected
from ..reference.numerics.arrays import Array
from .canvas import label
from .colours import ERRORS, MARK_COLOUR, error_shade
from .sheet import largest, shown_failing

_MOST_CELLS, _MOST_TILES = (64, 256), 16
_NUMBERED = (12, 14)


@dataclass(frozen=True)
class _Side:
    """An axis cut into cells at `starts`, which have `names`. With no axis it is one cell."""

    axis: int | None
    starts: Array
    names: Array
    title: str


def tile_for(length: int, tile: int | None, most: int) -> int:
    """The user's tile, or a usual one, doubled until there are at most `most`."""
    size = tile or (64 if length > 128 else 32 if length > 32 else 8 if length > 8 else 1)
    while length > most * size:
        size *= 2
    return size


def draw_overview(axes: Any, result: TensorResult, tile: int | None) -> None:
    down, across = _sides(result.expected, tile)
    error, failing = (_cells(x, down, across) for x in (result.error, shown_failing(result)))
    shade = error_shade(error, result.limit)
    axes.imshow(ERRORS(shade), aspect="auto", interpolation="nearest")
    axes.spines[:].set_position(("outward", 2))
    axes.tick_params(labelsize=8)
    numbered = (np.array(error.shape) <= _NUMBERED).all()
    for (i, j), value in np.ndenumerate(error) if numbered else ():
        digits = f"{value:.0f}" if 10 <= value < 1e4 else f"{value:.2g}"
        digits = digits.replace("e+0", "e").replace("e+", "e")
        style = {"color": "white" if shade[i, j] > 0.75 else "black", "fontsize": 8}
        style["fontweight"] = "bold" if failing[i, j] else "normal"
        axes.text(j, i, digits + "*" * bool(failing[i, j]), ha="center", va="center", **style)
    if not numbered and failing.mean() < 0.25:  # so that a lone narrow cell is found
        rows, columns = np.nonzero(failing)
        axes.plot(columns, rows, "o", mfc="none", color=MARK_COLOUR, ms=9, clip_on=False)
    for axis, side in ((axes.xaxis, across), (axes.yaxis, down)):
        at = np.arange(len(side.names))[:: -(-len(side.names) // 12)]
        axis.set_ticks(at, list(map(str, side.names[at])))
    worst = np.unravel_index(np.where(failing, error, -1).argmax(), error.shape)
    at_worst = (
        f"{s.title.partition(',')[0]} {s.names[i]}"
        for s, i in zip((down, across), worst, strict=True)
    )
    title = across.title + f" (the worst: {', '.join(at_worst).strip(', ')})" * (not numbered)
    count = f"{int(failing.sum())} of {failing.size} fail{' (*)' * bool(numbered)}"
    label(axes, title, down.title, f"Largest error of each part: {count}")


def _sides(expected: Expected, tile: int | None) -> tuple[_Side, _Side]:
    """Down and across. Axes that cut the tensor into slices come first, then the last ones."""
    names, segments = expected.axes, expected.segments
    order = [segments.axis] if segments else []
    order += [a for a in SLICED_AXES if a in names and expected.shape[names.index(a)] > 1]
    spare = [a for a, n in zip(names, expected.shape, strict=True) if a not in order and n > 1]
    chosen = [*order, *(spare if order else spare[::-1]), None, None][:2]
    if chosen[0] == "head" and chosen[1]:
        chosen.reverse()
    return _side(expected, chosen[1], tile, 0), _side(expected, chosen[0], tile, 1)


def _side(expected: Expected, name: str | None, tile: int | None, which: int) -> _Side:
    if name is None:
        return _Side(None, np.zeros(1, int), np.array([""]), "")
    axis, segments = expected.axes.index(name), expected.segments
    starts = names = np.arange(expected.shape[axis])
    if segments and name == segments.axis:
        names = np.flatnonzero(np.diff(segments.offsets))
        starts, name = np.array(segments.offsets)[names], segments.name
    elif name not in SLICED_AXES:
        size = tile_for(len(starts), tile, _MOST_TILES * (4 if tile else 1))
        title = f"{name}, in tiles of {size}" if size > 1 else name
        return _Side(axis, starts[::size], starts[::size], title)
    step = -(-len(starts) // _MOST_CELLS[which])
    return _Side(axis, starts[::step], names[::step], name + f", {step} to a cell" * (step > 1))


def _cells(x: Array, down: _Side, across: _Side) -> Array:
    kept = [side.axis for side in (down, across) if side.axis is not None]
    for side in (across, down):
        if side.axis is not None:
            x = largest(x, side.starts, side.axis)
    x = np.moveaxis(x, kept, range(len(kept)))
    return x.reshape(len(down.starts), len(across.starts), -1).max(-1)
