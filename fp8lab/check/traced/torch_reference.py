"""`compare_kernel` and `expect` for a reference that is written in torch."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ...diff import diff
from ...reference.contract.expected import Expected
from ...reference.cores.models import TensorCore
from ...reference.numerics.casts import round_to
from ...reference.numerics.formats import Format
from ...trace.budgets import Budget, flattened, is_power_of_two
from ...trace.causes import Causes
from ...trace.dither import Level
from ...trace.facts import Untraceable
from ...trace.program import Result, result_of
from ...trace.sites import relative_errors
from ..arrays import compare
from ..report import Report
from .calls import Kernel, Reference
from .logic import RUN_SECONDS, NotCompared, Truth, compare_logic, paired, passes
from .real import judge_real, with_running_sums
from .real_run import run_for_real
from .sampling import Traced


def expect(reference: Reference, precision: Format | None, core: TensorCore) -> dict[str, Expected]:
    try:
        traced = Traced(reference, core)
        found = traced.sampled(precision)
    except Untraceable as error:
        raise TypeError(f"ref must be torch code that can be traced, but it {error}") from error
    return {name: found[name] for name in traced.plain.results}


def compare_kernel(
    kernel: Kernel, precision: Format | None, logic: bool | None, core: TensorCore
) -> Report:
    reference = kernel.reference
    try:
        traced: Traced | Untraceable = Traced(reference, core)
    except Untraceable as error:
        traced = error
    with ExitStack() as simulating:
        parts, where = run_for_real(kernel, kernel.arguments, simulating, core)
        try:
            if isinstance(traced, Untraceable):
                raise traced
            return _judged(parts, traced, kernel, precision, logic, where)
        except Untraceable as error:
            return _as_arrays(parts, reference, f"the reference {error}", precision, logic)


def _judged(
    parts: Mapping[str, Any],
    traced: Traced,
    kernel: Kernel,
    precision: Format | None,
    logic: bool | None,
    where: str,
) -> Report:
    """`parts` are the kernel's real results, computed `where`."""
    wanted = kernel.reference.parts
    if (unknown := parts.keys() - wanted.keys()) or not parts:
        raise ValueError(
            f"impl must return one or more of {', '.join(map(repr, wanted))}, "
            f"got {', '.join(map(repr, sorted(unknown))) or 'none'}"
        )
    real = {
        name: _on_grid(result_of(x), traced.plain.results[name].format)
        for name, x in kernel.joined(parts).items()
    }
    try:
        if logic is False:
            raise NotCompared("logic=False was passed", _formats_in(kernel))
        return _seen_into(real, traced, kernel, precision, where, insist=bool(logic))
    except NotCompared as why:
        note = why.note(insisted=bool(logic))
        seen = why.formats | {x.format for x in real.values() if x.format}
    actual, expected = paired(real, traced.sampled(precision, seen), stored=True)
    notes: tuple[str, ...] = ()
    if kernel.reference.has_dout and not passes(actual, expected):
        with suppress(Untraceable):
            # The reference has just run many times, so the kernel may take as long as it does.
            wide = kernel.program.run(most_seconds=RUN_SECONDS + traced.plain.facts.seconds)
            expected, notes = with_running_sums(expected, kernel.program, wide)
    report = Report.of(diff(actual, expected), _left_out(real, traced), actual)
    return replace(report, notes=(*report.notes, note, *notes))


def _seen_into(
    real: Mapping[str, Result],
    traced: Traced,
    kernel: Kernel,
    precision: Format | None,
    where: str,
    insist: bool,
) -> Report:
    program, plain = traced.program, traced.plain
    budget = Budget(plain.results, Level())
    paired(real, budget.expected(), stored=True)  # this checks the shapes
    truth = Truth(
        budget.sample(program.run),
        traced.described,
        lambda change: flattened(program.run(change=change).results),
        plain,
    )
    logic = compare_logic(kernel.program, truth, insist)
    if not logic.same:
        causes = Causes(program, plain, Level(), kernel_reads=logic.wide.facts.read)
        return logic.failure(_left_out(real, traced), causes)
    try:
        roundings = logic.roundings(relative_errors(traced.as_given, plain.results), insist)
        outcome, actual = judge_real(real, traced, logic, roundings, precision, where)
    except Untraceable as error:
        raise NotCompared(f"the kernel {error}", logic.wide.facts.formats) from error
    notes = (logic.note, *_other_scales(real, traced), *outcome.notes)
    report = Report.of(outcome, _left_out(real, traced), actual)
    return replace(report, logic="same", roundings=roundings.sites, notes=notes)


def _on_grid(result: Result, wanted: Format | None) -> Result:
    """A kernel may hand over FP8 values in a wider dtype."""
    if not (result.format and wanted and wanted.bits <= 8 < result.format.bits):
        return result
    on_grid = np.array_equal(round_to(result.values, wanted), result.values, equal_nan=True)
    return replace(result, format=wanted) if on_grid else result


def _formats_in(kernel: Kernel) -> set[Format]:
    """Those that a kernel is seen to use, as far as it can be followed."""
    try:
        return kernel.program.run(watching=True, most_seconds=RUN_SECONDS).facts.formats
    except Untraceable as error:
        return error.formats


def _left_out(real: Mapping[str, Result], traced: Traced) -> list[str]:
    return [name for name in traced.plain.results if name not in real]


def _other_scales(real: Mapping[str, Result], traced: Traced) -> list[str]:
    return [
        f"{name} has powers of two as its descales, which are not all the reference's"
        for name, x in real.items()
        if x.descale is not None
        and (wanted := traced.as_given[name].descale) is not None
        and is_power_of_two(x.descale).all()
        and (x.descale != wanted).any()
    ]


def _as_arrays(
    parts: Mapping[str, Any],
    reference: Reference,
    why: str,
    precision: Format | None,
    logic: bool | None,
) -> Report:
    """The comparison of two results, for a reference that cannot be traced."""
    if logic:
        raise RuntimeError(f"logic=True cannot be met, as {why}")
    report = compare(parts, reference.parts, precision=precision)
    if all(isinstance(x, Expected) for x in reference.parts.values()):
        return report
    note = f"the results were compared as plain arrays, as {why}"
    return replace(report, notes=(*report.notes, note))
