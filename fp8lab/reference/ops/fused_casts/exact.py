"""What goes into each fused cast, in float64. Both work on each row by itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...numerics.arrays import Array
from ..matmul.activations import activate
from .arguments import Gating


@dataclass(frozen=True)
class Norm:
    weight: Array
    eps: float

    @np.errstate(all="ignore")
    def __call__(self, x: Array, residual: Array | None = None) -> Array:
        total = x if residual is None else x + residual
        return total / np.sqrt(mean_square(total) + self.eps) * self.weight


def mean_square(x: Array) -> Array:
    return np.sum(x * x, -1, keepdims=True) / max(x.shape[-1], 1)


@dataclass(frozen=True)
class Swiglu:
    """`gate` and `up` pick those channels, which are clamped to their ranges. `alpha` is the factor
    that `function` has inside its sigmoid."""

    function: Callable[[Array], Array]
    alpha: float
    beta: float
    gate: slice
    up: slice
    gate_range: tuple[float, float]
    up_range: tuple[float, float]

    @classmethod
    def of(cls, gating: Gating, channels: int) -> Swiglu:
        """`channels` counts both halves."""
        function = partial(activate, activation=gating.function)
        if gating.function == "silu":
            function = partial(silu, alpha=gating.alpha)
        halves = slice(channels // 2), slice(channels // 2, None)
        gate, up = (slice(0, None, 2), slice(1, None, 2)) if gating.interleaved else halves
        ranges = (-np.inf, gating.limit), (-gating.limit, gating.limit)
        return cls(function, gating.alpha, gating.beta, gate, up, *ranges)

    @np.errstate(all="ignore")
    def __call__(self, x: Array) -> Array:
        return self.of_gate(x[..., self.gate]) * self.of_up(x[..., self.up])

    def of_gate(self, gate: Array) -> Array:
        return self.function(np.clip(gate, *self.gate_range))

    def of_up(self, up: Array) -> Array:
        return np.clip(up, *self.up_range) + self.beta


@np.errstate(all="ignore")
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def silu(x: Array, alpha: float = 1.0) -> Array:
    return x * sigmoid(alpha * x)
