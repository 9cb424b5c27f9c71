"""Read the files of a command, as its options say."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from ..check.pairing import Options
from ..interop.files import MAX_BYTES, read
from ..interop.files.dtypes import Formats, advice, may_be_codes
from ..interop.files.limits import UNREAD, ByteLimit
from ..interop.files.reading import describes_itself
from ..reference import Expected, Quantized
from ..reference.ops.attention.shapes import KEY_SIDE, LAYOUT_AXES
from . import names
from .parser import as_flag, integers


@dataclass
class Dump:
    """The `entries` of one or more files. `declared` names those whose format the user gave, and
    `chosen` those that --only picks."""

    path: str
    entries: dict[str, Any]
    declared: set[str]
    chosen: list[str]

    def tensor(self, name: str) -> Any:
        """An entry. Small integers of no declared format are refused, as they may be codes."""
        x = self.entries[name]
        if may_be_codes(x) and name not in self.declared:
            raise ValueError(
                f"{self.path}: {name!r} holds {x.dtype}, which may be the bytes of any format. "
                + advice(name, x.itemsize)
            )
        return x

    def value(self, wanted: str, path: str | None = None) -> Any:
        """An option, as a Python value if it is one number."""
        x = self.entries.get(names.find(self.entries, wanted, path) or "")
        return x.item() if isinstance(x, np.ndarray) and x.ndim == 0 else x


def is_tensor(x: Any) -> bool:
    return isinstance(x, np.ndarray | Expected | Quantized)


def read_dumps(
    options: Namespace, groups: Sequence[Sequence[Path]], needed: Collection[str] = ()
) -> list[Dump]:
    """One dump from each group of files. An option that none of them needs is an error.

    With --only, the other tensors are not read, apart from the `needed` ones, options and scales.
    """
    formats, shapes = Formats(_keyed(options.format, "--format")), _keyed(options.shape, "--shape")
    renames = _keyed(options.name, "--name")
    if None in renames:
        raise ValueError(f"--name must be NEW=OLD, got {renames[None]!r}")
    new_names = {old: str(new) for new, old in renames.items()}
    unused = {("--shape", key) for key in shapes} | {("--name", old) for old in new_names}
    unused |= {("--only", pattern) for pattern in options.only}
    most, dumps = MAX_BYTES if options.max_bytes is None else options.max_bytes, []

    def patterns(name: str) -> set[str]:
        return {x for x in options.only if x == name or fnmatchcase(name, x)}

    def is_wanted(old: str) -> bool:
        name = new_names.get(old, old)
        return bool(patterns(name)) or names.usual(name) in needed or names.is_companion(name)

    for paths in groups:
        dump = Dump(", ".join(map(str, paths)), {}, set(), [])
        for path in paths:
            key = path.stem if path.stem in shapes else None
            shape = None
            if key in shapes and not describes_itself(path):
                shape = _shape(shapes[key])
                unused.discard(("--shape", key))
            formats.declared.clear()
            limit = ByteLimit(most, is_wanted if options.only else None)
            for old, x in read(path, path.stem, formats, shape, limit).items():
                name = new_names.get(old, old)
                if name in dump.entries:
                    how = f"; rename the other too, as in --name old={name}" if renames else ""
                    raise ValueError(f"{dump.path}: two entries are called {name!r}{how}")
                dump.entries[name] = _as_real(x)
                if old in formats.declared:
                    dump.declared.add(name)
                hits = {("--only", pattern) for pattern in patterns(name)}
                if hits or not options.only:
                    dump.chosen.append(name)
                unused -= {("--name", old), *hits}
        dumps.append(dump)
    formats.check_all_used()
    for flag, key in sorted(unused, key=str):
        held = names.listed(dict.fromkeys(name for dump in dumps for name in dump.entries))
        what = "raw file" if flag == "--shape" else "entry"
        raise ValueError(f"{flag} {key or shapes[None]} fits no {what}; there are {held}")
    for dump in dumps:
        dump.entries = {name: x for name, x in dump.entries.items() if x is not UNREAD}
    return dumps


def _as_real(x: Any) -> Any:
    """A complex array gets a last axis for its real and imaginary parts."""
    is_complex = isinstance(x, np.ndarray) and x.dtype.kind == "c"
    return np.stack([x.real, x.imag], axis=-1) if is_complex else x


def offsets_of(
    options: Namespace, dumps: Iterable[Dump], side: str, path: str | None = None
) -> Any:
    """The offsets of the queries (side "q") or the keys, from the options or else a dump."""
    if options.cu_seqlens and options.cu_seqlens_q and options.cu_seqlens_k:
        raise ValueError("--cu-seqlens has no use beside --cu-seqlens-q and --cu-seqlens-k")
    wanted = f"cu_seqlens_{side}", "cu_seqlens"
    given = [getattr(options, name) for name in wanted]
    given += [dump.value(name, path) for dump in dumps for name in wanted]
    return next((np.asarray(x) for x in given if x is not None), None)


def axes_of(
    options: Namespace, dumps: Sequence[Dump], tensors: Mapping[str, Any]
) -> Callable[[str], Options]:
    """Each tensor's layout and offsets, where its shape fits them."""
    found = {}
    for name, x in tensors.items():
        path, last = names.split(name)
        shape = () if isinstance(x, Expected) else x.shape
        offsets = offsets_of(options, dumps, "k" if last in KEY_SIDE else "q", path)
        layouts = (options.layout, *(dump.value("layout", path) for dump in dumps))
        layout = next((x for x in layouts if isinstance(x, str) and x in LAYOUT_AXES), None)
        tokens = shape[: 2 if len(shape) == 2 else 1] if len(shape) <= 3 else ()
        if offsets is None or not offsets.size or offsets.flat[-1] not in tokens:
            offsets = None
        rank = len(LAYOUT_AXES[layout]) - (last == "lse" and layout != "thd") if layout else -1
        layout = layout if len(shape) == rank and offsets is None else None
        tolerances = getattr(options, "atol", None), getattr(options, "rtol", None)
        found[name] = Options(*tolerances, offsets, layout)
    packed = [x.cu_seqlens for x in found.values() if x.cu_seqlens is not None]
    shapes = names.listed(f"{name} {x.shape}" for name, x in tensors.items())
    for option in names.OFFSETS:
        given = getattr(options, option)
        if given is not None and not any(np.array_equal(x, given) for x in packed):
            raise ValueError(f"{as_flag(option)} must end at the token count of one of {shapes}")
    fitted = any(x.layout for x in found.values()) or (packed and options.layout == "thd")
    if options.layout and not fitted:
        raise ValueError(f"--layout {options.layout} fits none of {shapes}")
    return found.__getitem__


def _keyed(given: Sequence[str], flag: str) -> dict[str | None, str]:
    """The values of an option of the form [NAME=]VALUE by name, with None for no name."""
    found: dict[str | None, str] = {}
    for text in given:
        name, _, value = text.rpartition("=")
        if (name or None) in found:
            raise ValueError(f"{flag} is given twice for {name or 'all'}: write {flag} NAME=...")
        found[name or None] = value
    return found


def _shape(text: str) -> list[int]:
    try:
        return integers(text)
    except ValueError:
        raise ValueError(f"--shape must be sizes, as in 2,128,64, got {text!r}") from None
