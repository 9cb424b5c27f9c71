"""What an operation knows about the mistakes that its kernels make.

`diff` finds a failing place and hands it over as a `Clue`. The operation answers with `Fault`s:
itself, done wrong in one way each. `diff` claims one only if the kernel is within noise of it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING

from ..numerics.arrays import Array

if TYPE_CHECKING:
    from .expected import Expected, Place

TILES = (16, 32, 64, 128, 256)
COMMON_FACTORS = {
    "2, as between an fn format and its fnuz twin": 2.0,
    "4, as when two operands mix up fn and fnuz": 4.0,
    "ln 2, as between exp and exp2": math.log(2),
}
_CLOSE = 0.012


@dataclass(frozen=True)
class Clue:
    """A sample of the tensor `name` where it fails: some `rows` of the slice at `place`. `index`
    picks the sample, as (row, column), from the whole tensor. `actual` has the kernel's tensors."""

    name: str
    place: Place
    rows: slice
    index: tuple[Array, ...]
    actual: Mapping[str, Array]
    failing: Collection[str]


@dataclass(frozen=True)
class Fault:
    """`message` says what the kernel does, and what to change.

    `glance()` gives the clue's sample under this fault, cheaply. `results(places)` gives tensors
    with their budgets, valid at least on those (tensor, slice). Of them, all that are in `checks`
    must match the kernel's. A `legitimate` one is a convention.
    """

    kind: str
    message: str
    glance: Callable[[], Array]
    results: Callable[[Sequence[tuple[str, Place]]], Mapping[str, Expected]]
    checks: Collection[str]
    legitimate: bool = False


class Suspects:
    """Shared by the tensors of one result, which it knows by their `Expected.name`."""

    def lead(self, failing: Sequence[str]) -> str | None:
        """The failing tensor that is likeliest to show the cause, and not its effect."""
        return failing[0]

    def effects(self, failing: Collection[str]) -> Collection[str]:
        """The failing tensors that are computed from another failing one."""
        return ()

    def stage(self, name: str) -> str:
        """Tensors of one stage are replayed together."""
        return ""

    def faults(self, clue: Clue) -> Iterable[Fault]:
        """The likeliest first."""
        return ()

    def factors(self, name: str, place: Place) -> Mapping[str, float]:
        """The numbers that a slice may have been multiplied or divided by, by mistake."""
        return {}

    def blame(self, failing: Collection[str], passing: Collection[str]) -> str | None:
        """What it says that just these tensors fail."""
        return None


def with_ratios(descales: Mapping[str, float]) -> dict[str, float]:
    """Descales, with the ratio and the product of each two."""
    factors = {f"{name}'s descale": x for name, x in descales.items()}
    for (a, x), (b, y) in combinations(descales.items(), 2):
        if y and 1 not in (x, y):
            factors |= {f"{a}'s descale over {b}'s": x / y, f"{a}'s descale times {b}'s": x * y}
    return factors


def likely_sources(factor: float, known: Mapping[str, float]) -> list[str]:
    """Words for the known numbers, or their reciprocals, that `factor` is close to."""
    found = ["a flipped sign"] if math.isclose(factor, -1, rel_tol=_CLOSE) else []
    for words, x in (COMMON_FACTORS | dict(known)).items():
        if x > 0 and abs(math.log(x)) > 2 * _CLOSE:
            for text, value in ((words, x), (f"1 over {words}", 1 / x)):
                found += [text] * math.isclose(factor, value, rel_tol=_CLOSE)
    return found


def distinct_tiles(effect: Callable[[int], Hashable]) -> Iterator[tuple[int, str]]:
    """One tile size for each different `effect`, with words for all the sizes that have it."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for tile in TILES:
        alike[effect(tile)].append(tile)
    for tiles in alike.values():
        yield tiles[0], tile_words(tiles)


def tile_words(tiles: Sequence[int]) -> str:
    *others, last = map(str, tiles)
    return f"tile size {', '.join(others)}{' or ' * bool(others)}{last}"
