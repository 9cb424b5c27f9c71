"""Switch the roundings of chosen source lines on, and count what they do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..reference.contract.sites import SourceLine
from ..reference.numerics.formats import Format
from .dither import Dither, to_bits

ACCUMULATOR = "FP8 accumulator"
Site = tuple[SourceLine, str]  # a line, and the name of the format that it rounds to


@dataclass
class Tally:
    """Counts of one site's values. The `subnormal` ones lost bits for being too small."""

    values: int = 0
    changed: int = 0
    clipped: int = 0
    flushed: int = 0
    subnormal: int = 0
    truncates: bool = False


class Switches:
    """`on` lists the sites that round, or is None for all of them. `way` says how they round:

    "real": as the hardware does. Only this way is tallied.
    "ideal": to nearest and with no limit to the range, as a perfectly scaled cast would.
    A `Dither`: at random scales.
    """

    def __init__(
        self,
        on: Collection[Site] | None = None,
        way: Literal["real", "ideal"] | Dither = "real",
    ) -> None:
        self._on, self._way = on, way
        self.tallies: dict[Site, Tally] = defaultdict(Tally)

    def rounded(
        self,
        x: Tensor,
        format: Format,
        line: SourceLine,
        cast: Callable[[], Tensor],
        truncates: bool = False,
    ) -> Tensor:
        site = line, format.name
        if self._on is not None and site not in self._on:
            return x
        if isinstance(self._way, Dither):
            return self._way.rounded(x, format)
        if self._way == "ideal":
            return to_bits(x, format.mantissa_bits)
        real, sizes, tally = cast(), x.abs(), self.tallies[site]
        changed = (real != x) & x.isfinite()
        beyond = format.max * (1 + 2.0 ** -(format.mantissa_bits + 2))
        tally.values += x.numel()
        tally.changed += int(changed.count_nonzero())
        tally.clipped += int((changed & (sizes > min(beyond, torch.finfo(x.dtype).max))).sum())
        tally.flushed += int((changed & (real == 0)).count_nonzero())
        tally.subnormal += int((changed & (sizes < 2.0**format.min_exponent)).count_nonzero())
        tally.truncates |= truncates
        return real

    def models_accumulator(self, line: SourceLine) -> bool:
        site = line, ACCUMULATOR
        if self._on is not None and site not in self._on:
            return False
        self.tallies[site].values += 1
        self.tallies[site].changed += 1
        return True
