"""The `fp8lab` command."""

from __future__ import annotations

import io
import json
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from .parser import parse


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit codes: 0 if it passes, 1 if it differs, 2 if the command cannot run."""
    options = parse(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape what an ASCII terminal cannot print
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(import_module(f".{options.module}", __name__).run(options))
    except Exception as error:  # Python's own exit code, 1, would read as "differs"
        from ..vis.text import printable

        if not isinstance(error, ImportError | OSError | RuntimeError | TypeError | ValueError):
            traceback.print_exc()  # bad input raises one of those, so this is a bug
        message = str(error) or repr(error)
        print(f"fp8lab {options.command}: {printable(message)}", file=sys.stderr)
        if getattr(options, "json", False):
            print(json.dumps({"format": "fp8lab-error", "version": 1, "error": message}))
        return 2
