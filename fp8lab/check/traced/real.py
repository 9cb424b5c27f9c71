"""Judge the kernel's real result, once its logic is known to be right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...diff import Actual, Finding, Outcome, diff
from ...diff.places import locate
from ...reference.contract.expected import Expected
from ...reference.numerics.formats import Format
from ...trace.budgets import Budget, flattened, level_for
from ...trace.dither import Dither, Level
from ...trace.program import Program, Result, Run
from ...trace.running_sums import sampled_errors
from ...trace.sites import Harm, Roundings, relative_errors
from ...trace.switches import Switches
from .logic import Logic, paired, passes
from .sampling import Traced

# A kernel's roundings are a fault if they cost this many times the sampled budget of its format.
_AMPLIFIED = 4.0
_KERNEL_SAMPLES = 8


def with_harms(outcome: Outcome, harms: Sequence[Harm]) -> Outcome:
    """Findings at the lines that do the harm, in the place of those that only show its effects."""
    findings = []
    for harm in harms:
        result = outcome.tensors[harm.outputs[0]]
        where, place = locate(result.affected | result.ok, result.expected)
        params = {"file": harm.site.file, "line": harm.site.line, "format": harm.site.format}
        findings.append(Finding(harm.kind, harm.outputs, where, place, harm.text, params=params))
    return Outcome("fault", tuple(findings), outcome.tensors, ())


def judge_real(
    real: Mapping[str, Result],
    reference: Traced,
    logic: Logic,
    roundings: Roundings,
    precision: Format | None,
    where: str,
) -> tuple[Outcome, Mapping[str, Actual]]:
    """`where` says where the real run took place, in words."""
    level = level_for(roundings.formats, has_matmul=True, own=())
    budget = Budget(reference.plain.results, replace(level, casts=False))
    if roundings.harms:
        # Judged by what well-scaled casts would give. This allows for the output's own dtype, whose
        # range is not the kernel's choice.
        ideal = Budget(budget.results, budget.level)
        ideal.add(logic.kernel.run(switches=Switches(way="ideal")))
        actual, expected = paired(real, reference.described(ideal), stored=True)
        outcome = diff(actual, expected)
        if harms := [
            x for x in roundings.harms if any(not outcome.tensors[n].ok for n in x.outputs)
        ]:
            return with_harms(outcome, harms), actual
    if amplified := _amplified(real, reference, roundings):
        return amplified
    for budgets in _widening(budget, reference, logic, roundings):
        actual, expected = paired(real, budgets, stored=True)
        if passes(actual, expected):
            return _passed(diff(actual, expected), logic, roundings, precision), actual
    expected, notes = with_running_sums(expected, logic.kernel, logic.wide)
    if notes and passes(actual, expected):
        outcome = _passed(diff(actual, expected), logic, roundings, precision)
        return replace(outcome, notes=(*outcome.notes, *notes)), actual
    outcome = diff(actual, {name: x.changed(catalogue=None) for name, x in expected.items()})
    traced = paired(roundings.rounded.results, expected, stored=True)
    if passes(*traced):
        note = (
            f"this is wrong only {where}: with the same roundings, the traced run passes. Look for "
            "a race, memory that is read before it is written, or a fault of the compiler"
        )
        outcome = replace(outcome, notes=(note, *outcome.notes))
    return outcome, actual


def with_running_sums(
    expected: Mapping[str, Expected], kernel: Program, wide: Run
) -> tuple[dict[str, Expected], tuple[str, ...]]:
    """The budgets with the error of any sums that torch keeps in 16 bits for the kernel, and a note
    if there are such. `wide` is the kernel's run with no rounding."""
    widened = {
        name: x.changed(
            noise=np.hypot(x.noise, errors.noise), bias=x.bias + np.asarray(errors.bias)
        )
        for name, errors in sampled_errors(kernel, wide).items()
        if (x := expected.get(name)) and x.noise is not None and errors.noise is not None
    }
    note = (
        "on a CPU, torch's LayerNorm and Embedding sum their parameters' gradients in 16 bits, "
        f"which is allowed for in {', '.join(widened)}"
    )
    return {**expected, **widened}, (note,) * bool(widened)


