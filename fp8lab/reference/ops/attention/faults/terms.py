"""Faults in how a kernel reads `mask`, `bias` and `sinks`, and in the gradients of the last two."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product
from typing import Any

import numpy as np

from ....contract.expected import Expected
from ....contract.fault import Fault, Sample
from ....numerics.arrays import Array
from ....numerics.formats import FP32
from ..exact import Strip, Unit, through_cap
from ..problem import SUMMED, Key, Problem
from .chain_rule import ChainRule
from .rerun import Edit, as_subclass, fault

_LN2 = math.log(2)
_MOST_SPLITS = 256


@dataclass(frozen=True)
class _OtherResults(Unit):
    """`changed(strip)` gives the results that take the place of a strip's own."""

    changed: Callable[[Strip], dict[str, Array]]

    def strip(self, head: int, rows: slice, keys: slice) -> Strip:
        strip = super().strip(head, rows, keys)
        strip.results = strip.results | self.changed(strip)
        return strip


@dataclass(frozen=True)
class _OtherStrips(Unit):
    kind: type[Strip]

    def strip(self, head: int, rows: slice, keys: slice) -> Strip:
        return self.kind(self, head, rows, keys)


class _CappedBias(Strip):
    def logits(self, dots: Array) -> tuple[Array, Array | None]:
        assert self.bias is not None
        without = copy(self)
        without.bias = None
        return Strip.logits(without, dots + self.bias / self.unit.options.softmax_scale)


class _SinkNotShifted(Strip):
    def sink_term(self, top: Array) -> Array:
        return super().sink_term(np.zeros_like(top))


class _AddedMask(Strip):
    def __init__(self, unit: Unit, head: int, rows: slice, keys: slice) -> None:
        self._added = np.asarray(unit.mask)
        super().__init__(replace(unit, mask=None), head, rows, keys)

    def logits(self, dots: Array) -> tuple[Array, Array | None]:
        s, tanh = super().logits(dots)
        return s + self.part(self._added), tanh


@dataclass(frozen=True)
class _FilledRows(Unit):
    """A row that sees no key gets `value(v)`."""

    value: Callable[[Array], Array | float]

    def before_strips(self) -> dict[str, Array]:
        results, v = super().before_strips(), self.operands["v_for_out"].values
        if len(v):
            results["out"][results["lse"][..., 0] == -np.inf] = self.value(v)
        return results

    def strip(self, head: int, rows: slice, keys: slice) -> Strip:
        strip = super().strip(head, rows, keys)
        filled = np.where(strip.empty, self.value(self.operands["v_for_out"].values), strip.out)
        strip.results = strip.results | {"out": filled}
        return strip


def of_either_pass(problem: Problem) -> Iterator[Fault]:
    if problem.mask is not None:
        yield from _of_the_mask(problem)
    if problem.bias is not None:
        yield from _of_the_bias(problem)


def _of_the_mask(problem: Problem) -> Iterator[Fault]:
    yield fault(problem, "mask", "ignored", "the mask is not applied: apply it", mask=None)
    message = "the mask is inverted: True marks the keys that a query sees"
    yield fault(problem, "mask", "inverted", message, _through("mask", np.logical_not))
    message = "the mask is added to the scores as 0 and 1: set a score to -inf where it is False"
    yield fault(problem, "mask", "added", message, as_subclass(_OtherStrips, kind=_AddedMask))
    yield from _misplaced(problem, "mask")


def _of_the_bias(problem: Problem) -> Iterator[Fault]:
    def capped(unit: Unit, problem: Problem, key: Key) -> Unit:
        finite = np.maximum(np.asarray(unit.bias), -FP32.max)  # even -inf then hides nothing
        return _OtherStrips(**vars(replace(unit, bias=finite)), kind=_CappedBias)

    message = "the bias is not added to the scores: add it"
    edit = _through("bias", np.zeros_like)
    yield fault(problem, "bias", "ignored", message, edit, chain=ChainRule("dbias", 0))
    yield from _scaled(problem, "bias")
    if problem.options.softcap and problem.options.softmax_scale:
        message = "the bias is added before the softcap: add it to the capped scores"
        yield fault(problem, "bias", "capped", message, capped)
    yield from _misplaced(problem, "bias")


