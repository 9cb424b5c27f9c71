"""The data of a report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..diff import Actual, Outcome
from ..reference.contract.sites import RoundingSite


@dataclass(frozen=True, eq=False, repr=False)
class Judged(Outcome):
    """An outcome with all that its files need. `Report` adds the methods that users call."""

    not_checked: tuple[str, ...] = ()
    logic: str = "not run"
    roundings: tuple[RoundingSite, ...] = ()
    _stored: Mapping[str, Actual] = field(default_factory=dict)  # with the format of each
