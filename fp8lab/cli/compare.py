"""`fp8lab diff`: compare the tensors of two files."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from ..check.arrays import compare_each
from ..check.precision import as_precision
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
    differing = _differing_values(first, second)
    notes = list(differing.values())
    notes = notes if len(notes) <= 8 else [*notes[:8], f"{len(notes) - 8} more values differ"]

    actual, expected, used = {}, {}, (set(pairs), set(pairs.values()))
    for name, other in pairs.items():
        sides = [first.tensor(name), second.tensor(other)]
        if is_fp8(sides[0]) != is_fp8(sides[1]):  # one side has codes, which need their descale
            i = int(is_fp8(sides[1]))
            sides[i], taken = joined(options, dumps[i], (name, other)[i])
            used[i].update(taken)
        _check_alike(name, sides)
        actual[name], expected[name] = sides
    left = [
        {name: dump.entries[name] for name in all_names if name not in taken}
        for dump, all_names, taken in zip(dumps, held, used, strict=True)
    ]
    for dump, rest in zip(dumps, left, strict=True):
        if rest:
            notes.append(f"not compared, as only {dump.path} has them: {names.listed(rest)}")
    precision = as_precision(options.precision)
    report = compare_each(actual, expected, axes_of(options, dumps, expected), precision)
    if report.ok and (doubt := _doubt(pairs, left, differing)):
        report = replace(report, verdict="inconclusive", notes=(doubt,))
    return output.finish(report, notes, options, paths)


def _doubt(
    pairs: Mapping[str, str], left: Sequence[Mapping[str, Any]], differing: Collection[str]
) -> str | None:
    """Why equal tensors do not show that the results agree. `left` has each file's other ones."""
    advice = "Pair them with --name NEW=OLD, or choose what to compare with --only"
    for (name, x), (other, y) in product(left[0].items(), left[1].items()):
        if x.shape == y.shape and not (names.is_input(name) or names.is_input(other)):
            return f"{name} and {other} may be the same result, and were not compared. {advice}"
    if any(left) and all(map(names.is_input, pairs)):
        return f"only inputs were compared. {advice}"
    if scales := [name for name in differing if name.lower().endswith(("scale", "amax"))]:
        return f"the tensors agree, but the files differ in {names.listed(scales)}"
    return None


def _is_setting(name: str, x: Any) -> bool:
    """Whether an entry is an option and not a result. An .npz holds even options as arrays."""
    usual = names.usual(name)
    return (
        not is_tensor(x)
        or usual in names.OFFSETS
        or (usual in names.OPTIONS and x.shape in ((), (2,)))
    )


def _check_alike(name: str, sides: Sequence[Any]) -> None:
    if len({isinstance(x, np.ndarray) and x.dtype.kind in "iub" for x in sides}) > 1:
        raise ValueError(
            f"{name!r} holds integers in one file and floats in the other. "
            f"If the integers are bits, pass --format {name}=FORMAT"
        )


def _differing_values(first: Dump, second: Dump) -> dict[str, str]:
    """Numbers and options are not judged, but each one that differs gets a note."""
    values = [
        {
            name: x.tolist() if isinstance(x, np.ndarray) else x
            for name, x in dump.entries.items()
            if _is_setting(name, x)
        }
        for dump in (first, second)
    ]
    notes = {}
    for name, other in names.matched(*values).items():
        mine, theirs = values[0][name], values[1][other]
        are_floats = isinstance(mine, float) and isinstance(theirs, float)
        is_same = math.isclose(mine, theirs, rel_tol=1e-6) if are_floats else mine == theirs
        if not is_same and repr(mine) != repr(theirs):
            words = f"{name} is {mine!r:.60} in {first.path} and {theirs!r:.60} in {second.path}"
            if names.usual(name) in names.OFFSETS:
                raise ValueError(f"the files must hold the same sequences, but {words}")
            notes[name] = words
    return notes
