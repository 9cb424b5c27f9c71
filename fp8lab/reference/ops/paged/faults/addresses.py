"""Faults in where a kernel looks for a key: in the table, and in the offset that it makes of it.

A page number outside the cache is taken modulo the count of pages. What a GPU finds there is not
known, so such a fault is named only if the kernel's results match all the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ....contract.common_values import TILES
from ....contract.fault import Fault
from ....numerics.arrays import Array
from ...attention.exact import Unit
from ...attention.faults.rerun import fault, with_keys
from ...attention.problem import Key, Problem
from ..arguments import CACHE_AXES, PagedShape
from ..cache import Address
from ..problem import PagedProblem

# From a request, the numbers of its keys and their right address: the address that is read.
Misreading = Callable[[int, Array, Address], Address]


def faults(paged: PagedProblem) -> Iterator[Fault]:
    for kind, found in (("page_table", _of_the_table), ("wrapped_offset", _wrapped_slots)):
        for variety, message, misreading in found(paged):
            yield fault(paged.packed, kind, variety, message, partial(_read, paged, misreading))
    yield from _wrapped_pages(paged)
    shape = paged.shape
    if shape.page_size > 1 and shape.kv_heads > 1:
        axes = {name: f"({', '.join(axes)})" for name, axes in CACHE_AXES.items()}
        own = axes.pop(shape.cache_layout)
        message = f"the cache is read as {axes.popitem()[1]}, but it is {own}: use its strides"
        edit = partial(_read, paged, lambda request, keys, at: in_other_layout(shape, at))
        yield fault(paged.packed, "cache_layout", "swapped", message, edit)


def in_other_layout(shape: PagedShape, at: Address) -> Address:
    """The rows that the strides of the other layout lead to."""
    if shape.cache_layout == "nhd":
        slot, head = divmod(at.head * shape.page_size + at.slot, shape.kv_heads)
    else:
        head, slot = divmod(at.slot * shape.kv_heads + at.head, shape.page_size)
    return Address(at.page, slot, head)


def _of_the_table(paged: PagedProblem) -> Iterator[tuple[str, str, Misreading]]:
    table, size, width = paged.table, paged.shape.page_size, paged.shape.table_width
    counts = -(-table.lengths // size)
    starts, most = np.cumsum(counts) - counts, int(counts.max())

    def page(of_entry: Callable[[int, Array], Array]) -> Misreading:
        return lambda request, keys, at: at._replace(page=of_entry(request, keys // size))

    for how, first in (
        ("every request reads pages 0, 1, 2 and so on", np.zeros_like(starts)),
        (f"request b reads the pages from {width} * b on", width * np.arange(len(counts))),
        ("each request reads the pages that follow those of the one before", starts),
    ):
        message = f"the table is ignored, and {how}: look up every page"
        yield "ignored", message, page(partial(_counted_from, first))
    message = "only a request's first page is looked up, and the next ones are taken to follow it"
    yield "first_entry", message, page(partial(_counted_from, table.entries[:, 0]))
    for step, when, change in ((1, "late", "high"), (-1, "early", "low")):
        message = f"the table is read one entry too {when}: key j is in entry j // {size}"

        def moved(bound: Callable[[int, Array], Array], step: int = step) -> Misreading:
            return page(lambda request, i: table.entry(request, bound(request, i + step)))

        # At the end of a row, a kernel may read on, or clamp the index, or wrap it.
        yield when, message, moved(lambda request, i: i)
        yield when, message, moved(lambda request, i: i.clip(0, counts[request] - 1))
        yield when, message, moved(lambda request, i: i % max(counts[request], 1))
        yield when, message, moved(lambda request, i: i % width)
        message = f"each page number is one too {change}: the table's numbers count from 0"
        yield change, message, page(lambda r, i, step=step: table.entry(r, i) + step)  # type: ignore[misc]
    if len(counts) > 1:
        message = "every request reads the first row of the table: add the request's stride"
        yield "first_row", message, page(lambda request, i: table.entry(0, i))
        message = f"the table's rows are taken to be {most} entries apart: they are {width}"
        yield "row_stride", message, page(lambda request, i: table.entry(0, request * most + i))
    for tile in (tile for tile in TILES if tile > size):
        message = (
            f"the table is read once for each tile of {tile} keys, which then runs on into the "
            f"next page of the cache: look it up every {size} keys"
        )
        yield "once_a_tile", message, partial(_once_a_tile, paged, tile, True)


def _wrapped_slots(paged: PagedProblem) -> Iterator[tuple[str, str, Misreading]]:
    size = paged.shape.page_size
    for tile in TILES:
        if tile > size:
            message = (
                f"the slot wraps at {size} but the page changes only every {tile} keys, so a "
                "tile reads its first page over and over: look up the table for every page"
            )
            yield "in_a_page", message, partial(_once_a_tile, paged, tile, False)
        elif tile < size:
            message = f"the slot wraps at the tile size {tile}: it is the key's number % {size}"
            yield "at_a_tile", message, partial(_slot, lambda keys, tile=tile: keys % tile)
    if size & (size - 1):
        message = f"the slot is the key's number & {size - 1}, but {size} is no power of two: use %"
        yield "bit_mask", message, partial(_slot, lambda keys: keys & (size - 1))


def _wrapped_pages(paged: PagedProblem) -> Iterator[Fault]:
    """One fault for all the limits under which the same values are read, as no result tells them
    apart. Limits are counted in rows of the cache."""
    shape = paged.shape
    last = max(paged.table.pages_of(b).max(initial=0) for b in range(shape.sequences))
    last, rows = min(int(last), shape.pages), shape.page_size * shape.kv_heads
    of_pages = [2**bits * rows for bits in range(2, last.bit_length())]
    powers = range(rows.bit_length(), (last * rows).bit_length() if rows & (rows - 1) else 0)
    groups: list[list[int]] = []
    for limit in (*of_pages, *(2**bits for bits in powers)):
        if alike := next((x for x in groups if _read_alike(paged, x[0], limit)), None):
            alike.append(limit)
        else:
            groups.append([limit])
    for group in groups:
        pages = [x // rows for x in group if x in of_pages]
        elements = [x * shape.dim for x in group if x not in of_pages]
        ways = [f"page numbers wrap at {_one_of(pages)}"] if pages else []
        ways += [f"offsets wrap at element {_one_of(elements)} of the cache"] if elements else []
        which = f", which is element {group[0] * shape.dim} of the cache"
        message = ", or ".join(ways) + which * (len(pages) == len(group) == 1)
        message += ": compute the offset of a page in 64 bits"
        edit = partial(_read, paged, partial(_wrap, shape, group[0]))
        yield fault(paged.packed, "wrapped_offset", "page", message, edit)


def _read_alike(paged: PagedProblem, *limits: int) -> bool:
    """Whether offsets that wrap at either of two limits lead to the same keys and values."""
    for key in paged.packed.unit_keys():
        keys = np.arange(paged.table.lengths[key[0]])
        a, b = (_wrap(paged.shape, x, key[0], keys, paged.address(key, keys)) for x in limits)
        if not np.array_equal(a, b) and not all(
            np.array_equal(x.values(a), x.values(b), equal_nan=True) for x in paged.caches.values()
        ):
            return False
    return True


def _one_of(numbers: Sequence[int]) -> str:
    """Numbers that rise by factors of two, perhaps with gaps."""
    if len(numbers) > 2 and numbers[-1] == numbers[0] << (len(numbers) - 1):
        return f"{numbers[0]} or a doubling of it up to {numbers[-1]}"
    return " or ".join(map(str, numbers))


def _counted_from(first: Array, request: int, entries: Array) -> Array:
    return np.asarray(first[request] + entries)


def _once_a_tile(
    paged: PagedProblem, tile: int, runs_on: bool, request: int, keys: Array, at: Address
) -> Address:
    size = paged.shape.page_size
    entries = keys // tile * tile // size
    return at._replace(
        page=paged.table.entry(request, entries) + runs_on * (keys // size - entries)
    )


def _slot(slot_of: Callable[..., Array], request: int, keys: Array, at: Address) -> Address:
    return at._replace(slot=slot_of(keys))


def _wrap(shape: PagedShape, rows: int, request: int, keys: Array, at: Address) -> Address:
    """The cache's rows, counted as they lie in memory, wrap after so many."""
    axes = CACHE_AXES[shape.cache_layout][:3]
    counts = {"page": shape.pages, "slot": shape.page_size, "head": shape.kv_heads}
    sizes = [counts[axis] for axis in axes]
    row = np.ravel_multi_index([getattr(at, axis) for axis in axes], sizes)
    return Address(**dict(zip(axes, np.unravel_index(row % rows, sizes), strict=True)))


def _read(
    paged: PagedProblem, misreading: Misreading, unit: Unit, problem: Problem, key: Key
) -> Unit:
    keys = np.arange(unit.sizes[2])
    at = misreading(key[0], keys, paged.address(key, keys))
    at = at._replace(page=at.page % paged.shape.pages)
    return with_keys(unit, lambda use, x: paged.caches[use[0]].values(at))
