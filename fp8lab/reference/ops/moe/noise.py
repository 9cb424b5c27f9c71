"""The layer's budget. The kernel's casts of x and of the hidden values count as noise, so it may
choose their scales freely.

The variances are carried through both matmuls as if all errors were independent. Where they are
not, as when a few outliers rule a row, replays of the casts at other scales measure them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ...contract.expected import Expected
from ...contract.limits import REPLAYS
from ...contract.membership import Membership
from ...cores.models import TensorCore
from ...numerics.arrays import Array
from ...numerics.casts import step_at
from ...numerics.formats import E4M3
from ..fused_casts.noise import BF16_ERROR
from ..matmul.emulate import dequantized
from ..matmul.noise import Budgeted, product
from ..matmul.operands import Operand, read_operand
from .exact import Layer, Route, multiplied

AXES = ("token", "dim")
_BF16_VARIANCE = BF16_ERROR**2 / 3
_HINT = (
    "the budget allows one cast of x and one of the hidden values, to e4m3, and roundings to bf16. "
    "It takes their scales to be set by the amax of a row or less, or of the tensor if the weights "
    "have one scale each. A fixed scale that clips or flushes values loses more"
)


@dataclass(frozen=True)
class Budget:
    """A `fast` accumulator is not promoted to float32."""

    layer: Layer
    fast: bool
    core: TensorCore

    @np.errstate(all="ignore")
    def solve(self) -> Expected:
        layer = self.layer
        exact, variance, drift, size = (np.zeros(layer.x.codes.shape) for _ in range(4))
        for route in layer.routes():
            y = self._of_expert(route)
            exact[route.tokens] += route.weight * y.exact
            variance[route.tokens] += (route.weight * y.noise) ** 2
            drift[route.tokens] += np.abs(route.weight) * y.bias
            size[route.tokens] += np.abs(route.weight * y.exact)
        # In bf16: each term before and after its weight, the partial sums, and the weight itself,
        # which moves a whole row one way.
        variance += (2 + layer.ids.shape[1] / 2) * _BF16_VARIANCE * size**2
        noise, bias = (
            np.nan_to_num(x, posinf=0) for x in (variance**0.5, drift + BF16_ERROR * size)
        )
        replays = cache(self._replays)
        return Expected(
            exact,
            noise=noise,
            bias=bias,
            axes=AXES,
            membership=Membership("token", "expert", layer.ids),
            replay=lambda place: replays(),
            hint=_HINT,
            name="out",
            copy=False,
        )

    def _of_expert(self, route: Route) -> Budgeted:
        layer = self.layer
        x, (w1, w2) = layer.inputs(route), layer.matrices(route)
        gate_up = self._product(x, w1, _cast_variance(x, self._x_amax) if layer.casts_x else 0 * x)
        hidden = layer.activated(gate_up.exact, route)

        # Gate and up are each moved by a deviation, both ways: a slope would miss a clamp's edge.
        deviation = np.sqrt(gate_up.noise**2 + _BF16_VARIANCE * gate_up.exact**2)
        variance = _cast_variance(hidden, self._hidden_amax) + 4 * _BF16_VARIANCE * hidden**2
        for channels in (layer.swiglu.gate, layer.swiglu.up):
            step = np.zeros_like(deviation)
            step[:, channels] = deviation[:, channels]
            moved = (layer.activated(gate_up.exact + s, route) - hidden for s in (step, -step))
            variance += np.maximum(*(x**2 for x in moved))
        y = self._product(hidden, w2, variance)

        # What the first matmul's accumulator loses shrinks gate and up.
        shrunk = layer.activated(gate_up.exact - np.copysign(gate_up.bias, gate_up.exact), route)
        return Budgeted(y.exact, y.noise, y.bias + np.abs(multiplied(shrunk - hidden, w2)))

    def _product(self, a: Array, w: Operand, variance: Array) -> Budgeted:
        """`a @ w.T` on the tensor core, for an a whose elements have this variance."""
        found = product(read_operand(a, "a"), w, self.fast, self.core)
        noise = np.sqrt(found.noise**2 + variance @ dequantized(w).T ** 2)
        return Budgeted(found.exact, noise, found.bias)

    @np.errstate(all="ignore")
    def _replays(self) -> Array:
        """The errors that the two casts give, at scales spread over a factor of 2."""
        layer = self.layer
        errors = np.zeros((REPLAYS, *layer.x.codes.shape), np.float32)
        draws = np.arange(1, REPLAYS + 1)[:, None, None]
        of_x, of_hidden = (2 ** (draws * step % 1) for step in (2**0.5, 3**0.5))
        for route in layer.routes():
            x, (w1, w2) = layer.inputs(route), layer.matrices(route)
            x = _cast(x, self._x_amax, of_x) if layer.casts_x else x
            hidden = layer.activated(multiplied(x, w1), route)
            off = _cast(hidden, self._hidden_amax, of_hidden) - layer.hidden(route)
            errors[:, route.tokens] += route.weight * multiplied(off, w2)
        return np.nan_to_num(errors, posinf=0, neginf=0)

    @cached_property
    def _x_amax(self) -> float:
        return _amax(dequantized(self.layer.x)) if _has_one_scale(self.layer.w1) else 0.0

    @cached_property
    def _hidden_amax(self) -> float:
        routes = self.layer.routes() if _has_one_scale(self.layer.w2) else ()
        return max((_amax(self.layer.hidden(route)) for route in routes), default=0.0)


def _has_one_scale(w: Operand) -> bool:
    return w.shared and not w.block_k


def _amax(x: Array) -> float:
    return float(np.abs(x).max(initial=0, where=np.isfinite(x)))


def _descales(x: Array, amax: float) -> Array:
    """Each row's, or if the tensor's `amax` is not 0, that one's."""
    largest = np.maximum(np.abs(x).max(-1, keepdims=True), amax)
    return np.where(largest > 0, largest, 1) / E4M3.max


def _cast(x: Array, amax: float, factor: Array) -> Array:
    """The descale is a power of two times `factor`. A multiple of the amax would round every row's
    largest value the same way, which no kernel does."""
    descale = np.ldexp(0.5, np.frexp(_descales(x, amax))[1]) * factor
    step = step_at(x / descale, E4M3) * descale
    return np.rint(x / step) * step


def _cast_variance(x: Array, amax: float) -> Array:
    """That of a cast at the worst scale. A power of two may leave half of the range unused."""
    subnormal = np.minimum((2 * _descales(x, amax) * E4M3.smallest_step) ** 2 / 12, x * x)
    return np.maximum((x * 2.0**-E4M3.mantissa_bits) ** 2 / 12, subnormal)
