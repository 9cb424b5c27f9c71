"""What a tensor should hold, and how far rounding may move it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..numerics.arrays import Array, as_floats, as_offsets, on_host
from ..numerics.formats import Format
from .rounded import as_formats, budget, replayed
from .suspects import Clue, Suspects

# One slice of a tensor, such as {"sequence": 2, "head": 0}.
Place = Mapping[str, int]


@dataclass(frozen=True)
class Segments:
    """An axis cut at `offsets` into parts, each called a `name`."""

    axis: str
    offsets: tuple[int, ...]
    name: str = "sequence"


@dataclass(frozen=True)
class Storage:
    """The kernel rounds this result to `format`, with one descale, which may be unknown. It may
    hand over the codes, or their values in a wider dtype."""

    format: Format
    descale: float | None = None


@dataclass(frozen=True)
class Variant:
    """The same tensor under another legitimate convention.

    `result(place)` computes it for one slice, marking the rest as not valid; `result(None)`
    computes all of it. `message` gives the argument that selects it, and is the same for all
    the tensors of one result. `glance` gives just a clue's sample, cheaply.
    """

    kind: str
    message: str
    result: Callable[[Place | None], Expected]
    glance: Callable[[Clue], Array] | None = None


class Expected:
    """The exact value of a tensor, with a budget for the roundings on the way to it.

    `noise` is the standard deviation of the random error and `bias` a bound on the one-sided
    error; the last rounding, to the output's dtype, is part of neither. `axes` names the axes.
    `segments` cuts one of them, as `Segments` or as `cu_seqlens`. Elements that are not `valid`
    are not judged.

    A reference may add:

    emulate: gives `.emulated`.
    replay: draws a stack of errors for one slice, so that roundings that fall alike are not taken
        for a fault. They cannot excuse an error of more than `reach` deviations.
    variants: itself under other conventions.
    hint: for a moderate mismatch that nothing explains.
    storage: that of an FP8 result.
    coverage: says how much was solved, if not all.
    caveat: says what a passing verdict does not show.
    lean: the part of the bias that can only have this array's sign.
    suspects: know its kernels' mistakes, and know this tensor by its `name`.
    """

    def __init__(
        self,
        exact: Any,
        *,
        noise: Any = None,
        bias: Any = None,
        axes: Sequence[str] | None = None,
        segments: Any = None,
        valid: Any = None,
        emulate: Callable[[], Array] | None = None,
        replay: Callable[[Place], Array] | None = None,
        variants: Sequence[Variant] = (),
        hint: str | None = None,
        storage: Storage | None = None,
        coverage: str | None = None,
        caveat: str | None = None,
        lean: Array | None = None,
        reach: float = math.inf,
        name: str | None = None,
        suspects: Suspects | None = None,
    ) -> None:
        self.exact: Array = as_floats(exact, "exact", integers=True).astype(np.float64, copy=False)
        self.valid = None if valid is None else self._spread(on_host(valid).astype(bool), "valid")
        self.noise = None if noise is None else self._budget(noise, "noise")
        self.bias = None if bias is None else self._budget(bias, "bias")
        self.axes = _axis_names(axes, self.exact.ndim, segments is not None)
        self.segments = None if segments is None else self._segments(segments)
        self.replay, self.variants, self.hint = replay, tuple(variants), hint
        self.storage, self._emulate = storage, emulate
        self.coverage, self.caveat = coverage, caveat
        self.lean, self.reach, self.name, self.suspects = lean, reach, name, suspects

    @classmethod
    def rounded(cls, y: Any, via: Sequence[Format | str] = (), **frame: Any) -> Expected:
        """For an operation of your own, computed in float32: `y` is its float64 result.

        `via` lists each rounding to a narrower format on the way, at any scale, but not the last,
        which `actual`'s dtype gives. An FP8 one is taken to be scaled to its range. `frame` is
        `axes`, `segments` and `valid`.
        """
        formats, exact = as_formats(via), as_floats(y, "y", integers=True).astype(np.float64)
        noise, bias = budget(exact, formats)
        made = cls(exact, noise=noise, bias=bias, **frame)
        if any(format.bits <= 8 for format in formats):
            made.replay = lambda place: replayed(exact[made.index(place)], formats)
        return made

    def index(self, place: Place) -> tuple[Any, ...]:
        """Where a slice lies."""
        index: list[Any] = [place.get(axis, slice(None)) for axis in self.axes]
        if (segments := self.segments) and segments.name in place:
            span = segments.offsets[place[segments.name] :][:2]
            index[self.axes.index(segments.axis)] = slice(*span)
        return (*index, ...)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.exact.shape

    @cached_property
    def emulated(self) -> Array:
        """The value with the recipe's roundings, before that of the output's dtype."""
        return self._emulate() if self._emulate else self.exact

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.exact, dtype) if copy else np.asarray(self.exact, dtype)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{axis}={n}" for axis, n in zip(self.axes, self.shape, strict=True))
        return f"Expected({sizes})"

    def _spread(self, values: Array, name: str) -> Array:
        try:
            return np.broadcast_to(values, self.shape)
        except ValueError:
            raise ValueError(
                f"{name} must broadcast to exact's shape {self.shape}, got {values.shape}"
            ) from None

    def _budget(self, given: Any, name: str) -> Array:
        values = self._spread(as_floats(given, name, integers=True), name)
        wrong = ~((values >= 0) & (values < np.inf)) & np.isfinite(self.exact)
        if self.valid is not None:
            wrong &= self.valid
        if wrong.any():  # a NaN in the budget would let everything pass
            raise ValueError(f"{name} must be finite and not negative, got {values[wrong][0]}")
        return values

    def _segments(self, given: Any) -> Segments:
        if not isinstance(given, Segments):
            rows = "token" if "token" in self.axes or not self.axes else self.axes[0]
            given = Segments(rows, given)
        if given.axis not in self.axes:
            raise ValueError(f"segments must cut one of the axes {self.axes}, got {given.axis!r}")
        total = self.shape[self.axes.index(given.axis)]
        return Segments(given.axis, as_offsets(given.offsets, total, "segments"), given.name)


def _axis_names(axes: Sequence[str] | None, rank: int, segmented: bool) -> tuple[str, ...]:
    if axes is None:
        if segmented and rank == 3:
            return ("token", "head", "dim")
        known = {1: ("index",), 2: ("row", "column")}
        return known.get(rank, tuple(f"axis {i}" for i in range(rank)))
    names = tuple(axes)
    if len(names) != rank or len(set(names)) != rank or not all(isinstance(n, str) for n in names):
        raise ValueError(f"axes must be {rank} different names, one for each axis, got {axes!r}")
    return names
