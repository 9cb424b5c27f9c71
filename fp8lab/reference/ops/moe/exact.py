"""The layer's result when nothing is rounded, expert by expert."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...numerics.arrays import Array
from ..fused_casts.exact import Swiglu
from ..matmul.emulate import dequantized
from ..matmul.operands import Operand


@dataclass(frozen=True)
class Route:
    """The `tokens` that go to one expert, each with the slot of `topk_ids` that sends it, and with
    its routing weight as a column. If a token names the expert twice, the weights are added."""

    expert: int
    tokens: Array
    slots: Array
    weight: Array


@dataclass(frozen=True)
class Layer:
    """Checked arguments. The kernel `casts_x` unless that comes quantized."""

    x: Operand
    w1: Operand
    w2: Operand
    weights: Array
    ids: Array
    swiglu: Swiglu
    casts_x: bool

    def routes(self, among: Array | None = None) -> Iterator[Route]:
        """Those of the experts that get tokens, or that get some `among` these."""
        among = np.arange(len(self.ids)) if among is None else among
        ids = self.ids[among]
        for expert in np.unique(ids[ids >= 0]).tolist():
            tokens = among[(ids == expert).any(1)]
            sends = self.ids[tokens] == expert
            weight = np.sum(self.weights[tokens], 1, where=sends, keepdims=True)
            yield Route(expert, tokens, sends.argmax(1), weight)

    def inputs(self, route: Route) -> Array:
        return dequantized(self.x[route.tokens])

    def matrices(self, route: Route) -> tuple[Operand, Operand]:
        return self.w1[route.expert], self.w2[route.expert]

    def activated(self, gate_up: Array, route: Route) -> Array:
        return self.swiglu(gate_up)

    def hidden(self, route: Route, dtype: Any = np.float64) -> Array:
        """The down projection's input."""
        gate_up = multiplied(self.inputs(route).astype(dtype), self.matrices(route)[0])
        return self.activated(gate_up, route)

    def term(self, route: Route, columns: Any = slice(None), dtype: Any = np.float64) -> Array:
        """What one expert adds to its tokens' outputs."""
        return route.weight * multiplied(
            self.hidden(route, dtype), self.matrices(route)[1][columns]
        )


def multiplied(a: Array, w: Operand) -> Array:
    """`a @ w.T`, with no dequantized copy of w."""
    depth = w.codes.shape[1]
    step = w.block_k or depth
    return sum(
        (
            a[..., at : at + step] @ w.codes[:, at : at + step].T * w.descale_at(at)
            for at in range(0, depth, step)
        ),
        np.zeros(()),
    )
