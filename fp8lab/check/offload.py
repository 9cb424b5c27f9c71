"""Decide whether the attention reference should compute on the kernel's own GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

# CuPy compiles each operation on first use. Under this many elements of q times tokens of k, which
# take about ten seconds on a CPU, that does not pay.
_WORTH_IT = 1 << 32


def gpu_array(inputs: Sequence[Any]) -> Any:
    """A CuPy array for the reference's `like`, if q and k are large, on a GPU, with CuPy there."""
    tensors = [getattr(x, "codes", x) for x in inputs[:2]]
    if len(tensors) < 2 or not all(getattr(x, "is_cuda", False) for x in tensors):
        return None
    q, k = tensors
    if math.prod(q.shape) * max(k.shape[-3:-1], default=0) < _WORTH_IT or not find_spec("cupy"):
        return None
    cupy = import_module("cupy")
    with cupy.cuda.Device(q.device.index):
        return cupy.empty(0)
