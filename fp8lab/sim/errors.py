"""The simulator's error, and its warning."""

from __future__ import annotations

import sys
import warnings
from types import FrameType


class SimulationError(RuntimeError):
    """The kernel did something that the simulator cannot run, or that is undefined on a GPU."""


class SimulationWarning(UserWarning):
    """The kernel did something whose result is undefined on a GPU, or is not what it reads as."""


def warn(message: str) -> None:
    """Warn at the line of the user's kernel that is running."""
    frame = _kernel_frame()
    file, line = frame.f_code.co_filename, frame.f_lineno
    warnings.warn_explicit(
        message, SimulationWarning, file, line, registry=_SHOWN.setdefault(file, {})
    )


def kernel_line() -> str:
    frame = _kernel_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


_SHOWN: dict[str, dict[str | tuple[str, type[Warning], int], int]] = {}  # by file


def _kernel_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("triton.", "fp8lab.sim.")
    ):
        frame = frame.f_back
    return frame
