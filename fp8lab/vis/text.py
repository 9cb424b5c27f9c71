"""A report in a few labelled lines, plain or styled for a terminal."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from typing import Any

from ..diff import Outcome, TensorResult
from .heat import heat_map
from .layout import LIMIT_WORDS

Line = tuple[str, str]  # label, text

_MOST_FINDINGS = 4
_COLOURS = {"FAULT": "bold red", "NOISE": "bold green", "ok": "green"}


def failed_results(outcome: Outcome) -> list[TensorResult]:
    """The worst first."""
    failed = (result for result in outcome.tensors.values() if not result.ok)
    return sorted(failed, key=lambda result: -result.worst)


def lines(outcome: Outcome, not_checked: Sequence[str]) -> list[Line]:
    results = list(outcome.tensors.values())
    failed = [result for result in results if not result.ok]
    found: list[Line] = []
    for finding in outcome.findings[:_MOST_FINDINGS]:
        found.append((outcome.verdict.upper(), f"{', '.join(finding.tensors)}: {finding.place}"))
        found.append(("cause", f"{finding.kind}: {finding.cause}"))
    if len(outcome.findings) > _MOST_FINDINGS:
        rest = outcome.findings[_MOST_FINDINGS:]
        kinds = dict.fromkeys(f"{f.kind} in {', '.join(f.tensors)}" for f in rest)
        found.append(("also", f"{'; '.join(kinds)} (see .findings)"))
    if failed:
        found.append(("worst", _worst_element(failed_results(outcome)[0])))
        found.append(("failing", "; ".join(map(_count, failed))))
    passed = [result for result in results if result.ok]
    if passed:
        label = "ok" if outcome.findings else outcome.verdict.upper()
        worst = max(passed, key=lambda result: result.worst / result.limit)
        size = f"the largest error is {times(worst)}" if worst.worst else _no_error(passed)
        size = "this check shows nothing" if outcome.verdict == "inconclusive" else size
        found.append((label, f"{', '.join(result.name for result in passed)}: {size}"))
    weak = [result.name for result in passed if result.zeros_pass]
    if weak and outcome.verdict != "inconclusive":
        found.append(("note", f"all zeros would pass too for {', '.join(weak)}"))
    if not_checked:
        found.append(("note", f"not checked, as the kernel gave none: {', '.join(not_checked)}"))
    found += [("note", note) for note in outcome.notes]
    if outcome.ok and (caught := [_sensitivity(result) for result in passed if result.sensitivity]):
        found.append(("note", f"a scale error would have been caught from: {', '.join(caught)}"))
    return found or [(outcome.verdict.upper(), "no tensors")]


def summary(outcome: Outcome) -> str:
    """The verdict and its first reason, in one line."""
    if not outcome.findings:
        return printable(" ".join([outcome.verdict.upper(), *outcome.notes[-1:]]))
    first = outcome.findings[0]
    words = f"({first.kind}) {', '.join(first.tensors)}: {first.place}"
    return printable(f"{outcome.verdict.upper()} {words}")


def map_lines(outcome: Outcome) -> list[Line]:
    """The worst tensor's heat map."""
    try:
        rows = [row for result in failed_results(outcome)[:1] for row in heat_map(result)]
    except Exception as error:  # the verdict matters more than its pictures
        rows = [f"not drawn: {error!r}"]
    return [("" if number else "map", row) for number, row in enumerate(rows)]


def plain(report: Sequence[Line]) -> str:
    width = max(len(label) for label, _ in report) + 2
    return "\n".join(f"{label:<{width}}{printable(words)}" for label, words in report)


def styled(report: Sequence[Line]) -> Any:
    """A rich renderable. Everything is `Text`, so that no name is read as markup."""
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, words in report:
        style = _COLOURS.get(label, "bold yellow" if label.isupper() else "dim")
        text = Text(printable(words))
        if not label:
            text.highlight_regex(r"(?<=[|.xX#N])[xX#N]+(?=.*\|$)", "bold red")
        table.add_row(Text(label, style), text)
    return table


def printable(words: str) -> str:
    """Control characters in a user's name are shown, not obeyed."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in words)


def escape(words: object) -> str:
    """A user's text, safe to put in a page."""
    return html.escape(printable(str(words)))


def columns(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """A plain table. All but the first `left` columns are set to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if i < left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def times(result: TensorResult) -> str:
    """The worst error, beside the largest one that would pass there."""
    if not math.isfinite(result.worst):
        return "without bound"
    ratio, limit = result.worst / result.limit, LIMIT_WORDS[result.unit]
    if ratio <= 1:
        return f"{ratio:.0%} of {limit}" if ratio >= 0.01 else f"under 1% of {limit}"
    return f"{ratio:,.0f} times {limit}" if 100 <= ratio < 1e6 else f"{ratio:.3g} times {limit}"


def _count(result: TensorResult) -> str:
    failing, affected = int(result.failing.sum()), int(result.affected.sum())
    words = f"{result.name} {failing:,} of {result.failing.size:,} elements"
    if result.worst <= result.limit:
        return f"{words} together, and none alone"
    return words if affected == failing else f"{words} ({affected:,} in the places named)"


def _sensitivity(result: TensorResult) -> str:
    def percent(share: float) -> str:
        """Two digits, rounded up so that the claim stays true."""
        step = 10.0 ** (math.floor(math.log10(100 * share)) - 1)
        return f"{math.ceil(100 * share / step) * step:.3g}%"

    words = f"{result.name} {percent(result.sensitivity or 1)}"
    if (
        result.unit != "noise"
        or result.error.ndim < 2
        or result.expected.axes[-1] not in ("dim", "column")
    ):
        return words
    least = result.channel_sensitivity
    return f"{words} ({percent(least) if least else 'perhaps none'} on one channel)"


def _no_error(results: Sequence[TensorResult]) -> str:
    exactly = all(result.unit == "allowance" for result in results)
    return "no error" if exactly else "no error beyond what rounding explains"


def _worst_element(result: TensorResult) -> str:
    index = result.worst_index or ()
    got, wanted = float(result.actual[index]), float(result.expected.exact[index])
    digits = next((n for n in range(4, 17) if f"{got:.{n}g}" != f"{wanted:.{n}g}"), 17)
    words = f"{result.name}{list(index) or ''} is {got:.{digits}g}, expected {wanted:.{digits}g}"
    if not (math.isfinite(got) and math.isfinite(wanted)):
        return words
    if not result.explained:
        return f"{words} exactly"
    words += f": off by {abs(got - wanted):.3g}"
    if result.unit == "allowance":
        return f"{words}, where up to {result.explained:.3g} is allowed"
    words += f", where rounding explains up to {result.explained:.3g}"
    return words if result.worst > result.limit else f"{words}, but not in so many elements"
