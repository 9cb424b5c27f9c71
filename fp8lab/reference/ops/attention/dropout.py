"""Dropout masks from Philox 4x32-10, as fp8lab's kernels draw them."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ...numerics.arrays import Array, on_host
from .options import as_probability

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


def dropout_mask(dropout_seed: Any, dropout_p: float, shape: Sequence[int]) -> Array:
    """True where P is kept, for a `shape` of (sequences, heads, queries, keys).

    The seed is Philox's key, and `(key // 4, query, head, sequence)` its counter. Word `key % 4`
    decides: the element is kept if its top 31 bits are at least `dropout_p * 2 ** 31`, rounded
    down. Queries and keys count from the start of their sequence.
    """
    seed, p = as_seed(dropout_seed), as_probability(dropout_p)
    if len(shape) != 4:
        raise ValueError(f"shape must be (sequences, heads, queries, keys), got {shape!r}")
    mask = np.empty(shape, bool)
    rows, keys = slice(0, shape[2]), slice(0, shape[3])
    for sequence, head in np.ndindex(*shape[:2]):
        mask[sequence, head] = kept(seed, p, sequence, head, rows, keys, like=mask)
    return mask


def kept(
    seed: int, p: float, sequence: int, head: int, rows: slice, keys: slice, like: Array
) -> Array:
    """One (query, key) part of the mask."""
    fours = np.arange(keys.start // 4, -(-keys.stop // 4), dtype=np.uint64, like=like)
    queries = np.arange(rows.start, rows.stop, dtype=np.uint64, like=like)[:, None]
    words = np.stack(philox(seed, (fours, queries, np.uint64(head), np.uint64(sequence))), axis=-1)
    words = words.reshape(len(queries), 4 * len(fours))[:, keys.start % 4 :]
    return words[:, : keys.stop - keys.start] >> 1 >= threshold(p)


def threshold(p: float) -> int:
    return int(p * 2**31)


def philox(seed: int, counter: tuple[Any, Any, Any, Any]) -> tuple[Array, Array, Array, Array]:
    """Four words of 32 bits, each held in a uint64 like those of the counter."""
    a, b, c, d = counter
    low, high = seed & _WORD, seed >> 32
    for _ in range(10):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = second >> 32 ^ b ^ low, second & _WORD, first >> 32 ^ d ^ high, first & _WORD
        low, high = (low + _KEY_STEPS[0]) & _WORD, (high + _KEY_STEPS[1]) & _WORD
    return a, b, c, d


def as_seed(dropout_seed: Any) -> int:
    """From an integer, or from an array that holds one. Negative ones count as their 64 bits."""
    seed = dropout_seed
    if hasattr(seed, "shape") and (array := on_host(seed)).size == 1:
        seed = array.item()
    if not isinstance(seed, Integral) or not -(2**63) <= int(seed) < 2**64:
        raise ValueError(f"dropout_seed must be one integer of 64 bits, got {dropout_seed!r}")
    return int(seed) % 2**64
