"""Solve a matmul group by group, and gather the results as `Expected`."""

from __future__ import annotations

from contextlib import nullcontext
from functools import cache

import numpy as np

from ...contract.expected import Expected, Storage
from ...numerics.arrays import Array, on_host
from .emulate import emulated_product
from .epilogue import amax_range
from .noise import Budgeted
from .problem import Problem

_WIDE = 0.004  # a budget that lets such a gain pass is worth a note


def solve(problem: Problem, only: int | None = None) -> dict[str, Expected]:
    """`out` and `amax`. With `only`, just that group is solved, and the rest is not valid."""
    layout, epilogue = problem.layout, problem.epilogue
    exact, noise, bias = (np.zeros(layout.shape) for _ in range(3))
    valid = np.full(layout.shape, problem.zero_padding and only is None)
    amax, hidden_gain = np.zeros(3), 0.0
    for group in layout.groups:
        if only not in (None, group.number) or not len(group.a.codes) * len(group.b.codes):
            continue
        with nullcontext() if problem.like is None else problem.like.device:
            sums = problem.product(group.a, group.b)
            hidden_gain = max(hidden_gain, _passing_gain(sums))
            y = epilogue.activated(sums)
            amax = np.maximum(amax, amax_range(y))
            out, certain = epilogue.output(y)
            parts = [on_host(x) for x in (out.exact, out.noise, out.bias)]
        if parts[0].shape == layout.shape:  # the group is the whole output: spare a copy
            exact, noise, bias = parts
        else:
            exact[group.rows], noise[group.rows], bias[group.rows] = parts
        valid[group.rows] = True if certain is None else on_host(certain)

    @cache
    def emulated() -> tuple[Array, Array]:
        values = np.zeros_like(exact, np.float32)
        largest = np.zeros_like(values, shape=())
        for group in layout.groups:
            y, values[group.rows] = epilogue.emulated(
                emulated_product(group.a, group.b, problem.fast, problem.core)
            )
            largest = np.maximum(largest, np.abs(y).max(initial=0))
        return values, np.asarray(largest)

    format = epilogue.out_format
    with np.errstate(invalid="ignore"):
        amax_bias = np.maximum(amax[1] - amax[0], amax[2] - amax[1])
    return {
        "out": Expected(
            exact,
            caveat=_caveat(hidden_gain),
            noise=noise,
            bias=bias,
            axes=layout.axes,
            segments=layout.segments,
            valid=None if valid.all() else valid,
            emulate=lambda: emulated()[0],
            name="out",
            hint=_hint(problem),
            storage=Storage(format, 1.0) if format and format.bits <= 16 else None,
        ),
        "amax": Expected(amax[1], bias=amax_bias, emulate=lambda: emulated()[1], name="amax"),
    }


def _hint(problem: Problem) -> str | None:
    if not problem.has_codes:
        return (
            "the reference took the inputs as they are; if the kernel casts them to FP8 itself, "
            "give the reference the Quantized inputs"
        )
    advice, epilogue = [], problem.epilogue
    if not problem.fast and problem.may_be_fast:
        advice.append('if the kernel promotes less often than every 128, pass accumulator="fast"')
    if problem.core.keeps_float32:
        advice.append(f'if the kernel did not run on {problem.core.name}, pass core="any"')
    fused = epilogue.bias is not None or epilogue.activation or epilogue.out_scale != 1
    if fused and not epilogue.product_format:
        advice.append("if it rounds the product before the epilogue, pass product_format=")
    return "; ".join(advice) or None


@np.errstate(all="ignore")
def _passing_gain(sums: Budgeted) -> float:
    """The gain that the bias alone allows, with elements weighted by their noise."""
    weight = np.abs(sums.exact) / (sums.noise + sums.bias) ** 2
    known = np.isfinite(weight)
    total, allowed = (np.where(known, weight * x, 0).sum() for x in (abs(sums.exact), sums.bias))
    return float(allowed / total) if total else 0.0


def _caveat(gain: float) -> str | None:
    if gain < _WIDE:
        return None
    return (
        f"the accumulator may lose so much on these inputs that a gain of {gain:.1%} would pass "
        "too: use inputs of mean zero or a shorter K, or compare with .emulated"
    )
