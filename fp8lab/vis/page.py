"""A report as HTML that needs no other file and no script. All text from users is escaped."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ..diff import Outcome, TensorResult
from ..reference.contract.sites import RoundingSite
from . import roundings
from .text import Line, escape, plain, times

if TYPE_CHECKING:  # they load matplotlib, which a passing check must not
    from .canvas import Picture
    from .images import Album

_MOST_OPEN_ROWS = 30
_MEANINGS = {
    "noise": "Rounding explains every difference.",
    "convention": "The kernel is right under another convention or recipe.",
    "fault": "Rounding does not explain the difference.",
    "inconclusive": "Nothing fails, but the check is too weak: all zeros would pass too.",
}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1b1b; background: #fff;
       max-width: 1300px; margin: 0 auto; padding: 8px 20px 60px; }
h1 { margin-bottom: 0; color: #b23c00; } h1.noise { color: #0063a0; }
h1 + p { margin-top: 0; } h2 { margin-top: 1.6em; border-bottom: 1px solid #ccc; }
h2, td, summary, figcaption { overflow-wrap: anywhere; }
pre { background: #f4f4f4; padding: 12px; font-size: 13px; white-space: pre-wrap; }
table { border-collapse: collapse; } td:nth-child(-n+2) { overflow-wrap: normal; }
th, td { text-align: left; vertical-align: top; padding: 4px 18px 4px 0; }
th { border-bottom: 1px solid #ccc; }
figure { margin: 18px 0; } figcaption { font-weight: 600; }
img { max-width: 100%; } summary { cursor: pointer; padding: 4px 0; }
"""
_READING = (
    "The pictures show each error as a multiple of what rounding explains (or of what is allowed, "
    "as with atol and rtol), after subtracting the rounding of the result to its dtype. So 1 is "
    "the limit: grey is within it, and yellow to red is over it. Grey elements can fail together, "
    "if too many are near the limit or if they are consistently too large or too small. A blue box "
    "marks each finding, and a ring marks the worst element."
)
_ROUNDINGS = (
    "Each line of the kernel that rounds, with the error that it alone gives each output, as a "
    "share of that output's size (rms). Their squares add up to about that of the whole error."
)


def image(png: bytes, caption: str) -> str:
    data = base64.b64encode(png).decode()
    return (
        f'<img alt="{escape(caption)}" style="max-width:100%" src="data:image/png;base64,{data}">'
    )


def fragment(text: str, pictures: Iterable[Picture], sites: Sequence[RoundingSite] = ()) -> str:
    """Text and pictures for a notebook. `text` must have been through `printable`."""
    images = "".join(image(picture.png(), picture.caption) for picture in pictures)
    style = "white-space:pre-wrap;font-family:monospace;font-size:13px;line-height:1.3"
    return f'<pre style="{style}">{html.escape(text)}</pre>{images}{roundings.chart(sites)}'


def document(
    outcome: Outcome,
    lines: Sequence[Line],
    albums: Sequence[Album],
    pngs: Mapping[int, bytes],
    sites: Sequence[RoundingSite] = (),
    overview: Sequence[Picture] = (),
) -> str:
    """The whole page. `pngs` holds each picture that could be drawn, under `id(picture)`."""
    verdict = escape(outcome.verdict)
    anchors = {album.result.name: f"tensor{i}" for i, album in enumerate(albums)}
    body = [
        f'<h1 class="{verdict}">{verdict.upper()}</h1>',
        f"<p>{_MEANINGS.get(outcome.verdict, '')}</p>",
        f"<pre>{html.escape(plain(lines))}</pre>",
    ]
    body += [image(pngs[id(x)], x.caption) for x in overview if id(x) in pngs]
    if outcome.findings:
        rows = [
            list(map(escape, (n, f.kind, ", ".join(f.tensors), f.place, f.cause)))
            for n, f in enumerate(outcome.findings, 1)
        ]
        body += ["<h2>Findings</h2>", _table(("", "kind", "tensors", "where", "cause"), rows)]
    rows = [_tensor_row(result, anchors.get(name)) for name, result in outcome.tensors.items()]
    titles = ("tensor", "result", "shape", "failing elements", "largest error")
    table = _table(titles, rows)
    if len(rows) > _MOST_OPEN_ROWS:
        table = f"<details><summary>all {len(rows)}</summary>{table}</details>"
    body += ["<h2>Tensors</h2>", table]
    if sites:
        body += ["<h2>Roundings</h2>", f"<p>{_ROUNDINGS}</p>", roundings.chart(sites)]
        body.append(roundings.sources(sites))
    if albums:
        body.append(f"<p>{_READING}</p>")
    for album in albums:
        body.append(f'<h2 id="{anchors[album.result.name]}">{escape(album.result.name)}</h2>')
        for picture in album.pictures:
            if id(picture) not in pngs:
                continue
            shown, caption = image(pngs[id(picture)], picture.caption), escape(picture.caption)
            if picture in album.parts:
                body.append(f"<details><summary>{caption}</summary>{shown}</details>")
            else:
                body.append(f"<figure><figcaption>{caption}</figcaption>{shown}</figure>")
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="generator" content="fp8lab">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>fp8lab: {verdict}</title><style>{_STYLE}</style></head>\n<body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _tensor_row(result: TensorResult, anchor: str | None) -> list[str]:
    name, expected = escape(result.name), result.expected
    shape = ", ".join(
        f"{axis} ({n})" for axis, n in zip(expected.axes, expected.shape, strict=True)
    )
    return [
        f'<a href="#{anchor}">{name}</a>' if anchor else name,
        "ok" if result.ok else "<b>fails</b>",
        escape(shape or "one number"),
        f"{int(result.failing.sum()):,} of {result.failing.size:,}",
        escape(times(result)),
    ]


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells must be escaped already."""
    head = "".join(f"<th>{title}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>\n" for row in rows)
    return f"<table><tr>{head}</tr>\n{body}</table>"
