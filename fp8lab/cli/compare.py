"""`fp8lab diff`: compare the tensors of two files."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import numpy as np

from ..check.arrays import compare_each
from ..reference import Expected
from . import names, output
from .descales import is_fp8, joined
from .dumps import Dump, axes_of, is_tensor, read_dumps


def run(options: Namespace) -> int:
    output.drawing(options)
    paths = options.actual, options.expected
    first, second = dumps = read_dumps(options, [[path] for path in paths])
    held = [[n for n in dump.chosen if not _is_setting(n, dump.entries[n])] for dump in dumps]
    pairs = names.matched(*held)
    is_nameless = list(first.entries) == [paths[0].stem] or list(second.entries) == [paths[1].stem]
    if not pairs and len(held[0]) == len(held[1]) == 1 and is_nameless:
        pairs = {held[0][0]: held[1][0]}
    if not pairs:
        raise ValueError(
            f"no tensor has a match: {first.path} holds {names.listed(held[0])}, and {second.path} "
            f"holds {names.listed(held[1])}. Pair them with --name NEW=OLD"
        )
    notes = _differing_values(first, second)

    actual, expected, used = {}, {}, (set(pairs), set(pairs.values()))
    for name, other in pairs.items():
        sides = [first.tensor(name), second.tensor(other)]
        if is_fp8(sides[0]) != is_fp8(sides[1]):  # one side has codes, which need their descale
            i = int(is_fp8(sides[1]))
            sides[i], taken = joined(options, dumps[i], (name, other)[i])
            used[i].update(taken)
        actual[name], expected[name] = _integers_as_floats(name, *sides)
    for dump, all_names, taken_names in zip(dumps, held, used, strict=True):
        if rest := [name for name in all_names if name not in taken_names]:
            notes.append(f"not compared, as only {dump.path} has them: {names.listed(rest)}")
    report = compare_each(actual, expected, axes_of(options, dumps, expected))
    return output.finish(report, notes, options, paths)


def _is_setting(name: str, x: Any) -> bool:
    """Whether an entry is an option and not a result. An .npz holds even options as arrays."""
    usual = names.usual(name)
    return (
        not is_tensor(x)
        or usual in names.OFFSETS
        or (usual in names.OPTIONS and x.shape in ((), (2,)))
    )


def _integers_as_floats(name: str, actual: Any, expected: Any) -> tuple[Any, Any]:
    """Integers have no rounding, so they are compared as floats with no error allowed."""
    whole = [isinstance(x, np.ndarray) and x.dtype.kind in "iub" for x in (actual, expected)]
    if not any(whole):
        return actual, expected
    if not all(whole):
        raise ValueError(
            f"{name!r} holds integers in one file and floats in the other. "
            f"If the integers are bits, pass --format {name}=FORMAT"
        )
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    if got.shape == wanted.shape:  # beyond 2**53, different integers may give the same float
        got = np.where((got == wanted) & (actual != expected), np.nextafter(got, np.inf), got)
    return got, Expected(wanted)


def _differing_values(first: Dump, second: Dump) -> list[str]:
    """Numbers and options are not judged, but those that differ may be the cause."""
    values = [
        {
            name: x.tolist() if isinstance(x, np.ndarray) else x
            for name, x in dump.entries.items()
            if _is_setting(name, x)
        }
        for dump in (first, second)
    ]
    notes = []
    for name, other in names.matched(*values).items():
        mine, theirs = values[0][name], values[1][other]
        if mine != theirs and repr(mine) != repr(theirs):
            words = f"{name} is {mine!r:.60} in {first.path} and {theirs!r:.60} in {second.path}"
            if names.usual(name) in names.OFFSETS:
                raise ValueError(f"the files must hold the same sequences, but {words}")
            notes.append(words)
    return notes if len(notes) <= 8 else [*notes[:8], f"{len(notes) - 8} more values differ"]
