"""Decide whether a reference should compute on the kernel's own GPU."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..reference.contract.operation import Operation

# CuPy compiles each function on first use. Under this `Operation.cost`, which takes about ten
# seconds on a CPU, that does not pay.
_WORTH_IT = 1 << 32


def gpu_array(operation: Operation, inputs: Sequence[Any]) -> Any:
    """A CuPy array for the operation's `like`, if the inputs are large and on a GPU, and CuPy is
    installed. Otherwise None."""
    first = getattr(inputs[0], "codes", inputs[0])
    if operation.cost is None or not getattr(first, "is_cuda", False):
        return None
    if operation.cost(*inputs) < _WORTH_IT or not find_spec("cupy"):
        return None
    cupy = import_module("cupy")
    with cupy.cuda.Device(first.device.index):
        return cupy.empty(0)
