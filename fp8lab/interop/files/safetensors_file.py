"""Read and write .safetensors. The library's numpy side has neither FP8 nor bf16."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...reference.numerics.arrays import Array
from ...reference.numerics.layouts import pack_fp4, unpack_fp4
from .dtypes import DTYPES
from .limits import UNREAD, ByteLimit, as_shape, checked_size, read_array

_FLOATS = {"F64": "fp64", "F32": "fp32", "F16": "fp16", "BF16": "bf16", "F4": "e2m1"}
_FP8 = {f"F8_{name.upper()}": name for name in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0")}
_INTEGERS = {
    f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)
}
_DTYPES = {tag: DTYPES[name] for tag, name in (_FLOATS | _FP8 | _INTEGERS).items()}
_DTYPES |= {"BOOL": DTYPES["bool"], "C64": np.dtype(np.complex64)}
_TAGS = {dtype: tag for tag, dtype in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000  # the format's own limit
_METADATA = "__metadata__"


def read_header(file: IO[bytes], size: int) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors' entries and the metadata. The file is left at the start of the data."""
    length = int.from_bytes(file.read(8), "little")
    if size < 8 or length > min(size - 8, _LONGEST_HEADER):
        raise ValueError(
            f"truncated, or not safetensors: its header claims {length:,} bytes, the file holds "
            f"{size:,}, and the format allows {_LONGEST_HEADER:,}"
        )
    try:
        header = json.loads(file.read(length))
        metadata = dict(header.pop(_METADATA, None) or {})
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise ValueError("damaged, or not safetensors: its header is not a JSON object") from None
    return header, {key: str(text) for key, text in metadata.items()}


def read_safetensors(path: Path, limit: ByteLimit) -> tuple[dict[str, Array], dict[str, str]]:
    size = path.stat().st_size
    with path.open("rb") as file:
        header, metadata = read_header(file, size)
        base = file.tell()
        # An entry of fp8lab's own files is stored as several tensors, so those are read whole.
        wanted = [name for name in header if "fp8lab" in metadata or not limit.skips(name)]
        entries = {name: _entry(name, header[name], size - base, limit) for name in wanted}
        tensors = dict.fromkeys(header, UNREAD)
        for name, (start, shape, dtype) in entries.items():
            file.seek(base + start)
            if dtype == DTYPES["e2m1"]:
                packed = read_array(file, name, math.prod(shape) // 2, DTYPES["uint8"])
                tensors[name] = unpack_fp4(packed).view(dtype).reshape(shape)
            else:
                tensors[name] = read_array(file, name, math.prod(shape), dtype).reshape(shape)
    return tensors, metadata


def _entry(
    name: str, entry: Any, held: int, limit: ByteLimit
) -> tuple[int, tuple[int, ...], np.dtype[Any]]:
    try:
        tag, shape, (start, stop) = str(entry["dtype"]), entry["shape"], entry["data_offsets"]
        as_shape([start, stop], name)
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"the header's entry for {name!r} is damaged: {entry!r:.80}") from None
    if tag not in _DTYPES:
        raise ValueError(f"{name!r} must have one of the dtypes {', '.join(_DTYPES)}, got {tag!r}")
    shape, dtype, per_byte = as_shape(shape, name), _DTYPES[tag], 2 if tag == "F4" else 1
    size = checked_size(name, shape, dtype, (held - start) * per_byte)
    if size != (stop - start) * per_byte:
        raise ValueError(
            f"the header is damaged: it gives {name!r}, {tag} of shape {shape}, "
            f"{stop - start:,} bytes"
        )
    limit.take(size)
    return start, shape, dtype


def write_safetensors(
    file: IO[bytes], tensors: Mapping[str, Array], metadata: Mapping[str, str]
) -> None:
    header: dict[str, Any] = {_METADATA: dict(metadata)} | dict.fromkeys(tensors)
    data, end = [], 0
    for name, x in sorted(tensors.items(), key=lambda pair: -pair[1].itemsize):  # for alignment
        raw = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
        data.append(pack_fp4(raw) if x.dtype == DTYPES["e2m1"] else raw)
        span = [end, end := end + data[-1].size]
        header[name] = {"dtype": _TAGS[x.dtype], "shape": x.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for raw in data:
        file.write(raw.data)