def _widening(
    budget: Budget, reference: Traced, logic: Logic, roundings: Roundings
) -> Iterator[Mapping[str, Expected]]:
    """Budgets that cost more and more to make. The first serves nearly always."""
    yield reference.described(budget.add(roundings.rounded))
    rounded = flattened(roundings.rounded.results)
    for number in range(_KERNEL_SAMPLES):  # the real run's values may round the other way
        switches = Switches(way=Dither(Level(), number))
        budget.add(logic.kernel.run(switches=switches, dither=Dither(Level(), number)))
    yield {
        name: _allowing(x, rounded.get(name, x.exact))
        for name, x in reference.described(budget).items()
    }
    yield reference.sampled(None, roundings.formats)  # a library's kernel rounds inside itself


@np.errstate(all="ignore")
def _allowing(expected: Expected, values: np.ndarray) -> Expected:
    error = np.nan_to_num(np.abs(values - expected.exact), posinf=0)
    return expected.changed(bias=expected.bias + error)


def _passed(
    outcome: Outcome, logic: Logic, roundings: Roundings, precision: Format | None
) -> Outcome:
    """How much the check could have caught is a matter of the comparison with no rounding."""
    exact = diff(logic.actual, logic.expected)
    tensors = {
        name: replace(
            x,
            _sensitivity=exact.tensors[name]._sensitivity,
            zeros_pass=exact.tensors[name].zeros_pass,
        )
        for name, x in outcome.tensors.items()
    }
    narrower = [
        (format, site)
        for format in sorted(roundings.formats, key=lambda format: format.mantissa_bits)
        for site in roundings.sites
        if precision
        and site.format == format.name
        and format.mantissa_bits < precision.mantissa_bits
    ]
    for format, site in narrower[:1]:
        fix = f"precision={format.name!r}"
        text = f"the kernel rounds to {format.name} at {site}. If it is meant to: pass {fix}"
        params = {"precision": format.name, "file": site.file, "line": site.line}
        finding = Finding("precision", tuple(tensors), {}, "everywhere", text, None, params, fix)
        return Outcome("convention", (finding,), tensors, ())
    return replace(exact, tensors=tensors)


def _amplified(
    real: Mapping[str, Result], reference: Traced, roundings: Roundings
) -> tuple[Outcome, Mapping[str, Actual]] | None:
    """A rounding in the wrong place, such as of positions to bf16, costs far more than its format
    should. The reference's own roundings may do the same, and are then the kernel's excuse."""
    if not roundings.formats:
        return None
    exact, step = reference.plain.results, 2.0 ** -min(x.mantissa_bits for x in roundings.formats)
    errors, excused = (
        relative_errors(x, exact) for x in (roundings.rounded.results, reference.as_given)
    )
    large = {
        n: x for n, x in errors.items() if max(step, _AMPLIFIED * excused.get(n, 0)) < x < np.inf
    }
    if not large:
        return None
    sampled = reference.sampled(None, roundings.formats)
    usual = {
        name: float(
            np.linalg.norm(x.noise)
            / (np.linalg.norm(np.nan_to_num(x.exact, posinf=0, neginf=0)) or 1)
        )
        for name, x in sampled.items()
        if name in large and x.noise is not None
    }
    spoiled = tuple(name for name, x in usual.items() if large[name] > _AMPLIFIED * x)
    site = max(roundings.sites, key=lambda site: site.share.get(spoiled[0], 0)) if spoiled else None
    if site is None or site.share.get(spoiled[0], 0) <= _AMPLIFIED * usual[spoiled[0]]:
        return None
    text = (
        f"the rounding to {site.format} at {site} costs {spoiled[0]} "
        f"{site.share[spoiled[0]]:.2%}, where rounding all through the reference costs "
        f"{usual[spoiled[0]]:.2%}: keep that value in float32"
    )
    plain = {name: x.changed(catalogue=None) for name, x in sampled.items()}
    actual, expected = paired(real, plain, stored=True)
    if (outcome := diff(actual, expected)).tensors[spoiled[0]].ok:  # it is the output's own dtype
        return None
    return with_harms(outcome, [Harm(site, "amplified", spoiled, text)]), actual
