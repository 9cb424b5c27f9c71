"""fp8lab's own files: safetensors, whose metadata says how to put the tensors together again."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...reference.contract.expected import Expected, Segments
from ...reference.numerics.arrays import Array
from ...reference.numerics.quantized import Quantized
from .dtypes import DTYPES
from .safetensors_file import read_header, write_safetensors

KEY = "fp8lab"
VERSION = 1  # a later version that an older reader would misread gets a higher number
_BROADCAST = ("noise", "bias", "valid")
_BUDGET = (*_BROADCAST, "lean")  # files use the other names of `signed_bias` and `replay_limit`


def save(path: Path, entries: Mapping[str, Any], kind: str) -> None:
    """Write arrays, `Expected`, `Quantized` with float descales, and whatever JSON holds.

    Only an earlier file of the same `kind` is replaced, and only by a complete new one.
    """
    if os.path.lexists(path) and kind_of(path) != kind:
        raise FileExistsError(f"{path} exists and is not an {kind} file, so it is not overwritten")
    tensors: dict[str, Array] = {}
    described = {}
    for name, x in entries.items():
        parts: dict[str, Any] = {}
        if isinstance(x, Expected):
            parts = {"exact": x.exact} | {part: getattr(x, part) for part in _BUDGET}
            segments = x.segments and [x.segments.axis, x.segments.offsets, x.segments.name]
            about: dict[str, Any] = {"type": "expected", "axes": x.axes, "segments": segments}
            about |= {"reach": float(x.reach)} if np.isfinite(x.reach) else {}
        elif isinstance(x, Quantized):
            parts = {"codes": x.codes, "descale": x.descale}
            about = {"type": "quantized", "format": x.format.name, "block": x.block}
        elif isinstance(x, np.ndarray):
            parts, about = {"array": x}, {"type": "array"}
        else:
            about = {"type": "value", "value": x}
        for number, (part, array) in enumerate(parts.items()):
            if array is not None:
                key = f"{name}.{part}" if number else name
                while key in tensors or (number and key in entries) or key == "__metadata__":
                    key += "_"
                tensors[key], about[part] = _compact(array) if part in _BROADCAST else array, key
        described[name] = about
    document = {"format": kind, "version": VERSION, "entries": described}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with partial.open("wb") as file:
            write_safetensors(file, tensors, {KEY: json.dumps(document)})
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def kind_of(path: Path) -> str | None:
    """The `kind` that `save` wrote this file as, or None for any other file."""
    try:
        with path.open("rb") as file:
            return json.loads(read_header(file, path.stat().st_size)[1][KEY])["format"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def restored(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> dict[str, Any]:
    """A file's entries. Another program's metadata becomes entries too, parsed if it is JSON."""
    if KEY not in metadata:
        values = {key: _parsed(text) for key, text in metadata.items() if key != "format"}
        return dict(tensors) | {key: x for key, x in values.items() if key not in tensors}
    try:
        document = json.loads(metadata[KEY])
        if document["version"] > VERSION:
            raise ValueError(
                f"it is of version {document['version']}, and this fp8lab reads up to {VERSION}"
            )
        return {name: _entry(about, tensors) for name, about in document["entries"].items()}
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"its fp8lab metadata is damaged: {error!r}") from None


def _entry(about: Mapping[str, Any], tensors: Mapping[str, Array]) -> Any:
    if about["type"] == "value":
        return about["value"]
    if about["type"] == "array":
        return tensors[about["array"]]
    if about["type"] == "quantized":
        codes = tensors[about["codes"]].view(DTYPES[about["format"]])
        return Quantized(codes, tensors[about["descale"]], about["format"], about["block"])
    budget: dict[str, Any] = {part: tensors[about[part]] for part in _BUDGET if part in about}
    budget["reach"] = about.get("reach", np.inf)
    segments = about["segments"] and Segments(*about["segments"])
    return Expected(tensors[about["exact"]], axes=about["axes"], segments=segments, **budget)


def _compact(x: Array) -> Array:
    """A broadcast array, with each of its repeated axes cut down to length 1."""
    return x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]


def _parsed(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text
