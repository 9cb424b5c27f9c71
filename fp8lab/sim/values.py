"""The interpreter keeps FP8 and bf16 as integer codes. This reads and writes them correctly.

Under a tracer they are kept as float32 values instead, and so is fp16.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from triton.runtime.interpreter import TensorHandle

from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import code_dtype, decode, encode
from ..reference.numerics.formats import (
    BF16,
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    FP16,
    Format,
    as_format,
)
from .errors import SimulationError, warn
from .tracer import TRACER

_CODED = {"fp8e4nv": E4M3, "fp8e5": E5M2, "fp8e4b8": E4M3FNUZ, "fp8e5b16": E5M2FNUZ, "bf16": BF16}
_NARROW = _CODED | {"fp16": FP16}
NAMES = {format: name for name, format in _NARROW.items()}  # those of Triton's dtypes
_STORAGE: dict[str, np.dtype[Any]] = {
    **{name: code_dtype(format) for name, format in _CODED.items()},
    **{f"{sign}int{n}": np.dtype(f"{sign}int{n}") for sign in ("", "u") for n in (8, 16, 32, 64)},
    **{f"fp{n}": np.dtype(f"float{n}") for n in (16, 32, 64)},
    "int1": np.dtype(bool),
    "fp8e4b15": np.dtype(np.uint8),
}
_ADDRESS = np.dtype(np.uint64)


class Divergence(Exception):
    """An array stands for a scalar, and its elements would take different branches."""


class Codes(TensorHandle):  # type: ignore[misc]
    """Under a tracer: integers whose lowest bits are the codes of unrounded `values`. These carry
    on through casts between integers, to a bitcast or a store. Any other use loses them."""

    def __init__(self, codes: Array, dtype: Any, format: Format, values: Array) -> None:
        self.codes, self.dtype, self.attr = codes, dtype, dict[str, Any]()
        self.format, self.values = format, values

    @property
    def data(self) -> Array:
        stored = decode(self.codes.astype(code_dtype(self.format)), self.format)
        check_exact(self.values, stored, f"a bitcast of {self.format.name} values")
        return self.codes


def check_exact(carried: Array, stored: Array, what: str) -> None:
    """Tell the tracer if `what` makes do with the `stored` values, and that is a rounding."""
    same = (carried == stored) | (np.isnan(carried) & np.isnan(stored))
    if (tracer := TRACER.get()) and not same.all():
        tracer.cannot_carry(what)


def format_of(dtype: Any) -> Format | None:
    """The format of a Triton dtype that numpy does not have."""
    return None if dtype.scalar.name == "fp16" else narrow_format(dtype)


def narrow_format(dtype: Any) -> Format | None:
    """The format of a Triton float of under 32 bits."""
    name = dtype.scalar.name
    if name == "fp8e4b15":
        raise SimulationError("simulate() does not model tl.float8e4b15")
    return _NARROW.get(name)


def storage_of(dtype: Any) -> np.dtype[Any]:
    """The numpy dtype that holds a Triton one."""
    name = dtype.scalar.name
    return _STORAGE["fp32"] if name in _NARROW and TRACER.get() else _STORAGE.get(name, _ADDRESS)


def values_of(handle: Any) -> Array:
    data = handle.data
    if data.dtype.kind != "u" or not (format := format_of(handle.dtype)):
        return data
    return _all_values(format.name).take(data)


@cache
def _all_values(name: str) -> Array:
    return decode(np.arange(1 << as_format(name).bits), name)


def number_of(handle: Any) -> Any:
    """The value of a scalar."""
    values = values_of(handle)
    if values.size > 1 and (values != values.flat[0]).any():
        raise Divergence
    return values.item(0)


def compact(x: Array) -> Array:
    """`x` with only one of the copies that broadcasting made."""
    return x[tuple([slice(None if n else 1) for n in x.strides])] if 0 in x.strides else x


def flushed(x: Array) -> Array:
    """float32 subnormals become zeros, as in an instruction with `.ftz`."""
    return x * (np.abs(x) >= 2.0**-126) if x.dtype == np.float32 else x


def to_float64(integers: Array) -> Array:
    """Those that do not fit are rounded to odd, so that they can be rounded again."""
    if integers.itemsize == 8:
        odd = (integers >> 11 | (integers & 0x7FF != 0)) << 11
        integers = np.where(np.abs(integers.astype(np.float64)) < 2**53, integers, odd)
    return integers.astype(np.float64)


def codes_of(values: Array, format: Format, toward_zero: bool = False) -> Array:
    """`values` rounded once to a narrow format, as a GPU converts them."""
    values = to_float64(values) if values.dtype.kind in "iu" else values
    if format.bits == 16 and values.dtype == np.float32 and not toward_zero:  # most casts
        bits = values.view(np.uint32)
        if format is FP16:
            codes = values.astype(np.float16).view(np.uint16)
        else:
            codes = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    else:
        rounding = "toward_zero" if toward_zero else "nearest_even"
        keeps_inf = format.bits == 16 or (toward_zero and format is E5M2)  # which is a cut fp16
        codes = encode(values, format, rounding=rounding, saturate=not keeps_inf)
    if format.specials != "fnuz":  # the GPU has one NaN: all ones, with no sign
        codes[np.isnan(values)] = format.sign_bit - 1
    return codes


def handle_of(values: Array, dtype: Any, toward_zero: bool = False) -> Any:
    """`values` rounded once to a Triton dtype, as a GPU converts them."""
    dtype = dtype.scalar
    format, storage = narrow_format(dtype), storage_of(dtype)
    if format and (tracer := TRACER.get()):

        def cast() -> Array:
            return decode(codes_of(values, format, toward_zero), format)

        data = tracer.rounded(values.astype(np.float32), format, cast, toward_zero)
    elif format:
        data = codes_of(values, format, toward_zero).view(storage)
    elif storage.kind in "iu" and values.dtype.kind == "f":
        data, whole = saturated(values, storage), np.trunc(values, dtype=np.float64)
        if not ((whole >= np.iinfo(storage).min) & (whole < np.iinfo(storage).max + 1.0)).all():
            warn(
                f"a kernel casts floats that are NaN or out of range to {dtype}, which is "
                "undefined on a GPU. simulate() saturates them: clamp before the cast"
            )
    else:
        data = values.astype(storage, copy=False)
        if toward_zero:
            data = np.where(np.abs(data) > np.abs(values), np.nextafter(data, 0), data)
    return TensorHandle(data, dtype)


def saturated(values: Array, integers: np.dtype[Any]) -> Array:
    """Floats cut to integers as by `cvt`. NaN becomes 0, or just the top bit if the float or the
    integer has 64 bits."""
    limits, wide = np.iinfo(integers), values.astype(np.float64)
    data = np.where(wide >= limits.max, limits.max, np.fmax(wide, limits.min).astype(integers))
    top_bit = (8 in (values.itemsize, integers.itemsize)) << limits.bits - 1
    return np.where(np.isnan(wide), np.uint64(top_bit).astype(integers), data)
