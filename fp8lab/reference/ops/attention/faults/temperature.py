"""Fit the factor by which a kernel's scores are off."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ....contract.common_values import likely_sources
from ....contract.fault import Fault, Sample
from ....numerics.arrays import Array
from ..exact import HIDING_BIAS, Strip, Unit
from ..problem import FORWARD, Key, Problem
from .rerun import fault, with_keys


def fitted_scores(
    problem: Problem, sample: Sample, strip: Strip, known: Mapping[str, float]
) -> Iterator[Fault]:
    """Fit a factor on the scores, and one on V, to the kernel's results for the sample's strip.

    The LSE decides the first factor if the kernel gave one, as it does not depend on V.
    """
    key, head = problem.locate(sample.name, sample.place)
    rows: dict[str, Array] = {
        name: problem.view(name, x)[problem.index(name, key)][strip.rows, head].astype(np.float64)
        for name, x in sample.actual.items()
        if name in FORWARD
    }
    judged = ~strip.empty & (strip.lse > -HIDING_BIAS)
    if not all(np.isfinite(x).all(where=judged) for x in rows.values()):
        return
    out, lse = rows.get("out"), rows["lse"] / problem.options.lse_unit if "lse" in rows else None

    out = None if out is None else np.where(judged, out, 0)

    def fitted(log_factor: float, with_gain: bool = False) -> tuple[float, float]:
        """The squared error that this factor leaves, and the best factor on V to go with it."""
        s, _ = strip.logits(strip.dots * math.exp(log_factor))
        top = np.where(strip.empty, 0, np.maximum(s.max(1, keepdims=True), strip.first_maximum))
        u = np.exp(s - top)
        total, own_lse = strip.denominator(top, u.sum(1, keepdims=True))
        gain, misfit = 1.0, 0.0
        if out is not None and (lse is None or with_gain):
            own = strip.dropped(u / total) @ strip.v * judged
            gain = float(np.vdot(own, out) / np.vdot(own, own))
            misfit = float(np.sum((out - gain * own) ** 2))
        return misfit if lse is None else float(np.sum((own_lse - lse) ** 2, where=judged)), gain

    start = min(np.arange(-8, 12.1, 0.8), key=lambda x: fitted(x)[0])
    best = _least(lambda x: fitted(x)[0], start - 0.8, start + 0.8, 12 if lse is None else 26)
    factor, gain = math.exp(best), fitted(best, with_gain=True)[1]
    gain = 1.0 if abs(gain - 1) < 0.03 else gain
    if not (abs(best) > (0.03 if lse is None else 0.002) and math.isfinite(gain) and gain):
        return
    # Once the softmax is one-hot, any larger factor fits as well, so none is known.
    least = fitted(best)[0]
    if factor > 1 and fitted(best + 0.7)[0] <= 2 * least:
        return

    def scaled(for_k: float, for_v: float, unit: Unit, problem: Problem, key: Key) -> Unit:
        return with_keys(unit, lambda use, x: x * (for_k if use[0] == "k" else for_v))

    for twice, names in ((2, "e4m3fnuz are read as e4m3fn"), (0.5, "e4m3fn are read as e4m3fnuz")):
        for power, operands in ((1, "K and V"), (2, "Q, K and V")):
            if math.isclose(factor, twice**power, rel_tol=0.03) and abs(gain / twice - 1) < 0.03:
                message = f"{operands} are each {twice} times their value, as when codes of {names}"
                message += ": use one format on both sides"
                for edit in (partial(scaled, twice**power, twice), partial(scaled, factor, gain)):
                    yield fault(problem, "format_mixup", f"{operands} {names}", message, edit)
    message = f"the scores are {factor:.4g} times what they should be{_like(factor, known)}"
    if gain != 1:
        message += f", and V is {gain:.3g} times its value{_like(gain, known)}"
    message += (
        f": check the softmax scale and the descales of q{', k and v' if gain != 1 else ' and k'}"
    )
    variety = "scores" if gain == 1 else "scores_and_v"
    found = fault(problem, "softmax_scale", variety, message, partial(scaled, factor, gain))
    sources = tuple(likely_sources(factor, known))
    yield replace(found, params={**found.params, "factor": factor, "sources": sources})


def _like(factor: float, known: Mapping[str, float]) -> str:
    sources = likely_sources(factor, known)[:2]
    return f" (that is {', or '.join(sources)})" if sources else ""


def _least(function: Callable[[float], float], low: float, high: float, steps: int) -> float:
    """Where `function` is least between `low` and `high`, by golden-section search."""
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
