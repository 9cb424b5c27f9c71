"""Judge all of a kernel's tensors, and reach one verdict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..reference.contract.expected import Expected
from ..reference.numerics.arrays import Array
from ..reference.numerics.working import each
from .causes import causes, marked, nonfinite
from .clues import sample_of
from .conventions import convention
from .culprits import Culprit, culprit, lead_on_nan
from .families import Family, families_of
from .findings import findings_of
from .judge import Judge, Shared
from .outcome import Actual, Finding, Outcome, TensorResult
from .patterns import Cause, overflow
from .places import locate
from .score import ELEMENT_LIMIT

_NEAR = 0.5


def diff(actual: Mapping[str, Actual], expected: Mapping[str, Expected]) -> Outcome:
    shared: dict[object, Shared] = defaultdict(Shared)
    parts = [(actual[name], x, shared[x.suspects or name]) for name, x in expected.items()]
    size = sum(x.exact.size for x in expected.values())
    judges = dict(zip(expected, each(lambda part: Judge(*part), parts, size), strict=True))
    outcome = _outcome(judges, expected)
    coverage = dict.fromkeys(filter(None, (x.coverage for x in expected.values())))
    return replace(outcome, notes=(*coverage, *outcome.notes))


def _outcome(judges: Mapping[str, Judge], expected: Mapping[str, Expected]) -> Outcome:
    if all(judge.ok for judge in judges.values()):
        return _passed(judges)

    wrong = {name: marked(j, j.failing) | j.nonfinite for name, j in judges.items() if not j.ok}
    families = list(families_of(judges))
    lead = families[0].labels[families[0].sample.clue.name] if families else next(iter(wrong))
    if expected[lead].variants:
        sample = families[0].sample if families else sample_of(judges, lead)
        if variant := convention(judges, judges[lead], sample):
            place = locate(wrong[lead], expected[lead])
            finding = Finding(variant.kind, tuple(wrong), *place, variant.message)
            return Outcome("convention", (finding,), _results(judges, wrong), ())
    return _diagnosed(judges, expected, wrong, families)


def _diagnosed(
    judges: Mapping[str, Judge],
    expected: Mapping[str, Expected],
    wrong: dict[str, Array],
    families: Sequence[Family],
) -> Outcome:
    """A named mistake comes first. What it leaves goes to the causes of single tensors."""
    effects = [family.labels[name] for family in families for name in family.effects]
    named: list[Finding] = []
    left: dict[str, list[Cause]] = {}
    notes: list[str | None] = []
    legitimate = True
    for family in families:
        found = culprit(family)
        if found and not found.beats_gain() and (plain := _only_gains(family)):
            left |= plain
            notes.append(f"this fits as well: {found.fault.kind}: {found.fault.message}")
        elif found:
            named.append(_finding(found, family.labels, wrong, expected))
            legitimate &= found.fault.legitimate
            for name, mask in found.explained.items():
                judge = family.judges[name]
                rest = [overflow(judge) or nonfinite(judge, mask)] if mask.any() else []
                left[family.labels[name]] = rest
        notes += [lead_on_nan(family), family.blame]
    left = {
        name: left[name] if name in left else list(causes(judges[name], brief=name in effects))
        for name in wrong
    }
    for name in wrong.keys() - {label for finding in named for label in finding.tensors}:
        wrong[name] = np.any([cause.mask for cause in left[name]], axis=0)
    tensors = _results(judges, wrong)

    others = findings_of(left, expected, effects, alone=not named)
    if named and legitimate and not others:
        return Outcome("convention", tuple(named), tensors, ())
    unexplained = [name for f in others if f.kind == "unexplained" for name in f.tensors]
    notes += [expected[name].hint for name in unexplained if not named and _is_near(tensors[name])]
    return Outcome("fault", (*named, *others), tensors, tuple(dict.fromkeys(filter(None, notes))))


def _only_gains(family: Family) -> dict[str, list[Cause]]:
    """Each failing tensor's causes, if all are gains."""
    found: dict[str, list[Cause]] = {}
    for name in family.failing:
        own = found[family.labels[name]] = []
        for cause in causes(family.judges[name], brief=name in family.effects, patterned=False):
            if cause.kind != "gain":
                return {}
            own.append(cause)
    return found


def _passed(judges: Mapping[str, Judge]) -> Outcome:
    tensors = _results(judges, {})
    telling = [name for name, judge in judges.items() if _holds_values(judge)]
    if telling and all(tensors[name].zeros_pass for name in telling):
        advice = (
            "all zeros would pass too, so this run shows nothing: use inputs whose results "
            "stand out from their noise, such as Gaussian ones, or a smaller tolerance"
        )
        return Outcome("inconclusive", (), tensors, (advice,))
    seen = [f"{name} {100 * x.sensitivity:.2g}%" for name, x in tensors.items() if x.sensitivity]
    notes = [x for judge in judges.values() if (x := judge.expected.caveat)]
    notes += [f"the smallest gain that would have failed: {', '.join(seen)}"] * bool(seen)
    return Outcome("noise", (), tensors, tuple(dict.fromkeys(notes)))


def _finding(
    found: Culprit,
    labels: Mapping[str, str],
    wrong: Mapping[str, Array],
    expected: Mapping[str, Expected],
) -> Finding:
    """Its place is in the first of its tensors."""
    names = tuple(label for name, label in labels.items() if name in found.explained)
    text = found.fault.message
    if not found.fault.legitimate:
        text += " (done that way, the reference matches the kernel)"
    text += "".join(f". This fits as well: {tie.kind}: {tie.message}" for tie in found.ties)
    return Finding(found.fault.kind, names, *locate(wrong[names[0]], expected[names[0]]), text)


def _results(judges: Mapping[str, Judge], wrong: Mapping[str, Array]) -> dict[str, TensorResult]:
    size = sum(judge.actual.size for judge in judges.values())
    results = each(lambda name: _result(name, judges[name], wrong.get(name)), judges, size)
    return dict(zip(judges, results, strict=True))


def _holds_values(judge: Judge) -> bool:
    """False if the right answer is all zeros."""
    return bool(np.any(judge.expected.exact, where=judge.finite))


def _result(name: str, judge: Judge, wrong: Array | None) -> TensorResult:
    error = np.zeros(judge.actual.shape, np.float32)
    with np.errstate(over="ignore"):
        for piece, score in judge.scored:
            judge.mark(error, piece, score.error)
    error[judge.nonfinite] = np.inf
    failing = np.zeros(error.shape, bool) if wrong is None else np.asarray(wrong)
    worst_index = None
    if error.size:
        among = np.where(failing, error, -1) if wrong is not None else error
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
        sensitivity=judge.sensitivity() if judge.ok else None,
    )


def _is_near(result: TensorResult) -> bool:
    """Whether a tensor fails widely, by errors of a size that another rounding could give."""
    exact = result.expected.exact[result.failing]
    errors = result.actual[result.failing] - exact
    with np.errstate(all="ignore"):
        return exact.size > 1 and bool(np.linalg.norm(errors) < _NEAR * np.linalg.norm(exact))
