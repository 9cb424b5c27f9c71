"""Checks on the arguments that users hand in."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .formats import DTYPE_FORMATS

Array: TypeAlias = NDArray[Any]


def dtype_name(x: Any) -> str:
    """The dtype's name, spelt alike for numpy, JAX and torch arrays."""
    return x.dtype.name if isinstance(x, np.ndarray) else str(x.dtype).removeprefix("torch.")


def is_cupy(x: Any) -> bool:
    return hasattr(type(x), "__cuda_array_interface__") and hasattr(x, "get")


def on_host(x: Any) -> Array:
    """`np.asarray`, also for torch and CuPy. Floats that numpy lacks become float32."""
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        x = x.float() if dtype_name(x).startswith(("bfloat", "float8")) else x
    array = np.asarray(x.get() if is_cupy(x) else x)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_floats(x: Any, name: str, *, integers: bool = False) -> Array:
    """`x` in float32 or float64, whichever holds it exactly."""
    array = on_host(x)
    if array.dtype.kind in "iub":
        if integers:
            return array.astype(np.float64)
        raise TypeError(
            f"{name} must hold floats, got {array.dtype}. Integer codes have no format of their "
            "own: pass Quantized(codes, descale, format) or decode(codes, format)"
        )
    if dtype_name(array) not in DTYPE_FORMATS:
        raise TypeError(
            f"{name} must be an array of floats, got {type(x).__name__} of {array.dtype}"
        )
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def check_choice(value: object, choices: Collection[object], name: str) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def as_offsets(cu_seqlens: Any, total: int, name: str = "cu_seqlens") -> tuple[int, ...]:
    """Cumulative lengths that cut `total` tokens into sequences."""
    array = on_host(cu_seqlens)
    if array.ndim != 1 or array.size < 2:
        raise ValueError(f"{name} must have shape (sequences + 1,), got {array.shape}")
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    offsets = tuple(array.tolist())
    if offsets[0] != 0:
        raise ValueError(f"{name} must start at 0, got {offsets[0]}")
    for i in range(1, len(offsets)):
        if offsets[i] < offsets[i - 1]:
            raise ValueError(
                f"{name} must never fall, got {offsets[i]} after {offsets[i - 1]} at index {i}"
            )
    if offsets[-1] != total:
        raise ValueError(f"{name} must end at the token count {total}, got {offsets[-1]}")
    return offsets
