"""Delayed scaling: cast a tensor with a scale that comes from the amaxes of earlier steps."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .arrays import as_floats, check_choice
from .casts import coded_format, encode
from .formats import E4M3, FP32, Format
from .quantized import Quantized


@dataclass(frozen=True)
class DelayedScaling:
    """The state of one tensor's scale. `quantize` and `observe` return the next state.

    The scale is `max / amax / 2 ** margin`, with the amax taken from the last `history_length`
    steps by `algorithm`, "max" or "most_recent". It stays as it was while that amax is 0, Inf or
    NaN. "max" skips NaN, as Transformer Engine does, but an Inf freezes it while in the history.
    """

    format: Format | str = E4M3
    history_length: int = 1024
    margin: float = 0
    algorithm: str = "max"
    scale: float = 1.0
    history: tuple[float, ...] = ()  # the newest last

    def __post_init__(self) -> None:
        coded_format(self.format)
        check_choice(self.algorithm, ("max", "most_recent"), "algorithm")
        if not isinstance(self.history_length, int) or self.history_length < 1:
            raise ValueError(f"history_length must be 1 or more, got {self.history_length!r}")
        if not abs(self.margin) < 64:
            raise ValueError(f"margin must be between -64 and 64, got {self.margin!r}")
        if not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be positive and finite, got {self.scale!r}")

    @np.errstate(over="ignore")
    def observe(self, amax: float) -> DelayedScaling:
        """The state after a step whose tensor had this amax."""
        if amax < 0:
            raise ValueError(f"amax must not be negative, got {amax!r}")
        history = (*self.history, float(np.float32(amax)))[-self.history_length :]
        chosen = np.float32(np.fmax.reduce(history) if self.algorithm == "max" else history[-1])
        if not 0 < chosen < np.inf:
            return replace(self, history=history)
        scale = np.float32(coded_format(self.format).max) / chosen / np.float32(2.0**self.margin)
        return replace(self, history=history, scale=min(float(scale), FP32.max))

    @np.errstate(over="ignore")
    def quantize(self, x: Any) -> tuple[Quantized, DelayedScaling]:
        """`x` cast with the present scale, saturating, and the state after it."""
        values, scale = as_floats(x, "x", integers=True), np.float32(self.scale)
        quantized = Quantized(encode(values * scale, self.format), 1 / scale, self.format)
        return quantized, self.observe(float(np.abs(values).max(initial=0)))
