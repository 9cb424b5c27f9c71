"""How an operation describes the test cases of a sweep."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np

from ..numerics.formats import Format
from .arguments import as_arguments

# All that decides one case's inputs, in plain values, so that a test file can hold it. Its
# "options", if any, are keywords for both the reference and the kernel.
Spec = dict[str, Any]


@dataclass(frozen=True)
class SweepLimits:
    """Which cases a sweep may make, and in what form the kernel takes them.

    `feature in limits` says whether a feature, such as "causal", may be used. `fixed` has the
    options that the user gave every case, and `own` the limits among `Cases.own_limits`. The other
    fields are `sweep`'s arguments.
    """

    features: Collection[str]
    fixed: Mapping[str, Any]
    dtype: str
    input_format: Format
    quantized: bool
    max_length: int = sys.maxsize
    multiple_of: int = 1
    dims: tuple[int, ...] | None = None
    own: Mapping[str, Any] = field(default_factory=dict)

    def __contains__(self, feature: str) -> bool:
        return feature in self.features

    def length(self, wanted: int) -> int:
        """The allowed length that is nearest to `wanted`. Only 0 becomes 0."""
        step = self.multiple_of
        return min(-(-wanted // step), self.max_length // step) * step

    def shorter(self, length: int) -> list[int]:
        """Allowed lengths to shrink to, the smallest first. Some keep the size of the last tile."""
        kept = [length % tile + tile * whole for tile in (32, 64, 128) for whole in (0, 1)]
        tried = {*kept, 8, 16, length // 4, length // 2}
        return sorted(n for n in tried if 0 < n < length and n == self.length(n))

    def side(self, wanted: int) -> int:
        """As `length`, for a side of a matrix. Unless "ragged", that is whole tiles of 128."""
        return self.length(wanted if "ragged" in self else -(-wanted // 128) * 128)

    def shorter_sides(self, length: int) -> list[int]:
        return [n for n in self.shorter(length) if n == self.side(n)]


class Cases(ABC):
    """The cases of one operation.

    `features` are swept unless the user skips them, and `optional` ones only on request. With
    the feature "backward", the last input is `dout`; the kernel gets it through autograd unless
    `dout_is_an_input`. `keywords` gives the feature to skip if a kernel does not know a keyword.
    `own_limits` are further keywords of `sweep` that bound this operation's cases.
    """

    features: Sequence[str] = ()
    optional: Sequence[str] = ()
    own_limits: Sequence[str] = ()
    keywords: Mapping[str, str] = MappingProxyType({})
    dtype = "bfloat16"  # of the inputs, unless the user chooses
    max_length = 8192  # likewise
    dout_is_an_input = False

    def checked(self, limits: SweepLimits) -> SweepLimits:
        """Refuse limits that cannot be kept, and return those to use."""
        if limits.dims is not None or limits.quantized:
            raise ValueError("dims and quantized are for attention, got them for another operation")
        return limits

    @abstractmethod
    def specs(self, limits: SweepLimits, rng: np.random.Generator, count: int) -> Iterable[Spec]:
        """The planned cases, and then `count` random ones."""

    @abstractmethod
    def smaller(self, spec: Spec, limits: SweepLimits) -> Iterable[Spec]:
        """Simpler cases to try in place of a failing one, the boldest step first."""

    @abstractmethod
    def arguments(
        self, spec: Spec, rng: np.random.Generator, limits: SweepLimits, padding: float
    ) -> tuple[list[Any], dict[str, Any]]:
        """A case's inputs and options, in numpy. The kernel gets float64 arrays in `limits.dtype`.
        Elements that it must not read hold `padding`, which is NaN or 0."""

    def how_to_avoid(self, spec: Spec, limits: SweepLimits) -> list[str]:
        """Limits, as source text, that each leave out something unusual that this case has."""
        return []

    def without_option(self, spec: Spec, name: str) -> Spec:
        """The case without this option, and without the others of the same feature."""
        kin = [other for other, feature in self.keywords.items() if feature == self.keywords[name]]
        return spec | {"options": without(spec["options"], *kin)}


class ListedCases(Cases):
    """The `cases`, `inputs` and `smaller` of an `Operation`, whose sizes are each case's spec.

    For an operation with gradients, `forward` computes the output whose shape `dout` is drawn in.
    """

    max_length = sys.maxsize

    def __init__(
        self,
        sizes: Sequence[Mapping[str, Any]],
        inputs: Callable[..., Any],
        smaller: Callable[..., Iterable[Mapping[str, Any]]] | None,
        forward: Callable[..., Mapping[str, Any]] | None,
    ) -> None:
        self._sizes, self._inputs, self._smaller, self._forward = sizes, inputs, smaller, forward
        self.features = ("backward",) if forward else ()

    def specs(self, limits: SweepLimits, rng: np.random.Generator, count: int) -> Iterator[Spec]:
        """The random cases are listed ones again, with other values."""
        for sizes in (*self._sizes, *(pick(rng, self._sizes) for _ in range(count))):
            yield {name: limits.length(n) if _is_length(n) else n for name, n in sizes.items()}

    def checked(self, limits: SweepLimits) -> SweepLimits:
        if limits.input_format.name != "e4m3":
            raise ValueError("input_format must be left out: this operation draws its own inputs")
        return super().checked(limits)

    def smaller(self, spec: Spec, limits: SweepLimits) -> Iterator[Spec]:
        if self._smaller:
            yield from (spec | dict(sizes) for sizes in self._smaller(**spec))
            return
        for name, size in spec.items():
            if _is_length(size):
                yield from (spec | {name: length} for length in limits.shorter(size))

    def arguments(
        self, spec: Spec, rng: np.random.Generator, limits: SweepLimits, padding: float
    ) -> tuple[list[Any], dict[str, Any]]:
        inputs, options = as_arguments(self._inputs(rng, **spec))
        if self._forward:
            out = next(iter(self._forward(*inputs, **{**options, **limits.fixed}).values()))
            inputs.append(rng.standard_normal(np.shape(out)))
        return inputs, options


def pick(rng: np.random.Generator, choices: Any) -> Any:
    """One of the choices, as the Python value that it is: `rng.choice` would make it numpy's."""
    return list(choices)[rng.integers(len(choices))]


def without(spec: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: x for name, x in spec.items() if name not in names}


def _is_length(size: Any) -> bool:
    return type(size) is int and size > 0
