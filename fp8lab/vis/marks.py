"""Outline the place of each finding on a panel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.patches import Rectangle

from ..reference.numerics.arrays import Array
from .colours import MARK_COLOUR
from .panel import CELLS, SIZE
from .sheet import shrink
from .text import printable

_MARGIN, _GAP, _MOST_BOXES = 3, 12, 24  # pixels, pixels, boxes
BOX: dict[str, Any] = {"fill": False, "edgecolor": MARK_COLOUR, "linewidth": 1.4}
Box = tuple[int, int, int, int]  # in cells: left, top, right, bottom


@dataclass(frozen=True)
class Mark:
    """A finding covers the failing elements that lie both `down` and `across` it."""

    label: str
    down: Array
    across: Array

    def part(self, start: int, stop: int) -> Mark:
        return replace(self, across=self.across[start:stop])

    def boxes(self, failing: Array) -> list[Box]:
        cells, _ = shrink(failing & self.down[:, None] & self.across, CELLS)
        gaps = [_GAP * n / pixels for n, pixels in zip(cells.shape, SIZE[::-1], strict=True)]
        while True:
            boxes = [
                (left, top, right, bottom)
                for left, right in _runs(cells.any(0), gaps[1])
                for top, bottom in _runs(cells[:, left:right].any(1), gaps[0])
            ]
            if len(boxes) <= _MOST_BOXES:
                return boxes
            gaps = [2 * gap for gap in gaps]


def outline(
    axes: Any, marks: Sequence[tuple[str, list[Box]]], spans: tuple[int, int], labelled: bool
) -> None:
    """Each box stands off its cells, so that it hides none. A finding's largest has its label."""
    width, height = np.ptp(axes.get_xlim()), np.ptp(axes.get_ylim())
    pixel = np.array([width / SIZE[0], height / SIZE[1]])
    taken: list[Array] = []
    for text, boxes in marks:
        corners = [np.reshape(box, (2, 2)) * spans[::-1] - 0.5 for box in boxes]
        for low, high in corners:
            x, y = low - _MARGIN * pixel
            size = high - low + 2 * _MARGIN * pixel
            axes.add_artist(Rectangle((x, y), *size, clip_on=False, zorder=4, **BOX))
        if corners and labelled:
            low, high = max(corners, key=lambda pair: float(np.prod(pair[1] - pair[0])))
            at = _label_place(low / pixel, high / pixel, 7 * len(text) + 16, taken)
            axes.text(
                *at * pixel, printable(text), va="top", color="white", fontsize=9, zorder=5,
                parse_math=False, bbox={"facecolor": MARK_COLOUR, "linewidth": 0, "pad": 2},
            )  # fmt: skip


def _label_place(low: Array, high: Array, width: int, taken: list[Array]) -> Array:
    """In pixels: beside the box where there is room, or else inside it, and below other labels."""
    if high[0] + width + 18 < SIZE[0]:
        x = high[0] + 18
    else:
        x = low[0] - width - 8 if low[0] > width + 8 else low[0] + 6
    at = np.array([x, np.clip(low[1] + 2, 4, SIZE[1] - 16)])
    while any((np.abs(at - other) < (width + 40, 20)).all() for other in taken):
        at[1] += 20
    taken.append(at)
    return at


def _runs(marked: Any, gap: float) -> list[tuple[int, int]]:
    """Spans of marked cells, joined across gaps of up to `gap` cells."""
    at = np.flatnonzero(marked)
    parts = np.split(at, np.flatnonzero(np.diff(at) > 1 + gap) + 1)
    return [(int(part[0]), int(part[-1]) + 1) for part in parts if part.size]
