"""Judge all of a kernel's tensors, and reach one verdict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..reference.contract import limits
from ..reference.contract.expected import Expected
from ..reference.numerics.arrays import Array
from ..reference.numerics.working import parallel_map
from .blind_spots import nothing_judged, passing_zeros, sensitivities, stricter_readings, zeros_pass
from .causes import causes, marked, nonfinite
from .findings import findings_of, merged_matches
from .judge import Judge, Shared
from .outcome import Actual, Finding, Outcome, TensorResult
from .patterns import Cause, overflow
from .places import locate_in_all
from .search import Match, Search, searches

_SHOWS_NOTHING = (
    "all zeros would pass too, so this run shows nothing: use inputs whose results stand out from "
    "their rounding errors, such as Gaussian ones, or a smaller tolerance"
)


def diff(actual: Mapping[str, Actual], expected: Mapping[str, Expected]) -> Outcome:
    shared: dict[object, Shared] = defaultdict(Shared)
    parts = [(actual[name], x, shared[x.catalogue or name]) for name, x in expected.items()]
    size = sum(x.exact.size for x in expected.values())
    judges = dict(zip(expected, parallel_map(lambda x: Judge(*x), parts, size), strict=True))
    notes: list[str] = []
    for search in searches(judges):
        if found := search.equivalent():
            judges |= found[1]
            notes.append(found[0].advice)
    outcome = _passed(judges) if all(x.ok for x in judges.values()) else _failed(judges)
    coverage = dict.fromkeys(filter(None, (x.coverage for x in expected.values())))
    return replace(outcome, notes=(*coverage, *dict.fromkeys(notes), *outcome.notes))


def _passed(judges: Mapping[str, Judge]) -> Outcome:
    tensors = _results(judges, {})
    if reason := nothing_judged(judges):
        return Outcome("inconclusive", (), tensors, (reason,))
    with_values = [name for name, judge in judges.items() if judge.expects_values]
    if with_values and all(tensors[name].zeros_pass for name in with_values):
        return Outcome("inconclusive", (), tensors, (_SHOWS_NOTHING,))
    notes = [judge.expected.caveat for judge in judges.values()]
    notes += [passing_zeros(name, x) for name, x in judges.items() if not tensors[name].zeros_pass]
    if empty := [name for name, judge in judges.items() if not judge.finite.any()]:
        notes.append(f"no finite value to judge in {', '.join(empty)}")
    notes += stricter_readings(judges.values())
    return Outcome("noise", (), tensors, tuple(dict.fromkeys(filter(None, notes))))


def _failed(judges: Mapping[str, Judge]) -> Outcome:
    """Known faults come first. What they leave goes to the causes that show in single tensors."""
    expected = {name: judge.expected for name, judge in judges.items()}
    wrong = {name: marked(x, x.failing) | x.nonfinite for name, x in judges.items() if not x.ok}
    matches: list[Finding] = []
    left: dict[str, list[Cause]] = {}  # for each tensor, what no known fault accounts for
    notes: list[str | None] = []
    consequences: list[str] = []
    for search in searches(judges):
        match = search.match()
        is_convention = match is not None and match.fault.fix is not None
        if not is_convention:
            consequences += [search.labels[name] for name in search.consequences]
        if match and not (is_convention or search.beats_gain(match)) and (gains := _gains(search)):
            left |= gains
            notes.append(f"this fits as well: {match.fault.kind}: {match.fault.message}")
        elif match:
            matches.append(_finding(search, match, wrong))
            for name, mask in match.explained.items():
                judge = search.judges[name]
                rest = [overflow(judge) or nonfinite(judge, mask)] if mask.any() else []
                left[search.labels[name]] = rest
        notes += [] if is_convention else search.notes()
    left = {
        name: left[name] if name in left else list(causes(judges[name], name in consequences))
        for name in wrong
    }
    for name in wrong.keys() - {name for finding in matches for name in finding.tensors}:
        wrong[name] = np.any([cause.mask for cause in left[name]], axis=0)
    tensors, named = _results(judges, wrong), merged_matches(matches)

    others = findings_of(left, expected, consequences, alone=not named)
    if not others and all(finding.fix is not None for finding in named):
        return Outcome("convention", named, tensors, ())
    if not named:
        notes += [note for x in tensors.values() if x.breakdown for note in x.breakdown.notes]
        vague = [x for x in others if x.kind == "unexplained" or _is_slight_gain(x)]
        names = [name for finding in vague for name in finding.tensors]
        notes += [expected[name].hint for name in names if _is_like_rounding(tensors[name])]
    return Outcome("fault", (*named, *others), tensors, tuple(dict.fromkeys(filter(None, notes))))


def _gains(search: Search) -> dict[str, list[Cause]]:
    """Each failing tensor's causes if all of them are gains, and otherwise nothing."""
    found: dict[str, list[Cause]] = {}
    for name in search.failing:
        own = found[search.labels[name]] = []
        for cause in causes(search.judges[name], name in search.consequences, patterned=False):
            if cause.kind != "gain":
                return {}
            own.append(cause)
    return found


