"""Faults of the softcap and of ALiBi."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ....contract.fault import Fault
from ....numerics.arrays import Array
from ..exact import Strip, Unit
from ..problem import Key, Problem
from .rerun import as_subclass, fault

_LN2 = math.log(2)


def of_either_pass(problem: Problem) -> Iterator[Fault]:
    if problem.options.softcap:
        yield from _of_the_softcap(problem)
    if problem.slopes is not None:
        yield from _of_alibi(problem, problem.slopes)


def of_the_backward(problem: Problem) -> Iterator[Fault]:
    if problem.options.softcap:
        message = "dS lacks the softcap's derivative: multiply it by 1 - tanh(s / softcap) ** 2"
        yield fault(problem, "softcap", "derivative", message, as_subclass(_NoDerivative))


@dataclass(frozen=True)
class _NoDerivative(Unit):
    def strip(self, head: int, rows: slice, keys: slice) -> Strip:
        strip = super().strip(head, rows, keys)
        strip.ds_factor = strip.p
        return strip


def _of_the_softcap(problem: Problem) -> Iterator[Fault]:
    """Capping the scores before they are multiplied by a factor multiplies the cap by it."""

    def times(factor: float, unit: Unit, problem: Problem, key: Key) -> Unit:
        return replace(unit, options=unit.options._replace(softcap=factor * unit.options.softcap))

    ways = {
        "is not applied": 0.0,
        "comes before the softmax scale": abs(problem.options.softmax_scale),
        "is applied to scores that are already multiplied by log2(e)": _LN2,
    }
    for how, factor in ways.items():
        message = f"the softcap {how}: s = softcap * tanh(softmax_scale * q @ k / softcap)"
        yield fault(problem, "softcap", how, message, partial(times, factor))


def _of_alibi(problem: Problem, slopes: Array) -> Iterator[Fault]:
    """`slopes` are by sequence and head."""
    ways = {
        "ALiBi is not applied": 0 * slopes,
        "ALiBi's term is added, and not subtracted": -slopes,
        "ALiBi's term is multiplied by the softmax scale": slopes * problem.options.softmax_scale,
        "ALiBi's term meets base-2 scores without log2(e)": slopes * _LN2,
    }
    others = {
        "the first head's": slopes[:, :1],
        "that of its KV head's number": slopes[
            :, np.arange(slopes.shape[1]) // problem.shape.group
        ],
        "the first sequence's": slopes[:1],
    }
    ways |= {f"each head's slope is {whose}": x for whose, x in others.items()}
    for how, wrong in ways.items():
        if not np.all(wrong == slopes):
            message = f"{how}: subtract slope * distance from the scaled scores"
            changed = np.broadcast_to(wrong, slopes.shape)
            yield fault(problem, "alibi", how, message, slopes=changed)
