"""Trace the errors of `out` to the pages that they come from.

If a kernel skips a page, weighs it wrongly or reads another in its place, the error of a row has a
large part along `sum(p * (v - out))` over that page's keys. Other errors point at no page.
"""

from __future__ import annotations

import numpy as np

from ....contract.fault import Breakdown
from ....numerics.arrays import Array
from ..problem import PagedProblem

_MOST_REQUESTS, _MOST_ROWS, _MOST_NOTES = 16, 32, 3
# A page stands out if it has this share of the error, and so many times that of any other.
_LEAST_SHARE, _LEAD = 0.25, 3


@np.errstate(all="ignore")
def by_page(paged: PagedProblem, errors: Array, wrong: Array) -> Breakdown:
    """`errors` and `wrong` are (token, head, dim)."""
    table, size, offsets = paged.table, paged.shape.page_size, paged.packed.offsets_q or ()
    failing: Array = np.asarray(wrong.any(2))
    owners = np.searchsorted(offsets, np.flatnonzero(failing.any(1)), side="right") - 1
    requests = np.unique(owners).tolist()
    rows, shares, labels, notes = [], [], [], []
    for request in requests[:_MOST_REQUESTS]:
        own = slice(offsets[request], offsets[request + 1])
        found = _shares(paged, request, errors[own], failing[own])
        if found is None:
            continue
        pages, length = table.pages_of(request), table.lengths[request]
        rows.append(f"request {request}, {length} keys")
        shares.append(found)
        labels.append(pages)
        at = int(found.argmax())
        if len(found) > 2 and found[at] > max(_LEAST_SHARE, _LEAD * np.sort(found)[-2]):
            notes.append(
                f"in request {request}, {found[at]:.0%} of the error lies along what page "
                f"{pages[at]} adds to out (entry {at} of its table, keys {at * size}-"
                f"{min((at + 1) * size, length) - 1})"
            )
    notes = [*_overflow(paged, requests), *notes[:_MOST_NOTES]]
    return Breakdown("page", "entry of the request's table", rows, shares, labels, notes)


def _shares(paged: PagedProblem, request: int, errors: Array, failing: Array) -> Array | None:
    """For each page, the mean over some failing rows of the share of their squared error."""
    size, group = paged.shape.page_size, paged.shape.group
    pairs = np.argwhere(failing & np.isfinite(errors).all(2) & errors.any(2))
    shares, count = np.zeros(len(paged.table.pages_of(request))), 0
    for row, head in pairs[:: -(-len(pairs) // _MOST_ROWS) or 1].tolist():
        unit, rows = paged.packed.unit((request, head // group)), slice(row, row + 1)
        if not unit.live_rows.start <= row < unit.live_rows.stop:
            continue
        strip = unit.strip(head % group, rows, unit.keys_of(rows, size))
        terms = strip.p.T * (strip.v - strip.out)
        along = np.add.reduceat(terms, np.arange(0, len(terms), size))
        error = errors[row, head] / np.linalg.norm(errors[row, head])
        found = np.nan_to_num((along @ error) ** 2 / (along**2).sum(1))
        shares[strip.keys.start // size :][: len(found)] += found
        count += 1
    return shares / count if count else None


def _overflow(paged: PagedProblem, failing: list[int]) -> list[str]:
    """What a 32-bit offset reads once it overflows is unknown, but not which requests it hits."""
    shape, requests = paged.shape, range(paged.shape.sequences)
    first = 2**31 // (shape.page_size * shape.kv_heads * shape.dim)
    if failing != [b for b in requests if (paged.table.pages_of(b) >= first).any()]:
        return []
    return [
        f"the requests that fail are those with a page of {first} or more, which reaches past "
        "element 2**31 of the cache: check that offsets are computed in 64 bits"
    ] * (0 < len(failing) < len(requests))
