"""Long work: share it among threads, and show how far it has come."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_LARGE = 1 << 22  # elements in all, from which threads pay
_MOST_THREADS = 16
_PATIENCE = 2  # seconds
_CHUNK = 1 << 15  # elements, whose temporaries stay in the cache


def parallel_map(function: Callable[[T], R], items: Iterable[T], elements: int) -> list[R]:
    """`map`, in threads if the work covers many `elements`. numpy lets them run side by side."""
    if elements < _LARGE:
        return list(map(function, items))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        return list(pool.map(function, items))


def prefetched(results: Iterable[T], elements: int) -> Iterator[T]:
    """If a result covers many `elements`, a thread computes the next while the caller uses it."""
    if elements < _LARGE:
        yield from results
        return
    left = ([result] for result in results)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, left, None)
        while found := coming.result():
            coming = pool.submit(next, left, None)
            yield found[0]


def row_chunks(shape: tuple[int, ...]) -> list[slice]:
    """Cut a (row, column) array into runs of rows. Their height is a power of two."""
    height = 1 << max(_CHUNK // (shape[1] or 1), 1).bit_length() - 1
    return [slice(start, start + height) for start in range(0, shape[0], height)]


def status(words: str) -> None:
    """A line on stderr that the next one overwrites."""
    print(f"\r{words:79.79}\r", end="", file=sys.stderr, flush=True)


def with_progress(items: Sequence[T], words: str) -> Iterator[T]:
    """On a terminal, once the loop has taken a while, count its steps in the `{}` of `words`."""
    start, shown = time.monotonic(), False
    for done, item in enumerate(items):
        if time.monotonic() - start > _PATIENCE and sys.stderr.isatty():
            status(words.format(f"{done} of {len(items)}"))
            shown = True
        yield item
    if shown:
        status("")
