"""Lay a tensor of any rank out in two dimensions, and shrink it to the cells that fit an image."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..diff import TensorResult
from ..reference.contract.axes import ROW_AXES
from ..reference.contract.expected import Expected, Segments
from ..reference.contract.limits import NEARLY_ALL
from ..reference.numerics.arrays import Array

# For each `TensorResult.unit`, the words for the error at which an element fails.
LIMIT_WORDS = {"noise": "what rounding explains", "allowance": "what is allowed"}


@dataclass(frozen=True)
class Side:
    """The horizontal or vertical side of an image, which is `length` elements long.

    It may be divided at `edges` into parts, such as sequences or heads, which have `labels`.
    If the parts are all of one length, that is its `period`.
    """

    title: str
    length: int
    edges: tuple[int, ...] = ()
    labels: tuple[str, ...] = ()
    period: int | None = None


class Layout:
    """Sequences and their tokens run `across`, and the other axes, such as heads, run `down`."""

    def __init__(self, expected: Expected) -> None:
        axes, segments = expected.axes, expected.segments
        rows = segments.axis if segments else next((a for a in axes if a in ROW_AXES), None)
        # The name of the parts that lie side by side and can get an image each, if there are any.
        self.part_name = segments.name if segments else None
        if axes[:2] == ("group", "row") and not segments:
            across, self.part_name = list(axes[:2]), "group"
        elif rows is None:  # as a matrix is written, with the last axis across
            across = list(axes[-1:])
        else:
            across = ["batch", rows] if "batch" in axes and not segments else [rows]
        down = [axis for axis in axes if axis not in across]
        self._expected, self._down_axes, self._across_axes = expected, down, across
        self._sizes = dict(zip(axes, expected.shape, strict=True))
        self.across, self.down = self._side(across), self._side(down)
        if segments:
            parts = range(len(segments.offsets) - 1)
            labels = tuple(
                f"{segments.name} {i}\n{segments.label(i).partition(',')[0]}" for i in parts
            )
            self.across = replace(self.across, edges=segments.offsets, labels=labels)

    def flat(self, x: Array) -> Array:
        """`x` as (down, across), with zeros for the elements that are not judged."""
        if self._expected.valid is not None:
            x = np.where(self._expected.valid, x, np.zeros((), x.dtype))
        order = [self._expected.axes.index(axis) for axis in self._down_axes + self._across_axes]
        return x.transpose(order).reshape(self.down.length, self.across.length)

    def covered(self, where: Mapping[str, Sequence[int]]) -> tuple[Array, Array]:
        """Masks of the positions, down and across, that a finding's `where` names. It covers the
        whole of any axis that it leaves out."""

        def along(axes: list[str]) -> Array:
            mask = np.ones((), bool)
            for axis in axes:
                indices = np.arange(self._sizes[axis])
                mask = np.logical_and.outer(mask, np.isin(indices, where.get(axis, indices)))
            return mask.reshape(-1)

        return along(self._down_axes), along(self._across_axes)

    def _side(self, axes: list[str]) -> Side:
        """The outermost of several axes divides the side into parts, and so do heads."""
        sizes = self._sizes
        named = [axis for axis in axes if sizes[axis] > 1 or axis == "group"]
        title = " × ".join(f"{axis} ({sizes[axis]})" for axis in named or axes)
        length = math.prod(sizes[axis] for axis in axes)
        if len(named) < 2 and named != ["head"]:
            return Side(title, length)
        count = sizes[named[0]]
        prefix = f"{named[0]} " if named[0] in ("head", "batch", "group") else ""
        labels, period = tuple(f"{prefix}{i}" for i in range(count)), length // count
        edges = tuple(range(0, length + 1, period))
        return Side(title, length, edges, labels, period if period > 1 else None)


def sorted_by_group(result: TensorResult) -> tuple[TensorResult, Array | None]:
    """A matrix whose rows belong to groups, such as experts, with each group's rows as a segment,
    and the order of those rows. A row goes with a group that the failures point to if it has one,
    and else with its first. The result stays as it is if the failures do not go by group."""
    expected, groups = result.expected, result.expected.membership
    if not groups or expected.axes[:-1] != (groups.axis,):
        return result, None
    failing, ids = np.asarray(result.affected.any(1)), groups.ids
    blamed, has_group = groups.blamed(failing), groups.table.any(1)
    scattered = (blamed == groups.table.any(0)).all() and failing[has_group].mean() < NEARLY_ALL
    if (failing & ~has_group).any() or scattered:
        return result, None
    own = ids[np.arange(len(ids)), np.argmax((ids >= 0) * (1 + blamed[ids]), axis=1)]
    order = np.argsort(own, kind="stable")[np.count_nonzero(~has_group) :]
    offsets = np.searchsorted(own[order], np.arange(len(blamed) + 1))
    frame = Expected(
        expected.exact[order],
        axes=expected.axes,
        segments=Segments(groups.axis, tuple(offsets.tolist()), groups.name),
        valid=None if expected.valid is None else expected.valid[order],
    )
    moved = {n: getattr(result, n)[order] for n in ("actual", "error", "failing", "affected")}
    row, column = result.worst_index or (0, 0)
    worst = int(np.argmax(order == row)), column
    return replace(result, expected=frame, worst_index=worst, **moved), order


def shown_failing(result: TensorResult) -> Array:
    """The elements to point at. A row may fail as a whole, though some of its errors are zero."""
    marked = result.affected & (result.error > 0)
    return marked if marked.any() else result.affected


def reduce_at(x: Array, starts: Array, axis: int, pick: np.ufunc = np.maximum) -> Array:
    """`pick.reduceat`, but several times faster across the rows of a large array."""
    if len(starts) == x.shape[axis]:
        return x
    if abs(x.strides[axis]) == x.itemsize or x.size < 256 * len(starts):
        return pick.reduceat(x, starts, axis)
    return np.stack([pick.reduce(part, axis) for part in np.split(x, starts[1:], axis)], axis)


def shrink(x: Array, cell: tuple[int, int]) -> Array:
    """Of each `cell` of elements, keep a NaN or else the largest magnitude, so that a single bad
    element still shows."""
    high = low = x
    for axis in (1, 0):
        starts = np.arange(0, x.shape[axis], cell[axis])
        high = reduce_at(high, starts, axis)
        if x.dtype != bool:
            low = reduce_at(low, starts, axis, np.minimum)
    return high if x.dtype == bool else np.where(high >= -low, high, low)
