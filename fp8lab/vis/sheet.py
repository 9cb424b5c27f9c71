"""Lay a tensor of any rank out as a sheet: rows run across, heads and channels run down."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ..diff import TensorResult
from ..diff.slices import ROW_AXES
from ..reference.arrays import Array
from ..reference.expected import Expected


@dataclass(frozen=True)
class Ruler:
    """One side of a sheet, in parts that start at `edges` and have `labels`. With a `period`,
    its indices start anew after that many."""

    title: str
    edges: tuple[int, ...] = ()
    labels: tuple[str, ...] = ()
    period: int | None = None


@dataclass(frozen=True)
class Sheet:
    """Four arrays of (down, across). Elements that are not judged are zeros. `failing` is 1 where
    an element fails, and 2 at the one that the report names as the worst."""

    exact: Array
    actual: Array
    error: Array
    failing: Array
    across: Ruler
    down: Ruler

    def part(self, number: int, title: str) -> Sheet:
        """One of the parts that lie across, such as a sequence."""
        span = slice(*self.across.edges[number : number + 2])
        arrays = {name: x[:, span] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return Sheet(**arrays, across=Ruler(title), down=self.down)


def is_padded(expected: Expected) -> bool:
    """Whether it is a stack of groups' matrices, which are drawn side by side as segments are."""
    return expected.axes[:2] == ("group", "row") and not expected.segments


def sheet_of(result: TensorResult) -> Sheet:
    expected = result.expected
    axes, segments = expected.axes, expected.segments
    rows = segments.axis if segments else next((a for a in axes if a in ROW_AXES), None)
    if is_padded(expected):
        across = list(axes[:2])
    elif rows is None:  # as a matrix is written: the last axis across
        across = list(axes[-1:])
    else:
        across = ["batch", rows] if "batch" in axes and not segments else [rows]
    down = [axis for axis in axes if axis not in across]
    sizes = dict(zip(axes, expected.shape, strict=True))

    def flat(x: Array) -> Array:
        if expected.valid is not None:
            x = np.where(expected.valid, x, np.zeros((), x.dtype))
        order = [axes.index(axis) for axis in down + across]
        return x.transpose(order).reshape(-1, math.prod(sizes[axis] for axis in across))

    def ruler(names: list[str]) -> Ruler:
        title = " × ".join(f"{axis} ({sizes[axis]})" for axis in names)
        alone = not names or (sizes[names[0]] == 1 and names[0] != "group")
        if alone or (len(names) == 1 and names[0] != "head"):
            return Ruler(title)
        count, inner = sizes[names[0]], math.prod(sizes[axis] for axis in names[1:])
        prefix = f"{names[0]} " if names[0] in ("head", "batch", "group") else ""
        return Ruler(
            title,
            tuple(range(0, count * inner + 1, inner)),
            tuple(f"{prefix}{i}" for i in range(count)),
            inner if inner > 1 else None,
        )

    top = ruler(across)
    if segments:
        spans = enumerate(pairwise(segments.offsets))
        labels = tuple(f"{segments.name} {i}\nlength {b - a}" for i, (a, b) in spans)
        top = replace(top, edges=segments.offsets, labels=labels)
    marks = result.failing.astype(np.int8)
    marks[result.worst_index] = 2
    arrays = (expected.exact, result.actual, result.error, marks)
    exact, actual, error, failing = map(flat, arrays)
    return Sheet(exact, actual, error, failing, top, ruler(down))


def shrink(x: Array, most: tuple[int, int]) -> tuple[Array, tuple[int, int]]:
    """At most `most` cells, and how many elements each spans.

    A cell keeps its element of largest magnitude, and a NaN before any, so one bad element shows.
    """
    down, across = (-(-n // limit) for n, limit in zip(x.shape, most, strict=True))
    high = low = x
    for axis, span in ((1, across), (0, down)):
        starts = np.arange(0, x.shape[axis], span)
        high, low = np.maximum.reduceat(high, starts, axis), np.minimum.reduceat(low, starts, axis)
    return np.where(high >= -low, high, low), (down, across)
