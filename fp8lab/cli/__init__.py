"""The `fp8lab` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit codes: 0 for success, 1 for an unexpected verdict, 2 if the command cannot run."""
    parser = argparse.ArgumentParser(
        prog="fp8lab", description="Tell rounding from bugs in FP8 GPU kernels."
    )
    parser.add_argument("--version", action="version", version=f"fp8lab {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "check fp8lab's attention kernel on real activations, then a copy with a planted fault"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument(
        "--out-dir",
        type=Path,
        default=Path("fp8lab-report", "demo"),
        help="where to write the images (default: %(default)s)",
    )
    demo.add_argument(
        "--device",
        choices=("cpu", "cuda"),
        help="cpu simulates the kernels (default: cuda if there is a Hopper GPU)",
    )
    options = parser.parse_args(arguments)
    try:
        from .demo import run

        return run(options.out_dir, options.device)
    except (ImportError, OSError, RuntimeError) as error:
        print(f"fp8lab {options.command}: {error}", file=sys.stderr)
        return 2
