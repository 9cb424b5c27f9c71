"""What the numbers should be. Needs numpy and nothing else."""

from .contract.expected import Expected, Segments, Storage, Variant
from .contract.fault import Fault
from .contract.operation import BUILT_IN, Operation, Output
from .cores.models import ADA, AMPERE, BLACKWELL, BLACKWELL_MMA, CDNA3, HOPPER, TensorCore
from .cores.tensor_core import tensor_core_dot
from .numerics.casts import code_distance, decode, encode
from .numerics.delayed import DelayedScaling
from .numerics.formats import BF16, E2M1, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, FP16, Format
from .numerics.layouts import pack_fp4, swizzle_scales, unpack_fp4, unswizzle_scales
from .numerics.quantized import Quantized
from .numerics.rounding import InputCast, Rounding
from .numerics.statistics import CastStatistics, cast_statistics
from .ops.attention.costs import Cost, RecipeCosts, recipe_costs
from .ops.attention.dropout import dropout_mask
from .ops.attention.operation import ATTENTION, ATTENTION_BACKWARD
from .ops.attention.recipes import (
    BF16_RECIPE,
    CUDNN,
    CUDNN_MXFP8,
    FA3,
    FP8LAB,
    FP8LAB_128,
    FP8LAB_FAST,
    FP8LAB_TRAIN,
    GENERIC,
    MXFP8,
    ROCM,
    ROCM_MAIN,
    Recipe,
)
from .ops.fused_casts.operation import RMS_NORM_QUANTIZE, SWIGLU_QUANTIZE
from .ops.linear.operation import LINEAR
from .ops.linear.recipes import LINEAR_RECIPES, LinearCast, LinearRecipe
from .ops.matmul.operation import GROUPED_MATMUL, SCALED_MATMUL
from .ops.moe.operation import MOE
from .ops.paged.operation import PAGED_ATTENTION
from .ops.quantize.operation import QUANTIZE

attention, attention_backward = ATTENTION, ATTENTION_BACKWARD
scaled_matmul, grouped_matmul, quantize = SCALED_MATMUL, GROUPED_MATMUL, QUANTIZE
paged_attention, linear, moe = PAGED_ATTENTION, LINEAR, MOE
rms_norm_quantize, swiglu_quantize = RMS_NORM_QUANTIZE, SWIGLU_QUANTIZE
BUILT_IN.update({x.name: x for x in globals().values() if isinstance(x, Operation)})

__all__ = [
    "ADA",
    "AMPERE",
    "BF16",
    "BF16_RECIPE",
    "BLACKWELL",
    "BLACKWELL_MMA",
    "CDNA3",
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
    "FP8LAB_FAST",
    "FP8LAB_TRAIN",
    "FP16",
    "GENERIC",
    "HOPPER",
    "LINEAR_RECIPES",
    "MXFP8",
    "ROCM",
    "ROCM_MAIN",
    "CastStatistics",
    "Cost",
    "DelayedScaling",
    "Expected",
    "Fault",
    "Format",
    "InputCast",
    "LinearCast",
    "LinearRecipe",
    "Operation",
    "Output",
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
    "linear",
    "moe",
    "pack_fp4",
    "paged_attention",
    "quantize",
    "recipe_costs",
    "rms_norm_quantize",
    "scaled_matmul",
    "swiglu_quantize",
    "swizzle_scales",
    "tensor_core_dot",
    "unpack_fp4",
    "unswizzle_scales",
]
