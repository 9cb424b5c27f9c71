"""Floating-point formats as data: each holds its independent facts and derives its limits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, get_args

Specials = Literal["ieee", "fn", "fnuz", "none"]


@dataclass(frozen=True)
class Format:
    """A binary floating-point format.

    `specials` says which codes are not numbers: "ieee" (the top exponent holds Inf and NaN),
    "fn" (all ones is NaN; no Inf), "fnuz" (negative zero's code is NaN; no Inf) or "none".
    Without `subnormals` the lowest exponent is an ordinary one, and there is no zero.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials = "ieee"
    signed: bool = True
    subnormals: bool = True

    def __post_init__(self) -> None:
        if self.specials not in get_args(Specials):
            raise ValueError(f"specials must be one of {get_args(Specials)}, got {self.specials!r}")
        if not 1 <= self.exponent_bits <= 11:
            raise ValueError(f"exponent_bits must be from 1 to 11, got {self.exponent_bits}")
        least = 1 if self.specials == "ieee" else 0  # Inf and NaN differ in the mantissa
        if not least <= self.mantissa_bits <= 52:
            raise ValueError(f"mantissa_bits must be from {least} to 52, got {self.mantissa_bits}")
        if self.specials == "fnuz" and not self.signed:
            raise ValueError("specials='fnuz' keeps NaN in the sign bit, so it needs signed=True")

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def sign_bit(self) -> int:
        """The mask of the sign in a code; 0 if there is none."""
        return self.signed << (self.bits - 1)

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        return (1 << (self.exponent_bits + self.mantissa_bits)) - 1 - reserved

    @property
    def nan_code(self) -> int | None:
        return {
            "ieee": self.max_code + 1 + (1 << self.mantissa_bits >> 1),
            "fn": self.max_code + 1,
            "fnuz": self.sign_bit,
        }.get(self.specials)

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        return self.subnormals - self.bias

    @property
    def max_exponent(self) -> int:
        return (self.max_code >> self.mantissa_bits) - self.bias

    @property
    def max(self) -> float:
        one = 1 << self.mantissa_bits
        return math.ldexp(1 + self.max_code % one / one, self.max_exponent)

    @property
    def smallest_step(self) -> float:
        return math.ldexp(1, self.min_exponent - self.mantissa_bits)


E4M3 = Format("e4m3", 4, 3, bias=7, specials="fn")
E5M2 = Format("e5m2", 5, 2, bias=15)
E4M3FNUZ = Format("e4m3fnuz", 4, 3, bias=8, specials="fnuz")
E5M2FNUZ = Format("e5m2fnuz", 5, 2, bias=16, specials="fnuz")
E8M0 = Format("e8m0", 8, 0, bias=127, specials="fn", signed=False, subnormals=False)
E2M1 = Format("e2m1", 2, 1, bias=1, specials="none")
BF16 = Format("bf16", 8, 7, bias=127)
FP16 = Format("fp16", 5, 10, bias=15)
TF32 = Format("tf32", 8, 10, bias=127)  # no dtype: tensor cores cut float32 operands to it
FP32 = Format("fp32", 8, 23, bias=127)
FP64 = Format("fp64", 11, 52, bias=1023)

# numpy, ml_dtypes, JAX and torch agree on these names.
DTYPE_FORMATS = {
    "float8_e4m3fn": E4M3,
    "float8_e5m2": E5M2,
    "float8_e4m3fnuz": E4M3FNUZ,
    "float8_e5m2fnuz": E5M2FNUZ,
    "float8_e8m0fnu": E8M0,
    "float4_e2m1fn": E2M1,
    "bfloat16": BF16,
    "float16": FP16,
    "float32": FP32,
    "float64": FP64,
}
_BY_NAME = {f.name: f for f in DTYPE_FORMATS.values()} | {"e4m3fn": E4M3}


def as_format(format: Format | str, name: str = "format") -> Format:
    """The format itself, or the one with that name."""
    if isinstance(format, Format):
        return format
    if isinstance(format, str) and format in _BY_NAME:
        return _BY_NAME[format]
    raise ValueError(f"{name} must be a Format or one of {', '.join(_BY_NAME)}, got {format!r}")
