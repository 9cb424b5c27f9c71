"""Cut a tensor into the slices that are judged as one: a head of a sequence, say."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

from ..reference.contract.axes import ROW_AXES, SLICED_AXES
from ..reference.contract.expected import Expected, Place


@dataclass(frozen=True)
class Slice:
    place: Place
    index: tuple[Any, ...]


def slices_of(expected: Expected) -> Iterator[Slice]:
    """One for each segment and each index on the sliced axes, leaving out the empty ones."""
    choices: list[list[tuple[dict[str, int], Any]]] = []
    segments = expected.segments
    for axis, size in zip(expected.axes, expected.shape, strict=True):
        if segments and axis == segments.axis:
            spans = enumerate(pairwise(segments.offsets))
            choices.append([({segments.name: i}, slice(*span)) for i, span in spans])
        elif axis in SLICED_AXES:
            choices.append([({axis: i}, i) for i in range(size)])
        else:
            choices.append([({}, slice(None))])
    for picks in product(*choices):
        index = (*(step for _, step in picks), ...)  # the ellipsis keeps a 0-d slice an array
        if expected.exact[index].size:
            yield Slice({k: i for place, _ in picks for k, i in place.items()}, index)


def column_axis(expected: Expected) -> int | None:
    """The last axis if it counts the columns of a row, or None if each row has one value."""
    axes, segments = expected.axes, expected.segments
    if (
        len(axes) < 2
        or axes[-1] in SLICED_AXES + ROW_AXES
        or (segments and segments.axis == axes[-1])
    ):
        return None
    return len(axes) - 1
