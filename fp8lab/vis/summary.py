"""Draw a tensor's summary image: its largest errors in a grid, their histogram, and the error
along each axis. Every error is shown as a multiple of its limit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..diff import TensorResult
from ..reference.contract.axes import SLICED_AXES
from ..reference.contract.expected import Expected
from ..reference.numerics.arrays import Array
from . import canvas
from .canvas import ERROR_COLOURS, ERROR_TICKS, add_axes, error_position, label
from .layout import LIMIT_WORDS, reduce_at, shown_failing

_BINS = 26  # of the histogram, on each side of the limit
_MOST_AXES, _MOST_POINTS, _MOST_LINES = 6, 512, 64  # of the plots along an axis
_PLOT_PITCH = 215  # pixels from one row of those plots to the next
_LIMIT_LINE = {"color": "black", "linewidth": 0.8, "linestyle": "--"}


def draw_summary(result: TensorResult, title: Sequence[str], tile: int | None) -> Figure:
    every = list(errors_along_axes(result))
    shown = every[-_MOST_AXES:]
    base = 20 + -(-len(shown) // 2) * _PLOT_PITCH  # the top of the plots along the axes
    figure = canvas.new_figure(base + 470, title)
    unit = f"as a multiple of {LIMIT_WORDS[result.unit]}"
    _draw_grid(add_axes(figure, 90, base + 65, 500, 280), result, tile)
    canvas.error_bar(add_axes(figure, 602, base + 65, 14, 280), "")
    _draw_histogram(add_axes(figure, 770, base + 65, 495, 280), result, f"error, {unit}")
    for number, errors in enumerate(shown):
        row, column = divmod(number, 2)
        bottom, width = base - (row + 1) * _PLOT_PITCH + 35, 540 if len(shown) > 1 else 1175
        axes = add_axes(figure, 90 + 635 * column, bottom, width, _PLOT_PITCH - 55)
        _draw_along_axis(axes, errors, tile)
        if number == 0:
            heading = f"Error along each axis, {unit}"
            if len(every) > len(shown):
                heading += f" ({len(shown)} of {len(every)} axes)"
            label(axes, axes.get_xlabel(), "error", heading)
            corner = (1265 / canvas.WIDTH, (base - 22) / figure.bbox.height)
            style: dict[str, Any] = {"ncols": 3, "frameon": False, "fontsize": 9, "borderpad": 0}
            figure.legend(handles=axes.patches, loc="lower right", bbox_to_anchor=corner, **style)
    return figure


def _tile_size(length: int, tile: int | None) -> int:
    """The user's tile size or a usual one, doubled until few enough tiles cover the `length`."""
    size = tile or (64 if length > 128 else 32 if length > 32 else 8 if length > 8 else 1)
    while length > size * (64 if tile else 16):
        size *= 2
    return size


@dataclass(frozen=True)
class _GridSide:
    """A tensor's `axis`, cut into cells at `starts`. `ticks` are the numbers that label them, and
    `detail` says how it was cut. With no axis there is one cell."""

    axis: int | None
    starts: Array
    ticks: Array
    name: str = ""
    detail: str = ""


