"""Turn a mask of elements into indices, and into words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..reference.contract import limits
from ..reference.contract.axes import ROW_AXES
from ..reference.contract.expected import Expected, Segments
from ..reference.numerics.arrays import Array
from .slices import Slice, slices_of

_MOST_RUNS = 4
_MOST_SEGMENTS = 3
_NOUNS = dict.fromkeys(ROW_AXES, "row") | {"dim": "channel", "scale_group": "scale group"}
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
    if groups := expected.membership:
        blamed = groups.blamed(np.isin(np.arange(sizes[groups.axis]), where[groups.axis]))
        where[groups.name] = np.flatnonzero(blamed).tolist()
        some_groups = 0 < blamed.sum() < groups.table.any(0).sum()
        if some_groups and len(where[groups.axis]) < len(groups.ids):
            own = _name(groups.axis, where[groups.axis], sizes[groups.axis])
            words[words.index(own)] = f"{_name(groups.name, where[groups.name], 0)} ({own})"
    if expected.segments:
        offsets, name = np.array(expected.segments.offsets), expected.segments.name
        rows = np.array(where[expected.segments.axis], int)
        owners = np.searchsorted(offsets, rows, side="right") - 1
        within = rows - offsets[owners]
        where |= {name: np.unique(owners).tolist(), "offset": np.unique(within).tolist()}
        if len(rows) < offsets[-1]:
            words.insert(0, _name_segments(expected.segments, owners, within))
    hit = [mask[piece.index].any() for piece in slices_of(expected) if _within(piece, where)]
    if not all(hit):
        words.append(f"in {sum(hit)} of those {len(hit)} combinations")
    elif all(len(where[axis]) == size for axis, size in sizes.items()):
        words = ["everywhere" if mask.mean() > limits.NEARLY_ALL else "scattered throughout"]
    return where, "; ".join(words) or "scattered throughout"


def locate_in_all(
    failures: Mapping[str, tuple[Array, Expected]],
) -> tuple[dict[str, list[int]], str]:
    """`locate` for the masks of several tensors, by name. Those that share their rows are located
    as one. The words name the tensors if their places differ."""
    groups: list[tuple[list[str], Array, Expected]] = []
    for name, (mask, expected) in sorted(failures.items(), key=lambda item: -item[1][0].ndim):
        for names, joint, frame in groups:
            if (spread := _spread(mask, expected, frame)) is not None:
                names.append(name)
                joint |= spread
                break
        else:
            groups.append(([name], np.array(mask), expected))
    where: dict[str, list[int]] = {}
    by_words: dict[str, list[str]] = {}
    for names, joint, frame in groups:
        indices, words = locate(joint, frame)
        where = joined_indices(where, indices)
        by_words.setdefault(words, []).extend(names)
    if len(by_words) == 1:
        return where, next(iter(by_words))
    return where, "; ".join(f"{words} (in {', '.join(names)})" for words, names in by_words.items())


def joined_indices(a: Mapping[str, list[int]], b: Mapping[str, list[int]]) -> dict[str, list[int]]:
    return {axis: sorted({*a.get(axis, ()), *b.get(axis, ())}) for axis in {**a, **b}}


def _spread(mask: Array, own: Expected, frame: Expected) -> Array | None:
    """The mask on the axes of `frame`, if that has all of the mask's own."""
    sizes, wanted = (dict(zip(x.axes, x.shape, strict=True)) for x in (own, frame))
    fits = all(axis in wanted and size in (1, wanted[axis]) for axis, size in sizes.items())
    if not fits or not sizes or own.segments != frame.segments:
        return None
    in_order = mask.transpose([own.axes.index(axis) for axis in frame.axes if axis in sizes])
    return in_order.reshape([sizes.get(axis, 1) for axis in frame.axes])


def _within(piece: Slice, where: dict[str, list[int]]) -> bool:
    return all(index in where[axis] for axis, index in piece.place.items())


def _name_segments(segments: Segments, owners: Array, within: Array) -> str:
    name, lengths, hit = segments.name, np.diff(segments.offsets), np.unique(owners).tolist()
    parts = []
    for i in hit[:_MOST_SEGMENTS]:
        rows = f", {_name('seq', within[owners == i].tolist(), lengths[i])}"
        needs_rows = not segments.labels or lengths[i] > 1
        parts.append(f"{name} {i} ({segments.label(i)}){rows if needs_rows else ''}")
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
