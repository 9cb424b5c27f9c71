"""Tell rounding from bugs in FP8 GPU kernels.

Importing this package loads neither torch, triton nor matplotlib.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import reference
from .check import (
    Case,
    Report,
    compare,
    compare_emulated,
    compare_kernel,
    sweep,
    sweep_cases,
    vis_close,
)
from .diff import Finding

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

__version__ = "0.1.0"
__all__ = [
    "Case",
    "Finding",
    "Report",
    "compare",
    "compare_emulated",
    "compare_kernel",
    "reference",
    "simulate",
    "sweep",
    "sweep_cases",
    "vis_close",
]


def simulate(model: reference.TensorCore | str = "hopper") -> AbstractContextManager[None]:
    """Inside this block, Triton kernels run on the CPU with the casts and dots of a GPU.

    It changes Triton for the whole process, not for one thread, and restores it on exit.
    """
    from . import sim

    return sim.simulate(model)


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module(".kernels", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
