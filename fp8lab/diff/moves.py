"""Find right values that lie in the wrong places."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from ..reference.contract import limits
from ..reference.contract.expected import Expected
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import step_at
from .judge import Judge
from .patterns import Cause
from .slices import column_axis


@np.errstate(all="ignore")
def swapped_axes(judge: Judge, wrong: Array) -> Cause | None:
    """The tensor was stored with two of its axes in the other order."""
    expected = judge.expected
    if np.count_nonzero(wrong) < limits.FEWEST_ELEMENTS or expected.valid is not None:
        return None
    some = np.flatnonzero(wrong)[:: max(np.count_nonzero(wrong) // 256, 1)]

    def distance(guess: Array) -> float:
        got, want = (np.nan_to_num(x.flat[some], posinf=0, neginf=0) for x in (judge.actual, guess))
        return float(np.linalg.norm(want - got))

    for a, b in combinations(range(wrong.ndim), 2):
        if not distance(expected.exact.swapaxes(a, b)) < distance(expected.exact) / 2:
            continue
        exact, noise, bias = (
            None if x is None else x.swapaxes(a, b).reshape(expected.shape)
            for x in (expected.exact, expected.noise, expected.bias)
        )
        if Judge(judge.stored, Expected(exact, noise=noise, bias=bias)).ok:
            text = (
                f"the right values, stored with the axes {expected.axes[a]} and "
                f"{expected.axes[b]} swapped: check the strides"
            )
            return Cause("misplaced", wrong, text, params={"variety": "axes"})
    return None


@np.errstate(all="ignore")
def misplaced(judge: Judge, wrong: Array) -> Cause | None:
    """Find rows, or columns, that hold the values of others. Either all failing ones must, or many
    that have moved by the same offset. Below, a line is a row or a column."""
    expected = judge.expected
    if column_axis(expected) is None or np.count_nonzero(wrong) < limits.FEWEST_ELEMENTS:
        return None
    parts = [0.0 if x is None else x for x in (expected.noise, expected.bias)]
    if format := judge.stored.format:
        descale = np.abs(judge.stored.descale)
        parts.append(step_at(expected.exact / descale, format) * descale / 2)
    unit = np.broadcast_to(np.sqrt(sum(np.square(x) for x in parts)), expected.shape)
    tables = [
        np.nan_to_num(x.reshape(-1, x.shape[-1]))
        for x in (judge.actual, expected.exact, unit, wrong)
    ]
    for by_columns in (False, True):
        actual, exact, unit, marks = (x.T if by_columns else x for x in tables)
        failing = np.flatnonzero(marks.any(1))
        if actual.shape[1] < limits.FEWEST_ELEMENTS or not len(failing):
            continue
        lengths = np.einsum("ij,ij->i", exact, exact)
        for count in limits.ROWS_TRACED:
            lines = failing[:: -(-len(failing) // count)]
            sources = (2 * actual[lines] @ exact.T - lengths).argmax(1)
            found = _holds(actual[lines], exact[lines], exact[sources], unit[sources])
            # Many rows that all equal one other are a fill, and have not moved.
            if not found.any() or len(set(sources[found])) < np.count_nonzero(found) / 2:
                break
        else:
            if found.all():
                return Cause("misplaced", wrong, _words(expected, lines[0], sources[0], by_columns))
            shifts, counts = np.unique((sources - lines)[found], return_counts=True)
            sources = np.clip(failing + shifts[counts.argmax()], 0, len(exact) - 1)
            found = _holds(actual[failing], exact[failing], exact[sources], unit[sources])
            if np.count_nonzero(found) >= max(2 * limits.FEWEST_ELEMENTS, len(failing) / 10):
                moved = np.isin(np.arange(len(exact)), failing[found])
                mask = wrong & (moved if by_columns else moved.reshape(*wrong.shape[:-1], 1))
                words = _words(expected, failing[found][0], sources[found][0], by_columns)
                return Cause("misplaced", mask, words)
    return None


def _holds(actual: Array, own: Array, other: Array, unit: Array) -> Array:
    """Marks the lines that are within noise of `other`, and plainly nearer to it than to `own`."""
    errors = actual - other
    far = np.sqrt(np.mean(np.where(errors == 0, 0, errors / unit) ** 2, 1))
    nearer = np.linalg.norm(actual - own, axis=1) > 2 * np.linalg.norm(errors, axis=1)
    return (far < limits.SAME_ROW) & nearer & actual.any(1)


def _words(expected: Expected, line: int, source: int, by_columns: bool) -> str:
    def place(flat: int) -> str:
        index = (flat,) if by_columns else np.unravel_index(flat, expected.shape[:-1])
        axes = expected.axes[-1:] if by_columns else expected.axes[:-1]
        return ", ".join(f"{axis} {i}" for axis, i in zip(axes, index, strict=True))

    return (
        f"the right values in the wrong places ({place(line)} holds those of {place(source)}): "
        "check the offsets and strides"
    )
