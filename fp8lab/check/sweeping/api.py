"""`sweep` and `sweep_cases`."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ...diff import Finding
from ...reference.contract.cases import Spec, SweepLimits
from ...reference.numerics.working import status
from .. import folders
from ..report import Report
from .case import Case
from .plan import plan
from .reproducer import write_reproducer

# After a failure: seconds for finding a case that names its cause, and then for shrinking.
_NAMING_TIME, _SHRINKING_TIME = 8, 12
# These kinds say that something is wrong, but not what.
_SYMPTOMS = ("unexplained", "nonfinite")
_OTHER_SEED = 500  # a sweep's own seeds are 1000 * seed + the case's number


@dataclass(frozen=True, eq=False, repr=False)
class SweepReport(Report):
    """The report of `case`: the smallest that fails, or the passing one nearest to its limit."""

    case: Case | None = None
    cases_run: int = 0
    reproducer: Path | None = None


def sweep_cases(ref: Any, **limits: Any) -> list[Case]:
    """The cases that `sweep` would run, for `pytest.mark.parametrize`. Each has `check(impl)`."""
    return plan(ref, **limits)[0]


def sweep(
    ref: Any,
    impl: Callable[..., Any],
    *,
    out_dir: str | PathLike[str] | None = None,
    progress: bool | None = None,
    **limits: Any,
) -> SweepReport:
    """Check `impl` on seeded inputs that are built to reveal faults, and stop at the first.

    `ref` is an `Operation`, such as one of fp8lab's references, or a `functools.partial` of one.
    `impl` is called with its keyword names. A failing case is shrunk, and written to `out_dir` as
    a pytest file. `progress` is shown on a terminal unless it is False. The limits:

    skip, also: features to leave out, and optional ones to add. A feature whose keyword `impl`
        does not know is skipped, with a note.
    max_length, multiple_of, dims: bounds on lengths, and attention's head dims.
    page_sizes: those of paged attention.
    device, dtype: of the inputs; "numpy" is a device too. By default a GPU if there is one.
    input_format, quantized: attention's inputs lose nothing in an amax cast to this format, or
        come as `Quantized`. Matmul's always do.
    seed, count, repeats: the random cases that follow the planned ones, and the runs of each.
    grad, outputs, recipe, core: as in `compare_kernel`. Any other keyword is an option of every
        case.
    """
    if not callable(impl):
        raise TypeError(f"impl must be callable, got {type(impl).__name__}")
    show = status if (sys.stderr.isatty() if progress is None else progress) else lambda _: None
    skipped: dict[str, str] = {}
    while True:
        skip = limits.get("skip", ())
        skip = [skip] if isinstance(skip, str) else skip
        limits["skip"] = [*skip, *skipped]
        cases, bounds = plan(ref, **limits)
        done = list(_until_explained(cases, impl, show))
        last = done[-1][1].findings
        keyword = last[0].params.get("unknown_keyword", "") if last else ""
        feature = cases[0].reference.sweep_cases.keywords.get(keyword)
        if feature not in bounds.features or keyword in bounds.fixed:
            break
        skipped[str(feature)] = keyword
    notes = [f"not swept: {name}, as impl has no keyword {key}" for name, key in skipped.items()]
    failed = [pair for pair in done if pair[1].findings]
    if failed:
        case, report = _shrunk(*_most_telling(failed, impl), impl, bounds, show)
        if ways := case.reference.sweep_cases.how_to_avoid(case.spec, bounds):
            notes.append(f"if impl is not meant to support this case, pass {' or '.join(ways)}")
        path = _saved(case, impl, out_dir, notes)
    else:
        telling = [pair for pair in done if pair[1].ok] or done
        case, report = max(telling, key=lambda pair: _nearness(pair[1]))
        notes.append(
            f"{len(done)} cases passed, {case.repeats} runs each; this came nearest to failing"
        )
        path = None
    show("")
    fields: dict[str, Any] = vars(report) | {"notes": (*report.notes, *notes)}
    return SweepReport(**fields, case=case, cases_run=len(done), reproducer=path)


def _until_explained(
    cases: Sequence[Case], impl: Callable[..., Any], show: Callable[[str], None]
) -> Iterator[tuple[Case, Report]]:
    """After a failure with no named cause, a few more cases may name it. After one with a pliable
    cause, a second failure may refute it."""
    deadline, failures = np.inf, 0
    for at, case in enumerate(cases):
        show(f"sweep {at + 1}/{len(cases)}: {case}")
        report = case.run(impl)
        yield case, report
        if report.findings:
            deadline, failures = min(deadline, time.monotonic() + _NAMING_TIME), failures + 1
            first = report.findings[0]
            if first.kind not in _SYMPTOMS and (failures > 1 or not _is_pliable(first)):
                return
        if time.monotonic() > deadline:
            return


def _is_pliable(finding: Finding) -> bool:
    """A convention or a fitted factor can imitate many other faults on a single case."""
    return finding.fix is not None or "factor" in finding.params


def _most_telling(
    failed: Sequence[tuple[Case, Report]], impl: Callable[..., Any]
) -> tuple[Case, Report]:
    """The first failure that names a cause, unless the other cases leave that cause in doubt."""
    kinds = [report.findings[0].kind for _, report in failed]
    at = next((i for i, kind in enumerate(kinds) if kind not in (*_SYMPTOMS, "exception")), 0)
    case, report = failed[at]
    if _is_pliable(report.findings[0]) and "unexplained" in kinds:
        return failed[kinds.index("unexplained")]
    last = failed[-1][1]
    is_firm = kinds[-1] not in (*_SYMPTOMS, "exception") and not _is_pliable(last.findings[0])
    if _is_pliable(report.findings[0]) and is_firm and _nearness(last) > _nearness(report):
        at, (case, report) = len(failed) - 1, failed[-1]
    # A cause that earlier failures did not show must show again on other values.
    if at and not _is_same(replace(case, seed=case.seed + _OTHER_SEED).run(impl), report):
        return failed[0]
    return case, report


def _nearness(report: Report) -> float:
    return max((x.worst / x.limit for x in report.tensors.values()), default=0)


def _shrunk(
    case: Case,
    report: Report,
    impl: Callable[..., Any],
    limits: SweepLimits,
    show: Callable[[str], None],
) -> tuple[Case, Report]:
    """Take each smaller case that fails in the same way, with no more doubt, for a while."""
    deadline, tried = time.monotonic() + _SHRINKING_TIME, list[Spec]()
    while True:
        for spec in case.reference.sweep_cases.smaller(case.spec, limits):
            if time.monotonic() > deadline:
                return case, report
            if spec in tried:
                continue
            tried.append(spec)
            show(f"shrinking: {(smaller := replace(case, spec=spec))}")
            found = smaller.run(impl)
            if _is_same(found, report) and _doubt(found) <= _doubt(report):
                case, report = smaller, found
                break
        else:
            return case, report


def _is_same(found: Report, report: Report) -> bool:
    """Whether the first findings have one kind, one variety and about the same fitted factor."""
    if not found.findings:
        return False
    a, b = found.findings[0], report.findings[0]
    varieties = [{k: x for k, x in f.params.items() if isinstance(x, str)} for f in (a, b)]
    factors = [f.params.get("factor", 1.0) for f in (a, b)]
    return (a.kind, varieties[0]) == (b.kind, varieties[1]) and math.isclose(*factors, rel_tol=0.05)


def _doubt(report: Report) -> int:
    """How many other faults, tile sizes or sources of a gain fit as well as the first finding."""
    first = report.findings[0]
    choices = [len(x) - 1 for x in first.params.values() if isinstance(x, tuple) and x]
    return len(first.ties) + sum(choices)


def _saved(case: Case, impl: Any, out_dir: Any, notes: list[str]) -> Path | None:
    folder = folders.default() if out_dir is None else Path(out_dir).expanduser()
    try:
        path, complete = write_reproducer(case, impl, folder)
    except OSError as error:  # the verdict matters more than its file
        notes.append(f"no test was written to {folder}: {error!r}")
        return None
    notes.append(
        f"to run it again: pytest {path}" + ", once it can import your code" * (not complete)
    )
    return path
