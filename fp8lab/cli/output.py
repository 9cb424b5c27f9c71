"""Print a command's report, and write its files."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..check import Report, folders
from ..check.writing import check_count, write_report
from ..vis import text
from .parser import as_flag

_DRAWING = {"max_tensors": 0, "max_sequences": 0, "tile": 1}  # and the least that each may be


def drawing(options: Namespace) -> dict[str, int]:
    """The options for images that were given. Commands call this first, to refuse bad ones."""
    given = {name: x for name in _DRAWING if (x := getattr(options, name, None)) is not None}
    for name, value in given.items():
        check_count(value, as_flag(name), _DRAWING[name])
    if options.no_images and (given or options.out_dir):
        raise ValueError(f"{as_flag(next(iter(given), 'out_dir'))} has no use with --no-images")
    return given


def folder_for(options: Namespace, paths: Sequence[Path]) -> Path:
    name = folders.safe("-".join([options.command, *(path.name for path in paths)]))
    return options.out_dir or folders.ROOT / name


def finish(report: Report, notes: Sequence[str], options: Namespace, paths: Sequence[Path]) -> int:
    """Print the report, and return the exit code. A passing one is written only to --out-dir."""
    report = replace(report, notes=(*report.notes, *notes))
    lines, document = report._lines(), json.loads(report.to_json()) | {"folder": None}
    if not options.no_images and (report.findings or options.out_dir):
        folder = folder_for(options, paths)
        try:
            lines += write_report(report, folder, **drawing(options))[1]  # type: ignore[arg-type]
            lines[-1] = ("page", str(folder / "report.html"))
            document = json.loads((folder / "report.json").read_bytes()) | {"folder": str(folder)}
        except OSError as error:  # the verdict matters more than its pictures
            print(text.printable(f"fp8lab: nothing written to {folder}: {error}"), file=sys.stderr)
    if options.json:
        print(json.dumps(document))
    elif sys.stdout.isatty():
        from rich.console import Console

        Console().print(text.styled(lines))
    else:
        print(text.plain(lines))
    return 0 if report.ok else 1
