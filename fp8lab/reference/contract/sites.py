"""A line of a kernel's source that rounds, and what that rounding costs."""

from __future__ import annotations

import linecache
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath


def percent(share: float) -> str:
    if not math.isfinite(share):
        return "NaN or Inf"
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def location(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"

    def __str__(self) -> str:
        source = self.source if len(self.source) <= 100 else f"{self.source[:97]}..."
        return f"{self.location} (`{source}`)" if source else self.location


@dataclass(frozen=True)
class RoundingSite(SourceLine):
    """All that one line rounds to one format: by a cast, a narrow store or narrow arithmetic.

    `format` is a format's name, or "FP8 accumulator" for the sums inside a tensor core. `share`
    gives, for each output, the rms error that this line alone causes, as a fraction of the output's
    rms. The squares of all sites' shares add up to about the square of the whole error. It is empty
    if the kernel was too slow to run once more for this site.

    `clipped` and `flushed` are the fractions of its values that were too large for the format, and
    that became zero. `truncates` says that it rounds toward zero.
    """

    format: str
    share: Mapping[str, float]
    clipped: float
    flushed: float
    truncates: bool = False

    @property
    def largest_share(self) -> float:
        return max(self.share.values(), default=0.0)
