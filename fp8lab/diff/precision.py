"""The convention that a kernel rounds to a narrower format than its budget allows for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..reference.contract.expected import Expected
from ..reference.contract.fault import Catalogue, Fault, Places, Rerun, Sample
from ..reference.numerics.arrays import Array
from ..reference.numerics.formats import E4M3, Format

# Rounding touches nearly every element. If most of them are off by less than this share of a
# format's noise, those that fail are not wrong by rounding to it.
_LEAST_OF_ITS_NOISE = 0.04
# A plain array says nothing of how it was computed, so it is allowed this many roundings.
_ROUNDINGS = 4
_MOST_BITS = 18  # sums in float32 lose a few of its 23


def narrower(
    format: Format, budgets: Callable[[], Mapping[str, Expected]], remark: str = ""
) -> Fault:
    """`budgets` gives those of all outputs with rounding to `format` allowed."""
    message = (
        f"rounding to {format.name} would explain the difference, but nothing shows that the "
        f"kernel uses that format. {remark}If the format is right"
    )
    fix = {"precision": format.name}
    return Fault("precision", message, _Wider(format, budgets), fix, fix)


@dataclass(frozen=True, eq=False)
class _Wider(Rerun):
    format: Format
    budgets: Callable[[], Mapping[str, Expected]]

    @cached_property
    def _expected(self) -> Mapping[str, Expected]:
        return self.budgets()

    def results(self, places: Places | None = None) -> Mapping[str, Expected]:
        return self._expected

    @np.errstate(all="ignore")
    def preview(self, sample: Sample) -> None:
        for name in sample.failing:
            x = self._expected[name]
            if x.noise is not None and (known := (x.noise > 0) & (x.exact != 0)).any():
                # Small rows have more noise for fear of a flush, which need not have happened.
                noise = np.minimum(x.noise, _noise(x.exact, self.format))
                errors = (np.abs(sample.actual[name] - x.exact) / noise)[known]
                if not np.median(np.nan_to_num(errors)) > _LEAST_OF_ITS_NOISE:
                    raise ValueError("the errors are too uneven to be this rounding")


def _step(format: Format) -> float:
    """The gap between the format's values, on average, relative to a value."""
    return 2.0 ** -min(format.mantissa_bits, _MOST_BITS) * 0.72


@np.errstate(all="ignore")
def _noise(exact: Array, format: Format) -> Array:
    """That of a few roundings, at each element's size and at its row's."""
    sizes = np.where(np.isfinite(exact), np.abs(exact), 0)
    largest = sizes.max(initial=0) or 1
    rows = np.mean((sizes / largest) ** 2, -1, keepdims=True) if sizes.ndim and sizes.size else 0
    return np.hypot(sizes, np.sqrt(rows) * largest) * _step(format) * (_ROUNDINGS / 24) ** 0.5


def at_precision(plain: Expected, format: Format) -> Expected:
    """A plain array's budget, widened for a few roundings to `format`."""
    noise = np.hypot(_noise(plain.exact, format), 0 if plain.noise is None else plain.noise)
    # The largest weight of a softmax is often exact, and the others round one way together.
    bias = np.abs(np.nan_to_num(plain.exact, posinf=0, neginf=0)) * _step(format) / 16
    return plain.with_values(plain.exact, noise=noise, bias=bias)


class PlainArrays(Catalogue):
    """All that can be tried for arrays with no budget of their own is FP8's rounding."""

    def __init__(self, tensors: Mapping[str, Expected]) -> None:
        self._tensors = tensors

    def conventions(self) -> Iterator[Fault]:
        yield narrower(
            E4M3,
            lambda: {name: at_precision(x, E4M3) for name, x in self._tensors.items()},
            "As expected is a plain array, a bug of that size would look the same; "
            "compare_kernel(ref, kernel, *inputs) can tell them apart. ",
        )