def of_the_sinks(
    problem: Problem, sample: Sample | None, right: Mapping[str, Expected]
) -> Iterator[Fault]:
    """Those of the forward pass, as a backward takes the sinks from the LSE."""
    sinks, cap, group = problem.sinks, problem.options.softcap, problem.shape.group
    if sinks is None:
        return

    def other(variety: str, message: str, values: Array, **chain: Any) -> Fault:
        rule = ChainRule("dsinks", **chain)
        return fault(problem, "sinks", variety, message, sinks=values, chain=rule)

    message = "the sinks are ignored: add exp(sink - maximum) to the softmax's denominator"
    yield other("ignored", message, np.full_like(sinks, -np.inf))
    yield from _scaled(problem, "sinks")
    if cap:
        message = "the sinks go through the softcap: leave them as they are"
        tanh = np.tanh(sinks / cap)
        yield other("capped", message, cap * tanh, factor=1 - tanh**2)
    for variety, message, head_of in _other_heads("sink", len(sinks), group):
        moved = partial(np.take, indices=head_of(np.arange(len(sinks))))
        yield other(variety, message, moved(sinks), moved=moved)
    message = "exp(sink) joins the denominator as it is: subtract the running maximum first"
    late = problem.options._replace(lse_includes_sinks=False)
    edit = as_subclass(_OtherStrips, kind=_SinkNotShifted)
    yield fault(problem, "sinks", "unshifted", message, edit, only=("out",), options=late)
    if sample and (counts := _fitted_counts(problem, sinks, sample, right)).max() > 1:

        def counted(unit: Unit, problem: Problem, key: Key) -> Unit:
            return replace(unit, sinks=unit.sinks + np.log(counts[key[0]]))

        most = int(counts.max())
        message = (
            f"each sink is counted {'' if counts.min() == most else 'up to '}{most} times, as if "
            "once for each split or tile of keys: add it to the denominator just once"
        )
        yield fault(problem, "sinks", "repeated", message, counted)


def _fitted_counts(
    problem: Problem, sinks: Array, sample: Sample, right: Mapping[str, Expected]
) -> Array:
    """For each sequence, how often the kernel's denominator seems to hold the sink.

    With n in place of 1, the denominator grows by the factor `1 + (n - 1) * P of the sink`.
    """
    options, counts = problem.options, np.ones(problem.shape.sequences)
    name = "lse" if "lse" in sample.actual and options.lse_includes_sinks else "out"
    if name not in sample.actual:
        return counts
    views = [problem.view(name, x) for x in (sample.actual[name], right[name].exact)]
    lse = problem.view("lse", right["lse"].exact) / options.lse_unit
    if not options.lse_includes_sinks:
        lse = np.logaddexp(lse, sinks[:, None])
    p_sink = np.exp(np.minimum(sinks[:, None] - lse, 0))
    for sequence in range(len(counts)):
        rows = problem.index("out", (sequence, 0))[:2]
        actual, exact = (x[rows].astype(np.float64) for x in views)
        if name == "lse":
            effect, seen = p_sink[rows], np.expm1((actual - exact) / options.lse_unit)
        else:
            effect, seen = p_sink[rows] * actual, exact - actual
        known = np.isfinite(effect * seen)
        effect, seen = effect[known], seen[known]
        counts[sequence] += np.rint(effect @ seen / (effect @ effect or 1))
    return np.clip(counts, 1, _MOST_SPLITS)


def of_empty_rows(problem: Problem) -> Iterator[Fault]:
    """What kernels make of a row in which `mask` or `bias` hides every key."""
    if problem.mask is None and problem.bias is None:
        return

    ways: dict[str, Callable[[Array], Array | float]] = {
        "NaN": lambda v: np.nan,
        "the mean of V": lambda v: v.mean(0),
    }
    for what, value in ways.items():
        message = f"a row whose keys are all masked gives {what}: give it zeros"
        edit = as_subclass(_FilledRows, value=value)
        yield fault(problem, "mask", f"empty rows: {what}", message, edit, only=("out",))


