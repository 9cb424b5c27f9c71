"""The data of a report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..diff import Actual, Outcome
from ..reference.contract.sites import RoundingSite
from ..vis import roundings, text

if TYPE_CHECKING:  # it loads matplotlib
    from ..vis.canvas import Picture


@dataclass(frozen=True, eq=False, repr=False)
class Judged(Outcome):
    """An outcome with all that its files need. `Report` adds the methods that users call."""

    not_checked: tuple[str, ...] = ()
    logic: str = "not run"
    roundings: tuple[RoundingSite, ...] = ()
    _stored: Mapping[str, Actual] = field(default_factory=dict)  # with the format of each

    # The report on a whole model replaces these.

    def _words(self) -> list[text.Line]:
        return text.lines(self, self.not_checked) + roundings.lines(self.roundings)

    def _overview(self) -> list[Picture]:
        """Pictures of the whole check, which come before those of single tensors."""
        return []

    def _more_json(self) -> dict[str, Any]:
        return {}
