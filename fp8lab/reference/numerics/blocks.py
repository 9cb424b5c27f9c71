"""Which elements of a tensor share a scale."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral

import numpy as np

from .arrays import Array

Block = tuple[int, ...] | None


def as_block(block: Sequence[int] | int | None, rank: int) -> Block:
    """A user's `block` as a tuple of sizes on the last axes. None means one scale for all."""
    if block is None:
        return None
    sizes = tuple(block) if isinstance(block, Sequence) else (block,)
    if not all(isinstance(n, Integral) and (n > 0 or n == -1) for n in sizes):
        raise ValueError(f"block must hold positive integers or -1 for a whole axis, got {block!r}")
    if len(sizes) > rank:
        raise ValueError(f"block must have at most one size for each of {rank} axes, got {block!r}")
    return tuple(map(int, sizes))


@dataclass(frozen=True)
class Blocks:
    """A tensor cut into blocks. With `offsets`, blocks on axis 0 start anew in each sequence.

    torch.compile traces this class, and fails if its instances come from a cache.
    """

    shape: tuple[int, ...]
    block: Block
    offsets: tuple[int, ...] | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        """The block's size on every axis."""
        if self.block is None:
            return (-1,) * len(self.shape)
        return (1,) * (len(self.shape) - len(self.block)) + self.block

    @property
    def scale_shape(self) -> tuple[int, ...]:
        if self.block is None and self.offsets is None:
            return ()
        return tuple(
            sum(1 if size == -1 else -((start - stop) // size) for start, stop in self._spans(axis))
            for axis, size in enumerate(self.sizes)
        )

    def reduce(self, magnitudes: Array) -> Array:
        """Each block's largest element: NaN if it holds one, 0 if it is empty."""
        counts = self.scale_shape
        for axis in reversed(range(len(self.shape))):
            if not counts or counts[axis] == 1:
                magnitudes = magnitudes.max(axis, keepdims=True, initial=0)
            elif self.sizes[axis] != 1:
                edges = self._edges(axis)
                filled = np.diff(edges) > 0
                moved = np.moveaxis(magnitudes, axis, 0)
                largest = np.zeros_like(moved, shape=(len(filled), *moved.shape[1:]))
                largest[filled] = np.maximum.reduceat(moved, edges[:-1][filled], axis=0)
                magnitudes = np.moveaxis(largest, 0, axis)
        return magnitudes.reshape(counts)

    def spread(self, scales: Array) -> Array:
        """One value for each block, repeated until it broadcasts against the tensor."""
        for axis, count in enumerate(self.scale_shape):
            if count != 1 and self.sizes[axis] != 1:
                scales = np.repeat(scales, np.diff(self._edges(axis)), axis)
        return scales

    def _spans(self, axis: int) -> Iterator[tuple[int, int]]:
        return pairwise(self.offsets if axis == 0 and self.offsets else (0, self.shape[axis]))

    def _edges(self, axis: int) -> Array:
        size, length = self.sizes[axis], self.shape[axis]
        spans = self._spans(axis)
        starts = [[start] if size == -1 else np.arange(start, stop, size) for start, stop in spans]
        return np.concatenate([*starts, [length]]).astype(np.intp)
