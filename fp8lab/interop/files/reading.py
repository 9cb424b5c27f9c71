"""`load`: tell what kind of file it is, and read it."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from ...reference.numerics.formats import Format
from .dtypes import Formats
from .limits import ByteLimit
from .numpy_files import MAGIC, read_npy, read_npz, read_raw
from .safetensors_file import read_safetensors
from .saved import restored
from .torch_file import read_torch

MAX_BYTES = 8 << 30
_ZIP = b"PK\x03\x04", b"PK\x05\x06"
_TORCH = (".pt", ".pth", ".ckpt")
_DESCRIBED = (*_TORCH, ".safetensors", ".npy", ".npz")


def load(
    path: str | PathLike[str],
    *,
    formats: Format | str | Mapping[str, Format | str] | None = None,
    shape: Sequence[int] | None = None,
    max_bytes: int = MAX_BYTES,
) -> dict[str, Any]:
    """The entries of a .pt, .safetensors, .npy, .npz or raw file, with tensors as numpy arrays.

    FP8 and bf16 come in ml_dtypes' types. Nested names are joined with dots, and a file of one
    nameless array calls it "out". `formats` says what bytes of unknown format are: one format for
    all, or one for each name or pattern. A raw file needs that and its `shape`. A file whose
    tensors take more than `max_bytes` is refused. No file can run code.
    """
    given = Formats(formats)
    entries = read(Path(path).expanduser(), "out", given, shape, ByteLimit(max_bytes))
    given.check_all_used()
    return entries


def read(path: Path, name: str, formats: Formats, shape: Any, limit: ByteLimit) -> dict[str, Any]:
    """As `load`. An array that has no name in the file gets this `name`."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a file. For a folder, name the files in it")
        entries = _entries(path, name, formats, shape, limit)
        return {key: formats.applied(key, value) for key, value in entries.items()}
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def describes_itself(path: Path) -> bool:
    """Whether this kind of file records its tensors' shapes, as a raw one does not."""
    return path.suffix.lower() in _DESCRIBED


def _entries(
    path: Path, name: str, formats: Formats, shape: Any, limit: ByteLimit
) -> Mapping[str, Any]:
    suffix, size = path.suffix.lower(), path.stat().st_size
    if shape is not None:
        if describes_itself(path):
            raise ValueError("shape is for raw files, and this one records its own")
        return {name: read_raw(path, name, shape, formats.of(name), limit)}
    if not size:
        raise ValueError("truncated: it is empty")
    with path.open("rb") as file:
        start = file.read(40)
        file.seek(0)
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer, not the data: run git lfs pull")
        if start.startswith(MAGIC) or (suffix == ".npy" and not start.startswith(_ZIP)):
            return {name: read_npy(file, size, name, limit)}
    if start.startswith(_ZIP) or suffix == ".npz":
        try:
            with zipfile.ZipFile(path) as archive:
                if not any(member.endswith("/data.pkl") for member in archive.namelist()):
                    return read_npz(archive, limit)
                return read_torch(path, name, limit, archive)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise ValueError(f"its archive is truncated or damaged: {error}") from None
    if suffix == ".safetensors":
        return restored(*read_safetensors(path, limit))
    if suffix in _TORCH:  # torch's older format, which is not a zip archive
        limit.check(size)
        return read_torch(path, name, limit)
    return {name: read_raw(path, name, None, formats.of(name), limit)}
