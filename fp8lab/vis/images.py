"""Which images a comparison gets."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import matplotlib.style
from matplotlib.figure import Figure

from ..diff import Finding, Outcome, TensorResult
from .figure import draw
from .sheet import Sheet, sheet_of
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


def images(outcome: Outcome, max_sequences: int | None) -> tuple[list[Picture], list[str]]:
    """One for each failing tensor and for its worst failing segments, and what was left out."""
    pictures, left_out = [], []
    for name, result in outcome.tensors.items():
        if result.ok:
            continue
        sheet, segments = sheet_of(result), result.expected.segments
        findings = [finding for finding in outcome.findings if name in finding.tensors]
        words = [f"{f.place}: {f.kind}: {f.cause}" for f in findings]
        pictures.append(_picture(name, sheet, result, [f"{name} {result.actual.shape}", *words]))
        if not segments:
            continue
        across = f"row within the {segments.name}"
        parts = [(i, sheet.part(i, across)) for i in range(len(segments.offsets) - 1)]
        failing = [(i, part) for i, part in parts if part.failing.any()]
        failing.sort(key=lambda pair: -pair[1].error.max())
        for i, part in sorted(failing[:max_sequences], key=lambda pair: pair[0]):
            start, stop = segments.offsets[i : i + 2]
            span = f"length {stop - start}, {segments.axis}s {start}-{stop - 1}"
            title = f"{name}, {segments.name} {i}: {span}"
            words = _causes_in(findings, segments.name, i)
            pictures.append(_picture(f"{name}.{segments.name}{i}", part, result, [title, *words]))
        if max_sequences is not None and len(failing) > max_sequences:
            count = len(failing) - max_sequences
            left_out.append(
                f"{count} failing {segments.name}s of {name} have no image of their own"
            )
    return pictures, left_out


def _causes_in(findings: list[Finding], segment: str, number: int) -> list[str]:
    return [f"{f.kind}: {f.cause}" for f in findings if number in f.where.get(segment, ())]


def _picture(name: str, sheet: Sheet, result: TensorResult, words: list[str]) -> Picture:
    wrapped = [line for x in words for line in textwrap.wrap(printable(x), _TITLE_COLUMNS)]
    title = "\n".join(wrapped[:_TITLE_LINES])
    return Picture(name, partial(draw, sheet, title, result.unit, result.limit))
