"""The data that a comparison takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..reference.contract.expected import Expected
from ..reference.contract.fault import Breakdown
from ..reference.numerics.arrays import Array
from ..reference.numerics.formats import Format


@dataclass(frozen=True, eq=False)
class Actual:
    """A kernel's tensor. With a `format`, `values / descale` are values of that format, and the
    rounding to it is allowed for."""

    values: Array
    format: Format | None = None
    descale: Array | float = 1.0


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong.

    `where` maps axis names to the indices affected. In a packed tensor it also has the segments'
    name ("sequence") and "offset", the rows counted from the start of their segment. `place` says
    the same in words, and `cause` what was found there. `factor` is that of a gain.
    `params` and `fix` are those of the `Fault`, and `ties` the other kinds that fit as well.
    """

    kind: str
    tensors: tuple[str, ...]
    where: Mapping[str, list[int]]
    place: str
    cause: str
    factor: float | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    fix: str | None = None
    ties: tuple[str, ...] = ()

    @property
    def message(self) -> str:
        return f"{', '.join(self.tensors)}: {self.place}: {self.cause}"


@dataclass(frozen=True, eq=False)
class TensorResult:
    """One tensor's comparison.

    `error` is each element's error in `unit`s: "noise" is one standard deviation, after the bias
    and the output's rounding are taken off; "allowance" is all that is allowed, where there is no
    noise. An element fails above `limit`, and smaller errors fail together if they are too many.
    `affected` marks both kinds. `failing` marks the first, or the second if there is none such.
    `zeros_pass` says that zeros would have passed too, wrongly. `explained` is the largest absolute
    error that would pass at `worst_index`.
    """

    name: str
    ok: bool
    unit: str
    limit: float
    zeros_pass: bool
    actual: Array = field(repr=False)
    expected: Expected = field(repr=False)
    error: Array = field(repr=False)
    failing: Array = field(repr=False)
    affected: Array = field(repr=False)
    worst_index: tuple[int, ...] | None
    explained: float = 0.0
    _sensitivity: Callable[[bool], float | None] | None = field(default=None, repr=False)

    @cached_property
    def sensitivity(self) -> float | None:
        """If it is `ok`, a scale error on the whole tensor that was tried and failed: 0.01 for 1%.
        None if none under 100% is known to."""
        return self._sensitivity(False) if self._sensitivity else None

    @cached_property
    def channel_sensitivity(self) -> float | None:
        """The same for a scale error on one index of the last axis, whichever that is."""
        return self._sensitivity(True) if self._sensitivity and self.sensitivity else None

    @cached_property
    def breakdown(self) -> Breakdown | None:
        """If it fails, its errors by the parts of the inputs, where its operation has such."""
        catalogue, name = self.expected.catalogue, self.expected.name
        if self.ok or not (catalogue and name):
            return None
        return catalogue.breakdown(name, self.actual, self.affected)

    @property
    def worst(self) -> float:
        """The largest error, in `unit`s."""
        return 0.0 if self.worst_index is None else float(self.error[self.worst_index])


@dataclass(frozen=True, eq=False)
class Outcome:
    """`verdict` is "noise", "convention", "fault" or "inconclusive"; only "noise" is `ok`."""

    verdict: str
    findings: tuple[Finding, ...]
    tensors: Mapping[str, TensorResult]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return self.verdict == "noise"
