"""Run Triton kernels on a CPU, with a GPU's numerics."""

try:
    import triton  # noqa: F401
except ImportError as error:
    raise ImportError(
        'fp8lab.simulate needs triton. In a clone of fp8lab, run: pip install ".[kernels]"'
    ) from error

from .errors import SimulationError
from .launch import simulate

__all__ = ["SimulationError", "simulate"]