def _finding(search: Search, match: Match, wrong: Mapping[str, Array]) -> Finding:
    fault, names = match.fault, [name for name in search.labels if name in match.explained]
    text = fault.advice
    if fault.fix is None:
        text += " (done that way, the reference matches the kernel)"
    text += "".join(f". This fits as well: {tie.kind}: {tie.message}" for tie in match.ties)
    failures = {
        search.labels[n]: (wrong[search.labels[n]], search.judges[n].expected) for n in names
    }
    where, place = locate_in_all(failures)
    tensors, ties = tuple(search.labels[n] for n in names), tuple(x.kind for x in match.ties)
    return Finding(
        fault.kind, tensors, where, place, text, params=fault.params, fix=fault.argument, ties=ties
    )


def _results(judges: Mapping[str, Judge], wrong: Mapping[str, Array]) -> dict[str, TensorResult]:
    size = sum(judge.actual.size for judge in judges.values())
    results = parallel_map(lambda name: _result(name, judges[name], wrong.get(name)), judges, size)
    return dict(zip(judges, results, strict=True))


def _result(name: str, judge: Judge, wrong: Array | None) -> TensorResult:
    error, noisy = _errors(judge), judge.expected.noise is not None
    limit = limits.ELEMENT_LIMIT if noisy else 1.0
    failing = affected = np.zeros(error.shape, bool)
    if wrong is not None:
        over = np.asarray(error > limit)
        affected = np.asarray(wrong | over)
        failing = over if over.any() else affected
    worst_index, explained = None, 0.0
    if error.size:
        among = np.where(failing, error, -1) if wrong is not None else error
        worst_index = tuple(map(int, np.unravel_index(among.argmax(), error.shape)))
        explained = judge.largest_passing_error(worst_index, float(error[worst_index]))
    return TensorResult(
        name,
        ok=judge.ok,
        unit="noise" if noisy else "allowance",
        limit=limit,
        zeros_pass=judge.ok and judge.expects_values and zeros_pass(judge),
        actual=judge.actual,
        expected=judge.expected,
        error=error,
        failing=failing,
        affected=affected,
        worst_index=worst_index,
        explained=explained,
        _sensitivity=sensitivities(judge) if judge.ok else None,
    )


def _errors(judge: Judge) -> Array:
    """Each element's score, which is infinite for a wrong NaN or Inf."""
    shape, scored = judge.actual.shape, judge.scored
    if judge.ok and len(scored) == 1 and scored[0][1].error.size == judge.actual.size:
        return scored[0][1].error.reshape(shape)  # this saves a copy of a large tensor
    error = np.zeros(shape, np.float32)
    for piece, found in scored:
        judge.mark(error, piece, found.error)
    error[judge.nonfinite] = np.inf
    return error


def _is_slight_gain(finding: Finding) -> bool:
    return finding.factor is not None and abs(finding.factor - 1) < limits.SAME_GAIN


@np.errstate(all="ignore")
def _is_like_rounding(result: TensorResult) -> bool:
    """Whether several elements fail, by errors of a size that another rounding could give."""
    exact = result.expected.exact[result.affected]
    error, size = (np.linalg.norm(x) for x in (result.actual[result.affected] - exact, exact))
    return exact.size > 1 and bool(error < limits.LIKE_ROUNDING * size)
