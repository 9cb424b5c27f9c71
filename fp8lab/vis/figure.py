"""Draw a sheet: the reference, the kernel, and the error in units of noise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .canvas import page
from .colours import (
    ERRORS,
    INF_COLOUR,
    MARK_COLOUR,
    NAN_COLOUR,
    VALUES,
    colour_bar,
    error_bar,
    error_shade,
    tamed,
    value_norm,
)
from .marks import BOX, Mark, outline
from .panel import CELLS, footer, mark_nonfinite, panel, with_nonfinite
from .sheet import Sheet, shrink

__all__ = ["INF_COLOUR", "NAN_COLOUR", "draw"]

_HEIGHT, _BOTTOM, _PITCH = 1000, 85, 268
_RING: dict[str, Any] = {
    "marker": "o", "markersize": 16, "markerfacecolor": "none", "color": MARK_COLOUR,
    "linestyle": "",
}  # fmt: skip


def draw(
    sheet: Sheet, title: Sequence[str], unit: str, limit: float, marks: Sequence[Mark] = ()
) -> Figure:
    figure = page(_HEIGHT, title)
    (exact, spans), (actual, _), (error, _) = (
        shrink(x, CELLS) for x in (sheet.exact, sheet.actual, sheet.error)
    )
    norm = value_norm(exact)
    panels = (
        ("reference", VALUES(norm(tamed(exact))), exact),
        ("kernel", VALUES(norm(tamed(actual))), actual),
        (
            f"error in units of {unit}",
            ERRORS(error_shade(error, limit)),
            np.where(np.isinf(error), actual, 0),
        ),
    )
    failing = sheet.failing > 0
    boxes = [(mark.label, mark.boxes(failing)) for mark in marks]
    handles: list[Any] = [
        Patch(label="finding", **BOX),
        Line2D([], [], label="worst element", **_RING),
    ]
    for number, (name, colours, values) in enumerate(panels):
        axes, bar = panel(
            figure,
            _BOTTOM + (2 - number) * _PITCH,
            with_nonfinite(colours, values),
            spans,
            (sheet.across, sheet.down),
            first=number == 0,
            last=number == 2,
        )
        handles += mark_nonfinite(axes, values, spans)
        if number:
            outline(axes, boxes, spans, labelled=number == 2)
        if number < 2:
            colour_bar(bar, norm, VALUES, name, "both")
        else:
            error_bar(bar, limit, name)
            _ring_worst(axes, sheet)
    footer(figure, handles, spans)
    return figure


def _ring_worst(axes: Any, sheet: Sheet) -> None:
    named = sheet.failing == 2
    if named.any():
        across = int(named.any(0).argmax())
        down = int(named[:, across].argmax())
    else:
        among = np.where(sheet.failing, sheet.error, -1)
        down, across = map(int, np.unravel_index(among.argmax(), among.shape))
    halo = _RING | {"color": "white", "markeredgewidth": 3}  # for a ring on dark red
    for style in (halo, _RING):
        axes.plot(across, down, clip_on=False, **style)
