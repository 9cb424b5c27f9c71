"""Describe a tensor in numbers: its range, its zeros and NaNs, and what a cast to FP8 lost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..reference.contract.expected import Expected
from ..reference.numerics.arrays import Array
from ..reference.numerics.quantized import Quantized
from ..reference.numerics.statistics import cast_statistics, lost_in_cast
from .text import columns


@dataclass(frozen=True, eq=False)
class View:
    """A tensor to be shown. `frame` holds its values and the names of its axes. An FP8 tensor is
    `quantized` too, and may come with the `original` that it was cast from."""

    name: str
    frame: Expected
    dtype: str
    quantized: Quantized | None = None
    original: Array | None = None

    @cached_property
    def extremes(self) -> dict[str, Array]:
        """Masks of the elements that went past the top and the bottom of the format's range.
        Without the original that cannot be known, so they mark those at the top and at zero."""
        assert self.quantized is not None
        if self.original is not None:
            return lost_in_cast(self.original, self.frame.exact, self.quantized)
        sizes = np.abs(self.quantized.decoded())
        return {"at the maximum": sizes == self.quantized.format.max, "zero": sizes == 0}

    def element_descales(self) -> Array:
        assert self.quantized is not None
        spread = self.quantized.blocks.spread(self.quantized.descales().astype(np.float64))
        return np.broadcast_to(spread, self.frame.shape)

    def facts(self) -> dict[str, Any]:
        """Plain data for JSON. `min`, `max` and `rms` are of the finite values."""
        x = self.frame.exact
        finite = x[np.isfinite(x)]
        sizes: list[float | None] = [None] * 3
        if finite.size:
            top = np.abs(finite).max() or 1
            rms = top * np.sqrt(np.mean((finite / top) ** 2))
            sizes = [float(value) for value in (finite.min(), finite.max(), rms)]
        marked = {"zeros": x == 0, "nan": np.isnan(x), "inf": np.isinf(x)}
        if self.original is not None:
            marked |= self.extremes
        return {
            "format": self.dtype,
            "shape": x.shape,
            **dict(zip(("min", "max", "rms"), sizes, strict=True)),
            **{name: int(np.count_nonzero(mask)) for name, mask in marked.items()},
        }

    def range_words(self) -> str:
        assert self.quantized is not None
        format, sizes = self.quantized.format, np.abs(self.quantized.decoded())
        top = sizes.max(where=np.isfinite(sizes), initial=0)
        shares = self.extremes | {"subnormal": (sizes > 0) & (sizes < 2.0**format.min_exponent)}
        words = [f"largest code {top:g} of {format.max:g}"]
        words += [
            f"{share(np.count_nonzero(marked), sizes.size)} {name}"
            for name, marked in shares.items()
        ]
        if self.original is not None:
            decibels = cast_statistics(self.original, self.quantized).sqnr_db
            words.append(f"signal-to-noise ratio {decibels:.1f} dB")
        return ", ".join(words)


def share(count: Any, total: int) -> str:
    """A percentage, or the count itself where that would round to 0% or 100%."""
    return f"{count / total:.1%}" if 0.999 * total >= count >= total / 1000 > 0 else f"{count:,}"


def table(views: Sequence[View]) -> str:
    rows = [["tensor", "format", "shape", "min", "max", "rms", "zeros", "NaN", "Inf"]]
    for view in views:
        facts = view.facts()
        sizes = (
            "-" if facts[key] is None else f"{facts[key]:.4g}" for key in ("min", "max", "rms")
        )
        shares = (share(facts[key], view.frame.exact.size) for key in ("zeros", "nan", "inf"))
        rows.append([view.name, view.dtype, str(view.frame.shape), *sizes, *shares])
    ranges = [[f"{view.name}:", view.range_words()] for view in views if view.quantized]
    return columns(rows, 3) + ("\n\n" + columns(ranges, 2) if ranges else "")
