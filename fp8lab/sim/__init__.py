"""Run Triton kernels on a CPU, with a GPU's numerics."""

try:
    import torch  # noqa: F401
    import triton  # noqa: F401
except ImportError as error:
    raise ImportError(
        'fp8lab.simulate needs torch and triton. In a clone of fp8lab: pip install ".[kernels]"'
    ) from error

from .errors import SimulationError, SimulationWarning
from .launch import simulate

__all__ = ["SimulationError", "SimulationWarning", "simulate"]
