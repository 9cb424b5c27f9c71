"""The FP8 entry points of ROCm's flash-attention, with their positional arguments."""

from .casts import cast_to_fp8, cast_varlen_to_fp8, decast_fp8
from .flash import (
    flash_attn_fp8_func,
    flash_attn_qkvpacked_fp8_func,
    flash_attn_varlen_fp8_func,
    flash_attn_varlen_qkvpacked_fp8_func,
)

__all__ = [
    "cast_to_fp8",
    "cast_varlen_to_fp8",
    "decast_fp8",
    "flash_attn_fp8_func",
    "flash_attn_qkvpacked_fp8_func",
    "flash_attn_varlen_fp8_func",
    "flash_attn_varlen_qkvpacked_fp8_func",
]
