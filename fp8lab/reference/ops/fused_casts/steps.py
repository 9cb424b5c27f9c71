"""The other ways in which kernels normalise or gate. `moe` shares those of the gating."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from ...contract.common_values import tile_words, tiles_by_effect
from ...contract.fault import Fault, Rerun
from ...numerics.arrays import Array
from .arguments import ACTIVATIONS, Gating
from .exact import Norm, Swiglu, mean_square, sigmoid

Step = TypeVar("Step", Norm, Swiglu)

_USUAL_EPS = (1e-5, 1e-6)
_USUAL_LIMITS = (7.0, 10.0)  # gpt-oss's and DeepSeek's


@dataclass(frozen=True)
class Other(Generic[Step]):
    """A `Fault` that replaces one step, before it is bound to the rest of an operation."""

    kind: str
    message: str
    step: Step
    fix: Mapping[str, Any] | None = None

    def fault(self, run: Rerun, **fields: Any) -> Fault:
        return Fault(self.kind, self.message, run, {"variety": self.message}, self.fix, **fields)


def other_gatings(gating: Gating, channels: int) -> Iterator[Other[Swiglu]]:
    own = Swiglu.of(gating, channels)

    def convention(kind: str, message: str, fix: Any = None, **changes: Any) -> Other[Swiglu]:
        return Other(kind, message, Swiglu.of(gating._replace(**changes), channels), fix or changes)

    layout = "as two halves" if gating.interleaved else "as the even and the odd channels"
    message = f"the kernel takes gate and up {layout}"
    yield convention("gate_order", message, interleaved=not gating.interleaved)
    if gating == Gating(gating.function):
        for name, other in ACTIVATIONS.items():
            if other != gating:
                message, fix = f"the kernel's activation is {name}", {"activation": name}
                yield convention("activation", message, fix, **other._asdict())
    for limit in _USUAL_LIMITS if gating.limit == np.inf else ():
        yield convention("clamp", f"the kernel clamps gate and up at {limit:g}", limit=limit)

    message = "gate and up are swapped: the activation goes on the gate, which comes first"
    yield Other("gate_order", message, replace(own, gate=own.up, up=own.gate))
    message = "the gate is read in place of up: add up's offset"
    yield Other("gate_order", message, replace(own, up=own.gate))
    yield from _other_clamps(own, gating.limit)
    for message, function in (
        ("the activation is not applied to the gate: apply it", np.positive),
        ("the gate's sigmoid is not multiplied by the gate", lambda g: sigmoid(own.alpha * g)),
    ):
        yield Other("activation", message, replace(own, function=function))
    if gating.alpha != 1:
        message = "alpha is left out of the sigmoid: take g * sigmoid(alpha * g)"
        yield Other("activation", message, Swiglu.of(gating._replace(alpha=1.0), channels))
    if gating.beta:
        yield Other("activation", "beta is not added to up: add it", replace(own, beta=0.0))


def _other_clamps(own: Swiglu, limit: float) -> Iterator[Other[Swiglu]]:
    free, above, both = (-np.inf, np.inf), (-np.inf, limit), (-limit, limit)
    advice = f"take min(gate, {limit:g}) and clip(up, {-limit:g}, {limit:g})"
    for words, gate, up in (
        ("gate and up are not clamped", free, free),
        ("the gate is not clamped", free, both),
        ("up is not clamped", above, free),
        ("up is clamped only from above", above, above),
        ("the gate is clamped from below too", both, both),
    ):
        if limit < np.inf:
            yield Other("clamp", f"{words}: {advice}", replace(own, gate_range=gate, up_range=up))
    if limit < np.inf and own.beta:
        late = replace(own, up_range=(-limit - own.beta, limit - own.beta))
        yield Other("clamp", "up is clamped after beta is added: clamp it first", late)


@dataclass(frozen=True)
class _Formula(Norm):
    """`formula(total, residual)` takes the place of the norm; `total` is x plus the residual."""

    formula: Callable[[Array, Any], Array]

    @np.errstate(all="ignore")
    def __call__(self, x: Array, residual: Array | None = None) -> Array:
        return self.formula(x if residual is None else x + residual, residual)


def other_norms(own: Norm, has_residual: bool, group: int) -> Iterator[Other[Norm]]:
    """`group` is the number of channels that share a scale."""
    weight, eps, width = own.weight, own.eps, len(own.weight)

    def other(kind: str, message: str, formula: Callable[[Array, Any], Array]) -> Other[Norm]:
        return Other(kind, message, _Formula(weight, eps, formula))

    def over(kind: str, message: str, divisor: Callable[[Array], Array]) -> Other[Norm]:
        return other(kind, message, lambda x, _: x / divisor(x) * weight)

    def rms(x: Array, share: float = 1.0) -> Array:
        return np.sqrt(mean_square(x) * share + eps)

    for usual in _USUAL_EPS:
        if usual != eps:
            message = "the kernel has another epsilon"
            yield Other("epsilon", message, replace(own, eps=usual), {"eps": usual})
    advice = "take rsqrt(mean(x * x) + eps)"
    # These three differ only on rows that are far smaller than the root of eps.
    message = f"eps is left out, added outside the root, or added before the mean: {advice}"
    yield over("epsilon", message, lambda x: np.sqrt(mean_square(x)) + eps)
    yield over("epsilon", message, lambda x: np.sqrt(mean_square(x)))
    yield over("epsilon", message, lambda x: np.sqrt(mean_square(x) + eps / width))
    message = f"eps is a floor for the mean square, and is not added: {advice}"
    yield over("epsilon", message, lambda x: np.sqrt(np.maximum(mean_square(x), eps)))

    if has_residual:
        message = "the residual is not added before the norm: normalise x + residual"
        yield other("residual", message, lambda x, residual: own(x - residual))
        yield other("residual", message, lambda x, residual: own(x - residual) + residual)
    message = "the mean is subtracted, as in LayerNorm: leave it in"
    yield other("norm", message, lambda x, _: own(x - x.mean(-1, keepdims=True)))
    message = "the weight is taken as 1 + weight, as in Gemma: if so, give the reference that sum"
    yield Other("norm", message, replace(own, weight=1 + weight))
    message = "the weight is not applied: multiply by it after the norm"
    yield Other("norm", message, replace(own, weight=np.ones_like(weight)))
    message = "the weight is applied before the norm: apply it after"
    yield other("norm", message, lambda x, _: x * weight / rms(x * weight))
    yield over("norm", f"the root is not taken: {advice}", lambda x: rms(x) ** 2)
    yield over("gain", f"the squares are summed, not averaged: {advice}", lambda x: rms(x, width))
    if 0 < group < width:

        def by_group(x: Array) -> Array:
            parts = np.split(x, range(group, width, group), -1)
            return np.concatenate([np.broadcast_to(rms(part), part.shape) for part in parts], -1)

        yield over("norm", "each scale group has its own rms: take the whole row's", by_group)
    if (padded := 1 << (width - 1).bit_length()) != width:
        message = "the sum of squares is divided by the tile's width: divide by the row's"
        yield over("tail", message, lambda x: rms(x, width / padded))

    def without_tail(kept: int) -> Callable[[Array], Array]:
        return lambda x: rms(x[..., :kept], kept / width)

    for tiles in tiles_by_effect(lambda tile: width % tile):
        if 0 < (kept := width // tiles[0] * tiles[0]) < width:
            message = f"the last partial tile is left out of the rms ({tile_words(tiles)}): add it"
            yield over("tail", message, without_tail(kept))
