"""Lay a tensor of any rank out as a sheet: rows run across, heads and channels run down."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ..diff import TensorResult
from ..reference.contract.axes import ROW_AXES
from ..reference.contract.expected import Expected
from ..reference.numerics.arrays import Array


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


class Layout:
    """Which of a tensor's axes run `across` a sheet, and which `down`."""

    def __init__(self, expected: Expected) -> None:
        axes, segments = expected.axes, expected.segments
        rows = segments.axis if segments else next((a for a in axes if a in ROW_AXES), None)
        if is_padded(expected):
            self.across = list(axes[:2])
        elif rows is None:  # as a matrix is written: the last axis across
            self.across = list(axes[-1:])
        else:
            self.across = ["batch", rows] if "batch" in axes and not segments else [rows]
        self.down = [axis for axis in axes if axis not in self.across]
        self.sizes = dict(zip(axes, expected.shape, strict=True))
        self._expected = expected

    def flat(self, x: Array) -> Array:
        if self._expected.valid is not None:
            x = np.where(self._expected.valid, x, np.zeros((), x.dtype))
        order = [self._expected.axes.index(axis) for axis in self.down + self.across]
        return x.transpose(order).reshape(-1, math.prod(self.sizes[a] for a in self.across))

    def rulers(self) -> tuple[Ruler, Ruler]:
        """Across, and down."""
        top, segments = self._ruler(self.across), self._expected.segments
        if segments:
            spans = enumerate(pairwise(segments.offsets))
            labels = tuple(f"{segments.name} {i}\nlength {b - a}" for i, (a, b) in spans)
            top = replace(top, edges=segments.offsets, labels=labels)
        return top, self._ruler(self.down)

    def covered(self, where: Mapping[str, Sequence[int]], side: list[str]) -> Array:
        """The positions along one side that a finding's `where` names. An axis that it leaves out
        is covered whole."""
        mask = np.ones((), bool)
        for axis in side:
            indices = np.arange(self.sizes[axis])
            mask = np.logical_and.outer(mask, np.isin(indices, where.get(axis, indices)))
        return mask.reshape(-1)

    def _ruler(self, names: list[str]) -> Ruler:
        sizes = self.sizes
        names = [axis for axis in names if sizes[axis] > 1 or axis == "group"] or names
        title = " × ".join(f"{axis} ({sizes[axis]})" for axis in names)
        if (
            not names
            or (sizes[names[0]] == 1 and names[0] != "group")
            or (len(names) == 1 and names[0] != "head")
        ):
            return Ruler(title)
        count, inner = sizes[names[0]], math.prod(sizes[axis] for axis in names[1:])
        prefix = f"{names[0]} " if names[0] in ("head", "batch", "group") else ""
        return Ruler(
            title,
            tuple(range(0, count * inner + 1, inner)),
            tuple(f"{prefix}{i}" for i in range(count)),
            inner if inner > 1 else None,
        )


def is_padded(expected: Expected) -> bool:
    """Whether it is a stack of groups' matrices, which are drawn side by side as segments are."""
    return expected.axes[:2] == ("group", "row") and not expected.segments


def shown_failing(result: TensorResult) -> Array:
    """A row may fail as a whole; those of its elements that have no error are not pointed at."""
    marked = result.failing & (result.error > 0)
    return marked if marked.any() else result.failing


def sheet_of(result: TensorResult) -> Sheet:
    layout = Layout(result.expected)
    marks = np.array(shown_failing(result), np.int8)
    marks[result.worst_index] = 2
    arrays = (result.expected.exact, result.actual, result.error, marks)
    exact, actual, error, failing = map(layout.flat, arrays)
    return Sheet(exact, actual, error, failing, *layout.rulers())


def largest(x: Array, starts: Array, axis: int, pick: np.ufunc = np.maximum) -> Array:
    """`pick.reduceat`, which is several times slower than this across the rows of a large array."""
    if len(starts) == x.shape[axis]:
        return x
    if abs(x.strides[axis]) == x.itemsize or x.size < 256 * len(starts):
        return pick.reduceat(x, starts, axis)
    return np.stack([pick.reduce(part, axis) for part in np.split(x, starts[1:], axis)], axis)


def shrink(x: Array, most: tuple[int, int]) -> tuple[Array, tuple[int, int]]:
    """At most `most` cells, and how many elements each spans.

    A cell keeps its element of largest magnitude, and a NaN before any, so one bad element shows.
    """
    down, across = (-(-n // limit) for n, limit in zip(x.shape, most, strict=True))
    high = low = x
    for axis, span in ((1, across), (0, down)):
        starts = np.arange(0, x.shape[axis], span)
        high = largest(high, starts, axis)
        low = high if x.dtype == bool else largest(low, starts, axis, np.minimum)
    return high if x.dtype == bool else np.where(high >= -low, high, low), (down, across)
