"""What a tensor holds, in numbers, with no reference to compare it with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..reference.contract.expected import Expected
from ..reference.numerics.arrays import Array
from ..reference.numerics.quantized import Quantized
from ..reference.numerics.statistics import CastStatistics, cast_statistics
from .text import columns


@dataclass(frozen=True, eq=False)
class View:
    """`frame` has the values and their axes. An FP8 tensor is `quantized` too, and may come with
    the `original` that it was cast from."""

    name: str
    frame: Expected
    dtype: str
    quantized: Quantized | None = None
    original: Array | None = None

    @cached_property
    def cast(self) -> CastStatistics | None:
        if self.quantized is None or self.original is None:
            return None
        return cast_statistics(self.original, self.quantized)

    @cached_property
    def extremes(self) -> dict[str, Array]:
        """The elements beyond each end of the range. Without the original, those at each end."""
        assert self.quantized is not None
        sizes, top = np.abs(self.quantized.decoded()), self.quantized.format.max
        if self.original is None:
            return {"at the maximum": sizes == top, "zero": sizes == 0}
        slack = 1 + 2.0**-21  # an amax times its own float32 scale may just exceed the maximum
        return {
            "clipped": np.abs(self.original) > np.abs(self.descale()) * (top * slack),
            "flushed": (self.original != 0) & (self.frame.exact == 0),
        }

    def descale(self) -> Array:
        """Each element's."""
        assert self.quantized is not None
        spread = self.quantized.blocks.spread(self.quantized.descales().astype(np.float64))
        return np.broadcast_to(spread, self.frame.shape)

    def facts(self) -> dict[str, Any]:
        """What strict JSON holds. `min`, `max` and `rms` are of the finite values."""
        x = self.frame.exact
        finite = x[np.isfinite(x)]
        sizes: list[float | None] = [None] * 3
        if finite.size:
            top = np.abs(finite).max() or 1
            rms = top * np.sqrt(np.mean((finite / top) ** 2))
            sizes = [float(value) for value in (finite.min(), finite.max(), rms)]
        marked = {"zeros": x == 0, "nan": np.isnan(x), "inf": np.isinf(x)}
        marked |= self.extremes if self.cast else {}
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
        if self.cast:
            words.append(f"signal over error {self.cast.sqnr_db:.1f} dB")
        return ", ".join(words)


def share(count: Any, total: int) -> str:
    """A count, where a percentage would round it away."""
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
