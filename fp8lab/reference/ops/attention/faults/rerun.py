"""Compute attention with something changed: an argument, or a step of each unit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ....contract.expected import Expected
from ....contract.fault import Fault, Places, Rerun, Sample
from ....numerics.arrays import Array
from ..exact import Strip, Unit, strips
from ..operands import Operand
from ..problem import FORWARD, SUMMED, Key, Problem, of_keys
from ..solve import solve
from .chain_rule import ChainRule

# It gives a changed unit: one with other operands, or of a subclass that replaces a step.
Edit = Callable[[Unit, Problem, Key], Unit]


@dataclass(frozen=True)
class _Edited(Problem):
    edit: Edit = lambda unit, problem, key: unit

    def unit(self, key: Key, offloaded: bool = False) -> Unit:
        return self.edit(super().unit(key, offloaded), self, key)


@dataclass(frozen=True)
class Changed(Rerun):
    """`base` after `Problem.changed(**changes)`. It computes `only` those results, if given.

    `added_noise` is that of a forward pass whose results are taken as given. `chain` is that of a
    misread bias or sinks, and applies if the kernel's `actual` results have their gradient.
    """

    base: Problem
    changes: Mapping[str, Any]
    only: tuple[str, ...] | None = None
    added_noise: Mapping[str, Any] = field(default_factory=dict)
    chain: ChainRule | None = None
    actual: Mapping[str, Array] = field(default_factory=dict)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.only or self.base.results

    def preview(self, sample: Sample) -> Array | None:
        if sample.name in SUMMED:
            return None
        base = self.base.forward_alone if sample.name in FORWARD else self.base
        return sampled_values(base.changed(**self.changes), sample)

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        problem, keys = self.base.changed(**self.changes), None
        chain = self.chain if self.chain and self.chain.name in self.actual else None
        # Through the chain rule, any unit may add to a slice.
        if places is not None and not (chain and any(name == chain.name for name, _ in places)):
            wanted = [(name, place) for name, place in places if name in self.names]
            keys = sorted({key for where in wanted for key in problem.units_in(*where)})
            if all(name in FORWARD for name, _ in wanted):
                problem = problem.forward_alone
        results = {name: x for name, x in solve(problem, keys).items() if name in self.names}
        for name in results.keys() & self.added_noise.keys():
            noise = np.asarray(results[name].noise)
            results[name].noise = np.hypot(noise, self.added_noise[name])
        if chain and chain.name in results:
            results[chain.name] = chain.nearest(results[chain.name], self.actual[chain.name])
        return results


def fault(
    problem: Problem,
    kind: str,
    variety: str,
    message: str,
    edit: Edit | None = None,
    *,
    only: tuple[str, ...] | None = None,
    tiles: tuple[int, ...] = (),
    chain: ChainRule | None = None,
    **changes: Any,
) -> Fault:
    """`problem` with `changes` to its fields, and an `edit` of each unit. `variety` tells this
    fault from others of its kind, and `tiles` are the tile sizes that have its effect."""
    if edit:
        changes |= {"subclass": _Edited, "edit": edit}
    params = {"variety": variety, "tiles": tiles} if tiles else {"variety": variety}
    return Fault(kind, message, Changed(problem, changes, only, chain=chain), params, outputs=only)


def as_subclass(subclass: type[Unit], **fields: Any) -> Edit:
    """The edit that makes each unit one of a subclass, which has these further fields."""
    return lambda unit, problem, key: subclass(**vars(unit), **fields)


def with_keys(unit: Unit, values: Callable[[str, Array], Array]) -> Unit:
    """`values(use, old)` gives each of K's and V's operands anew. The masks stay as they are."""
    made = {
        use: Operand.of(values(use, x.values)) for use, x in unit.operands.items() if of_keys(use)
    }
    terms: dict[str, Any] = {}
    added = len(made["k"].values) - unit.sizes[2]
    for name, fill in (("mask", True), ("bias", 0)):  # they let any further keys through
        if (x := getattr(unit, name)) is not None and x.shape[2] > 1 and added > 0:
            terms[name] = np.pad(x, ((0, 0), (0, 0), (0, added)), constant_values=fill)
    return replace(unit, operands={**unit.operands, **made}, **terms)


def strip_at(problem: Problem, sample: Sample) -> Strip | None:
    """The sample's queries against all the keys that they see, or None if they see none."""
    key, head = problem.locate(sample.name, sample.place)
    unit = problem.unit(key)
    live = unit.live_rows
    rows = slice(max(sample.rows.start, live.start), min(sample.rows.stop, live.stop))
    if rows.start >= rows.stop:
        return None
    if sample.name in FORWARD:
        unit = replace(unit, results=FORWARD)
    return unit.strip(head, rows, unit.keys_of(rows))


def sampled_values(problem: Problem, sample: Sample) -> Array:
    """The sampled elements of one result, with no budget."""
    if sample.name in ("dk", "dv"):
        return _sampled_keys(problem, sample)[:, sample.columns]
    strip, options = strip_at(problem, sample), problem.options
    if strip and strip.rows == sample.rows:
        values = strip.results[sample.name]
    else:
        key, head = problem.locate(sample.name, sample.place)
        whole = problem.unit(key).before_strips()[sample.name][:, head]
        if strip:
            whole[strip.rows] = strip.results[sample.name]
        values = whole[sample.rows]
    if sample.name == "lse":
        return np.where(values == -np.inf, options.empty_lse, values * options.lse_unit)
    return values[:, sample.columns]


def _sampled_keys(problem: Problem, sample: Sample) -> Array:
    """The sample's rows of dk or dv, which sum over all queries."""
    unit = problem.unit(problem.locate(sample.name, sample.place)[0])
    totals, live = unit.zeros(), unit.live_rows
    keys = slice(sample.rows.start, min(sample.rows.stop, unit.loop_ends[1]))
    if not unit.given or unit.consistent_delta:  # a row's LSE or delta takes all of its keys
        parts = list(strips(unit, problem.recipe))
    elif keys.start < keys.stop and live.start < live.stop:
        parts = [unit.strip(head, live, keys) for head in range(unit.sizes[1])]
    else:
        parts = []
    for strip in parts:
        strip.add(totals, {sample.name: strip.results[sample.name]})
    return totals[sample.name][sample.rows, 0]
