"""The amaxes that cuDNN reports, each with the interval that rounding leaves it."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ...contract.expected import Expected
from ...numerics.arrays import Array

_DEVIATIONS = 6.5


class Amaxes:
    def __init__(self) -> None:
        self._lowest_exact_highest: dict[str, Array] = defaultdict(lambda: np.zeros(3))

    def note(self, name: str, exact: Array, noise: Array, bias: Array | float = 0.0) -> None:
        """Take in a part of a tensor."""
        size, slack = np.abs(exact), _DEVIATIONS * noise + bias
        found = [float((size + side * slack).max()) if size.size else 0 for side in (-1, 0, 1)]
        self._lowest_exact_highest[name] = np.maximum(self._lowest_exact_highest[name], found)

    def expected(self, name: str) -> Expected:
        lowest, exact, highest = self._lowest_exact_highest[name]
        return Expected(np.asarray(exact), bias=max(highest - exact, exact - lowest))
