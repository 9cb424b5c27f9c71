"""The cases of `quantize`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...contract.cases import Limits, Spec, pick, shorter
from ...numerics.arrays import Array
from ...numerics.casts import round_to, step_at
from ...numerics.formats import Format

USUAL = ("ragged", "strided")
_PATTERNS = ("uneven", "ties", "zero_rows", "wide_range", "near_powers")
_EDGES = (1, 31, 33, 64, 100, 128, 129, 257, 384)


def specs(limits: Limits, rng: np.random.Generator, count: int) -> Iterator[Spec]:
    def spec(pattern: str, *shape: int) -> Spec:
        sides = [limits.length(n if "ragged" in limits else -(-n // 128) * 128) for n in shape]
        return {"pattern": pattern, "shape": sides, "options": {}}

    for pattern in _PATTERNS:
        yield spec(pattern, 384, 512)
    for _ in range(count):
        drawn = spec(pick(rng, _PATTERNS), pick(rng, _EDGES), pick(rng, _EDGES))
        yield drawn | ({"strided": True} if "strided" in limits and rng.random() < 0.4 else {})


def smaller(spec: Spec, limits: Limits) -> Iterator[Spec]:
    if spec.get("strided"):
        yield {name: x for name, x in spec.items() if name != "strided"}
    for axis, length in enumerate(spec["shape"]):
        for n in shorter(length):
            if limits.allows([n]) and ("ragged" in limits or n % 128 == 0):
                yield spec | {
                    "shape": [n if at == axis else x for at, x in enumerate(spec["shape"])]
                }


def values(spec: Spec, rng: np.random.Generator, format: Format, half: bool) -> Array:
    shape, pattern = tuple(spec["shape"]), spec["pattern"]
    x = rng.standard_normal(shape)
    if pattern == "ties":  # at and beside midpoints, in blocks whose scale is 1
        x = np.clip(
            x * format.max * 2.0 ** -rng.integers(2, 18, shape), -format.max / 2, format.max / 2
        )
        x = round_to(x, format)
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
