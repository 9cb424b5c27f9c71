"""Compare a kernel with its reference while neither of them rounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...diff import Actual, Finding, diff
from ...diff.judge import Judge
from ...reference.contract import limits
from ...reference.contract.expected import Expected
from ...reference.contract.fault import Catalogue
from ...reference.numerics.arrays import Array
from ...reference.numerics.formats import Format
from ...trace import hidden
from ...trace.budgets import Budget, either_neighbour, flattened, is_power_of_two
from ...trace.facts import Untraceable
from ...trace.program import Program, Result, Run
from ...trace.sites import Roundings, measure
from ..report import Report

# With logic=None, the estimated seconds that one run may take, and all the runs for single sites.
RUN_SECONDS, SITE_SECONDS = 5.0, 3.0
# Sides that pass with a relative difference over this had an unusually wide limit.
_LOOSE = 1e-4
_NEEDS_ZEROS = (
    "the kernel reads or returns memory from torch.empty that it has not written. With zeros "
    "there, it matches the reference: use torch.zeros, or write every element"
)


class NotCompared(Exception):
    """The logic could not be compared. `formats` are those that the kernel was seen to use."""

    def __init__(self, why: str, formats: set[Format] | None = None) -> None:
        super().__init__(why)
        self.formats = formats or set()

    def note(self, insisted: bool) -> str:
        """For the report, unless the user has insisted on the comparison."""
        if insisted:
            raise RuntimeError(f"logic=True cannot be met, as {self}") from self
        return f"the logic was not compared with rounding switched off, as {self}"


@dataclass(frozen=True)
class Truth:
    """The reference's side. `budget` is that of float32, and `described` gives its `Expected`s.
    `moved` gives the values for changed inputs. `run` is None if it is no torch code."""

    budget: Budget
    described: Callable[[Budget], Mapping[str, Expected]]
    moved: Callable[[hidden.Change], Mapping[str, Array]]
    run: Run | None = None


@dataclass(frozen=True)
class Logic:
    """The two sides with no rounding. `wide` is the run of `kernel` that gave `actual`."""

    kernel: Program
    wide: Run
    actual: Mapping[str, Actual]
    expected: Mapping[str, Expected]
    same: bool
    needs_zeros: bool = False  # they would be the same if `torch.empty` gave zeros

    def failure(self, not_checked: Sequence[str], causes: Catalogue | None = None) -> Report:
        """The report on sides that are not the same."""
        causes = None if self.needs_zeros else causes
        outcome = diff(
            self.actual, {n: x.changed(catalogue=causes) for n, x in self.expected.items()}
        )
        if self.needs_zeros:
            first = outcome.findings[0]
            failing = tuple(name for name, x in outcome.tensors.items() if not x.ok)
            finding = Finding("unwritten", failing, first.where, first.place, _NEEDS_ZEROS)
            outcome = replace(outcome, findings=(finding,), notes=())
        report = Report.of(outcome, not_checked, self.actual)
        return replace(report, logic="different", notes=(*report.notes, self.note))

    @property
    @np.errstate(all="ignore")
    def note(self) -> str:
        if not self.same:
            return (
                "these are the results with all rounding switched off, so the difference is in the "
                "logic. If it is a deliberate approximation, pass logic=False"
            )
        errors = [
            np.linalg.norm(np.nan_to_num(self.actual[name].values - x.exact)[_judged(x)])
            / (np.linalg.norm(x.exact[_judged(x)]) or 1)
            for name, x in self.expected.items()
            if name in self.wide.results and self.wide.results[name].format
        ]
        within = f" to {max(errors):.0e} of its size" if any(errors) else ""
        if max(errors, default=0) > _LOOSE:
            within += (
                " (the limit is that wide here, as ties or ill-conditioning can make it, so a bug "
                "of that size may not show)"
            )
        return f"with all rounding switched off, the kernel equals the reference{within}"

    def roundings(self, excused: Mapping[str, float], insist: bool) -> Roundings:
        try:
            return measure(self.kernel, self.wide, excused, math.inf if insist else SITE_SECONDS)
        except Untraceable as error:
            raise NotCompared(f"the kernel {error}", self.wide.facts.formats) from error


def _judged(x: Expected) -> Array:
    return np.isfinite(x.exact) & (True if x.valid is None else x.valid)


def paired(
    results: Mapping[str, Result], expected: Mapping[str, Expected], stored: bool
) -> tuple[dict[str, Actual], dict[str, Expected]]:
    """The two arguments of `diff`. If the results are `stored` in their dtypes, that rounding is
    allowed for. Descales may be the powers of two next to the reference's."""
    actual, wanted = {}, {}
    values = flattened(results)
    for name, x in expected.items():
        if name not in values:
            continue
        if values[name].shape != x.shape:
            raise ValueError(f"impl's {name!r} must have shape {x.shape}, got {values[name].shape}")
        result = results.get(name)
        actual[name], wanted[name] = Actual(values[name]), x
        if result and stored:
            actual[name] = Actual(values[name], result.format, result.spread_descale)
        elif not result and is_power_of_two(values[name][_judged(x)]).all():
            wanted[name] = either_neighbour(x)
    return actual, wanted


