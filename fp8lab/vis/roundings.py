"""What each of a kernel's roundings costs: as text, as a chart, and in its source."""

from __future__ import annotations

import linecache
import math
from collections.abc import Sequence
from itertools import groupby

from ..reference.contract.sites import RoundingSite, percent
from .text import Line, escape

_MOST_LINES, _MOST_BARS, _SOURCE_WIDTH = 3, 12, 60
_CONTEXT = 4  # lines of source shown on each side of a site
_COLOURS = ("#0063a0", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_CELL = "text-align:left;padding:2px 12px 2px 0;vertical-align:middle"


def lines(sites: Sequence[RoundingSite]) -> list[Line]:
    """The costliest few."""
    found = [
        f"{_cost(site)}: {site.format} at {site.location}: {site.source[:_SOURCE_WIDTH]}"
        for site in sites[:_MOST_LINES]
    ]
    if len(sites) > _MOST_LINES:
        found.append(f"and {len(sites) - _MOST_LINES} more in .roundings")
    return [("rounding", words) for words in found]


def _cost(site: RoundingSite) -> str:
    if not site.share:
        return "not measured"
    name = max(site.share, key=lambda name: site.share[name])
    return ", ".join([f"{percent(site.share[name])} of {name}", *_losses(site)])


def _losses(site: RoundingSite) -> list[str]:
    losses = {"clips": site.clipped, "flushes": site.flushed}
    found = [f"{verb} {percent(share)}" for verb, share in losses.items() if share]
    return found + ["truncates"] * site.truncates


def chart(sites: Sequence[RoundingSite]) -> str:
    """A bar for each site and output, in HTML that brings its own style."""
    shown = [site for site in sites if site.share][:_MOST_BARS]
    if not shown:
        return ""
    longest = max((x for s in shown for x in s.share.values() if math.isfinite(x)), default=0) or 1
    rows = []
    for site in shown:
        bars = "".join(
            '<div style="white-space:nowrap;font-size:12px">'
            '<span style="display:inline-block;height:9px;'
            f"background:{_COLOURS[i % len(_COLOURS)]};"
            f'width:{260 * min(share / longest, 1):.0f}px"></span> '
            f"{escape(name)} {percent(share)}</div>"
            for i, (name, share) in enumerate(site.share.items())
            if share
        )
        source = f"<code>{escape(site.source[:_SOURCE_WIDTH])}</code>"
        cells = escape(site.location), escape(site.format), bars, ", ".join(_losses(site)), source
        rows.append("".join(f'<td style="{_CELL}">{cell}</td>' for cell in cells))
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def sources(sites: Sequence[RoundingSite]) -> str:
    """The source round each site, file by file, with the site's cost beside its line."""
    parts = []
    for file, group in groupby(sorted(sites, key=lambda site: site.file), lambda site: site.file):
        own, text = list(group), linecache.getlines(file)
        numbers = {n for s in own for n in range(s.line - _CONTEXT, s.line + _CONTEXT + 1)}
        rows: list[str] = []
        for number in sorted(n for n in numbers if 0 < n <= len(text)):
            if rows and number - 1 not in numbers:
                rows.append("<tr><td></td><td>...</td><td></td></tr>")
            costs = [escape(f"{s.format}: {_cost(s)}") for s in own if s.line == number]
            style = ' style="background:#fff1cc"' if costs else ""
            code = escape(text[number - 1].rstrip().expandtabs())
            rows.append(
                f'<tr{style}><td style="padding:0 12px 0 0;color:#777">{number}</td>'
                f'<td style="padding:0 12px 0 0;white-space:pre-wrap;font-family:monospace">{code}'
                f'</td><td style="padding:0">{"<br>".join(costs)}</td></tr>'
            )
        if rows:
            table = f'<table style="font-size:13px">{"".join(rows)}</table>'
            parts.append(f"<details open><summary>{escape(file)}</summary>{table}</details>")
    return "".join(parts)
