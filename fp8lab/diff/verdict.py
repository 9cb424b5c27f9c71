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
from .causes import causes, marked, nonfinite
from .findings import findings_of, merged_matches
from .judge import Judge, Shared
from .outcome import Actual, Finding, Outcome, TensorResult
from .patterns import Cause, overflow
from .places import locate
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
    outcome = _passed(judges) if all(x.ok for x in judges.values()) else _failed(judges)
    coverage = dict.fromkeys(filter(None, (x.coverage for x in expected.values())))
    return replace(outcome, notes=(*coverage, *outcome.notes))


def _passed(judges: Mapping[str, Judge]) -> Outcome:
    tensors = _results(judges, {})
    with_values = [name for name, judge in judges.items() if judge.expects_values]
    if with_values and all(tensors[name].zeros_pass for name in with_values):
        return Outcome("inconclusive", (), tensors, (_SHOWS_NOTHING,))
    notes = [judge.expected.caveat for judge in judges.values() if judge.expected.caveat]
    if least := [f"{n} {100 * x.sensitivity:.2g}%" for n, x in tensors.items() if x.sensitivity]:
        notes.append(f"the smallest scale error that would have been caught: {', '.join(least)}")
    return Outcome("noise", (), tensors, tuple(dict.fromkeys(notes)))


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
        unexplained = [name for x in others if x.kind == "unexplained" for name in x.tensors]
        notes += [expected[name].hint for name in unexplained if _is_like_rounding(tensors[name])]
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
    text, shown = fault.advice, names[0]
    if fault.fix is not None and search.lead.expected.noise is not None:
        shown = search.sample.name
    if fault.fix is None:
        text += " (done that way, the reference matches the kernel)"
    text += "".join(f". This fits as well: {tie.kind}: {tie.message}" for tie in match.ties)
    where, place = locate(wrong[search.labels[shown]], search.judges[shown].expected)
    tensors, ties = tuple(search.labels[n] for n in names), tuple(x.kind for x in match.ties)
    return Finding(
        fault.kind, tensors, where, place, text, params=fault.params, fix=fault.argument, ties=ties
    )


def _results(judges: Mapping[str, Judge], wrong: Mapping[str, Array]) -> dict[str, TensorResult]:
    size = sum(judge.actual.size for judge in judges.values())
    results = parallel_map(lambda name: _result(name, judges[name], wrong.get(name)), judges, size)
    return dict(zip(judges, results, strict=True))


def _result(name: str, judge: Judge, wrong: Array | None) -> TensorResult:
    error = np.zeros(judge.actual.shape, np.float32)
    with np.errstate(over="ignore"):
        for piece, score in judge.scored:
            judge.mark(error, piece, score.error)
    error[judge.nonfinite] = np.inf
    failing = np.zeros(error.shape, bool) if wrong is None else np.asarray(wrong)
    worst_index, explained = None, 0.0
    if error.size:
        among = np.where(failing, error, -1) if wrong is not None else error
        worst_index = tuple(map(int, np.unravel_index(among.argmax(), error.shape)))
        explained = judge.largest_passing_error(worst_index, float(error[worst_index]))
    noisy = judge.expected.noise is not None
    return TensorResult(
        name,
        ok=judge.ok,
        unit="noise" if noisy else "allowance",
        limit=limits.ELEMENT_LIMIT if noisy else 1.0,
        zeros_pass=judge.ok and judge.expects_values and judge.zeros_pass(),
        actual=judge.actual,
        expected=judge.expected,
        error=error,
        failing=failing,
        worst_index=worst_index,
        sensitivity=judge.sensitivity() if judge.ok else None,
        explained=explained,
    )


@np.errstate(all="ignore")
def _is_like_rounding(result: TensorResult) -> bool:
    """Whether several elements fail, by errors of a size that another rounding could give."""
    exact = result.expected.exact[result.failing]
    error, size = (np.linalg.norm(x) for x in (result.actual[result.failing] - exact, exact))
    return exact.size > 1 and bool(error < limits.LIKE_ROUNDING * size)
