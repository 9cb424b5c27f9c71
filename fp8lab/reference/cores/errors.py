"""How far a tensor core's sums may be off, given that it cuts each term toward zero."""

from __future__ import annotations

import numpy as np

from ..numerics.arrays import Array
from .models import TensorCore

_PART = 64  # terms for which the size of the sum is taken to be the same
# The mean cut, in units of the sum's last bit before that is rounded down to a power of two. Terms
# that differ lose under half of one; equal terms may each lose all of the rounded unit.
_MEAN_CUT = 0.75


def worst_loss(products: int, model: TensorCore) -> float:
    """The most that a sum of this many products may lose, as a share of its largest partial sum.

    Each product is cut, and in each step the accumulator and the sum. A few float32 roundings are
    included, for the descales.
    """
    steps = -(-products // model.products)
    return (products + steps) * 2.0**-model.fraction_bits + (steps + 2) * 2.0**-model.sum_bits


def dot_error(a: Array, b: Array, dots: Array, model: TensorCore) -> Array:
    """The deviation of `dots = a @ b.T`, summed in the tensor core with no promotion.

    Each of n products is cut to a step set by the largest product, or by the sum. The cuts add at
    random if the products' signs are mixed, and in line if they are not.
    """
    n = a.shape[1]
    return model.unit * np.sqrt(n / 8 * (a**2 @ b.T**2) + (n / 10 * dots) ** 2)


class FastSum:
    """The budget of sums that stay in the tensor core from their first term to their last.

    Every term is cut toward zero at the last bit of the sum so far. So the loss follows the excess
    of terms of one sign, and grows with the square of the length.
    """

    def __init__(self, zeros: Array, model: TensorCore) -> None:
        self._model = model
        self._state = np.zeros_like(zeros, shape=(6, *zeros.shape))

    def add(self, a: Array, b: Array, where: slice = slice(None)) -> FastSum:
        """Add the terms of `a @ b` to the sums in the rows `where`."""
        total, squares, of_terms, of_sum, variance, magnitude = self._state[:, where]
        for at in range(0, len(b), _PART):
            left, right = a[:, at : at + _PART], b[at : at + _PART]
            before = np.abs(total)
            total += left @ right
            squares += left**2 @ right**2
            magnitude += np.abs(left) @ np.abs(right)
            size = np.maximum(np.maximum(before, np.abs(total)), np.sqrt(squares))
            unit = size * self._model.unit
            count = np.count_nonzero(left, axis=1)[:, None]
            of_terms += unit * (np.sign(left) @ np.sign(right))
            of_sum += unit * np.sign(total) * -(-count // self._model.products)
            variance += unit**2 * count / 3
        return self

    @property
    def budget(self) -> tuple[Array, Array]:
        """The variance and the signed bias of the sums so far."""
        _, _, of_terms, of_sum, variance, magnitude = self._state
        return variance, np.clip(-_MEAN_CUT * (of_terms + of_sum), -magnitude, magnitude)


def fast_sum(a: Array, b: Array, model: TensorCore) -> tuple[Array, Array]:
    """The `budget` of `a @ b`, summed in either direction."""
    zeros = np.zeros_like(a, shape=(len(a), b.shape[1]))
    forth, back = (FastSum(zeros, model).add(a[:, ::s], b[::s]).budget for s in (1, -1))
    return np.maximum(forth[0], back[0]), np.where(abs(forth[1]) > abs(back[1]), forth[1], back[1])
