"""Fit the factor by which a kernel's scores are off."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from ....contract.suspects import likely_sources
from ....numerics.arrays import Array
from ..exact import Strip
from ..problem import Key, Problem
from ..unit import Unit
from .mistake import Mistake, with_keys


def temperature(
    strip: Strip, out: Array | None, lse: Array | None, known: Mapping[str, float]
) -> Iterator[Mistake]:
    """Fit a factor on the scores, and one on V, to the kernel's rows of `out` and natural `lse`."""

    def fitted(log_factor: float) -> tuple[float, float]:
        s, _ = strip.logits(strip.dots * math.exp(log_factor))
        top = s.max(1, keepdims=True)
        u = np.exp(s - top)
        total = u.sum(1, keepdims=True)
        gain, misfit = 1.0, 0.0
        if out is not None and (lse is None or log_factor == best):
            own = strip.dropped(u / total) @ strip.v
            gain = float(np.vdot(own, out) / np.vdot(own, own))
            misfit = float(np.sum((out - gain * own) ** 2))
        return misfit if lse is None else float(np.sum((top + np.log(total) - lse) ** 2)), gain

    best = math.nan
    start = min(np.arange(-8, 12.1, 0.8), key=lambda x: fitted(x)[0])
    best = _least(lambda x: fitted(x)[0], start - 0.8, start + 0.8, 12 if lse is None else 26)
    factor, gain = math.exp(best), fitted(best)[1]
    gain = 1.0 if abs(gain - 1) < 0.03 else gain
    if not (abs(best) > (0.03 if lse is None else 0.002) and math.isfinite(gain) and gain):
        return

    def scaled(for_k: float, for_v: float, problem: Problem, key: Key, unit: Unit) -> Unit:
        return with_keys(unit, lambda use, x: x * (for_k if use[0] == "k" else for_v))

    for twice, names in ((2, "e4m3fnuz are read as e4m3fn"), (0.5, "e4m3fn are read as e4m3fnuz")):
        for power, operands in ((1, "K and V"), (2, "Q, K and V")):
            if math.isclose(factor, twice**power, rel_tol=0.03) and abs(gain / twice - 1) < 0.03:
                message = f"{operands} are each {twice} times their value, as when codes of {names}"
                edit = partial(scaled, twice**power, twice)
                yield Mistake("format_mixup", f"{message}: use one format on both sides", edit)
    message = f"the scores are {factor:.4g} times what they should be{_like(factor, known)}"
    if gain != 1:
        message += f", and V is {gain:.3g} times its value{_like(gain, known)}"
    message += (
        f": check the softmax scale and the descales of q{', k and v' if gain != 1 else ' and k'}"
    )
    yield Mistake("softmax_scale", message, partial(scaled, factor, gain))


def _like(factor: float, known: Mapping[str, float]) -> str:
    sources = likely_sources(factor, known)[:2]
    return f" (that is {', or '.join(sources)})" if sources else ""


def _least(function: Callable[[float], float], low: float, high: float, steps: int) -> float:
    """Golden-section search."""
    share = (5**0.5 - 1) / 2
    a, b = high - share * (high - low), low + share * (high - low)
    at_a, at_b = function(a), function(b)
    for _ in range(steps):
        if at_a < at_b:
            high, b, at_b = b, a, at_a
            at_a = function(a := high - share * (high - low))
        else:
            low, a, at_a = a, b, at_b
            at_b = function(b := low + share * (high - low))
    return (a + b) / 2
