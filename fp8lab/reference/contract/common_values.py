"""Numbers that keep turning up in kernels' faults: tile sizes, and factors applied wrongly."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import combinations

from .limits import SAME_FACTOR

TILES = (16, 32, 64, 128, 256)
_FACTORS = {
    "2, as between an fn format and its fnuz twin": 2.0,
    "4, as when two operands mix up fn and fnuz": 4.0,
    "ln 2, as between exp and exp2": math.log(2),
}


def with_ratios(descales: Mapping[str, float]) -> dict[str, float]:
    """The descales by description, together with the ratio and the product of each two."""
    factors = {f"{name}'s descale": x for name, x in descales.items()}
    for (a, x), (b, y) in combinations(descales.items(), 2):
        if y and 1 not in (x, y):
            factors |= {f"{a}'s descale over {b}'s": x / y, f"{a}'s descale times {b}'s": x * y}
    return factors


def likely_sources(factor: float, known: Mapping[str, float]) -> list[str]:
    """Descriptions of the common or `known` numbers, or their reciprocals, that equal `factor`."""
    candidates = {"a flipped sign": -1.0}
    for words, x in (_FACTORS | dict(known)).items():
        if x > 0 and abs(math.log(x)) > 2 * SAME_FACTOR:
            candidates |= {words: x, f"1 over {words}": 1 / x}
    return [w for w, x in candidates.items() if math.isclose(factor, x, rel_tol=SAME_FACTOR)]


def tiles_by_effect(effect: Callable[[int], Hashable]) -> list[tuple[int, ...]]:
    """The usual tile sizes in groups. A result cannot tell apart those with the same `effect`."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for tile in TILES:
        alike[effect(tile)].append(tile)
    return [tuple(tiles) for tiles in alike.values()]


def tile_words(tiles: Sequence[int]) -> str:
    *others, last = map(str, tiles)
    return f"tile size {', '.join(others)} or {last}" if others else f"tile size {last}"