def _draw_grid(axes: Any, result: TensorResult, tile: int | None) -> None:
    """The largest error of each sequence or group and head, or else of each tile."""
    down, across = _grid_sides(result.expected, tile)
    error = _grid_maxima(result.error, down, across) / result.limit
    failing = _grid_maxima(shown_failing(result), down, across)
    position = error_position(error)
    axes.imshow(ERROR_COLOURS(position), aspect="auto", interpolation="nearest")
    axes.spines[:].set_position(("outward", 2))
    for axis, side in ((axes.xaxis, across), (axes.yaxis, down)):
        at = np.arange(0, len(side.ticks), -(-len(side.ticks) // 12))
        axis.set_ticks(at, list(map(str, side.ticks[at])))
    names = " and ".join(side.name for side in (across, down) if side.name)
    title = f"Largest error by {names or 'element'}: {int(failing.sum())} of {failing.size} fail"
    x_label = across.name + across.detail
    if error.shape[0] <= 12 and error.shape[1] <= 14:  # there is room to write in the cells
        title += " (*)"
        for (i, j), value in np.ndenumerate(error):
            text = f"{value:.0f}" if 10 <= value < 1e4 else f"{value:.2g}"
            text = text.replace("e+0", "e").replace("e+", "e")
            style = {"color": "white" if position[i, j] > 0.75 else "black", "fontsize": 8}
            if failing[i, j]:
                text, style["fontweight"] = f"{text}*", "bold"
            axes.text(j, i, text, ha="center", va="center", **style)
    else:
        worst = np.unravel_index(np.where(failing, error, -1).argmax(), error.shape)
        place = [f"{s.name} {s.ticks[i]}" for s, i in zip((down, across), worst, strict=True)]
        x_label += f" (the worst is at {', '.join(place).strip(', ')})"
        if failing.mean() < 0.25:  # rings, so that a lone narrow cell is not missed
            y, x = np.nonzero(failing)
            axes.plot(x, y, "o", mfc="none", color=canvas.FINDING_COLOUR, ms=9, clip_on=False)
    label(axes, x_label, down.name + down.detail, title)


def _grid_sides(expected: Expected, tile: int | None) -> tuple[_GridSide, _GridSide]:
    """Down and across. Sequences, batches, groups and heads are chosen before other axes."""
    longer = [axis for axis, n in zip(expected.axes, expected.shape, strict=True) if n > 1]
    preferred = [expected.segments.axis] if expected.segments else []
    preferred += [axis for axis in SLICED_AXES if axis in longer and axis not in preferred]
    others = [axis for axis in longer if axis not in preferred]
    across, down, *_ = *preferred, *(others if preferred else others[::-1]), None, None
    if across == "head" and down:
        across, down = down, across
    return _grid_side(expected, down, tile, 64), _grid_side(expected, across, tile, 256)


def _grid_side(expected: Expected, name: str | None, tile: int | None, most: int) -> _GridSide:
    if name is None:
        return _GridSide(None, np.zeros(1, int), np.array([""]))
    axis, segments = expected.axes.index(name), expected.segments
    starts = ticks = np.arange(expected.shape[axis])
    if segments and name == segments.axis:
        ticks = np.flatnonzero(np.diff(segments.offsets))  # leaves out the empty ones
        starts, name = np.array(segments.offsets)[ticks], segments.name
        step, detail = -(-len(starts) // most), ", {} to a cell"
    elif name in SLICED_AXES:
        step, detail = -(-len(starts) // most), ", {} to a cell"
    else:
        step, detail = _tile_size(len(starts), tile), ", in tiles of {}"
    detail = detail.format(step) if step > 1 else ""
    return _GridSide(axis, starts[::step], ticks[::step], name, detail)


def _grid_maxima(x: Array, down: _GridSide, across: _GridSide) -> Array:
    kept = [side.axis for side in (down, across) if side.axis is not None]
    for side in (across, down):
        if side.axis is not None:
            x = reduce_at(x, side.starts, side.axis)
    x = np.moveaxis(x, kept, range(len(kept)))
    return x.reshape(len(down.starts), len(across.starts), -1).max(-1)


def histogram_counts(result: TensorResult) -> Array:
    """How many judged elements fall in each bin. The bins are even up to the limit, and
    logarithmic beyond it."""
    valid, limit = result.expected.valid, result.limit
    error = result.error.reshape(-1) if valid is None else result.error[valid]
    is_over = error > limit
    within = np.minimum(error[~is_over] * np.float32(_BINS / limit), _BINS - 1)
    over = np.minimum(error_position(error[is_over] / limit) * 2 * _BINS, 2 * _BINS - 1)
    return np.bincount(np.concatenate([within, over]).astype(np.uint8), minlength=2 * _BINS)


def _draw_histogram(axes: Any, result: TensorResult, x_label: str) -> None:
    counts, edges = histogram_counts(result), np.linspace(0, 1, 2 * _BINS + 1)
    total, centres, filled = int(counts.sum()), (edges[:-1] + edges[1:]) / 2, counts > 0
    style = {"color": ERROR_COLOURS(centres[filled]), "edgecolor": "0.3", "linewidth": 0.5}
    axes.bar(centres[filled], np.log10(counts[filled]) + 0.5, edges[1], bottom=-0.5, **style)
    if result.unit == "noise":  # then the limit is a number of standard deviations
        tails = [math.erfc(x / math.sqrt(2)) for x in np.linspace(0, result.limit, _BINS + 1)]
        gaussian = np.log10(np.maximum(-np.diff(tails) * total, 1e-9))
        words = "from rounding alone, at its worst"
        axes.plot(centres[:_BINS], gaussian, color=canvas.BLUE, label=words)
        axes.legend(loc="upper right", frameon=False, fontsize=8)
    axes.axvline(0.5, **_LIMIT_LINE)
    axes.set_xticks(*ERROR_TICKS)
    axes.set_xlim(-0.01, 1.01)
    canvas.label_log_counts(axes, total)
    over = f"{int(counts[_BINS:].sum()):,} of {total:,} are over the limit"
    label(axes, x_label, "elements", f"Sizes of the errors: {over}")


@dataclass(frozen=True)
class AxisErrors:
    """For each index of an axis: the largest error, the sum of the squared errors, how many
    elements are judged, and how many fail. Lines are drawn between tiles, or else at `lines`."""

    title: str
    largest: Array
    squares: Array
    count: Array
    failing: Array
    has_tiles: bool = True
    lines: tuple[int, ...] = ()


def errors_along_axes(result: TensorResult) -> Iterator[AxisErrors]:
    """An axis of packed sequences comes twice: whole, and by the row within each sequence."""
    expected, segments = result.expected, result.expected.segments
    error, failing = result.error / result.limit, shown_failing(result)
    # A NaN has an infinite error, and one of those would hide all that the mean has to show.
    squares = np.where(np.isinf(error), 0, np.square(np.minimum(error, np.float32(1e12))))
    for axis, (name, length) in enumerate(zip(expected.axes, expected.shape, strict=True)):
        if length == 1:
            continue
        others = tuple(i for i in range(error.ndim) if i != axis)
        count = np.full(length, error.size // length)
        if expected.valid is not None:
            count = expected.valid.sum(others)
        largest = error.max(others)
        sums = squares.sum(others).astype(np.float64), count, np.sum(failing, others)
        if not segments or name != segments.axis:
            yield AxisErrors(name, largest, *sums, has_tiles=name not in SLICED_AXES)
            continue
        lines = segments.offsets if len(segments.offsets) <= _MOST_LINES else ()
        title = f"{name} (lines between {segments.name}s)" if lines else name
        yield AxisErrors(title, largest, *sums, has_tiles=False, lines=lines)
        lengths = np.diff(segments.offsets)
        if lengths.max() == 1:
            continue
        rows = np.arange(length) - np.repeat(segments.offsets[:-1], lengths)
        by_row = np.zeros(lengths.max(), largest.dtype)
        np.maximum.at(by_row, rows, largest)
        totals: Any = (np.bincount(rows, x) for x in sums)
        yield AxisErrors(f"row within the {segments.name}", by_row, *totals)


def _draw_along_axis(axes: Any, errors: AxisErrors, tile: int | None) -> None:
    length, title, lines = len(errors.largest), errors.title, errors.lines
    starts = np.arange(0, length, -(-length // _MOST_POINTS))
    edges = np.append(starts, length) - 0.5
    squares, count, failing = (
        np.add.reduceat(x, starts) for x in (errors.squares, errors.count, errors.failing)
    )
    largest = error_position(np.maximum.reduceat(errors.largest, starts))
    rms = error_position(np.sqrt(squares / np.maximum(count, 1)))
    shading = {"transform": axes.get_xaxis_transform(), "fill": True, "alpha": 0.25, "linewidth": 0}
    axes.stairs(failing > 0, edges, color=canvas.ORANGE, label="has failing elements", **shading)
    axes.stairs(largest, edges, baseline=None, color=canvas.RED, lw=1.3, label="largest")
    axes.stairs(rms, edges, baseline=None, color=canvas.BLUE, lw=0.9, label="root mean square")
    axes.axhline(0.5, **_LIMIT_LINE)
    axes.locator_params("x", integer=True, nbins=8)
    size = _tile_size(length, tile)
    if errors.has_tiles and 1 < size < length:
        lines, title = tuple(range(0, length, size)), f"{title} (lines every {size})"
        axes.set_xticks(lines[:: -(-len(lines) // 8)])
    axes.vlines(np.array(lines) - 0.5, -1, 2, color="0.55", linewidth=0.6, zorder=0)
    margin = length / 100  # so that the border hides neither the first index nor the last
    axes.set(xlim=(-0.5 - margin, length - 0.5 + margin), ylim=(-0.02, 1.03))
    axes.set_yticks(*ERROR_TICKS)
    label(axes, title)
