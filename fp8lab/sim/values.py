"""The interpreter keeps FP8 and bf16 as integer codes. This reads and writes them correctly."""

from __future__ import annotations

from typing import Any

import numpy as np
from triton.runtime import interpreter

from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import decode, encode
from ..reference.numerics.formats import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, FP16, Format
from .errors import SimulationError

_CODED = {"fp8e4nv": E4M3, "fp8e5": E5M2, "fp8e4b8": E4M3FNUZ, "fp8e5b16": E5M2FNUZ, "bf16": BF16}


def format_of(dtype: Any) -> Format | None:
    """The format of a Triton dtype that numpy does not have."""
    if dtype.scalar.name == "fp8e4b15":
        raise SimulationError("simulate() does not model tl.float8e4b15")
    return _CODED.get(dtype.scalar.name)


def values_of(handle: Any) -> Array:
    format = format_of(handle.dtype)
    return decode(handle.data, format) if format else handle.data


def handle_of(values: Array, dtype: Any, toward_zero: bool = False) -> Any:
    """`values` rounded once to a Triton dtype, as a GPU converts them."""
    dtype = dtype.scalar
    format = format_of(dtype) or (FP16 if dtype.is_fp16() else None)
    storage = interpreter._get_np_dtype(dtype)
    if format:
        rounding = "toward_zero" if toward_zero else "nearest_even"
        data = encode(values, format, rounding=rounding, saturate=format.bits == 8)
        if format.specials != "fnuz":  # the GPU has one NaN: all ones, with no sign
            data[np.isnan(values)] = format.sign_bit - 1
        data = data.view(storage)
    elif dtype.is_int() and not dtype.is_bool() and values.dtype.kind == "f":
        limits = np.iinfo(storage)
        top = np.nextafter(limits.max + 1.0, 0)
        data = np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, top).astype(storage)
    else:
        data = values.astype(storage)
        if toward_zero:
            data = np.where(np.abs(data) > np.abs(values), np.nextafter(data, 0), data)
    return interpreter.TensorHandle(data, dtype)
