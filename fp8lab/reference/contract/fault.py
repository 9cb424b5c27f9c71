"""Faults: the other ways in which kernels compute an operation.

When a tensor fails, `diff` takes a small `Sample` of it, ranks the operation's faults by how near
each comes to that sample, and names one only if the kernel's results are within noise of it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..numerics.arrays import Array
from .expected import Expected, Place, Variant

Places = Sequence[tuple[str, Place]]  # slices, each with the name of its output


@dataclass(frozen=True)
class Fault:
    """The operation, computed in another way.

    `run` takes the operation's arguments and returns its outputs by name, as `exact` does. Code
    knows a fault by its `kind` and `params`; `message` tells people what the kernel does and what
    to change. With `fix`, the argument that makes the reference compute the same, it is a
    convention and no mistake. `fix` is text such as 'eps=1e-5', or a mapping of keywords.

    In `params`, strings tell apart the faults of one kind, and a tuple lists values that the
    result cannot tell apart, such as tile sizes. The `outputs` must all match the kernel's for the
    fault to be named; by default, they are all that `run` returns.
    """

    kind: str
    message: str
    run: Callable[..., Any]
    params: Mapping[str, Any] = field(default_factory=dict)
    fix: str | Mapping[str, Any] | None = None
    _: KW_ONLY
    outputs: Collection[str] | None = None

    def __post_init__(self) -> None:
        if not callable(self.run):
            raise TypeError(f"run must be callable, got {type(self.run).__name__}")

    @property
    def argument(self) -> str | None:
        """The `fix` as source text."""
        if isinstance(self.fix, Mapping):
            return ", ".join(f"{name}={value!r}" for name, value in self.fix.items())
        return self.fix

    @property
    def advice(self) -> str:
        """The message, followed by the argument to pass if there is one."""
        return f"{self.message}: pass {self.argument}" if self.fix else self.message


@dataclass(frozen=True)
class Sample:
    """Some `rows` of the slice at `place`, where the output `name` fails.

    `index` picks the sampled elements from the whole tensor, as a (row, column) array. `actual`
    has all of the kernel's outputs, and `failing` the names of those that fail.
    """

    name: str
    place: Place
    rows: slice
    index: tuple[Array, ...]
    actual: Mapping[str, Array]
    failing: Collection[str]

    @property
    def columns(self) -> Array:
        return self.index[-1][0]


@dataclass(frozen=True)
class Breakdown:
    """How much of an output's error each part of the inputs, such as a page, could account for.

    `noun` says what a part is. `shares` has a row for each of the `rows`, such as failing requests,
    with a value from 0 to 1 for each of its parts, which run `across`. `labels` has the parts' own
    numbers, and `notes` say what stands out.
    """

    noun: str
    across: str
    rows: Sequence[str]
    shares: Sequence[Array]
    labels: Sequence[Array]
    notes: Sequence[str]


class Rerun(ABC):
    """A fault's `run` that is bound to one call's arguments, and can compute part of the result.

    Its methods raise ValueError if the fault cannot be computed on these inputs.
    """

    def preview(self, sample: Sample) -> Array | None:
        """Just the sampled elements, or None if there is no cheap way to get them."""
        return None

    @abstractmethod
    def results(self, places: Places | None = None) -> Mapping[str, Expected]:
        """The outputs with their budgets, valid at least in these slices, or else everywhere."""

    def __call__(self, *inputs: Any, **options: Any) -> Mapping[str, Expected]:
        return self.results()


class Catalogue:
    """The faults and conventions of one call of an operation, whose results all point to it.

    Each fault's `run` is a `Rerun`. `outputs` are those that the faults compute, in the order in
    which to examine them: the one most likely to show a cause comes first.
    """

    outputs: Sequence[str] = ()

    def equivalents(self) -> Iterable[Fault]:
        """Other ways to compute what the arguments ask for. A kernel that follows one passes."""
        return ()

    def conventions(self) -> Iterable[Fault]:
        return ()

    def stricter(self) -> Iterable[Fault]:
        """Readings with a tighter budget. A passing kernel that follows one is told of it."""
        return ()

    def faults(self, sample: Sample | None) -> Iterable[Fault]:
        """Those worth trying on this sample, the likeliest first. Some are fitted to it."""
        return ()

    def factors(self, name: str, place: Place) -> Mapping[str, float]:
        """Numbers by which a kernel might multiply or divide this slice wrongly, by description."""
        return {}

    def where_to_look(self, failing: Collection[str], passing: Collection[str]) -> str | None:
        """Which part of the kernel to suspect, given which outputs fail."""
        return None

    def breakdown(self, name: str, actual: Array, wrong: Array) -> Breakdown | None:
        """The errors of one output by the parts of the inputs. `wrong` marks those that fail."""
        return None

    def variants(self, name: str) -> tuple[Variant, ...]:
        """The conventions, as they bear on one output."""

        def variant(fault: Fault) -> Variant:
            def result(place: Place | None) -> Expected:
                return rerun_of(fault).results(None if place is None else [(name, place)])[name]

            return Variant(fault.kind, fault.advice, result)

        return tuple(map(variant, self.conventions()))

    def __iter__(self) -> Iterator[Fault]:
        yield from self.conventions()
        yield from self.faults(None)


def rerun_of(fault: Fault) -> Rerun:
    assert isinstance(fault.run, Rerun), "a catalogue binds each fault to its call's arguments"
    return fault.run


class VariantCatalogue(Catalogue):
    """The `Variant`s that a user gave some tensors. Those with one message are one convention."""

    def __init__(self, tensors: Mapping[str, Expected]) -> None:
        self.tensors = tensors

    def conventions(self) -> Iterator[Fault]:
        alike: dict[tuple[str, str], dict[str, Variant]] = {}
        for name, expected in self.tensors.items():
            for variant in expected.variants:
                alike.setdefault((variant.kind, variant.message), {})[name] = variant
        for (kind, message), variants in alike.items():
            yield Fault(kind, message, _Variants(variants), fix="")  # the message has the fix


@dataclass(frozen=True)
class _Variants(Rerun):
    by_tensor: Mapping[str, Variant]

    def preview(self, sample: Sample) -> Array | None:
        variant = self.by_tensor.get(sample.name)
        return variant.glance(sample) if variant and variant.glance else None

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        wanted = dict(places) if places else dict.fromkeys(self.by_tensor)
        return {n: x.result(wanted[n]) for n, x in self.by_tensor.items() if n in wanted}
