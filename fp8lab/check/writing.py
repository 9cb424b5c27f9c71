"""Write a report's files."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ..diff import Actual
from ..reference.numerics.casts import encode
from ..reference.numerics.formats import DTYPE_FORMATS
from ..reference.numerics.quantized import Quantized
from ..reference.numerics.working import with_progress
from ..vis import page, text
from . import folders
from .judged import Judged
from .serialise import to_json

MAX_SEQUENCES, MAX_TENSORS = 30, 8
TENSORS = "fp8lab-tensors"
_TEXTS = "report.txt", "report.json", "report.html"
_NOT_DRAWN = "only the first failing tests get pictures: see --fp8lab-max-drawn"


def check_count(value: Any, name: str, least: int = 0) -> None:
    if value is not None and (not isinstance(value, Integral) or int(value) < least):
        raise ValueError(f"{name} must be {least} or more, or None, got {value!r}")


def check_drawing(max_sequences: Any, max_tensors: Any, tile: Any) -> None:
    check_count(max_sequences, "max_sequences")
    check_count(max_tensors, "max_tensors")
    check_count(tile, "tile", 1)


def write_report(
    report: Judged,
    folder: Path,
    max_sequences: int | None = MAX_SEQUENCES,
    max_tensors: int | None = MAX_TENSORS,
    tile: int | None = None,
    tensors: bool = False,
    draw: bool = True,
) -> tuple[list[Path], list[text.Line]]:
    """The paths, and lines that tell of them. A picture that fails costs no other file."""
    from ..vis.images import albums

    check_drawing(max_sequences, max_tensors, tile)
    found, notes = albums(report, max_sequences, max_tensors, tile) if draw else ([], [_NOT_DRAWN])
    overview = report._overview() if draw else []
    pictures = overview + [picture for album in found for picture in album.pictures]
    names = folders.file_names([picture.name for picture in pictures], ".png")
    saved = _failing_tensors(report) if tensors else {}
    files = [*_TEXTS, *saved]
    folders.prepare(folder, [*_TEXTS, *names])

    pngs, images = {}, {}
    for name, picture in zip(with_progress(names, "drawing {} pictures"), pictures, strict=True):
        try:
            images[name] = pngs[id(picture)] = picture.png()
        except Exception as error:
            notes.append(f"{name} could not be drawn: {error!r}")
    added = [("note", note) for note in notes]
    words = report._words()
    written = {  # the JSON first, as it lists what the next report here may replace
        "report.json": to_json(report, list(images), files),
        "report.txt": text.plain(words + text.map_lines(report) + added) + "\n",
        "report.html": page.document(
            report, words + added, found, pngs, report.roundings, overview
        ),
    }
    for name, content in written.items():
        (folder / name).write_text(content, encoding="utf-8")
    for name, png in images.items():
        (folder / name).write_bytes(png)
    if saved:
        from ..interop.files import save

        for name, entries in saved.items():
            save(folder / name, entries, TENSORS)
        added.append(("replay", shlex.join(["fp8lab", "diff", *(str(folder / n) for n in saved)])))
    return [folder / name for name in (*files, *images)], [*added, ("images", str(folder))]


def _failing_tensors(report: Judged) -> Mapping[str, Mapping[str, Any]]:
    failed = [result for result in report.tensors.values() if not result.ok]
    sides = {
        "actual": {r.name: _as_given(report._stored.get(r.name, Actual(r.actual))) for r in failed},
        "expected": {result.name: result.expected for result in failed},
    }
    return {f"{side}.safetensors": entries for side, entries in sides.items() if entries}


def _as_given(actual: Actual) -> Any:
    """An array or a `Quantized` for which `compare` allows the same rounding of the output."""
    from ..interop.files.dtypes import as_dtype

    format, descale = actual.format, np.asarray(actual.descale, np.float64)
    if format is None or format not in DTYPE_FORMATS.values():
        return np.asarray(actual.values, np.float64)
    if format.bits > 16 or (descale == 1).all():
        return np.asarray(actual.values).astype(as_dtype(format))
    descale = descale.reshape((1,) * (actual.values.ndim - descale.ndim) + descale.shape)
    with np.errstate(all="ignore"):
        scaled = np.where(actual.values == 0, 0, actual.values / descale)
    if format.nan_code is None:  # its NaN descale restores the NaN
        scaled = np.nan_to_num(scaled)
    codes = encode(scaled, format, saturate=format.nan_code is None).view(as_dtype(format))
    return Quantized(codes, descale, format, [-1 if n == 1 else 1 for n in descale.shape])