def passes(actual: Mapping[str, Actual], expected: Mapping[str, Expected]) -> bool:
    return all(Judge(actual[name], x).ok for name, x in expected.items())


def compare_logic(kernel: Program, truth: Truth, insist: bool) -> Logic:
    """Raises `NotCompared` unless the sides are the same, or differ by more than any rounding."""
    # Where the reference is slow too, sampling a budget from it would take longer still.
    most_seconds = max(RUN_SECONDS, 3 * truth.run.facts.seconds if truth.run else 0)
    try:
        wide = kernel.run(watching=True, most_seconds=math.inf if insist else most_seconds)
        if wide.facts.outside and hidden.made_unseen(wide, kernel.run()):
            raise Untraceable(
                "computes where it cannot be seen into, as a CUDA extension or another thread does"
            )
        return _compared(kernel, wide, truth)
    except Untraceable as error:
        raise NotCompared(f"the kernel {error}", error.formats) from error


def _compared(kernel: Program, wide: Run, truth: Truth) -> Logic:
    def attempt(program: Program, run: Run) -> Logic:
        actual, expected = paired(run.results, truth.described(truth.budget), stored=False)
        return Logic(program, run, actual, expected, passes(actual, expected))

    if (logic := attempt(kernel, wide)).same:
        return logic
    if wide.facts.saturated:  # what that costs is judged with the other roundings
        unlimited = replace(kernel, saturates=False)
        if (other := attempt(unlimited, unlimited.run())).same:
            return other
    zeroed = replace(kernel, fill=0.0)
    if attempt(zeroed, zeroed.run()).same:
        return replace(logic, needs_zeros=True)
    formats, sides = wide.facts.formats, {"kernel": wide, "reference": truth.run}
    for side, run in sides.items():
        for what in run.facts.stuck if run else ():
            raise NotCompared(
                f"the {side} has rounding that cannot be switched off: {what}", formats
            )
    if why := hidden.rounded_beforehand(kernel, wide, truth.run):
        raise NotCompared(why, formats)
    # The kernel may lose more to float32 than the reference does.
    truth.budget.sample(kernel.run, around=wide)
    if (logic := attempt(kernel, wide)).same:
        return logic
    steps = [list(run.facts.steps) if run else [] for run in sides.values()]
    centres = flattened(wide.results), {name: x.exact for name, x in logic.expected.items()}
    wrong = _wrong(logic)
    # Integers always jump. They should agree unless the kernel has more steps than the reference.
    integers = [name for name in wrong if name in wide.results and not wide.results[name].format]
    if integers and len(steps[0]) <= len(steps[1]):
        return logic
    if hidden.all_jump(kernel, truth.moved, centres, wrong, bool(steps[1])):
        example = "".join(f", such as {what}" for what in [*steps[0], *steps[1]][:1])
        raise NotCompared(
            "the difference jumps when the inputs move a little, so it may come from rounding that "
            f"cannot be switched off{example}",
            formats,
        )
    return logic


@np.errstate(all="ignore")
def _wrong(logic: Logic) -> dict[str, Array]:
    """The elements over the limit, or in a tensor that fails without any, those over the noise."""
    found = {}
    for name, x in logic.expected.items():
        if not passes({name: logic.actual[name]}, {name: x}):
            excess = np.abs(logic.actual[name].values - x.exact) - x.bias
            noise = 0 if x.noise is None else x.noise
            over = _judged(x) & (excess > limits.ELEMENT_LIMIT * noise)
            found[name] = over if over.any() else _judged(x) & (excess > noise)
    return found
