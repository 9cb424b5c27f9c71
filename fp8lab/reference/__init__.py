"""What the numbers should be. Needs numpy and nothing else."""

from .attn.api import attention
from .casts import code_distance, decode, encode
from .delayed import DelayedScaling
from .expected import Expected, Segments, Variant
from .formats import BF16, E2M1, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, FP16, Format
from .layouts import pack_fp4, swizzle_scales, unpack_fp4, unswizzle_scales
from .quantized import Quantized
from .recipes import FP8LAB, GENERIC, InputCast, Recipe, Rounding
from .scaling import quantize
from .statistics import CastStatistics, cast_statistics
from .tensor_core import ADA, BLACKWELL, HOPPER, TensorCore, tensor_core_dot

__all__ = [
    "ADA",
    "BF16",
    "BLACKWELL",
    "E2M1",
    "E4M3",
    "E4M3FNUZ",
    "E5M2",
    "E5M2FNUZ",
    "E8M0",
    "FP8LAB",
    "FP16",
    "GENERIC",
    "HOPPER",
    "CastStatistics",
    "DelayedScaling",
    "Expected",
    "Format",
    "InputCast",
    "Quantized",
    "Recipe",
    "Rounding",
    "Segments",
    "TensorCore",
    "Variant",
    "attention",
    "cast_statistics",
    "code_distance",
    "decode",
    "encode",
    "pack_fp4",
    "quantize",
    "swizzle_scales",
    "tensor_core_dot",
    "unpack_fp4",
    "unswizzle_scales",
]
