"""Tell rounding from bugs in FP8 GPU kernels.

Each name is imported on first use, as pytest imports this package at every start for its plugin.
None of them loads torch, triton or matplotlib until it needs to.

pytest looks for this marker here: PYTEST_DONT_REWRITE
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from . import reference
    from .check import (
        Case,
        Report,
        compare,
        compare_emulated,
        compare_kernel,
        expect,
        sweep,
        sweep_cases,
        vis_close,
    )
    from .check.viewing import vis_tensors
    from .diff import Finding
    from .interop.files import load
    from .models.capture import Capture, capture
    from .models.compare import compare_models
    from .reference import Fault, Operation, Output

__version__ = "0.1.0"
__all__ = [
    "Capture",
    "Case",
    "Fault",
    "Finding",
    "Operation",
    "Output",
    "Report",
    "capture",
    "compare",
    "compare_emulated",
    "compare_kernel",
    "compare_models",
    "expect",
    "load",
    "reference",
    "simulate",
    "sweep",
    "sweep_cases",
    "vis_close",
    "vis_tensors",
]

_PACKAGES = ("check", "diff", "interop", "kernels", "reference", "vis")
# The other names in __all__ are those of fp8lab.check.
_MODULE_OF = {
    "Capture": "models.capture",
    "Fault": "reference",
    "Finding": "diff",
    "Operation": "reference",
    "Output": "reference",
    "capture": "models.capture",
    "compare_models": "models.compare",
    "load": "interop.files",
    "vis_tensors": "check.viewing",
}


def simulate(model: reference.TensorCore | str = "hopper") -> AbstractContextManager[None]:
    """Inside this block, Triton kernels run on the CPU with the casts and dots of a GPU.

    `model` is that GPU's tensor core. It changes Triton for the whole process, not for one thread,
    and restores it on exit.
    """
    from . import sim

    return sim.simulate(model)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_MODULE_OF.get(name, 'check')}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
