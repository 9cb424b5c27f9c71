"""Which images a comparison gets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from ..diff import Finding, Outcome, TensorResult
from .canvas import Picture
from .figure import draw
from .marks import Mark
from .sheet import Layout, Sheet, is_padded, sheet_of
from .summary import draw_summary
from .text import failed_results

_MOST_MARKS = 6
Numbered = list[tuple[int, Finding]]


@dataclass(frozen=True)
class Album:
    """One failing tensor's pictures. Its `parts` are its failing segments, the worst first."""

    result: TensorResult
    whole: Picture
    summary: Picture
    parts: list[Picture]

    @property
    def pictures(self) -> list[Picture]:
        return [self.whole, self.summary, *self.parts]


def albums(
    outcome: Outcome, max_sequences: int | None, max_tensors: int | None, tile: int | None = None
) -> tuple[list[Album], list[str]]:
    """Those of the worst failing tensors, and notes on what was left out."""
    failed = failed_results(outcome)
    found = [_album(result, outcome, tile) for result in failed[:max_tensors]]
    # Each tensor's worst, then each one's second worst.
    ranked = sorted((rank, i) for i, album in enumerate(found) for rank in range(len(album.parts)))
    dropped = ranked[len(ranked) if max_sequences is None else max_sequences :]
    for rank, i in dropped:
        del found[i].parts[rank:]
    notes = []
    if rest := [result.name for result in failed[len(found) :]]:
        names = ", ".join(rest[:8]) + ", ..." * (len(rest) > 8)
        notes.append(f"{len(rest)} more failing tensors need max_tensors=None to be drawn: {names}")
    if dropped:
        notes.append(f"{len(dropped)} more sequence images need max_sequences=None")
    return found, notes


def _album(result: TensorResult, outcome: Outcome, tile: int | None) -> Album:
    name, sheet, layout = result.name, sheet_of(result), Layout(result.expected)
    findings = [(n, f) for n, f in enumerate(outcome.findings, 1) if name in f.tensors]
    marks = [
        Mark(f"{n} {f.kind}", *(layout.covered(f.where, x) for x in (layout.down, layout.across)))
        for n, f in findings[:_MOST_MARKS]
    ]
    title = [
        f"{name} {result.actual.shape}",
        *(f"{n} {f.kind}: {f.place}: {f.cause}" for n, f in findings),
    ]
    return Album(
        result,
        Picture(
            name,
            partial(draw, sheet, title, result.unit, result.limit, marks),
            f"{name}: the reference, the kernel and the error",
        ),
        Picture(
            f"{name}.summary",
            partial(draw_summary, result, title, tile),
            f"{name}: the error by part, by size and along each axis",
        ),
        list(_segment_pictures(result, sheet, findings, marks)),
    )


def _segment_pictures(
    result: TensorResult, sheet: Sheet, findings: Numbered, marks: list[Mark]
) -> Iterator[Picture]:
    segments = result.expected.segments
    if not segments and not is_padded(result.expected):
        return
    name, spans = segments.name if segments else "group", list(pairwise(sheet.across.edges))
    failing, error = sheet.failing.max(0), sheet.error.max(0)
    worst = {i: error[a:b].max() for i, (a, b) in enumerate(spans) if failing[a:b].any()}
    for i in sorted(worst, key=lambda i: -worst[i]):
        start, stop = spans[i]
        span = f": length {stop - start}, {segments.axis}s {start}-{stop - 1}" if segments else ""
        title = [f"{result.name}, {name} {i}{span}"]
        title += [f"{n} {f.kind}: {f.cause}" for n, f in findings if i in f.where.get(name, [i])]
        part = sheet.part(i, f"row within the {name}")
        within = [mark.part(start, stop) for mark in marks]
        figure = partial(draw, part, title, result.unit, result.limit, within)
        yield Picture(f"{result.name}.{name}{i}", figure, title[0])
