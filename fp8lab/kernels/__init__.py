"""Triton FP8 kernels, on torch tensors."""

try:
    import torch  # noqa: F401
    import triton  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"fp8lab.kernels needs torch and triton, and {error.name} is missing. "
        'In a clone of fp8lab, run: pip install ".[kernels]"'
    ) from error

from .attn.api import attention, attention_backward
from .attn.inputs import draw_dropout_seed
from .attn.paged import paged_attention
from .delayed import DelayedScalingAttention
from .experts.api import moe
from .fused_casts.api import rms_norm_quantize, swiglu_quantize
from .hopper.support import FallbackWarning
from .linear_layer.function import linear
from .linear_layer.module import Linear, convert
from .matmul.api import grouped_matmul, scaled_matmul
from .quantization.api import quantize
from .rocm import (
    cast_to_fp8,
    cast_varlen_to_fp8,
    decast_fp8,
    flash_attn_fp8_func,
    flash_attn_qkvpacked_fp8_func,
    flash_attn_varlen_fp8_func,
    flash_attn_varlen_qkvpacked_fp8_func,
)
from .sdpa import scaled_dot_product_attention

__all__ = [
    "DelayedScalingAttention",
    "FallbackWarning",
    "Linear",
    "attention",
    "attention_backward",
    "cast_to_fp8",
    "cast_varlen_to_fp8",
    "convert",
    "decast_fp8",
    "draw_dropout_seed",
    "flash_attn_fp8_func",
    "flash_attn_qkvpacked_fp8_func",
    "flash_attn_varlen_fp8_func",
    "flash_attn_varlen_qkvpacked_fp8_func",
    "grouped_matmul",
    "linear",
    "moe",
    "paged_attention",
    "quantize",
    "rms_norm_quantize",
    "scaled_dot_product_attention",
    "scaled_matmul",
    "swiglu_quantize",
]
