"""The commands and their options. Nothing heavy is imported for --help."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import __version__

_EXITS = "Exit codes: 0 passes, 1 differs, 2 bad input."
_KINDS = ".pt, .safetensors, .npy, .npz or raw"
_SIGNED = ("--block", "--shape", "--empty-lse")  # flags whose values may start with a minus


def integers(text: str) -> list[int]:
    """Such as "2,128,64", "2x128x64" or "(2, 128, 64)"."""
    return [int(part) for part in text.strip("()[] ").replace("x", ",").replace(",", " ").split()]


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    words: list[str] = []
    for word in arguments:  # argparse would take -1,64 or -inf for an option
        if words and words[-1] in _SIGNED and not word.startswith("--"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return _parser().parse_args(words)


def _parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="fp8lab", description="Tell rounding from bugs in FP8 GPU kernels.", epilog=_EXITS
    )
    top.add_argument("--version", action="version", version=f"fp8lab {__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    about = "check fp8lab's attention kernel on real activations, then with planted faults"
    add = _command(commands, "demo", "demo", about).add_argument
    about = "where to write the images (default: %(default)s)"
    add("--out-dir", type=_path, default=Path("fp8lab-report", "demo"), help=about)
    about = "cpu simulates the kernels (default: cuda if there is a Hopper GPU)"
    add("--device", choices=("cpu", "cuda"), help=about)
    _diff(_command(commands, "diff", "compare", "compare the tensors of two files"))
    _show(_command(commands, "show", "show", "list and draw the tensors of a file"))
    about = "judge a kernel's results in a dump by fp8lab's reference"
    check = commands.add_parser("check", help=about, description=about)
    operations = check.add_subparsers(dest="operation", required=True)
    about = "judge out, lse and the gradients by the inputs in the same dump"
    _attention(_command(operations, "attention", "attention", about))
    return top


def _command(commands: Any, name: str, module: str, about: str) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=about, description=about, epilog=_EXITS)
    command.set_defaults(module=module)
    return command


def _diff(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("actual", type=_path, help=f"the kernel's results: {_KINDS}")
    add("expected", type=_path, help="what they should be")
    add("--atol", type=float, help="allow this absolute error, in place of the dtype's rounding")
    add("--rtol", type=float, help="allow this relative error, in place of the dtype's rounding")
    add("--precision", metavar="FORMAT", help="allow a few roundings to this format, such as e4m3")
    _files(command)
    _outputs(command, report=True)


def _show(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", type=_path, help=_KINDS)
    add("--cast", metavar="FORMAT", help="show what a cast of the float tensors would do to them")
    add("--block", type=integers, metavar="SIZES", help="that cast's block, as in 32 or 128,128")
    add("--rule", help="that cast's rule for scales, as in pow2 or mx_rceil (default: amax)")
    _files(command)
    _outputs(command, report=False)


def _attention(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "dump", type=_path, nargs="+", help=f"{_KINDS}. A lone array is named after its file"
    )
    group = command.add_argument_group("attention", "Each overrides the dump's entry of that name.")
    add = group.add_argument
    add("--recipe", help="what the kernel rounds, if it casts its inputs itself (default: generic)")
    add("--causal", action=argparse.BooleanOptionalAction)
    add("--causal-align", choices=("bottom_right", "top_left"))
    add("--softmax-scale", type=float, metavar="SCALE")
    add("--window", type=int, nargs=2, metavar=("LEFT", "RIGHT"), help="-1 for no limit")
    add("--softcap", type=float)
    add("--dropout-p", type=float, metavar="P")
    add("--dropout-seed", type=int, metavar="SEED")
    add("--lse-base", choices=("e", "2"))
    add("--lse-layout", choices=("bhs", "bsh", "ht", "th"))
    add("--empty-lse", type=float, metavar="VALUE", help="the LSE of a row that sees no key")
    add("--lse-includes-sinks", action=argparse.BooleanOptionalAction)
    add("--core", help="the tensor core that ran it, as in ada or sm_100 (default: hopper)")
    add("--backward", action="store_true", help="judge only the gradients, given out and lse")
    _files(command)
    _outputs(command, report=True)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _files(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("reading", "The first four may be repeated.").add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    about = "what bytes of unknown format are, as in e4m3, dout=e5m2 or '*scale=e8m0'"
    add("--format", metavar="[NAME=]FORMAT", help=about, **many)
    add("--shape", metavar="[NAME=]SIZES", help="a raw file's shape, as in 2,128,64", **many)
    add("--name", metavar="NEW=OLD", help="rename an entry, as in out=result", **many)
    add("--only", metavar="PATTERN", help="take only the tensors that match, as in 'd*'", **many)
    add("--layout", choices=("bshd", "bhsd", "thd"), help="the axes of attention's tensors")
    offsets: dict[str, Any] = {"type": integers, "metavar": "OFFSETS"}
    add("--cu-seqlens", help="the offsets of packed sequences, as in 0,130,200", **offsets)
    add("--cu-seqlens-q", help="the offsets of the queries alone", **offsets)
    add("--cu-seqlens-k", help="the offsets of the keys alone", **offsets)
    add("--max-bytes", type=int, metavar="N", help="refuse a larger file (default: 8 GiB)")


def _outputs(command: argparse.ArgumentParser, report: bool) -> None:
    add = command.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON, for scripts")
    add("--out-dir", type=_path, help="where to write (default: a folder in fp8lab-report)")
    add("--no-images", action="store_true", help="write no file")
    add("--max-tensors", type=int, metavar="N", help="draw this many tensors (default: 8)")
    if report:
        add("--max-sequences", type=int, metavar="N", help="draw this many sequences (default: 30)")
        add("--tile", type=int, metavar="N", help="the kernel's tile size, whose edges are drawn")
