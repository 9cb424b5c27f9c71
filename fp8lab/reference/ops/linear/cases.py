"""The cases of a sweep of a Linear layer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import numpy as np

from ...contract.cases import Cases, Spec, SweepLimits, pick, without
from ...numerics.arrays import Array

_TOKENS = (1, 17, 64, 100, 128, 129, 257)
# Kernels ask for multiples of 16 here, as the tensor cores' loads do.
_FEATURES = (16, 48, 128, 144, 256, 400)
_FLAGS = ("bias", "batched", "strided")
_SIDES = ("tokens", "out_features", "in_features")


class LinearCases(Cases):
    features = ("backward", *_FLAGS, "ragged")
    keywords = MappingProxyType({"bias": "bias"})

    def specs(self, limits: SweepLimits, rng: np.random.Generator, count: int) -> Iterator[Spec]:
        def spec(pattern: str, sides: tuple[int, ...], *flags: str) -> Spec:
            sizes = dict(zip(_SIDES, map(limits.side, sides), strict=True))
            on = {flag: True for flag in flags if flag in limits}
            return {"pattern": pattern, **sizes, **on, "options": {}}

        # Three different sides keep a transposed table of scales from fitting by chance.
        yield spec("uneven", (384, 256, 512))
        yield spec("uneven", (256, 256, 256), "bias", "batched")
        yield spec("outlier_features", (256, 128, 384))
        yield spec("uneven", (200, 144, 272), "bias")
        yield spec("uneven", (2048, 32, 32), "bias", "batched")
        for _ in range(count):
            sides = (pick(rng, _TOKENS), pick(rng, _FEATURES), pick(rng, _FEATURES))
            pattern = pick(rng, ("uneven", "uneven", "zero_rows", "outlier_features"))
            yield spec(pattern, sides, *(flag for flag in _FLAGS if rng.random() < 0.4))

    def smaller(self, spec: Spec, limits: SweepLimits) -> Iterator[Spec]:
        yield from (without(spec, flag) for flag in _FLAGS if flag in spec)
        for side in _SIDES:
            lengths = limits.shorter_sides(spec[side])
            yield from (spec | {side: n} for n in lengths if side == "tokens" or not n % 16)

    def arguments(
        self, spec: Spec, rng: np.random.Generator, limits: SweepLimits, padding: float
    ) -> tuple[list[Any], dict[str, Any]]:
        """x, w, perhaps the bias, and dout."""
        tokens, features, depth = (spec[side] for side in _SIDES)
        shapes = (tokens, depth), (features, depth), (tokens, features)
        x, w, dout = (_values(rng, shape, spec["pattern"]) for shape in shapes)
        if spec.get("batched"):
            x, dout = (y.reshape(math.gcd(tokens, 2), -1, y.shape[1]) for y in (x, dout))
        bias = [rng.standard_normal(features)] if spec.get("bias") else []
        return [x, w / depth**0.5, *bias, dout], {}


def _values(rng: np.random.Generator, shape: tuple[int, int], pattern: str) -> Array:
    """Sizes vary by row, by column and by tile, so that another block's descale shows."""
    rows, columns = shape
    exponents = rng.uniform(-1, 1, (rows, 1)) + rng.uniform(-1, 1, columns)
    for side in (16, 128):
        tiles = rng.uniform(-1, 1, (-(-rows // side), -(-columns // side)))
        exponents += np.kron(tiles, np.ones((side, side)))[:rows, :columns]
    if pattern == "outlier_features":
        # A scale along the rows flushes the small columns, and one along the columns does not. On
        # milder values, a cast under a power of two is the same along either axis.
        exponents -= 16 * (rng.random(columns) < 0.8) * (np.arange(columns) > 0)
    x = rng.standard_normal(shape) * np.exp2(exponents)
    if pattern == "zero_rows":
        x[1::7] = 0
    return x
