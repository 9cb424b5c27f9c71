"""The report on a whole model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..check import Report
from ..diff import Actual, Outcome, TensorResult
from ..reference.contract.sites import percent
from ..vis import text

if TYPE_CHECKING:  # it loads matplotlib
    from ..vis.canvas import Picture

NOT_JUDGED = "not judged"
_MOST_NAMES, _MOST_REASONS = 4, 6
_ERRORS = ("own", "built_up", "own_backward", "built_up_backward")


@dataclass(frozen=True)
class ModuleResult:
    """One call of a module. Its errors are rms errors over the reference's rms, or None.

    kind: the class of the model's module.
    own: the largest error of its own code, with both sides given the same input.
    built_up: the error of its output when each whole model is run.
    own_backward, built_up_backward: the same for its gradients, and for that of its input.
    includes: the inner modules that were judged as part of it.
    not_checked: what only the reference gives.
    verdict: that of its `report`, or "not judged", and then `why` says why.
    report: from `compare_kernel`. One that passes keeps only its first tensor, to save memory.
    """

    kind: str
    own: float | None
    built_up: float | None
    own_backward: float | None
    built_up_backward: float | None
    includes: tuple[str, ...]
    not_checked: tuple[str, ...]
    why: str | None = None
    report: Report | None = field(default=None, repr=False)

    @property
    def verdict(self) -> str:
        return NOT_JUDGED if self.report is None else self.report.verdict

    @property
    def is_wrong(self) -> bool:
        return self.verdict in ("fault", "convention")

    def with_report(self, report: Report) -> ModuleResult:
        if report.findings:
            return replace(self, report=report)
        name, first = next(iter(report.tensors.items()))
        # The catalogue and the search for the sensitivity would keep the module's inputs alive.
        least = first.sensitivity
        first = replace(
            first,
            expected=first.expected.changed(catalogue=None),
            _sensitivity=lambda by_channel: None if by_channel else least,
        )
        why = None if report.ok else "its results are NaN, or zeros would pass too"
        return replace(self, why=why, report=replace(report, tensors={name: first}, _stored={}))


@dataclass(frozen=True, eq=False, repr=False)
class ModelReport(Report):
    """`modules` has the result of each call, in the order in which they ended. `tensors` has one
    tensor of each that was judged: that of its first finding, or else its output. `unpaired` says
    why each other module was judged only as a part of its caller."""

    modules: Mapping[str, ModuleResult] = field(default_factory=dict)
    unpaired: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_modules(
        cls, modules: Mapping[str, ModuleResult], unpaired: Mapping[str, str], notes: Sequence[str]
    ) -> ModelReport:
        reports = {name: x.report for name, x in modules.items() if x.report is not None}
        tensors: dict[str, TensorResult] = {}
        stored: dict[str, Actual] = {}
        findings = []
        for name, report in reports.items():
            shown = (report.findings[0].tensors if report.findings else list(report.tensors))[0]
            tensors[name] = replace(report.tensors[shown], name=name)
            stored |= {name: report._stored[shown]} if shown in report._stored else {}
            findings += [
                replace(x, tensors=(name,), place=f"{', '.join(x.tensors)}: {x.place}")
                for x in report.findings
                if shown in x.tensors
            ]
        verdicts, logics = (
            {x.verdict for x in modules.values()},
            {x.logic for x in reports.values()},
        )
        verdict = "noise" if verdicts == {"noise"} else "inconclusive"
        logic = "same" if logics == {"same"} else "not run"
        gaps = _grouped({name: x.why for name, x in modules.items() if x.why}, "not judged, as ")
        gaps += [] if modules else ["nothing was judged: no chosen module gives a tensor"]
        return cls(
            verdict=next((x for x in ("fault", "convention") if x in verdicts), verdict),
            findings=tuple(findings),
            tensors=tensors,
            notes=(*notes, *gaps),
            not_checked=tuple(f"{n}: {x}" for n, one in modules.items() for x in one.not_checked),
            logic="different" if "different" in logics else logic,
            _stored=stored,
            modules=modules,
            unpaired=unpaired,
        )

    @property
    def first_wrong(self) -> str | None:
        """The name of the first module that fails, if any does."""
        return next((name for name, x in self.modules.items() if x.is_wrong), None)

    def table(self) -> str:
        """A row for each module, with its verdict and its errors."""
        shown = [
            x for x in _ERRORS if any(getattr(m, x) is not None for m in self.modules.values())
        ]
        rows = [
            [name, x.kind, x.verdict, *(_percent(getattr(x, key)) for key in shown)]
            for name, x in self.modules.items()
        ]
        titles = ["module", "class", "verdict", *(x.replace("_", " ") for x in shown)]
        return text.columns([titles, *rows], 3)

    def _words(self) -> list[text.Line]:
        found = self._on_wrong_modules()
        passed = {name: x for name, x in self.modules.items() if x.verdict == "noise"}
        words = f"{len(passed)} of {len(self.modules)} modules differ by no more than rounding"
        if costs := {name: x.own for name, x in passed.items() if x.own}:
            worst = max(costs, key=costs.__getitem__)
            words += f". It costs most in {worst}: {percent(costs[worst])}"
        found.append(("ok" if found else self.verdict.upper(), words))
        for name, x in list(self.modules.items())[-1:]:
            if x.built_up is not None:
                found.append(("built up", f"the output of {name} is off by {percent(x.built_up)}"))
        rough = [n for n, x in passed.items() if x.report is not None and x.report.logic != "same"]
        if rough:
            words = "not compared with rounding switched off, so only a larger fault would show"
            found.append(("note", f"{words}: {listed(rough)}"))
        found += [("unpaired", words) for words in _grouped(self.unpaired)]
        if self.not_checked:
            words = f"not checked, as only the reference gives it: {listed(self.not_checked)}"
            found.append(("note", words))
        return found + [("note", note) for note in self.notes]

    def _on_wrong_modules(self) -> list[text.Line]:
        if (name := self.first_wrong) is None:
            return []
        first, failed = self.modules[name], {n: x for n, x in self.tensors.items() if not x.ok}
        notes = () if first.report is None else first.report.notes
        outcome = Outcome(self.verdict, self.findings, failed, tuple(f"{name}: {x}" for x in notes))
        words = f"{name} ({first.kind}) is the first module that is wrong"
        return [("first", words), *text.lines(outcome, ())]

    def _overview(self) -> list[Picture]:
        from ..vis.canvas import Picture
        from ..vis.depth import Series, draw_depth

        def series(title: str, own: str, built_up: str) -> Series:
            errors = [[getattr(x, key) for x in self.modules.values()] for key in (own, built_up)]
            return Series(title, *errors)

        plots = [series("forward", *_ERRORS[:2]), series("backward", *_ERRORS[2:])]
        plots = [x for x in plots if any(error is not None for error in x.own)]
        wrong = [name for name, x in self.modules.items() if x.is_wrong]
        draw = partial(draw_depth, list(self.modules), plots, wrong)
        return [Picture("depth", draw, "The error by depth")] if plots else []

    def _more_json(self) -> dict[str, Any]:
        def entry(x: ModuleResult) -> dict[str, Any]:
            errors = {key: getattr(x, key) for key in _ERRORS}
            finite = {key: None if e == math.inf else e for key, e in errors.items()}
            about = {"kind": x.kind, "verdict": x.verdict, "why": x.why, "includes": x.includes}
            return about | finite

        modules = {name: entry(x) for name, x in self.modules.items()}
        return {"first_wrong": self.first_wrong, "modules": modules, "unpaired": self.unpaired}


def listed(names: Iterable[str]) -> str:
    names = list(names)
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _grouped(reasons: Mapping[str, str], prefix: str = "") -> list[str]:
    """A line for each reason, with the modules that have it."""
    groups = defaultdict(list)
    for name, why in reasons.items():
        groups[why].append(name)
    lines = [f"{listed(names)}: {prefix}{why}" for why, names in groups.items()]
    rest = [name for names in list(groups.values())[_MOST_REASONS:] for name in names]
    return lines[:_MOST_REASONS] + [f"{listed(rest)}: {prefix}other reasons"] * bool(rest)


def _percent(error: float | None) -> str:
    return "-" if error is None else percent(error)
