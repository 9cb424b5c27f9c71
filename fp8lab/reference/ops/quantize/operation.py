"""The operation `reference.quantize`."""

from __future__ import annotations

from copy import copy
from functools import wraps
from typing import Any

from ...contract.operation import Operation, Output
from ...numerics import scaling
from ...numerics.arrays import as_floats
from ...numerics.formats import Format
from ...numerics.quantized import Quantized
from .cases import CastCases
from .faults import CastFaults


@wraps(scaling.quantize)
def quantize(x: Any, format: Format | str, **options: Any) -> Quantized:
    values = as_floats(x, "x", integers=True)
    cast = scaling.quantize(values, format, **options)
    # The catalogue gets a twin without a catalogue, so that no cycle keeps the arrays alive.
    vars(cast)["catalogue"] = CastFaults(values, copy(cast), options)
    return cast


QUANTIZE = Operation.in_one_pass(
    quantize, outputs={"codes": Output(), "descale": Output()}, cases=CastCases()
)
