"""Threads, chunks and a progress line, for long computations."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_LARGE = 1 << 22  # threads are only worth it from this many elements
_MOST_THREADS = 16
_SECONDS_BETWEEN_PROGRESS = 5
_CHUNK = 1 << 16  # elements, whose temporaries stay in the cache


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
    remaining = ([result] for result in results)  # each in a list, so that None marks the end
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, remaining, None)
        while found := coming.result():
            coming = pool.submit(next, remaining, None)
            yield found[0]


def row_chunks(shape: tuple[int, ...]) -> list[slice]:
    """Cut a (row, column) array into runs of rows. Their height is a power of two."""
    height = 1 << max(_CHUNK // (shape[1] or 1), 1).bit_length() - 1
    return [slice(start, start + height) for start in range(0, shape[0], height)]


def row_bands(shape: tuple[int, ...], step: int) -> list[list[slice]]:
    """`row_chunks` in a group for each thread. Each group starts at a multiple of `step` rows."""
    chunks = row_chunks(shape)
    threads = min(os.cpu_count() or 1, _MOST_THREADS) if shape[0] * shape[1] >= _LARGE else 1
    count = -(-len(chunks) // (threads * step)) * step
    return [chunks[start : start + count] for start in range(0, len(chunks), count)]


def status(text: str) -> None:
    """A line on stderr that the next one overwrites."""
    print(f"\r{text:79.79}\r", end="", file=sys.stderr, flush=True)


def with_progress(items: Iterable[T], template: str, total: int = 0) -> Iterator[T]:
    """Every few seconds, count the loop's steps on stderr, in the `{}` of `template`. On a terminal
    each line overwrites the last. `total` is for items that have no length."""
    total = len(items) if isinstance(items, Sized) else total
    shown = start = time.monotonic()
    for done, item in enumerate(items):
        if done and time.monotonic() - shown >= _SECONDS_BETWEEN_PROGRESS:
            shown, text = time.monotonic(), "fp8lab: " + template.format(f"{done:,} of {total:,}")
            if sys.stderr.isatty():
                status(text)
            else:
                print(text, file=sys.stderr, flush=True)
        yield item
    if shown != start and sys.stderr.isatty():
        status("")
