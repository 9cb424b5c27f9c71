"""Solve a matmul group by group, and gather the results as `Expected`."""

from __future__ import annotations

from functools import cache

import numpy as np

from ...contract.expected import Expected, Storage
from ...numerics.arrays import Array
from .emulate import emulated_product
from .epilogue import amax_range
from .noise import Budgeted
from .problem import Problem

_WIDE = 0.004  # a budget that lets such a gain pass is worth a note


def solve(problem: Problem, only: int | None = None) -> dict[str, Expected]:
    """`out` and `amax`. With `only`, just that group is solved, and the rest is not valid."""
    layout, epilogue = problem.layout, problem.epilogue
    like = layout.groups[0].a.codes
    exact, noise, bias = (np.zeros_like(like, np.float64, shape=layout.shape) for _ in range(3))
    valid = np.full_like(exact, problem.zero_padding and only is None, bool)
    amax, hidden_gain = np.zeros_like(exact, shape=3), 0.0
    for group in layout.groups:
        if only not in (None, group.number) or not len(group.a.codes):
            continue
        sums = problem.product(group.a, group.b)
        hidden_gain = max(hidden_gain, _passing_gain(sums))
        y = epilogue.activated(sums)
        amax = np.maximum(amax, amax_range(y))
        out, certain = epilogue.output(y)
        exact[group.rows], noise[group.rows], bias[group.rows] = out.exact, out.noise, out.bias
        valid[group.rows] = True if certain is None else certain

    @cache
    def emulated() -> tuple[Array, Array]:
        values = np.zeros_like(exact, np.float32)
        largest = np.zeros_like(values, shape=())
        for group in layout.groups:
            y, values[group.rows] = epilogue.emulated(
                emulated_product(group.a, group.b, problem.fast)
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
    fused = epilogue.bias is not None or epilogue.activation or epilogue.out_scale != 1
    if fused and not epilogue.product_format:
        advice.append("if it rounds the product before the epilogue, pass product_format=")
    return "; ".join(advice) or None


@np.errstate(all="ignore")
def _passing_gain(sums: Budgeted) -> float:
    """The gain that the bias alone allows, with elements weighted by their noise."""
    weight = np.abs(sums.exact) / (sums.noise + sums.bias) ** 2
    known = np.isfinite(weight)
    total = np.sum(weight * np.abs(sums.exact), where=known)
    return float(np.sum(weight * sums.bias, where=known) / total) if total else 0.0


def _caveat(gain: float) -> str | None:
    if gain < _WIDE:
        return None
    return (
        f"the accumulator may lose so much on these inputs that a gain of {gain:.1%} would pass "
        "too: use inputs of mean zero or a shorter K, or compare with .emulated"
    )
