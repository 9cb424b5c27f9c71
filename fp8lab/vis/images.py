"""Which images a comparison gets."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import matplotlib.style
from matplotlib.figure import Figure

from ..diff import Finding, Outcome, TensorResult
from .figure import draw
from .sheet import Sheet, is_padded, sheet_of
from .text import printable

_TITLE_COLUMNS, _TITLE_LINES = 150, 3


@dataclass(frozen=True)
class Picture:
    name: str
    figure: Callable[[], Figure]

    def png(self) -> bytes:
        buffer = io.BytesIO()
        with matplotlib.style.context("default"):  # a user's rcParams could blur or crop cells
            self.figure().savefig(buffer, format="png", pil_kwargs={"compress_level": 3})
        return buffer.getvalue()


def images(outcome: Outcome, max_sequences: int | None) -> tuple[list[Picture], int]:
    """One for each failing tensor and for the worst failing segments, and how many have none."""
    wholes: list[Picture] = []
    parts: list[tuple[int, Picture]] = []
    for name, result in outcome.tensors.items():
        if not result.ok:
            sheet = sheet_of(result)
            findings = [finding for finding in outcome.findings if name in finding.tensors]
            words = [f"{f.place}: {f.kind}: {f.cause}" for f in findings]
            wholes.append(_picture(name, sheet, result, [f"{name} {result.actual.shape}", *words]))
            parts += enumerate(_segment_pictures(result, sheet, findings))
    parts.sort(key=lambda pair: pair[0])  # each tensor's worst, then each one's second worst
    kept = [picture for _, picture in parts[:max_sequences]]
    return wholes + sorted(kept, key=lambda picture: picture.name), len(parts) - len(kept)


def _segment_pictures(
    result: TensorResult, sheet: Sheet, findings: list[Finding]
) -> Iterator[Picture]:
    """Those that fail, the worst first."""
    segments = result.expected.segments
    if not segments and not is_padded(result.expected):
        return
    name, edges = segments.name if segments else "group", sheet.across.edges
    parts = [(i, sheet.part(i, f"row within the {name}")) for i in range(len(edges) - 1)]
    failing = [(i, part) for i, part in parts if part.failing.any()]
    for i, part in sorted(failing, key=lambda pair: -pair[1].error.max()):
        start, stop = edges[i : i + 2]
        span = f": length {stop - start}, {segments.axis}s {start}-{stop - 1}" if segments else ""
        words = [f"{result.name}, {name} {i}{span}", *_causes_in(findings, name, i)]
        yield _picture(f"{result.name}.{name}{i}", part, result, words)


def _causes_in(findings: list[Finding], segment: str, number: int) -> list[str]:
    return [f"{f.kind}: {f.cause}" for f in findings if number in f.where.get(segment, ())]


def _picture(name: str, sheet: Sheet, result: TensorResult, words: list[str]) -> Picture:
    wrapped = [line for x in words for line in textwrap.wrap(printable(x), _TITLE_COLUMNS)]
    title = "\n".join(wrapped[:_TITLE_LINES])
    return Picture(name, partial(draw, sheet, title, result.unit, result.limit))
