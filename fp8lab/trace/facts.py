"""What a run has shown about a function, beside its results."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from ..reference.numerics.formats import Format


class Untraceable(Exception):
    """The function cannot be run with its roundings under control. The message completes the
    sentence "the kernel ..." or "the reference ...". `formats` are those it had used by then."""

    formats: set[Format]

    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.formats = set()


@dataclass
class Facts:
    """formats: those of the floats that it made, or read from outside.
    read: the names of the tensor arguments that it read, and of those that share their storage.
    outside: the tensors that it read, but neither was given nor made, such as a module's weights.
    steps: the step functions that it applied, such as `floor`, each with its line.
    stuck: the roundings that could not be switched off, each with its line.
    running_sums: for each operator in `RUNNING_SUMS`, the narrow dtype in which it sums, or None.
    saturated: whether a cast to FP8 was given values beyond its range.
    seconds: an estimate of the run's work. It comes from counts and not from a clock, so that
        every decision that rests on it repeats. The run is stopped beyond `most_seconds`.
    """

    most_seconds: float = math.inf
    formats: set[Format] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    outside: list[Any] = field(default_factory=list)
    steps: dict[str, None] = field(default_factory=dict)
    stuck: dict[str, None] = field(default_factory=dict)
    running_sums: list[Any] = field(default_factory=list)
    has_matmul: bool = False
    saturated: bool = False
    seconds: float = 0.0
    stopped: str | None = None

    def spend(self, seconds: float, still_to_come: float = 0.0) -> None:
        self.seconds += seconds
        if self.seconds + still_to_come > self.most_seconds:
            self.stop(
                "is too slow to trace at this size (use smaller inputs, or insist with logic=True)"
            )

    def stop(self, why: str) -> None:
        """The reason is kept, in case the function catches the exception."""
        self.stopped = self.stopped or why
        raise Untraceable(self.stopped)
