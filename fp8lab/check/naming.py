"""Give names to the tensors of a result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..reference.contract.expected import Expected
from ..reference.numerics.arrays import dtype_name
from ..reference.numerics.quantized import Quantized


def is_sequence_of_tensors(result: Any) -> bool:
    """A list of numbers is one array; a list of arrays is several, and so is a tuple of numbers."""
    if isinstance(result, tuple):
        return not all(isinstance(part, list | tuple) for part in result) or not result
    return isinstance(result, list) and (
        not result or any(_is_tensor(part) or part is None for part in result)
    )


def _is_tensor(x: Any) -> bool:
    return hasattr(x, "shape") and not isinstance(x, np.generic)


def as_vector_beside(result: Any, other: Any) -> Any:
    """Scalars that are compared with a single vector are that vector's elements."""
    is_vector = not is_sequence_of_tensors(other) and (isinstance(other, list) or _is_tensor(other))
    if is_vector and is_sequence_of_tensors(result) and np.shape(other) == (len(result),):
        return result if any(x is None or np.ndim(x) for x in result) else np.array(result)
    return result


def named_like(result: Any, wanted: Mapping[str, Any], argument: str) -> dict[str, Any]:
    """A kernel's result by the names of the reference's.

    Where that expects a quantized output, the kernel may give codes followed by their descales, or
    a mapping that has "NAME.descale". They become one `Quantized`.
    """
    storages = {name: x.storage for name, x in wanted.items() if isinstance(x, Expected)}
    casts = {name: (x, x.descales.shape) for name, x in storages.items() if x and x.descales}
    names = list(wanted)
    if casts and is_sequence_of_tensors(result):
        for name in casts:
            at = names.index(name)
            if at + 1 < len(result) and _is_codes(result[at]):
                names.insert(at + 1, f"{name}.descale")
    parts = named(result, names, argument)
    for name, (storage, shape) in casts.items():
        if f"{name}.descale" in parts and _is_codes(parts.get(name)):
            descale = parts.pop(f"{name}.descale")
            if math.prod(np.shape(descale)) == math.prod(shape) and np.ndim(descale) < len(shape):
                descale = descale.reshape(shape)  # such as one for each row, with no second axis
            parts[name] = Quantized(parts[name], descale, storage.format, storage.block)
    return parts


def _is_codes(x: Any) -> bool:
    return hasattr(x, "dtype") and dtype_name(x).startswith(("float8", "uint8"))


def named(result: Any, names: Sequence[str | None] | None, argument: str) -> dict[str, Any]:
    """One array is `out`. A sequence takes `names` in order, or else its positions."""
    if result is None:
        raise TypeError(f"{argument} must be an array, a sequence or a mapping of them, got None")
    if isinstance(result, Mapping):
        pairs = [(str(name), part) for name, part in result.items()]
    elif hasattr(result, "_fields"):
        pairs = list(zip(result._fields, result, strict=True))
    elif not is_sequence_of_tensors(result):
        pairs = [("out", result)]
    elif names is None:
        pairs = [(f"out[{i}]" if i else "out", part) for i, part in enumerate(result)]
    elif len(result) > len(names):
        raise ValueError(
            f"{argument} must have at most {len(names)} parts "
            f"({', '.join(map(str, names))}), got {len(result)}"
        )
    else:
        pairs = [(name, part) for name, part in zip(names, result, strict=False) if name]
    return {name: part for name, part in pairs if part is not None}