def of_their_gradients(problem: Problem) -> Iterator[Fault]:
    def capped(strip: Strip) -> dict[str, Array]:
        terms = through_cap(strip.p, strip.tanh) * strip.dp_minus_delta
        return {"dbias": strip.summed_like_bias(terms)}

    def only_from(name: str, at: Mapping[str, int], unit: Unit, problem: Problem, key: Key) -> Unit:
        def changed(strip: Strip) -> dict[str, Array]:
            own = {"sequence": key[0], "head": key[1] * problem.shape.group + strip.head}
            return {name: strip.results[name] * (at.items() <= own.items())}

        return _OtherResults(**vars(unit), changed=changed)

    if problem.bias is not None and problem.options.softcap:
        message = "dbias is multiplied by the softcap's derivative: it is P * (dP - delta)"
        edit = as_subclass(_OtherResults, changed=capped)
        yield fault(problem, "bias", "capped gradient", message, edit, only=("dbias",))
    counts = {"sequence": problem.shape.sequences, "head": problem.shape.heads}
    for name in (name for name in SUMMED if name in problem.results):
        sizes = problem.view(name, getattr(problem, name[1:])).shape[::2]
        summed = [axis for axis, size in zip(counts, sizes, strict=True) if size < counts[axis]]
        choices = [*combinations(summed, 1), *combinations(summed, 2)]
        for axes, which in product(choices, ("last", "first")):
            what = f"{which} {' and '.join(axes)}"
            message = f"{name} holds only the part of the {what}: sum over all of them"
            at = {axis: counts[axis] - 1 if which == "last" else 0 for axis in axes}
            yield fault(
                problem, name[1:], what, message, partial(only_from, name, at), only=(name,)
            )


def _through(name: str, change: Callable[[Array], Any]) -> Edit:
    """The edit that changes a unit's mask, bias or sinks."""
    return lambda unit, problem, key: replace(unit, **{name: change(getattr(unit, name))})


def _scaled(problem: Problem, name: str) -> Iterator[Fault]:
    def times(factor: float, x: Array) -> Array:
        return np.where(x == -np.inf, x, x * np.float64(factor))

    scale, subject = problem.options.softmax_scale, "each sink" if name == "sinks" else "the bias"
    for variety, factor, what in (
        ("scaled", scale, "is multiplied by the softmax scale: scale only the dot products"),
        ("base 2", _LN2, "goes into exp2 as it is: multiply it by log2(e), as the scores are"),
        ("base e", 1 / _LN2, "is multiplied by log2(e) once too often: leave that factor out"),
        ("doubled", 2, "is twice its value: add it once"),
        ("negated", -1, "has the wrong sign: negate it"),
    ):
        edit, chain = _through(name, partial(times, factor)), ChainRule(f"d{name}", factor)
        yield fault(problem, name, variety, f"{subject} {what}", edit, chain=chain)


def _misplaced(problem: Problem, name: str) -> Iterator[Fault]:
    """The mask or the bias is read at the wrong place."""
    whole = problem.view("dbias", getattr(problem, name))
    (batch, queries, heads, keys), shape = whole.shape, problem.shape

    def read(
        sequence: int | None,
        head_of: Callable[[Array], Array],
        unit: Unit,
        problem: Problem,
        key: Key,
    ) -> Unit:
        rows, _, columns = getattr(unit, name).shape
        own = np.arange(heads)[problem.index("q", key)[2] if heads > 1 else slice(None)]
        part = whole[min(key[0], batch - 1) if sequence is None else sequence]
        return replace(unit, **{name: part[:rows, head_of(own), :columns]})

    def misread(variety: str, message: str, edit: Edit, moved: Callable[[Array], Array]) -> Fault:
        chain = ChainRule("dbias", moved=moved) if name == "bias" else None
        return fault(problem, name, variety, message, edit, chain=chain)

    if problem.all_lengths(0) == problem.all_lengths(1) and (name == "mask" or queries == keys):
        message = f"the {name} is transposed: its last two axes are (query, key)"
        edit = _through(name, np.transpose)
        yield misread("transposed", message, edit, lambda x: np.atleast_2d(x).swapaxes(-1, -2))
    if batch > 1:
        message = f"every sequence reads the {name} of the first: add the batch's stride"
        edit = partial(read, 0, np.asarray)
        yield misread("first sequence's", message, edit, lambda x: x[[0] * batch])
    for variety, message, head_of in _other_heads(name, heads, shape.group):
        moved = partial(np.take, indices=head_of(np.arange(heads)), axis=-3)
        yield misread(variety, message, partial(read, None, head_of), moved)


def _other_heads(
    noun: str, heads: int, group: int
) -> Iterator[tuple[str, str, Callable[[Array], Array]]]:
    """Each variety with its message, and the head that is read in place of a query head."""
    if heads > 1:
        message = f"every head reads the {noun} of head 0: add the head's stride"
        yield "first head's", message, np.zeros_like
    if heads > group > 1:
        message = f"the {noun} is indexed by the KV head: index it by the query head"
        yield "KV head's", message, lambda head: head // group
        message = f"the {noun} is indexed by the head's place in its group: add the group's offset"
        yield "within the group", message, lambda head: head % group
