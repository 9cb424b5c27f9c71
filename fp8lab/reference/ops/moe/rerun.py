"""Compute the layer with something changed: its arguments, or one of its steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...contract.expected import Expected
from ...contract.fault import Places, Rerun, Sample
from ...numerics.arrays import Array
from ..matmul.operands import Operand
from .exact import Layer, Route
from .noise import Budget


@dataclass(frozen=True)
class Changed(Rerun):
    budget: Budget

    def preview(self, sample: Sample) -> Array:
        layer, tokens = self.budget.layer, sample.index[0][:, 0]
        values = np.zeros(sample.index[0].shape)
        for route in layer.routes(tokens):
            values[route.tokens - tokens[0]] += layer.term(route, sample.columns, np.float32)
        return values

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        return {"out": self.budget.solve()}


@dataclass(frozen=True)
class OtherExperts(Layer):
    """Expert e reads `w1[of_w1[e]]` and `w2[of_w2[e]]`."""

    of_w1: Array
    of_w2: Array

    def matrices(self, route: Route) -> tuple[Operand, Operand]:
        return self.w1[self.of_w1[route.expert]], self.w2[self.of_w2[route.expert]]


@dataclass(frozen=True)
class ScaledInputs(Layer):
    """The first matmul's input is multiplied by `factor(route)`."""

    factor: Callable[[Route], Array]

    def inputs(self, route: Route) -> Array:
        return super().inputs(route) * self.factor(route)


@dataclass(frozen=True)
class ScaledHidden(Layer):
    """The second matmul's input is multiplied by `factor(route)`."""

    factor: Callable[[Route], Array]

    def activated(self, gate_up: Array, route: Route) -> Array:
        return super().activated(gate_up, route) * self.factor(route)
