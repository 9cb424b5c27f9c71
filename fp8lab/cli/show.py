"""`fp8lab show`: list and draw the tensors of a file."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

import numpy as np

from ..check.viewing import gallery, views_of
from ..check.writing import MAX_TENSORS
from ..interop.files.dtypes import advice, may_be_codes
from ..reference import quantize
from ..vis import text, usage
from . import names, output
from .descales import format_of, is_fp8, joined
from .dumps import Dump, axes_of, is_tensor, read_dumps


def run(options: Namespace) -> int:
    most = output.drawing(options).get("max_tensors", MAX_TENSORS)
    if not options.cast and (options.block or options.rule):
        raise ValueError("--block and --rule need --cast")
    (dump,) = read_dumps(options, [[options.file]])
    values = {name: _plain(dump.entries[name]) for name in dump.chosen if _is_value(dump, name)}
    tensors, notes = _tensors(options, dump, [name for name in dump.chosen if name not in values])
    originals = {name: x for name, x in tensors.items() if options.cast and _is_wide(x)}
    if options.cast and not originals:
        raise ValueError(f"--cast needs tensors of floats, and {dump.path} has none")
    for name, x in originals.items():
        tensors[name] = quantize(x, options.cast, block=options.block, rule=options.rule or "amax")

    axes = axes_of(options, [dump], tensors)
    views = views_of(tensors, originals, axes) if tensors else []
    images: dict[str, str] = {}
    blocks = [usage.table(views)] if views else []
    if views and not options.no_images:
        drawn = gallery(views, output.folder_for(options, [options.file]), most)
        blocks = [repr(drawn).replace("a larger max_tensors", "a larger --max-tensors")]
        images = {name: str(path) for name, path in drawn.paths.items()}
    if options.json:
        found = {view.name: view.facts() | {"image": images.get(view.name)} for view in views}
        document = {"tensors": found, "values": values, "notes": notes}
        print(json.dumps({"format": "fp8lab-show", "version": 1, **document}, allow_nan=False))
        return 0
    if values:
        blocks.insert(0, text.columns([[name, f"{x!r:.100}"] for name, x in values.items()], 2))
    print("\n\n".join([*blocks, *map(text.printable, notes)]) or "the file holds nothing")
    return 0


def _tensors(options: Namespace, dump: Dump, chosen: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The tensors to show, FP8 ones joined with their descales, and notes on any in doubt."""
    tensors, notes, taken, doubtful = {}, [], set(), []
    for name in chosen:
        x = tensors[name] = dump.entries[name]
        if may_be_codes(x) and name not in dump.declared:
            doubtful.append(name)
        elif is_fp8(x):
            try:
                tensors[name], parts = joined(options, dump, name)
                taken.update(parts)
            except ValueError as error:
                notes.append(f"{name} is shown as bare codes. {error}")
    if doubtful := [name for name in doubtful if name not in taken]:
        how = advice(doubtful[0], tensors[doubtful[0]].itemsize)
        notes.append(
            f"Shown as integers, though they may be codes: {names.listed(doubtful)}. {how}"
        )
    return {name: x for name, x in tensors.items() if name not in taken}, notes


def _is_value(dump: Dump, name: str) -> bool:
    x = dump.entries[name]
    return not is_tensor(x) or x.shape == () or names.usual(name) in names.OFFSETS


def _is_wide(x: Any) -> bool:
    format = format_of(x)
    return bool(format and format.bits > 8)


def _plain(x: Any) -> Any:
    """A value that strict JSON can hold, or else its text."""
    if is_tensor(x):
        x = np.asarray(x.dequantize() if hasattr(x, "dequantize") else x).tolist()
    try:
        return json.loads(json.dumps(x, allow_nan=False))
    except (TypeError, ValueError):
        return str(x)
