"""The settings of one run, which its torch operations and its Triton kernels share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..reference.contract.sites import SourceLine
from ..reference.numerics.formats import Format
from .dither import Dither
from .facts import Facts
from .lines import Lines
from .shadows import Shadows
from .switches import Switches

# Takes an operator's name, its line, the operator and its float32 arguments, and gives its result.
Edit = Callable[[str, SourceLine, Any, list[Any], dict[str, Any]], Any]


@dataclass
class Controls:
    """What one run does to the function, and where it keeps what it finds. `Program` explains
    `saturates` and `fill`."""

    facts: Facts
    lines: Lines
    shadows: Shadows
    switches: Switches | None = None
    dither: Dither | None = None
    edit: Edit | None = None
    saturates: bool = True
    fill: float = 0.0

    def narrowed(
        self, x: Tensor, format: Format, cast: Callable[[], Tensor], truncates: bool = False
    ) -> Tensor:
        """What stands for `x` in a narrow format, where the hardware would give `cast()`."""
        if self.switches:
            x = self.switches.rounded(x, format, self.lines.current(), cast, truncates)
        if format.bits <= 8 and self.saturates and (x.abs() > format.max).any():
            self.facts.saturated = True
            return x.clamp(-format.max, format.max)
        return x
