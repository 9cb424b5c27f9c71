"""Draw a failing tensor: the reference, the kernel and the error, with a box round each finding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from ..diff import Finding, TensorResult
from ..reference.numerics.arrays import Array
from .canvas import ERROR_COLOURS, FINDING_COLOUR, error_bar, error_position, new_figure
from .layout import LIMIT_WORDS, Layout, Side, shown_failing
from .panels import PANEL_HEIGHT, PANEL_WIDTH, Panels
from .text import printable

_MOST_FINDINGS, _MOST_BOXES = 6, 24
_BOX_MARGIN, _BOX_GAP = 3, 12  # pixels: round a box's cells, and the least between two boxes
_BOX: dict[str, Any] = {"fill": False, "edgecolor": FINDING_COLOUR, "linewidth": 1.4}


class Comparison:
    """A result as arrays of (down, across), made once for all of its images. `findings` are
    those of this tensor, by their numbers in the report."""

    def __init__(self, result: TensorResult, findings: Mapping[int, Finding]) -> None:
        self.result, self.layout = result, Layout(result.expected)
        is_worst = np.zeros(result.error.shape, bool)
        is_worst[result.worst_index] = True
        flat = self.layout.flat
        self._exact, self._actual = flat(result.expected.exact), flat(result.actual)
        self.error, self._is_worst = flat(result.error), flat(is_worst)
        self.failing = flat(shown_failing(result)) | self._is_worst
        self._covered = {
            f"finding {number}: {finding.kind}": self.layout.covered(finding.where)
            for number, finding in list(findings.items())[:_MOST_FINDINGS]
        }

    def draw(self, title: Sequence[str], part: int | None = None) -> Figure:
        """The whole tensor, or one of the parts that lie across, such as a sequence."""
        across, columns = self.layout.across, slice(None)
        if part is not None:
            start, stop = across.edges[part : part + 2]
            columns = slice(start, stop)
            across = Side(f"row within the {self.layout.part_name}", stop - start)
        figure = new_figure(1000, title)
        panels = Panels(figure, 3, 85, across, self.layout.down)
        exact, actual, error = (
            panels.cells(x[:, columns]) for x in (self._exact, self._actual, self.error)
        )
        panels.add_values(exact, "reference", like=exact)
        kernel_axes = panels.add_values(actual, "kernel", like=exact)
        colours = ERROR_COLOURS(error_position(error / self.result.limit))
        error_axes, bar = panels.add(colours, np.where(np.isinf(error), actual, 0))
        error_bar(bar, f"error, as a multiple of\n{LIMIT_WORDS[self.result.unit]}")

        labels: list[Array] = []
        for text, (in_rows, in_columns) in self._covered.items():
            covered = self.failing[:, columns] & in_rows[:, None] & in_columns[columns]
            if boxes := _boxes(panels.cells(covered), panels.cell):
                _draw_boxes(kernel_axes, boxes)
                _draw_boxes(error_axes, boxes)
                _label_largest_box(error_axes, boxes, text, labels)
        panels.legend["finding"] = Patch(**_BOX)
        panels.legend["worst element"] = self._ring_worst(error_axes, columns)
        panels.add_footer()
        return figure

    def _ring_worst(self, axes: Any, columns: slice) -> Any:
        """Ring the element that the report names, or if that is elsewhere, the worst one here."""
        badness = self._is_worst[:, columns]
        if not badness.any():
            badness = np.where(self.failing[:, columns], self.error[:, columns], -1)
        down, across = np.unravel_index(badness.argmax(), badness.shape)
        ring = {"markersize": 16, "markerfacecolor": "none", "clip_on": False}
        axes.plot(across, down, "o", color="white", mew=3, **ring)  # so that it shows on dark red
        return axes.plot(across, down, "o", color=FINDING_COLOUR, **ring)[0]


def _boxes(cells: Array, cell: tuple[int, int]) -> list[Array]:
    """Boxes round the `cells` that are true, each as its two corners (x, y) in elements.
    Neighbours are joined, across ever wider gaps, until there are few enough."""
    gaps = _BOX_GAP * np.divide(cells.shape, (PANEL_HEIGHT, PANEL_WIDTH))
    while True:
        boxes = [
            np.array([(left, top), (right, bottom)]) * cell[::-1] - 0.5
            for left, right in _runs(cells.any(0), gaps[1])
            for top, bottom in _runs(cells[:, left:right].any(1), gaps[0])
        ]
        if len(boxes) <= _MOST_BOXES:
            return boxes
        gaps *= 2


def _runs(marked: Any, gap: float) -> list[tuple[int, int]]:
    """The start and stop of each run of marked cells, joined across gaps of up to `gap` cells."""
    at = np.flatnonzero(marked)
    parts = np.split(at, np.flatnonzero(np.diff(at) > 1 + gap) + 1)
    return [(int(part[0]), int(part[-1]) + 1) for part in parts if part.size]


def _elements_per_pixel(axes: Any) -> Array:
    return np.array([np.ptp(axes.get_xlim()) / PANEL_WIDTH, np.ptp(axes.get_ylim()) / PANEL_HEIGHT])


def _draw_boxes(axes: Any, boxes: list[Array]) -> None:
    margin = _BOX_MARGIN * _elements_per_pixel(axes)
    for low, high in boxes:
        size = high - low + 2 * margin
        axes.add_artist(Rectangle(tuple(low - margin), *size, clip_on=False, zorder=4, **_BOX))


def _label_largest_box(axes: Any, boxes: list[Array], text: str, taken: list[Array]) -> None:
    """The label goes beside the box if there is room, or else inside it. It moves down until it is
    clear of the places that are `taken`, which it joins. All of this is in pixels."""
    pixel, width = _elements_per_pixel(axes), 7 * len(text) + 16
    (left, top), (right, _) = max(boxes, key=lambda box: float(np.prod(box[1] - box[0]))) / pixel
    if right + width + 18 < PANEL_WIDTH:
        x = right + 18
    else:
        x = left - width - 8 if left > width + 8 else left + 6
    at = np.array([x, np.clip(top + 2, 4, PANEL_HEIGHT - 16)])
    while any((np.abs(at - other) < (width + 40, 20)).all() for other in taken):
        at[1] += 20
    taken.append(at)
    axes.text(
        *at * pixel, printable(text), va="top", color="white", fontsize=9, zorder=5,
        parse_math=False, bbox={"facecolor": FINDING_COLOUR, "linewidth": 0, "pad": 2},
    )  # fmt: skip
