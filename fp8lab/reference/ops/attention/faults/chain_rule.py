"""The gradient of a bias or of sinks that a kernel misreads, as autograd would give it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....contract.expected import Expected
from ....numerics.arrays import Array


@dataclass(frozen=True)
class ChainRule:
    """The kernel computes with `moved(term)`, and what it makes of that has the slope `factor`.
    `name` is that of the term's gradient."""

    name: str
    factor: Array | float = 1.0
    moved: Callable[[Array], Array] = np.asarray

    def nearest(self, x: Expected, actual: Array) -> Expected:
        """`x` is the gradient of the misread term, which a backward written by hand may give as it
        is. Autograd takes it back to the term itself. This is whichever is nearer to `actual`."""

        def miss(other: Expected) -> float:
            errors = np.nan_to_num(actual - other.exact, posinf=0, neginf=0)
            return float(np.linalg.norm(errors * (True if pulled.valid is None else pulled.valid)))

        pulled = self._pulled_back(x)
        return min(x, pulled, key=miss)

    def _pulled_back(self, x: Expected) -> Expected:
        assert x.noise is not None
        sources = self.moved(np.arange(x.exact.size).reshape(x.shape)).ravel()

        def summed(values: Array) -> Array:
            return np.bincount(sources, values.ravel(), x.exact.size).reshape(x.shape)

        return x.with_values(
            summed(self.factor * x.exact),
            noise=np.sqrt(summed((self.factor * x.noise) ** 2)),
            bias=summed(np.abs(self.factor) * x.bias),
            valid=None if x.valid is None else summed(~x.valid) == 0,
        )
