"""What a tensor should hold, and how far rounding may move it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy as shallow_copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..numerics.arrays import Array, as_floats, as_offsets, on_host
from ..numerics.formats import Format
from .membership import Membership
from .rounded import as_formats, budget, replayed

# One slice of a tensor, such as {"sequence": 2, "head": 0}.
Place = Mapping[str, int]

_ROUNDED_HINT = (
    "Expected.rounded takes each rounding to act on the result itself. One that acts on the terms "
    "of a sum or a matmul errs more. For a reference in torch, expect(ref, *inputs) follows each"
)


@dataclass(frozen=True)
class Segments:
    """An axis cut at `offsets` into parts, such as packed sequences. `name` says what they are.
    `labels` may describe each part, in place of its length. Where there is little room, a label
    ends at its first comma."""

    axis: str
    offsets: tuple[int, ...]
    name: str = "sequence"
    labels: tuple[str, ...] = ()

    def label(self, part: int) -> str:
        start, stop = self.offsets[part : part + 2]
        return self.labels[part] if self.labels else f"length {stop - start}"


@dataclass(frozen=True)
class Storage:
    """The kernel rounds this result to `format`. It may hand over the codes, or their values in a
    wider dtype. There is one `descale`, which may be unknown, unless `block` says which elements
    share one: the descales are then judged too, against `descales`."""

    format: Format
    descale: float | None = None
    block: tuple[int, ...] | None = None
    descales: Expected | None = None


@dataclass(frozen=True)
class Variant:
    """A convention for one tensor. An `Operation` gives a `Fault` with a `fix` instead.

    `result(place)` computes the tensor for one slice, marking the rest as not valid, and
    `result(None)` computes all of it. `message` gives the argument that selects the convention,
    and is the same for all tensors of one result. `glance(sample)` is as `Rerun.preview`.
    """

    kind: str
    message: str
    result: Callable[[Place | None], Expected]
    glance: Callable[[Any], Array] | None = None


class Expected:
    """The exact value of a tensor, with a budget for the roundings on the way to it.

    `noise` is the standard deviation of the random error, and `bias` a bound on the one-sided
    error. Neither includes the rounding to the output's dtype. `axes` names the axes. `segments`
    cuts one of them, as `Segments` or as `cu_seqlens`. Only `valid` elements are judged.

    A reference may add:

    signed_bias: the part of the bias that can go only one way, with the sign of that way.
    emulate: computes `.emulated`.
    replay: draws a stack of errors for one slice, so that equal values, which round alike, are not
        taken for a fault. Replays cannot excuse an error of more than `replay_limit` deviations.
    storage: the narrow format in which the kernel stores the result.
    membership: groups along one axis, such as experts, by which failures are located and drawn.
    hint: advice for a moderate mismatch that nothing explains.
    coverage: a note on how much was computed, if not all.
    caveat: a note on what a passing verdict does not show.
    catalogue: the known faults to try if this tensor fails. It knows the tensor by its `name`.
    variants: conventions to try, for a tensor that has no catalogue.
    gradient_of: the input of which this is the gradient.
    copy: False saves a copy of a float64 `exact` that nobody will write to again.

    `lean`, `reach` and `suspects` are aliases of `signed_bias`, `replay_limit` and `catalogue`.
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
        membership: Membership | None = None,
        hint: str | None = None,
        storage: Storage | None = None,
        coverage: str | None = None,
        caveat: str | None = None,
        signed_bias: Array | None = None,
        replay_limit: float = math.inf,
        name: str | None = None,
        catalogue: Any = None,
        gradient_of: str | None = None,
        copy: bool = True,
        lean: Array | None = None,
        reach: float = math.inf,
        suspects: Any = None,
    ) -> None:
        self.exact: Array = as_floats(exact, "exact", integers=True).astype(np.float64, copy=copy)
        self.valid = None if valid is None else self._spread(on_host(valid).astype(bool), "valid")
        self.noise = None if noise is None else self._budget(noise, "noise")
        self.bias = None if bias is None else self._budget(bias, "bias")
        self.axes = axis_names(axes, self.exact.ndim, segments is not None)
        self.segments = None if segments is None else self._segments(segments)
        self.replay, self.replay_limit = replay, min(replay_limit, reach)
        self.signed_bias = lean if signed_bias is None else signed_bias
        self.storage, self.membership, self._emulate = storage, membership, emulate
        self.hint, self.coverage, self.caveat = hint, coverage, caveat
        self.name, self.gradient_of = name, gradient_of
        self.catalogue, self._variants = catalogue or suspects, tuple(variants)

    lean = property(lambda self: self.signed_bias)
    reach = property(lambda self: self.replay_limit)
    suspects = property(lambda self: self.catalogue)

    @classmethod
    def rounded(cls, y: Any, via: Sequence[Format | str] = (), **frame: Any) -> Expected:
        """For an operation of your own, computed in float32: `y` is its float64 result.

        `via` lists each rounding to a narrower format on the way, at any scale, but not the last,
        which `actual`'s dtype gives. An FP8 one is taken to be scaled to its range. `frame` is
        `axes`, `segments` and `valid`.
        """
        formats, exact = as_formats(via), as_floats(y, "y", integers=True).astype(np.float64)
        noise, bias = budget(exact, formats)
        made = cls(exact, noise=noise, bias=bias, copy=False, **frame)
        made.hint = made.hint or _ROUNDED_HINT
        if any(format.bits <= 8 for format in formats):
            made.replay = lambda place: replayed(exact[made.index(place)], formats)
        return made

    def index(self, place: Place) -> tuple[Any, ...]:
        """The numpy index of the slice at `place`."""
        index: list[Any] = [place.get(axis, slice(None)) for axis in self.axes]
        if (segments := self.segments) and segments.name in place:
            span = segments.offsets[place[segments.name] :][:2]
            index[self.axes.index(segments.axis)] = slice(*span)
        return (*index, ...)

    def changed(self, **attributes: Any) -> Expected:
        """A copy with other attributes. It shares the arrays that stay the same."""
        other = shallow_copy(self)
        vars(other).update(attributes)
        return other

    def with_values(self, exact: Any, **budget: Any) -> Expected:
        """Other values and another budget, on the same axes and segments."""
        budget.setdefault("valid", self.valid)
        budget.setdefault("membership", self.membership)
        return Expected(exact, axes=self.axes, segments=self.segments, copy=False, **budget)

    @property
    def variants(self) -> tuple[Variant, ...]:
        """This tensor under each other convention."""
        return self._variants or (self.catalogue.variants(self.name) if self.catalogue else ())

    @variants.setter
    def variants(self, variants: Sequence[Variant]) -> None:
        self._variants = tuple(variants)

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
        own = as_floats(given, name, integers=True)
        values = self._spread(own, name)
        if not own.size or (own.min() >= 0 and own.max() < np.inf):
            return values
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
        offsets = as_offsets(given.offsets, total, "segments")
        if len(given.labels) not in (0, len(offsets) - 1):
            raise ValueError(
                f"segments must have no labels or {len(offsets) - 1}, got {len(given.labels)}"
            )
        return Segments(given.axis, offsets, given.name, tuple(given.labels))


def axis_names(axes: Sequence[str] | None, rank: int, segmented: bool) -> tuple[str, ...]:
    if axes is None:
        if segmented and rank == 3:
            return ("token", "head", "dim")
        known = {1: ("index",), 2: ("row", "column")}
        return known.get(rank, tuple(f"axis {i}" for i in range(rank)))
    names = tuple(axes)
    if len(names) != rank or len(set(names)) != rank or not all(isinstance(n, str) for n in names):
        raise ValueError(f"axes must be {rank} different names, one for each axis, got {axes!r}")
    return names
