"""The interpreter keeps FP8 and bf16 as integer codes. This reads and writes them correctly.

Under a tracer they are kept as float32 values instead, and so is fp16.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from triton.runtime import interpreter

from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import decode, encode
from ..reference.numerics.formats import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, FP16, Format
from .errors import SimulationError
from .tracer import TRACER

_CODED = {"fp8e4nv": E4M3, "fp8e5": E5M2, "fp8e4b8": E4M3FNUZ, "fp8e5b16": E5M2FNUZ, "bf16": BF16}


def format_of(dtype: Any) -> Format | None:
    """The format of a Triton dtype that numpy does not have."""
    if dtype.scalar.name == "fp8e4b15":
        raise SimulationError("simulate() does not model tl.float8e4b15")
    return _CODED.get(dtype.scalar.name)


def narrow_format(dtype: Any) -> Format | None:
    """The format of a Triton float of under 32 bits."""
    return FP16 if dtype.scalar.name == "fp16" else format_of(dtype)


def values_of(handle: Any) -> Array:
    format = format_of(handle.dtype)
    return decode(handle.data, format) if format and handle.data.dtype.kind != "f" else handle.data


def codes_of(values: Array, format: Format, toward_zero: bool = False) -> Array:
    """`values` rounded once to a narrow format, as a GPU converts them."""
    if format.bits == 16 and values.dtype == np.float32 and not toward_zero:  # most casts
        bits = values.view(np.uint32)
        if format == FP16:
            codes = values.astype(np.float16).view(np.uint16)
        else:
            codes = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    else:
        rounding = "toward_zero" if toward_zero else "nearest_even"
        codes = encode(values, format, rounding=rounding, saturate=format.bits == 8)
    if format.specials != "fnuz":  # the GPU has one NaN: all ones, with no sign
        codes[np.isnan(values)] = format.sign_bit - 1
    return codes


def handle_of(values: Array, dtype: Any, toward_zero: bool = False) -> Any:
    """`values` rounded once to a Triton dtype, as a GPU converts them."""
    dtype = dtype.scalar
    format, storage = narrow_format(dtype), interpreter._get_np_dtype(dtype)
    if format and (tracer := TRACER.get()):

        def cast() -> Array:
            return decode(codes_of(values, format, toward_zero), format)

        data = tracer.rounded(values.astype(np.float32), format, cast, toward_zero)
    elif format:
        data = codes_of(values, format, toward_zero).view(storage)
    elif dtype.is_int() and not dtype.is_bool() and values.dtype.kind == "f":
        limits = np.iinfo(storage)
        top = np.nextafter(limits.max + 1.0, 0)
        if storage.itemsize < 4 and ((values <= limits.min - 1) | (values > top)).any():
            warnings.warn(
                f"a kernel casts floats that are out of range to {dtype}. simulate() saturates "
                "them, but a GPU does not: clamp before the cast",
                stacklevel=2,
            )
        data = np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, top).astype(storage)
    else:
        data = values.astype(storage)
        if toward_zero:
            data = np.where(np.abs(data) > np.abs(values), np.nextafter(data, 0), data)
    return interpreter.TensorHandle(data, dtype)
