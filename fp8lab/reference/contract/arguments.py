"""Copy an operation's arguments, so that a kernel that overwrites them cannot reach the copies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..numerics.arrays import dtype_name, on_host
from ..numerics.formats import DTYPE_FORMATS
from ..numerics.quantized import Quantized, as_quantized_if_fp8


def to_numpy(argument: Any) -> Any:
    """A copy in which arrays of any library are numpy arrays, and FP8 ones are `Quantized`."""

    def convert(x: Any) -> Any:
        x = as_quantized_if_fp8(x)
        if isinstance(x, Quantized):
            return x.to_numpy()
        return np.array(on_host(x)) if hasattr(x, "dtype") and not np.isscalar(x) else x

    return map_leaves(argument, convert)


def to_float64(argument: Any) -> Any:
    """As `to_numpy`, but every array of floats, FP8 ones too, becomes float64."""

    def convert(x: Any) -> Any:
        floats = hasattr(x, "dtype") and dtype_name(x) in DTYPE_FORMATS
        return np.array(on_host(x), np.float64) if floats else to_numpy(x)

    return map_leaves(argument, convert)


def map_leaves(argument: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert whatever nested lists, tuples and dicts hold, and keep their structure."""
    if type(argument) in (list, tuple):
        return type(argument)(map_leaves(item, convert) for item in argument)
    if isinstance(argument, tuple) and hasattr(argument, "_make"):  # a namedtuple
        return argument._make(map_leaves(item, convert) for item in argument)
    if type(argument) is dict:
        return {key: map_leaves(item, convert) for key, item in argument.items()}
    return convert(argument)


def as_arguments(returned: Any) -> tuple[list[Any], dict[str, Any]]:
    """The inputs and options in what an operation's `inputs` or `crop` returned: one input, or a
    tuple of them that may end with a dict of options."""
    inputs = list(returned) if isinstance(returned, tuple | list) else [returned]
    options = inputs.pop() if inputs and isinstance(inputs[-1], dict) else {}
    return inputs, options
