"""Registers, each with a value for every group of elements that the assembly is run on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...reference.numerics.arrays import Array
from ...reference.numerics.casts import decode
from ...reference.numerics.formats import FP32, FP64, Format
from ..tracer import TRACER
from ..values import check_exact


class Unsupported(Exception):
    """The assembly is outside what the simulator runs."""


@dataclass(frozen=True)
class Register:
    """`bits` is uint64. Under a tracer, `floats` has the unrounded values that some of the bits
    stand for, by the position of their lowest bit."""

    bits: Array
    floats: dict[int, tuple[Format, Array]] = field(default_factory=dict)

    def part(self, start: int, width: int) -> Register:
        floats = {at - start: x for at, x in self.floats.items() if start <= at < start + width}
        return Register(self.bits >> start & (1 << width) - 1, floats)

    def as_integers(self, width: int, signed: bool = False) -> Array:
        """In 64 bits."""
        for at, (format, values) in self.floats.items():
            if format.bits < 32:
                stored = decode(self.part(at, format.bits).bits, format)
                check_exact(values, stored, f"work on the bits of {format.name} values")
            elif tracer := TRACER.get():
                tracer.stepped("work on the bits of floats")
        moved = self.bits << 64 - width
        return (moved.view(np.int64) if signed else moved) >> 64 - width

    def as_floats(self, format: Format) -> Array:
        """Those in the lowest bits, in float32 unless they are float64."""
        if 0 in self.floats and self.floats[0][0] is format:
            return self.floats[0][1]
        codes = self.part(0, format.bits).as_integers(format.bits)
        if format in (FP32, FP64):
            return codes.astype(f"u{format.bits // 8}").view(f"f{format.bits // 8}")
        return decode(codes, format)


def holding(codes: Array, format: Format | None = None, values: Array | None = None) -> Register:
    """`values` are what `codes` stand for, if that is not just their own bits."""
    bits = codes.view(f"u{codes.itemsize}").astype(np.uint64)
    if not (format and TRACER.get()):
        return Register(bits)
    return Register(bits, {0: (format, codes if values is None else values)})


def packed(parts: Sequence[Register], width: int) -> Register:
    """The first part is the lowest."""
    bits: Array = np.zeros(1, np.uint64)
    floats: dict[int, tuple[Format, Array]] = {}
    for number, part in enumerate(x.part(0, width) for x in parts):
        bits = bits | part.bits << number * width
        floats |= {at + number * width: x for at, x in part.floats.items()}
    return Register(bits, floats)
