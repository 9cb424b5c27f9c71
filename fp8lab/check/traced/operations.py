"""`compare_kernel` for an `Operation` and torch tensors: its budget, and then the logic."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...diff.findings import PATTERN_KINDS
from ...reference.contract import limits
from ...reference.contract.expected import Expected
from ...reference.contract.rounded import budget as budget_of
from ...reference.cores.models import TensorCore
from ...reference.numerics.arrays import Array
from ...reference.numerics.formats import FP64
from ...trace.budgets import Budget
from ...trace.dither import Level
from ...trace.hidden import Change
from ...trace.program import Program, Result
from ..arrays import compare
from ..naming import named, named_like
from ..report import Report
from .arguments import Arguments
from .logic import NotCompared, Truth, compare_logic
from .real import with_harms
from .real_run import run_for_real

# An operation's budget needs nothing from the traced run, so one that is sure to be too slow is not
# even started.
_MOST_ELEMENTS = 1 << 20

Call = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_SUMS = 8  # times the error of a few float32 steps, which makes it about that of 18 bits


def compare_kernel(
    expected: Any,
    run_ref: Callable[..., Any],
    recast: bool,
    run_impl: Callable[..., Any],
    arguments: Arguments,
    logic: bool | None,
    core: TensorCore,
) -> Report:
    """`expected` is the operation's result. The two functions take inputs, options and `dout`.
    `recast` says that `expected` has casts of the inputs in it, which `run_ref` leaves out."""
    wanted = named(expected, None, "ref's result")

    def reference(given: Mapping[str, Any]) -> Mapping[str, Any]:
        return named(run_ref(*arguments.split(given)), None, "ref's result")

    def kernel(given: Mapping[str, Any]) -> Mapping[str, Any]:
        return named_like(run_impl(*arguments.split(given)), wanted, "actual")

    with ExitStack() as simulating:
        report = compare(run_for_real(kernel, arguments, simulating, core)[0], wanted)
        if logic is False or (_is_explained(report) and not logic):
            return report
        if recast:
            wanted = _but_for_casts(wanted, reference(arguments.kept))
        return _with_logic(report, wanted, reference, kernel, arguments, insist=bool(logic))


@np.errstate(all="ignore")
def _but_for_casts(cast: Mapping[str, Any], uncast: Mapping[str, Any]) -> dict[str, Expected]:
    """The `uncast` outputs, but for any whose meaning the recipe changes."""
    found = {}
    for name, x in cast.items():
        other = uncast.get(name)
        if isinstance(x, Expected) and isinstance(other, Expected) and x.shape == other.shape:
            moved, size = (
                np.linalg.norm(np.nan_to_num(y, posinf=0, neginf=0))
                for y in (x.exact - other.exact, x.exact)
            )
            if moved <= limits.LIKE_ROUNDING * size:
                found[name] = x.changed(exact=other.exact)
    return found


def _with_logic(
    report: Report,
    expected: Mapping[str, Any],
    reference: Call,
    kernel: Call,
    arguments: Arguments,
    insist: bool,
) -> Report:
    """`report` is that of the real run against the operation's budget. It stands unless the logic
    differs, or unless it fails and a harmful rounding shows why."""
    # Outputs that are stored in FP8 come in too many forms. The operation's budget covers them.
    wanted = {
        name: x
        for name, x in expected.items()
        if name in report.tensors and isinstance(x, Expected) and not x.storage
    }

    def call(given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {name: x for name, x in kernel(given).items() if name in wanted}

    def moved(change: Change) -> Mapping[str, Array]:
        given = {
            name: change(name, x.detach().float()) if _is_float(x) else x
            for name, x in arguments.kept.items()
        }
        return {name: x.exact for name, x in reference(given).items()}

    def described(budget: Budget) -> dict[str, Expected]:
        return {
            name: wanted[name].with_values(
                x.exact, noise=_with_row_noise(x), bias=x.bias, valid=_defined(wanted[name])
            )
            for name, x in budget.expected().items()
        }

    movable = {name for name, x in arguments.kept.items() if _is_float(x)}
    program = Program(call, arguments.kept, arguments.seeds, movable=movable)
    budget = Budget({name: Result(x.exact, FP64) for name, x in wanted.items()}, Level())
    try:
        if not wanted:
            raise NotCompared("all the outputs are quantized")
        if not insist and sum(x.exact.size for x in wanted.values()) > _MOST_ELEMENTS:
            raise NotCompared(
                "the outputs are large (use smaller inputs, or insist with logic=True)"
            )
        logic = compare_logic(program, Truth(budget, described, moved), insist)
        if not logic.same:
            return _more_telling(report, logic.failure(report.not_checked))
        note = logic.note
        if left_out := [name for name in report.tensors if name not in wanted]:
            note += f", in {', '.join(wanted)}; that run cannot judge {', '.join(left_out)}"
        if report.ok and not insist:  # the operation's budget has covered the roundings
            return replace(report, logic="same", notes=(*report.notes, note))
        roundings = logic.roundings({}, insist)
    except NotCompared as why:
        return replace(report, notes=(*report.notes, why.note(insist)))
    if roundings.harms and report.verdict == "fault":
        report = replace(report, findings=with_harms(report, roundings.harms).findings)
    return replace(report, logic="same", roundings=roundings.sites, notes=(*report.notes, note))


def _is_explained(report: Report) -> bool:
    return bool(report.findings) and all(x.kind != "unexplained" for x in report.findings)


def _more_telling(real: Report, without_rounding: Report) -> Report:
    """The second has the exact place, but only the first names the operation's own faults, or
    traces an error to a part of the inputs, such as a page."""
    named = any(x.kind not in PATTERN_KINDS and x.fix is None for x in real.findings)
    if not named and (
        _is_explained(without_rounding) or not any(x.breakdown for x in real.tensors.values())
    ):
        return without_rounding
    note = "it differs with all rounding switched off too, so the difference is in the logic"
    hints = {x.expected.hint for x in real.tensors.values()}  # these suggest other roundings
    return replace(
        real, logic="different", notes=(*(x for x in real.notes if x not in hints), note)
    )


def _defined(x: Expected) -> Array | None:
    """The valid elements, less those for which any finite value is right."""
    if x.bias is None or x.bias.max(initial=0) < limits.ANY_FINITE_VALUE:
        return x.valid
    return (x.bias < limits.ANY_FINITE_VALUE) & (True if x.valid is None else x.valid)


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.itemsize > 1


def _with_row_noise(x: Expected) -> Array:
    """An operation cannot be sampled, so this stands in for the float32 error of its sums. A row
    whose terms cancel errs as much as the others do."""
    assert x.noise is not None
    noise = _SUMS * budget_of(x.exact, ())[0]
    return np.hypot(x.noise, np.maximum(noise, np.median(noise) if noise.size else 0))
