"""The formats that a user gives to bytes which a file stores without one."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy the names of the small floats)
import numpy as np

from ...reference.numerics.arrays import Array
from ...reference.numerics.formats import DTYPE_FORMATS, Format

_INTEGERS = ("bool", *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")))
_BY_FORMAT = {format.name: np.dtype(name) for name, format in DTYPE_FORMATS.items()}
DTYPES: dict[str, np.dtype[Any]] = (
    _BY_FORMAT
    | {"e4m3fn": _BY_FORMAT["e4m3"]}
    | {name: np.dtype(name) for name in (*DTYPE_FORMATS, *_INTEGERS)}
)


def as_dtype(format: Any) -> np.dtype[Any]:
    key = format.name if isinstance(format, Format) else format
    if not isinstance(key, str) or key not in DTYPES:
        raise ValueError(
            f"formats must name one of {', '.join(_BY_FORMAT)} or an integer type such as int32, "
            f"got {format!r}"
        )
    return DTYPES[key]


def may_be_codes(x: Any) -> bool:
    """Whether it is an array of the integers in which people store FP8 or 16-bit floats."""
    return isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.itemsize <= 2


def advice(name: str, itemsize: int) -> str:
    choices = {1: "e4m3, e5m2, e4m3fnuz, e5m2fnuz, e8m0, uint8", 2: "bf16, fp16, int16"}
    return (
        f"Pass formats={{{name!r}: FORMAT}}, or --format {name}=FORMAT to a command, "
        f"with one of {choices.get(itemsize, 'e4m3, e5m2, bf16, fp32, int32')} and so on"
    )


class Formats:
    """One format for all bytes of unknown format, or a format for each name or pattern.

    The one for all is kept under the key None. It is not applied to scales and offsets, which
    seldom share the format of the tensors beside them. `declared` collects the names that got one.
    """

    def __init__(self, formats: Any) -> None:
        if not isinstance(formats, Mapping):
            formats = {} if formats is None else {None: formats}
        self._dtypes = {key: as_dtype(format) for key, format in formats.items()}
        self._used: set[str | None] = set()
        # What a key's tensor held instead. That is no error yet, as the key may fit another file.
        self._misfits: dict[str | None, str] = {}
        self.declared: set[str] = set()

    def of(self, name: str) -> np.dtype[Any] | None:
        """The format of a raw file."""
        for key in (*self._keys(name), None):
            if key in self._dtypes:
                return self._use(key, name)
        return None

    def applied(self, name: str, x: Any) -> Any:
        """A file's entry, viewed in the format that the user gave for it, if any."""
        if not isinstance(x, np.ndarray):
            return x
        unknown = x.dtype.type is np.void
        for key in self._keys(name):
            dtype = self._dtypes[key]
            if dtype == x.dtype or (
                (unknown or x.dtype.kind in "iu") and dtype.itemsize == x.itemsize
            ):
                return check_fp4(name, x.view(self._use(key, name)))
            self._misfits[key] = f"{x.itemsize}-byte elements" if unknown else x.dtype.name
        common = self._dtypes.get(None)
        is_exempt = "scale" in name.lower() or "seqlen" in name.lower()
        fits = common is not None and common.itemsize == x.itemsize and not is_exempt
        if fits and (unknown or may_be_codes(x)):
            return check_fp4(name, x.view(self._use(None, name)))
        if unknown:
            raise ValueError(
                f"{name!r} holds {x.itemsize}-byte elements whose format the file does not "
                f"record. {advice(name, x.itemsize)}"
            )
        return x

    def check_all_used(self) -> None:
        for key in self._dtypes.keys() - self._used:
            if key in self._misfits:
                raise ValueError(
                    f"formats (--format) gives {key!r} as {self._dtypes[key].name}, "
                    f"but it holds {self._misfits[key]}"
                )
            what = "no tensor" if key is None else f"no tensor called {key!r}"
            raise ValueError(
                f"formats (--format) gives {self._dtypes[key].name}, but {what} holds bytes of "
                "that size and of unknown format"
            )

    def _keys(self, name: str) -> list[str]:
        """The keys that match a name or its last dotted part. Exact ones come before patterns."""
        names = name, name.rpartition(".")[2]
        keys = [k for k in self._dtypes if k and any(k == n or fnmatchcase(n, k) for n in names)]
        return sorted(keys, key=lambda key: key not in names)

    def _use(self, key: str | None, name: str) -> np.dtype[Any]:
        self._used.add(key)
        self.declared.add(name)
        return self._dtypes[key]


def check_fp4(name: str, x: Array) -> Array:
    if x.dtype == DTYPES["e2m1"] and (x.view(np.uint8) > 15).any():
        raise ValueError(
            f"{name!r} is not e2m1 with one code to a byte. "
            "If it has two, load it as uint8 and use reference.unpack_fp4"
        )
    return x
