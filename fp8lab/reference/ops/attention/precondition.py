"""Change q, k and v before their casts, in ways that leave attention as it is but round better.

- Centring: the softmax ignores a mean of K, and dS one of V. Both would use up FP8's few bits.
- Balancing: a channel of q is multiplied, and that of k divided, to bring them to a like size.
- Rotating: a Hadamard matrix spreads the few large channels of q and k over all of them.

A single rounding that fell the other way would look like a fault, so each step is defined to give
the same bits in any order of summing. docs/recipes.md has the definition in words.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...numerics.arrays import Array
from ...numerics.casts import round_to
from ...numerics.formats import BF16
from .options import Options

SAMPLES = 128  # evenly spaced tokens of a sequence, from which its means and sizes are taken
LEAST_SHARE = 2.0**-14  # of a head's energy: a channel counts as at least this large
GRID_BITS = 10  # before its rotation, a row is rounded to this many bits below its largest
LEAST_EXPONENT = -100  # of that largest value


class Centring(NamedTuple):
    """Which operands lose their mean."""

    k: bool
    k_for_dq: bool
    v: bool

    @classmethod
    def of(cls, options: Options, ds_sums_differ: bool) -> Centring:
        """A softcap sees K's mean, and dropout V's. The backward's two also need each row of dS to
        sum to zero, which it does not with sinks or a gradient of the LSE, and which a caller's
        delta does not promise. With any of these, pass `ds_sums_differ`."""
        k = not options.softcap
        return cls(k, k and not ds_sums_differ, not options.dropout_p and not ds_sums_differ)


def rotation_size(dim: int) -> int:
    """The channels that are mixed with one another: the largest power of two that divides `dim`."""
    return dim & -dim


def preconditioned(*qkv: Array, centring: Centring) -> dict[str, Array]:
    """What is cast for each use, from one sequence's (token, head, dim) tensors.

    "offset" is each query's dot with what K has lost, which the LSE must get back.
    """
    q, k, v = (x.astype(np.float32) for x in qkv)
    group = q.shape[1] // k.shape[1]
    k_mean, v_mean, sample = _mean(k), _mean(v) * centring.v, _sample(k)
    # An attention sink is a small key that takes much of P. Centring would make it a large one.
    shrinks_all = (np.square(sample - k_mean).sum(2) <= np.square(sample).sum(2)).all(0)
    centre = k_mean * shrinks_all[:, None] * centring.k
    q_energy = _energy(q).reshape(k.shape[1], group, -1).sum(1)
    exponent = np.frexp(_shares(_energy(k - centre)) / _shares(q_energy))[1] - 1
    balance = np.ldexp(np.float32(1), (exponent + 2) >> 2)  # the fourth root, as a power of two
    offset = q.astype(np.float64) * centre.repeat(group, 0)
    return {
        "q": _rotated(q * balance.repeat(group, 0)),
        "k": _rotated((k - centre) / balance) / rotation_size(k.shape[2]),
        "k_for_dq": k - k_mean * centring.k_for_dq,
        "v": v - v_mean,
        "offset": offset.sum(2, keepdims=True),
    }


def _sample(x: Array) -> Array:
    rows = x[np.arange(SAMPLES) * len(x) // SAMPLES] if len(x) else np.zeros((1, *x.shape[1:]))
    return rows.astype(np.float64)


def _mean(x: Array) -> Array:
    return round_to(_sample(x).mean(0).astype(np.float32), BF16).astype(np.float32)


def _energy(x: Array) -> Array:
    return np.square(_sample(x)).sum(0)


def _shares(energy: Array) -> Array:
    total = energy.sum(-1, keepdims=True)
    return energy / np.where(total > 0, total, 1) + LEAST_SHARE


def _rotated(x: Array) -> Array:
    """Rows become small integers first, so that their sums are exact."""
    size, hadamard = rotation_size(x.shape[2]), np.ones((1, 1), np.float32)
    while len(hadamard) < size:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    largest = np.maximum(np.abs(x).max(2, keepdims=True), np.float32(2.0**LEAST_EXPONENT))
    step = np.ldexp(np.float32(1), np.frexp(largest)[1] - 1 - GRID_BITS)
    return (np.rint(x / step).reshape(-1, size) @ hadamard).reshape(x.shape) * step
