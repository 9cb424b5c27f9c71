"""Offer the faults of paging to the search, with those of attention that a paged kernel can have.

All of them are computed on the packed problem. This module translates to and from the caller's
layout.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from ....contract.expected import Expected, Place
from ....contract.fault import Breakdown, Catalogue, Fault, Places, Rerun, Sample, rerun_of
from ....numerics.arrays import Array
from ...attention.faults.catalogue import AttentionFaults
from ...attention.faults.rerun import Changed
from ..problem import SGLANG, PagedProblem, packed_place
from . import addresses, descales, splits, tails
from .pages import by_page

_TOP_LEFT = (
    "the mask counts from the top left: the new tokens are a request's last, so query i of n is "
    "key seq_len - n + i"
)


class PagedFaults(Catalogue):
    """`right` holds the results of the packed problem."""

    # In decoding, a slice of the LSE is one number, which any fault can be made to fit.
    outputs = ("out", "lse")

    def __init__(self, paged: PagedProblem, right: Mapping[str, Expected]) -> None:
        self.paged, self.right = paged, right
        self.attention = AttentionFaults(paged.packed, right)

    def equivalents(self) -> Iterator[Fault]:
        return self._for_caller(self.attention.equivalents())

    def stricter(self) -> Iterator[Fault]:
        return self._for_caller(self.attention.stricter())

    def conventions(self) -> Iterator[Fault]:
        return self._for_caller(self._conventions())

    def faults(self, sample: Sample | None) -> Iterator[Fault]:
        return self._for_caller(self._faults(sample and _packed_sample(self.paged, sample)))

    def factors(self, name: str, place: Place) -> Mapping[str, float]:
        return self.attention.factors(name, packed_place(place))

    def where_to_look(self, failing: Collection[str], passing: Collection[str]) -> str | None:
        advice = self.attention.where_to_look(failing, passing)
        return advice and advice.partition(": ")[2]  # it starts by naming the pass

    def breakdown(self, name: str, actual: Array, wrong: Array) -> Breakdown | None:
        if name != "out":
            return None
        actual, wrong = (self.paged.to_packed(name, x) for x in (actual, wrong))
        return by_page(self.paged, actual - self.right[name].exact, wrong)

    def _conventions(self) -> Iterator[Fault]:
        packed = self.paged.packed
        yield from (x for x in self.attention.conventions() if x.kind != "causal_alignment")
        if packed.operands["k"].format and not packed.operands["q"].format:
            run, fix = Changed(packed, {"recipe": SGLANG}), 'recipe="sglang"'
            message = "the kernel casts q and P to e4m3 with no scale, as SGLang's does"
            yield Fault("input_quantization", message, run, {"variety": fix}, fix)

    def _faults(self, sample: Sample | None) -> Iterator[Fault]:
        paged = self.paged
        if paged.table.lengths.any():
            yield from tails.faults(paged)
            yield from addresses.faults(paged)
            yield from descales.faults(paged)
        for fault in self.attention.faults(sample):
            if fault.kind == "causal_alignment":
                yield replace(fault, message=_TOP_LEFT)
            elif fault.kind != "sequence_leak":  # which takes the requests to lie side by side
                yield fault
        if sample and sample.name == "out":
            yield from splits.faults(paged.packed, sample, paged.shape.page_size)

    def _for_caller(self, faults: Iterable[Fault]) -> Iterator[Fault]:
        return (replace(x, run=_ForCaller(self.paged, rerun_of(x))) for x in faults)


@dataclass(frozen=True)
class _ForCaller(Rerun):
    paged: PagedProblem
    packed: Rerun

    def preview(self, sample: Sample) -> Array | None:
        return self.packed.preview(_packed_sample(self.paged, sample))

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        places = places and [(name, packed_place(place)) for name, place in places]
        return self.paged.for_caller(self.packed.results(places))


def _packed_sample(paged: PagedProblem, sample: Sample) -> Sample:
    actual = {name: paged.to_packed(name, x) for name, x in sample.actual.items()}
    place, index = packed_place(sample.place), paged.packed_index(sample.name, sample.index)
    return Sample(sample.name, place, sample.rows, index, actual, sample.failing)
