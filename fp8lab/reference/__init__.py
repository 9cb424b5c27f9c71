"""What the numbers should be. Needs numpy and nothing else."""

from .attn.api import attention, attention_backward
from .attn.costs import Cost, RecipeCosts, recipe_costs
from .attn.dropout import dropout_mask
from .casts import code_distance, decode, encode
from .delayed import DelayedScaling
from .expected import Expected, Segments, Storage, Variant
from .formats import BF16, E2M1, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, FP16, Format
from .layouts import pack_fp4, swizzle_scales, unpack_fp4, unswizzle_scales
from .matmul.api import grouped_matmul, scaled_matmul
from .quantized import Quantized
from .recipes import CUDNN, CUDNN_MXFP8, FA3, FP8LAB, FP8LAB_128, GENERIC, MXFP8, ROCM, Recipe
from .rounding import InputCast, Rounding
from .scaling import quantize
from .statistics import CastStatistics, cast_statistics
from .tensor_core import ADA, BLACKWELL, HOPPER, TensorCore, tensor_core_dot

__all__ = [
    "ADA",
    "BF16",
    "BLACKWELL",
    "CUDNN",
    "CUDNN_MXFP8",
    "E2M1",
    "E4M3",
    "E4M3FNUZ",
    "E5M2",
    "E5M2FNUZ",
    "E8M0",
    "FA3",
    "FP8LAB",
    "FP8LAB_128",
    "FP16",
    "GENERIC",
    "HOPPER",
    "MXFP8",
    "ROCM",
    "CastStatistics",
    "Cost",
    "DelayedScaling",
    "Expected",
    "Format",
    "InputCast",
    "Quantized",
    "Recipe",
    "RecipeCosts",
    "Rounding",
    "Segments",
    "Storage",
    "TensorCore",
    "Variant",
    "attention",
    "attention_backward",
    "cast_statistics",
    "code_distance",
    "decode",
    "dropout_mask",
    "encode",
    "grouped_matmul",
    "pack_fp4",
    "quantize",
    "recipe_costs",
    "scaled_matmul",
    "swizzle_scales",
    "tensor_core_dot",
    "unpack_fp4",
    "unswizzle_scales",
]
