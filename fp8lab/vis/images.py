"""Choose the images that a comparison gets, and give them their titles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from ..diff import Finding, Outcome, TensorResult
from .breakdown import draw_breakdown
from .canvas import Picture
from .comparison import Comparison
from .layout import sorted_by_group
from .summary import draw_summary
from .text import failed_results


@dataclass(frozen=True)
class Album:
    """All the pictures of one failing tensor. `parts` has one for each failing sequence or group,
    the worst first. `by_input` has the picture of its `breakdown`, if there is one."""

    result: TensorResult
    whole: Picture
    summary: Picture
    parts: list[Picture]
    by_input: list[Picture]

    @property
    def pictures(self) -> list[Picture]:
        return [self.whole, self.summary, *self.by_input, *self.parts]


def albums(
    outcome: Outcome, max_sequences: int | None, max_tensors: int | None, tile: int | None = None
) -> tuple[list[Album], list[str]]:
    """The pictures of the worst failing tensors, and notes on those that were left out."""
    failed = failed_results(outcome)
    found = [_album(result, outcome, tile) for result in failed[:max_tensors]]
    # Every tensor's worst sequence is kept before any tensor's second worst.
    ranked = sorted((rank, i) for i, album in enumerate(found) for rank in range(len(album.parts)))
    dropped = [] if max_sequences is None else ranked[max_sequences:]
    for rank, i in dropped:
        del found[i].parts[rank:]
    notes = []
    if rest := [result.name for result in failed[len(found) :]]:
        names = ", ".join(rest if len(rest) <= 8 else [*rest[:8], "..."])
        notes.append(f"{len(rest)} more failing tensors need max_tensors=None to be drawn: {names}")
    if dropped:
        notes.append(f"{len(dropped)} more failing sequences need max_sequences=None to be drawn")
    return found, notes


def _album(result: TensorResult, outcome: Outcome, tile: int | None) -> Album:
    name = result.name
    findings = {n: f for n, f in enumerate(outcome.findings, 1) if name in f.tensors}
    title = [f"{name}, of shape {result.actual.shape}"]
    shown, order = sorted_by_group(result)
    if order is not None and (groups := result.expected.membership):
        axis, noun = groups.axis, groups.name
        title[0] += (
            f", sorted by {noun}. A {axis} is drawn once, under a failing {noun} if it has one"
        )
        for n, f in findings.items():
            rows = np.flatnonzero(np.isin(order, f.where.get(axis, order))).tolist()
            findings[n] = replace(f, where={**f.where, axis: rows})
    comparison = Comparison(shown, findings)
    title += [f"Finding {n} ({f.kind}): {f.place}: {f.cause}" for n, f in findings.items()]
    whole = Picture(
        name, partial(comparison.draw, title), f"{name}: the reference, the kernel and the error"
    )
    summary = Picture(
        f"{name}.summary",
        partial(draw_summary, shown, title, tile),
        f"{name}: where the errors are, and how large",
    )
    by_input = []
    if (found := result.breakdown) and found.rows:
        draw = partial(draw_breakdown, found, title)
        by_input = [Picture(f"{name}.{found.noun}s", draw, f"{name}: the error by {found.noun}")]
    parts = list(_part_pictures(comparison, findings, in_order=order is None))
    return Album(result, whole, summary, parts, by_input)


def _part_pictures(
    comparison: Comparison, findings: Mapping[int, Finding], in_order: bool
) -> Iterator[Picture]:
    result, noun = comparison.result, comparison.layout.part_name
    if noun is None:
        return
    spans = list(pairwise(comparison.layout.across.edges))
    failing, error = np.asarray(comparison.failing.any(0)), comparison.error.max(0)
    worst = {i: error[a:b].max() for i, (a, b) in enumerate(spans) if failing[a:b].any()}
    for i in sorted(worst, key=lambda i: -worst[i]):
        start, stop = spans[i]
        caption = f"{result.name}, {noun} {i}"
        if in_order and (segments := result.expected.segments):
            if segments.labels and stop - start == 1:
                continue  # the whole tensor's picture shows that one column as well
            caption += f": {segments.label(i)}, {segments.axis}s {start}-{stop - 1}"
        here = {n: f for n, f in findings.items() if i in f.where.get(noun, [i])}
        title = [caption, *(f"Finding {n} ({f.kind}): {f.cause}" for n, f in here.items())]
        yield Picture(f"{result.name}.{noun}{i}", partial(comparison.draw, title, i), caption)
