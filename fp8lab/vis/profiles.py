"""The error along each axis of a tensor, with the edges of tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..diff import TensorResult
from ..reference.contract.axes import SLICED_AXES
from ..reference.numerics.arrays import Array
from .canvas import label
from .colours import BLUE, ORANGE, RED, SHADE_TICKS, error_shade, shade_labels
from .overview import tile_for
from .sheet import shown_failing

_MOST_POINTS, _MOST_LINES = 512, 16


@dataclass(frozen=True)
class Profile:
    """For each index: the largest error, the sum of the squared errors, how many elements are
    judged, and how many fail. `edges` are those of segments."""

    title: str
    largest: Array
    squares: Array
    count: Array
    failing: Array
    tiled: bool
    edges: tuple[int, ...] = ()


def profiles(result: TensorResult) -> Iterator[Profile]:
    """A packed axis gives two: along all of it, and by the row within its segment."""
    expected, segments = result.expected, result.expected.segments
    if not result.error.ndim:
        return
    squares = np.square(np.minimum(result.error, np.float32(1e12)))
    squares[np.isinf(result.error)] = 0  # one NaN would hide all that the mean has to show
    failing = shown_failing(result)
    for axis, name in enumerate(expected.axes):
        length = expected.shape[axis]
        if length == 1:
            continue
        others = tuple(i for i in range(result.error.ndim) if i != axis)
        count = np.full(length, result.error.size // length)
        if expected.valid is not None:
            count = expected.valid.sum(others)
        top = result.error.max(others)
        sums = squares.sum(others).astype(np.float64), count, np.sum(failing, others)
        if not segments or name != segments.axis:
            yield Profile(name, top, *sums, tiled=name not in SLICED_AXES)
            continue
        title = name + f" (lines between {segments.name}s)" * _few(segments.offsets)
        yield Profile(title, top, *sums, tiled=False, edges=segments.offsets)
        lengths = np.diff(segments.offsets)
        rows = np.arange(length) - np.repeat(segments.offsets[:-1], lengths)
        within = np.zeros(lengths.max(), top.dtype)
        np.maximum.at(within, rows, top)
        totals = [np.bincount(rows, x) for x in sums]
        yield Profile(
            f"row within the {segments.name}", within, totals[0], totals[1], totals[2], True
        )


def draw_profile(axes: Any, profile: Profile, limit: float, tile: int | None) -> None:
    length, title = len(profile.largest), profile.title
    starts = np.arange(0, length, -(-length // _MOST_POINTS))
    edges = np.append(starts, length) - 0.5
    squares, count, failing = (
        np.add.reduceat(x, starts) for x in (profile.squares, profile.count, profile.failing)
    )
    top = error_shade(np.maximum.reduceat(profile.largest, starts), limit)
    rms = error_shade(np.sqrt(squares / np.maximum(count, 1)), limit)
    over = {"transform": axes.get_xaxis_transform(), "linewidth": 0}
    axes.stairs(failing > 0, edges, fill=True, color=ORANGE, alpha=0.25, label="failing", **over)
    axes.stairs(top, edges, baseline=None, color=RED, linewidth=1.3, label="largest")
    axes.stairs(rms, edges, baseline=None, color=BLUE, linewidth=0.9, label="root mean square")
    axes.axhline(0.5, color="black", linewidth=0.8, linestyle="--")
    axes.locator_params("x", integer=True, nbins=8)
    lines = profile.edges if _few(profile.edges) else ()
    size = tile_for(length, tile, _MOST_LINES * (4 if tile else 1))
    if profile.tiled and 1 < size < length:
        lines, title = tuple(range(0, length, size)), f"{title} (lines every {size})"
        axes.set_xticks(lines[:: -(-len(lines) // 8)])
    axes.vlines(np.array(lines) - 0.5, -1, 2, color="0.55", linewidth=0.6, zorder=0)
    margin = length / 100  # a frame must not hide the first or the last index
    axes.set(xlim=(-0.5 - margin, length - 0.5 + margin), ylim=(-0.02, 1.03))
    axes.set_yticks(SHADE_TICKS, shade_labels(limit))
    label(axes, title)


def _few(edges: tuple[int, ...]) -> bool:
    return len(edges) <= 4 * _MOST_LINES
