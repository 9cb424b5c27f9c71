"""A matmul as the products of its groups, and where each one's rows lie in the output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ...contract.expected import Segments
from ...cores.models import HOPPER, TensorCore
from ...numerics.arrays import Array
from .epilogue import Epilogue
from .noise import Budgeted, product
from .operands import Operand
from .regular_inputs import widened_if_regular

AXES = ("row", "column")


@dataclass(frozen=True)
class Group:
    number: int
    a: Operand
    b: Operand
    rows: Any  # an index into the output


@dataclass(frozen=True)
class Layout:
    """Rows of the output that no group has are padding."""

    groups: Sequence[Group]
    shape: tuple[int, ...]
    axes: tuple[str, ...] = AXES
    segments: Segments | None = None


@dataclass(frozen=True)
class Problem:
    """Checked arguments. A `fast` accumulator is not promoted to float32. If `like` is a CuPy
    array, products are computed on its GPU, and are CuPy arrays."""

    layout: Layout
    epilogue: Epilogue
    fast: bool
    zero_padding: bool = False
    like: Any = None
    core: TensorCore = HOPPER

    def product(self, a: Operand, b: Operand) -> Budgeted:
        found = product(a.moved(self.like), b.moved(self.like), self.fast, self.core)
        return widened_if_regular(found, a, b, self.fast, self.core)

    def with_groups(self, groups: Sequence[Group]) -> Problem:
        return replace(self, layout=replace(self.layout, groups=groups))

    @property
    def may_be_fast(self) -> bool:
        """A sum must leave the tensor core wherever a descale changes along K. Where the
        core keeps float32, it makes no difference."""
        if self.core.keeps_float32:
            return False
        return not any(group.a.block_k or group.b.block_k for group in self.layout.groups)

    @property
    def has_codes(self) -> bool:
        return all(group.a.format and group.b.format for group in self.layout.groups)


def dense(a: Operand, b: Operand, number: int | None = None) -> Layout:
    """With a `number`, the output is that group's of a list, and findings say so."""
    rows = len(a.codes)
    segments = None if number is None else Segments("row", (0,) * (number + 1) + (rows,), "group")
    return Layout([Group(number or 0, a, b, slice(None))], (rows, len(b.codes)), AXES, segments)


def grouped(a: Operand, b: Operand, form: str, index: Array) -> Layout:
    count, columns, _ = b.codes.shape
    shape = (*a.codes.shape[:-1], columns)
    rows: list[Any]
    if form == "valid_rows":
        rows = [(g, slice(n)) for g, n in enumerate(index.tolist())]
        return Layout(_groups(a, b, rows), shape, ("group", *AXES))
    if form == "group_sizes":
        offsets = (0, *index.cumsum().tolist())
        rows = [slice(*span) for span in pairwise(offsets)]
        return Layout(_groups(a, b, rows), shape, AXES, Segments("row", offsets, "group"))
    rows = [np.flatnonzero(index == g) for g in range(count)]
    # Padding belongs to the segment before it. Ids that are not in order make no segments.
    reached = np.maximum.accumulate(index)
    segments = None
    if (index == reached)[index >= 0].all():
        starts = np.searchsorted(reached, np.arange(1, count)).tolist()
        segments = Segments("row", (0, *starts, len(index)), "group")
    return Layout(_groups(a, b, rows), shape, AXES, segments)


def _groups(a: Operand, b: Operand, rows: Sequence[Any]) -> list[Group]:
    return [Group(g, a[at], b[g], at) for g, at in enumerate(rows)]
