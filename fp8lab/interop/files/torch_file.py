"""Read what `torch.save` wrote, using only torch's restricted unpickler (`weights_only`)."""

from __future__ import annotations

import io
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from zipfile import ZIP_STORED, ZipFile

import numpy as np

from ...reference.numerics.arrays import Array
from ..arrays import in_own_dtype, need_torch
from .limits import UNREAD, ByteLimit
from .pickles import in_protocol_2

_OLDEST = (2, 6)  # before it, a crafted file could run code in spite of weights_only
_DEEPEST, _MOST_ENTRIES = 32, 1_000_000


class _Inert:
    """Stands in for numpy's classes while unpickling, and only keeps what it is given. The real
    ones would build object arrays from a file's bytes."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype(_Inert):
    def built(self) -> np.dtype[Any]:
        code = self.arguments[0]
        if not isinstance(code, str) or not re.fullmatch(r"[biuf][1248]|c8|c16", code):
            raise ValueError(f"it holds a numpy array of {code!r:.20}, which is not loaded")
        return np.dtype(code).newbyteorder(self.state[1])


class _Scalar(_Inert):
    def built(self) -> Any:
        dtype, data = self.arguments
        return np.frombuffer(data, dtype.built()).item()


class _Array(_Inert):
    def built(self) -> Array:
        _, shape, dtype, fortran, data = self.state
        flat = np.frombuffer(data, dtype.built())
        native = flat.astype(flat.dtype.newbyteorder("="))
        return native.reshape(shape, order="F" if fortran else "C")


class _ArrayOfProtocol5(_Array):
    def __init__(self, data: Any, dtype: Any, shape: Any, order: str) -> None:
        self.state = None, shape, dtype, order == "F", data


_STAND_INS = [
    (_Dtype, "numpy.dtype"),
    (_Inert, "numpy.ndarray"),
    *(
        # Each name needs a class of its own, as torch allows a class only one name.
        (type(kind.__name__, (kind,), {}), f"numpy.{core}.{name}")
        for core in ("core", "_core")
        for kind, name in (
            (_Scalar, "multiarray.scalar"),
            (_Array, "multiarray._reconstruct"),
            (_ArrayOfProtocol5, "numeric._frombuffer"),
        )
    ),
]


def read_torch(
    path: Path, name: str, limit: ByteLimit, archive: ZipFile | None = None
) -> dict[str, Any]:
    """Nested names are joined with dots. A file of one tensor gives it the `name`."""
    torch = need_torch(f"Reading {path}", "; .safetensors and .npz files need no torch")
    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST:
        raise ImportError(
            f"Reading {path} safely needs torch 2.6 or later, got {torch.__version__}"
        )
    members = archive.infolist() if archive else []
    # Only a tensor that is stored as it is can be left on the disk.
    mapped = bool(members and limit.wanted) and all(x.compress_type == ZIP_STORED for x in members)
    limit.check(sum(x.file_size for x in members if not mapped or "/data/" not in x.filename))
    allowed = [*_STAND_INS, torch.torch_version.TorchVersion]  # the last is a plain string
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols; an error follows anyway
            if translated := archive and _translated(archive):
                content = torch.load(translated, map_location="cpu", weights_only=True)
            else:
                content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # a damaged pickle can raise anything
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if refused and isinstance(error, pickle.UnpicklingError):
            raise ValueError(
                f"it holds a pickled {refused[1]}, which is never loaded, as that could run code. "
                "Save tensors, numbers, strings and None, in dicts and lists"
            ) from None
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise ValueError(f"truncated, damaged or not from torch.save: {cause or error!r}") from None

    found: dict[str, Any] = {}
    for key, value in _leaves(content, "", 0):
        if (key := key or name) in found:
            raise ValueError(f"two of its entries would both be called {key!r}")
        if len(found) == _MOST_ENTRIES:
            raise ValueError(f"it has over {_MOST_ENTRIES:,} entries")
        if isinstance(value, torch.Tensor) and limit.skips(key):
            value = UNREAD
        elif isinstance(value, torch.Tensor):
            limit.take(value.numel() * value.element_size())  # a view may exceed its storage
            value = in_own_dtype(value, repr(key))
        found[key] = str(value) if isinstance(value, str) else value
    return found


def _translated(archive: ZipFile) -> io.BytesIO | None:
    """A copy of the archive with its pickle in protocol 2, if it has a later one."""
    name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
    if (data := archive.read(name))[:2] <= b"\x80\x02":
        return None
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as copy:
        for other in archive.namelist():
            copy.writestr(other, in_protocol_2(data) if other == name else archive.read(other))
    buffer.seek(0)
    return buffer


def _leaves(content: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Each value in nested dicts and lists, by dotted name. A list of numbers stays whole."""
    if depth > _DEEPEST:
        raise ValueError(f"its entries are nested more than {_DEEPEST} deep")
    if isinstance(content, list | tuple):
        items = [_built(item) for item in content]
        numbers = all(isinstance(item, int | float) for item in items)
        content = items if numbers else dict(enumerate(items))
    if isinstance(content, Mapping) and (content or not prefix):
        for key, value in content.items():
            yield from _leaves(value, f"{prefix}.{key}" if prefix else str(key), depth + 1)
    else:
        yield prefix, _built(content)


def _built(value: Any) -> Any:
    try:
        return value.built() if isinstance(value, _Scalar | _Array | _Dtype) else value
    except (TypeError, IndexError, AttributeError):
        raise ValueError("it holds a numpy array that is damaged") from None
