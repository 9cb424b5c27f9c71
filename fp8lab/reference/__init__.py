"""What the numbers should be. Needs numpy and nothing else."""

from .attn.api import attention
from .casts import code_distance, decode, encode
from .expected import Expected, Segments, Variant
from .formats import BF16, E2M1, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, FP16, Format
from .quantized import Quantized
from .recipes import FP8LAB, GENERIC, InputCast, Recipe, Rounding
from .scaling import quantize
from .tensor_core import HOPPER, TensorCore, tensor_core_dot

__all__ = [
    "BF16",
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
    "code_distance",
    "decode",
    "encode",
    "quantize",
    "tensor_core_dot",
]
