"""The cases of a sweep of `quantize`: ties, zero blocks, and amaxes near a power of two."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...contract.cases import Cases, Spec, SweepLimits, pick, without
from ...numerics.arrays import Array
from ...numerics.casts import round_to, step_at
from ...numerics.formats import Format, as_format

_PATTERNS = ("uneven", "ties", "zero_rows", "wide_range", "near_powers")
_EDGES = (1, 31, 33, 64, 100, 128, 129, 257, 384)


class CastCases(Cases):
    features = ("ragged", "strided")
    dtype = "float32"

    def checked(self, limits: SweepLimits) -> SweepLimits:
        if "format" not in limits.fixed:
            raise TypeError('format must be given to sweep a cast, as in format="e4m3"')
        return super().checked(limits)

    def specs(self, limits: SweepLimits, rng: np.random.Generator, count: int) -> Iterator[Spec]:
        def spec(pattern: str, *shape: int) -> Spec:
            return {"pattern": pattern, "shape": list(map(limits.side, shape)), "options": {}}

        for pattern in _PATTERNS:
            yield spec(pattern, 384, 512)
        for _ in range(count):
            drawn = spec(pick(rng, _PATTERNS), pick(rng, _EDGES), pick(rng, _EDGES))
            yield drawn | ({"strided": True} if "strided" in limits and rng.random() < 0.4 else {})

    def smaller(self, spec: Spec, limits: SweepLimits) -> Iterator[Spec]:
        if "strided" in spec:
            yield without(spec, "strided")
        rows, columns = spec["shape"]
        yield from (spec | {"shape": [n, columns]} for n in limits.shorter_sides(rows))
        yield from (spec | {"shape": [rows, n]} for n in limits.shorter_sides(columns))

    def arguments(
        self, spec: Spec, rng: np.random.Generator, limits: SweepLimits, padding: float
    ) -> tuple[list[Any], dict[str, Any]]:
        format = as_format(limits.fixed["format"])
        return [_values(spec, rng, format, half=limits.dtype == "float16")], {}


def _values(spec: Spec, rng: np.random.Generator, format: Format, half: bool) -> Array:
    shape, pattern = tuple(spec["shape"]), spec["pattern"]
    x = rng.standard_normal(shape)
    if pattern == "ties":  # at and beside midpoints, in blocks whose scale is 1
        x = x * format.max * 2.0 ** -rng.integers(2, 18, shape)
        x = round_to(np.clip(x, -format.max / 2, format.max / 2), format)
        x += np.sign(x) * step_at(x, format) / 2 * (1 + rng.integers(-1, 2, shape) * 2.0**-12)
        x[np.add(*np.indices(shape)) % 16 == 0] = format.max
        return x
    if pattern == "near_powers":  # amaxes just under the points where a scale's exponent rises
        edges = np.where(rng.random((shape[0], 1)) < 0.5, 2, 2 * np.frexp(format.max)[0])
        top = edges * (1 + rng.uniform(-1, 1, shape) * 2.0**-9)
        return np.where(np.add(*np.indices(shape)) % 32 == 0, top, np.clip(x / 3, -1, 1))
    x *= 2.0 ** rng.uniform(-4, 4, (shape[0], 1)) * 2.0 ** np.sin(np.arange(shape[1]) / 20)
    if pattern == "wide_range":
        x *= 2.0 ** -rng.integers(0, 12 if half else 30, shape)
    if pattern == "zero_rows":
        x[1::7] = x[128:256] = 0
    return x
