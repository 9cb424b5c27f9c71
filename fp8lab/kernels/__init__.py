"""Triton FP8 kernels, on torch tensors."""

try:
    import torch  # noqa: F401
    import triton  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"fp8lab.kernels needs torch and triton, and {error.name} is missing. "
        'In a clone of fp8lab, run: pip install ".[kernels]"'
    ) from error

from .attn.op import attention
from .quant.op import quantize

__all__ = ["attention", "quantize"]
