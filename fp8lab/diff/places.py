"""Turn a mask of elements into indices, and into words."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..reference.contract import limits
from ..reference.contract.axes import ROW_AXES
from ..reference.contract.expected import Expected
from ..reference.numerics.arrays import Array
from .slices import Slice, slices_of

_MOST_RUNS = 4
_MOST_SEGMENTS = 3
_NOUNS = dict.fromkeys(ROW_AXES, "row") | {"dim": "channel"}
_PLURALS = {"batch": "batches", "index": "indices"}


def locate(mask: Array, expected: Expected) -> tuple[dict[str, list[int]], str]:
    """`Finding.where` and `Finding.place` for the marked elements."""
    where = {
        axis: np.flatnonzero(mask.any(tuple(j for j in range(mask.ndim) if j != i))).tolist()
        for i, axis in enumerate(expected.axes)
    }
    sizes = dict(zip(expected.axes, expected.shape, strict=True))
    words = [
        _name(axis, where[axis], size)
        for axis, size in sizes.items()
        if not (expected.segments and axis == expected.segments.axis)
        and (len(where[axis]) < size or (axis == "head" and size > 1))
    ]
    if expected.segments:
        offsets, name = np.array(expected.segments.offsets), expected.segments.name
        rows = np.array(where[expected.segments.axis], int)
        owners = np.searchsorted(offsets, rows, side="right") - 1
        within = rows - offsets[owners]
        where |= {name: np.unique(owners).tolist(), "offset": np.unique(within).tolist()}
        if len(rows) < offsets[-1]:
            words.insert(0, _name_segments(name, owners, within, np.diff(offsets)))
    hit = [mask[piece.index].any() for piece in slices_of(expected) if _within(piece, where)]
    if not all(hit):
        words.append(f"in {sum(hit)} of those {len(hit)} combinations")
    elif all(len(where[axis]) == size for axis, size in sizes.items()):
        words = ["everywhere" if mask.mean() > limits.NEARLY_ALL else "scattered throughout"]
    return where, "; ".join(words) or "scattered throughout"


def _within(piece: Slice, where: dict[str, list[int]]) -> bool:
    return all(index in where[axis] for axis, index in piece.place.items())


def _name_segments(name: str, owners: Array, within: Array, lengths: Array) -> str:
    hit = np.unique(owners).tolist()
    parts = [
        f"{name} {i} (length {lengths[i]}), "
        + _name("seq", within[owners == i].tolist(), lengths[i])
        for i in hit[:_MOST_SEGMENTS]
    ]
    if len(hit) > _MOST_SEGMENTS:
        parts.append("also " + _name(name, hit[_MOST_SEGMENTS:], len(lengths)))
    return "; ".join(parts)


def _name(axis: str, indices: Sequence[int], size: int) -> str:
    """Such as "head 2", "rows 0-3, 7" or "every row"."""
    noun = _NOUNS.get(axis, axis)
    nouns = _PLURALS.get(noun, f"{noun}s")
    if noun[-1:].isdigit():  # an axis with no name, such as "axis 2"
        noun, nouns = f"{noun} index", f"{noun} indices"
    elif len(indices) == size > 1:
        return f"every {noun}"
    if len(indices) == 1:
        return f"{noun} {indices[0]}"
    runs = np.split(np.array(indices), np.flatnonzero(np.diff(indices) > 1) + 1)
    if len(runs) > _MOST_RUNS:
        return f"{len(indices)} {nouns} between {indices[0]} and {indices[-1]}"
    return f"{nouns} " + ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else f"{r[0]}" for r in runs)
