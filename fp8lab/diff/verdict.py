"""Judge all of a kernel's tensors, and reach one verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..reference.expected import Expected
from .causes import Cause, causes
from .conventions import convention
from .gains import gain_text
from .judge import Judge
from .outcome import Actual, Finding, Outcome, TensorResult
from .places import locate
from .score import ELEMENT_LIMIT

_KIND_ORDER = ("nonfinite", "unwritten", "gain", "unexplained")
_SAME_GAIN = 0.005
_NEAR = 0.5


def diff(actual: Mapping[str, Actual], expected: Mapping[str, Expected]) -> Outcome:
    judges = {name: Judge(actual[name], expected[name]) for name in expected}
    found = {name: list(causes(judge)) for name, judge in judges.items()}
    tensors = {name: _result(name, judge, found[name]) for name, judge in judges.items()}

    if all(result.ok for result in tensors.values()):
        telling = [name for name, judge in judges.items() if _holds_values(judge)]
        if telling and all(tensors[name].zeros_pass for name in telling):
            advice = (
                "all zeros would pass too, so this run shows nothing: use inputs whose results "
                "stand out from their noise, such as Gaussian ones, or a smaller tolerance"
            )
            return Outcome("inconclusive", (), tensors, (advice,))
        caveats = (getattr(tensor, "caveat", None) for tensor in expected.values())
        return Outcome("noise", (), tensors, tuple(dict.fromkeys(filter(None, caveats))))

    failed = [result for result in tensors.values() if not result.ok]
    worst = max(failed, key=lambda result: result.worst)
    variant = convention(judges, worst)
    if variant:
        where, place = locate(worst.failing, worst.expected)
        names = tuple(result.name for result in failed)
        finding = Finding(variant.kind, names, where, place, variant.message)
        return Outcome("convention", (finding,), tensors, ())

    findings = _merged(
        [
            Finding(
                cause.kind, (name,), *locate(cause.mask, expected[name]), cause.text, cause.factor
            )
            for name in judges
            for cause in found[name]
        ]
    )
    unexplained = [name for f in findings if f.kind == "unexplained" for name in f.tensors]
    near = [expected[name].hint for name in unexplained if _is_near(tensors[name])]
    hints = dict.fromkeys(filter(None, near))
    return Outcome("fault", findings, tensors, tuple(hints))


def _holds_values(judge: Judge) -> bool:
    """False if the right answer is all zeros."""
    return bool(np.any(judge.expected.exact, where=judge.finite))


def _result(name: str, judge: Judge, found: Sequence[Cause]) -> TensorResult:
    error = np.zeros(judge.actual.shape, np.float32)
    with np.errstate(over="ignore"):
        for piece, score in judge.scored:
            judge.mark(error, piece, score.error)
    error[judge.nonfinite] = np.inf
    failing = np.zeros(error.shape, bool)
    for cause in found:
        failing |= cause.mask
    worst_index = None
    if error.size:
        among = np.where(failing, error, -1) if found else error
        worst_index = tuple(map(int, np.unravel_index(among.argmax(), error.shape)))
    noisy = judge.expected.noise is not None
    return TensorResult(
        name,
        ok=judge.ok,
        unit="noise" if noisy else "allowance",
        limit=ELEMENT_LIMIT if noisy else 1.0,
        zeros_pass=judge.ok and _holds_values(judge) and judge.zeros_pass(),
        actual=judge.actual,
        expected=judge.expected,
        error=error,
        failing=failing,
        worst_index=worst_index,
    )


def _is_near(result: TensorResult) -> bool:
    """Whether a tensor fails widely, by errors of a size that another rounding could give."""
    exact = result.expected.exact[result.failing]
    errors = result.actual[result.failing] - exact
    with np.errstate(all="ignore"):
        return exact.size > 1 and bool(np.linalg.norm(errors) < _NEAR * np.linalg.norm(exact))


def _merged(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """One finding for tensors that have the same thing wrong in the same place."""
    merged: list[Finding] = []
    for new in sorted(findings, key=lambda finding: _KIND_ORDER.index(finding.kind)):
        twin = next((i for i, old in enumerate(merged) if _alike(old, new)), None)
        if twin is None:
            merged.append(new)
            continue
        old = merged[twin]
        where = {
            axis: sorted({*old.where.get(axis, ()), *new.where.get(axis, ())})
            for axis in {**old.where, **new.where}
        }
        merged[twin] = replace(old, tensors=old.tensors + new.tensors, where=where)
        if old.factor is not None and new.factor is not None:
            factor = old.factor + (new.factor - old.factor) / (len(old.tensors) + 1)
            merged[twin] = replace(merged[twin], factor=factor)
    alone = all(finding.kind == "gain" for finding in merged)
    return tuple(
        f if f.factor is None else replace(f, cause=gain_text(f.factor, alone)) for f in merged
    )


def _alike(a: Finding, b: Finding) -> bool:
    if (a.kind, a.place) != (b.kind, b.place) or b.tensors[0] in a.tensors:
        return False
    if a.factor is not None and b.factor is not None:
        return abs(a.factor - b.factor) <= _SAME_GAIN * abs(a.factor)
    return a.cause == b.cause
