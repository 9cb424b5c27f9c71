"""torch, JAX and ml_dtypes arrays as numpy, and copies of arguments."""

from __future__ import annotations

import sys
from collections.abc import Callable
from copy import copy as shallow_copy
from dataclasses import is_dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..reference.contract.arguments import map_leaves
from ..reference.numerics.arrays import Array, as_floats, dtype_name
from ..reference.numerics.formats import DTYPE_FORMATS, Format
from ..reference.numerics.layouts import unpack_fp4


def need_torch(purpose: str, otherwise: str = "") -> Any:
    try:
        return import_module("torch")
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs torch, which is missing. Run pip install torch, or in a clone of "
            f'fp8lab, pip install ".[kernels]"{otherwise}'
        ) from error


def in_own_dtype(tensor: Any, name: str) -> Array:
    """A contiguous copy of a torch tensor, bit for bit, with FP8 and bf16 in ml_dtypes' types."""
    import ml_dtypes

    torch, dtype = need_torch(name), dtype_name(tensor)
    packed = dtype == "float4_e2m1fn_x2"
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor that holds its values")
    if not (packed or dtype in DTYPE_FORMATS or hasattr(np, dtype)):
        raise ValueError(f"{name} must have a dtype that fp8lab knows, got {dtype}")
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    raw = dense.reshape(-1).view(torch.uint8).numpy() if dense.numel() else np.zeros(0, np.uint8)
    if packed:
        return unpack_fp4(raw.reshape(*dense.shape or (1,))).view(ml_dtypes.float4_e2m1fn)
    return raw.view(dtype).reshape(tuple(dense.shape))


def values_and_format(x: Any, name: str, copy: bool = True) -> tuple[Array, Format]:
    """An array's exact values, and the format that its dtype held them in. Packed FP4 is unpacked.
    With `copy`, later writes to `x` do not change them."""
    x = x if hasattr(x, "dtype") else np.asarray(x)
    x = in_own_dtype(x, name) if dtype_name(x) == "float4_e2m1fn_x2" else x
    values = as_floats(x, name)
    format = DTYPE_FORMATS.get(dtype_name(x), DTYPE_FORMATS[values.dtype.name])
    return values.copy() if copy and format.bits >= 32 else values, format


def copy_of(argument: Any) -> Any:
    """A copy, of the same type, that a kernel writing into its inputs cannot reach.

    Torch tensors keep their strides, and those that share memory share it in the copy too.
    """
    storages: dict[Any, Any] = {}

    def copy(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return x.copy(order="K")
        tensor = x.detach()
        if type(tensor) is not sys.modules["torch"].Tensor or str(x.layout) != "torch.strided":
            return tensor.clone().requires_grad_(x.requires_grad)
        if (storage := x.untyped_storage()) not in storages:
            storages[storage] = storage.clone()
        made = tensor.new_empty(0).set_(storages[storage], x.storage_offset(), x.shape, x.stride())
        return made.requires_grad_(x.requires_grad)

    return _with_arrays(argument, copy)


def arrays_in(argument: Any) -> list[Any]:
    """The numpy arrays and torch tensors that `copy_of` would copy."""
    found: list[Any] = []

    def keep(x: Any) -> Any:
        found.append(x)
        return x

    _with_arrays(argument, keep)
    return found


def _with_arrays(argument: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert the arrays in nested lists, tuples, dicts, dataclasses and namespaces."""

    def leaf(x: Any) -> Any:
        if isinstance(x, np.ndarray) or hasattr(x, "untyped_storage"):
            return convert(x)
        is_record = isinstance(x, SimpleNamespace) or (is_dataclass(x) and not isinstance(x, type))
        if not (is_record and hasattr(x, "__dict__")):
            return x
        changed = {
            name: new
            for name, old in vars(x).items()
            if name != "catalogue"
            and arrays_in(old)
            and (new := _with_arrays(old, convert)) is not old
        }
        other = shallow_copy(x) if changed else x
        vars(other).update(changed)
        return other

    return map_leaves(argument, leaf)
