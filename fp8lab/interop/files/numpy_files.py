"""Read .npy, .npz and raw files. `np.load` rejects e5m2, and trusts what a header claims."""

from __future__ import annotations

import ast
import math
import zipfile
from numbers import Integral
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...reference.numerics.arrays import Array
from .dtypes import DTYPES, check_fp4
from .limits import UNREAD, ByteLimit, as_shape, checked_size, read_array

MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 10_000  # numpy's own limit


def read_npy(file: IO[bytes], size: int, name: str, limit: ByteLimit) -> Any:
    start = file.read(len(MAGIC) + 2)
    if len(start) < len(MAGIC) + 2 or not start.startswith(MAGIC):
        raise ValueError(f"{name!r} is truncated or not a .npy array: it lacks numpy's first bytes")
    length = int.from_bytes(file.read(2 if start[-2] == 1 else 4), "little")
    if length > _LONGEST_HEADER:
        raise ValueError(f"the header of {name!r} claims {length:,} bytes, which is too many")
    text = file.read(length)
    if len(text) < length or not length:
        raise ValueError(f"truncated: it ends inside the header of {name!r}")
    try:
        header = ast.literal_eval(text.decode())
        descr, fortran, shape = (header[key] for key in ("descr", "fortran_order", "shape"))
        # Of all the types that numpy can save, only ml_dtypes' e5m2 is a float of one byte.
        dtype = DTYPES["e5m2"] if descr in ("<f1", "|f1") else np.dtype(descr)
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        raise ValueError(f"the header of {name!r} is damaged: {text[:80]!r}") from None
    if dtype.hasobject:
        raise ValueError(
            f"{name!r} holds pickled Python objects (such as None or a dict), which are never "
            "loaded. Save arrays and numbers alone, as in np.savez(file, q=q, causal=True)"
        )
    if dtype.names or dtype.subdtype or not dtype.itemsize:
        raise ValueError(f"{name!r} must hold numbers, got elements of {dtype}")
    shape = as_shape(shape, name)
    limit.take(checked_size(name, shape, dtype, size - file.tell()))
    array = read_array(file, name, math.prod(shape), dtype)
    array = array.reshape(shape, order="F" if fortran else "C")
    return array.tolist() if dtype.kind == "U" else array


def read_npz(archive: zipfile.ZipFile, limit: ByteLimit) -> dict[str, Any]:
    found = {}
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        with archive.open(member) as file:
            skipped = limit.skips(name)
            found[name] = UNREAD if skipped else read_npy(file, member.file_size, name, limit)
    return found


def read_raw(
    path: Path, name: str, shape: Any, dtype: np.dtype[Any] | None, limit: ByteLimit
) -> Array:
    """Little-endian elements in row-major order. One size of `shape` may be -1."""
    size = path.stat().st_size
    if shape is None or dtype is None:
        needed = {"shape= (--shape 2,128,64)": shape, "formats= (--format e4m3)": dtype}
        missing = [words for words, given in needed.items() if given is None]
        raise ValueError(f"its {size:,} raw bytes need {' and '.join(missing)}")
    sizes = list(shape) if isinstance(shape, list | tuple) else [shape]
    if not all(isinstance(n, Integral) and int(n) >= -1 for n in sizes) or sizes.count(-1) > 1:
        raise ValueError(f"shape must hold sizes, of which one may be -1, got {shape!r}")
    wanted = math.prod(int(n) for n in sizes if n != -1) * dtype.itemsize
    is_open = -1 in sizes and wanted > 0
    if size % wanted if is_open else size != wanted:
        problem = "truncated, or not" if size < wanted else "not"
        takes = f"a multiple of {wanted:,}" if is_open else f"{wanted:,}"
        raise ValueError(
            f"{problem} of that shape and format: {tuple(sizes)} of {dtype.name} takes {takes} "
            f"bytes, and the file holds {size:,}"
        )
    limit.take(size)
    with path.open("rb") as file:
        return check_fp4(name, read_array(file, name, size // dtype.itemsize, dtype).reshape(sizes))
