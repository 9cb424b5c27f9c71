"""Read rows of a paged cache, wherever it lies, without touching the rest of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...numerics.arrays import Array, as_floats, on_host
from ...numerics.quantized import Quantized, as_quantized_if_fp8
from .arguments import PagedShape

_MOST_LISTED = 6  # pages, in the description of a request


class Address(NamedTuple):
    """Rows of a cache, as integer arrays that broadcast together."""

    page: Array
    slot: Array
    head: Array


@dataclass(frozen=True)
class Cache:
    """The first `channels` of the caller's own tensor `x`, which is neither copied nor moved."""

    name: str
    x: Any
    layout: str
    channels: int

    @classmethod
    def of(cls, x: Any, name: str, layout: str, channels: int) -> Cache:
        x = as_quantized_if_fp8(x)
        if isinstance(x, Quantized) and x.cu_seqlens:
            raise ValueError(f"{name} must be a Quantized without cu_seqlens, got {x.cu_seqlens}")
        if isinstance(x, Quantized) and x.scale_layout:
            x = Quantized(x.codes, x.descales(), x.format, x.block)
        return cls(name, x, layout, channels)

    def read(self, at: Address, descales_at: Address | None = None) -> Array | Quantized:
        """A copy of these rows in numpy. A faulty kernel may take their descales from others."""
        x, index = self.x, self._index(at)
        if not isinstance(x, Quantized):
            return as_floats(x[index][..., : self.channels], self.name)
        *sizes, width = x.blocks.sizes
        pairs = zip(self._index(descales_at or at), sizes, strict=True)
        blocks = tuple(np.zeros_like(i) if size == -1 else i // size for i, size in pairs)
        descale = x.descale.reshape(x.blocks.scale_shape or (1, 1, 1, 1))[blocks]
        count = 1 if width == -1 else -(-self.channels // width)
        codes = x.codes[index][..., : self.channels]
        rows = replace(x, codes=codes, descale=descale[..., :count], block=(width,)).to_numpy()
        return Quantized(rows.codes, rows.descales(), x.format, width)

    def values(self, at: Address, descales_at: Address | None = None) -> Array:
        rows = self.read(at, descales_at)
        return rows.dequantize(np.float64) if isinstance(rows, Quantized) else rows.astype(float)

    @property
    def descales_vary_by(self) -> set[str]:
        """Which of "page", "slot" and "head" have descales of their own."""
        counts = self.x.blocks.scale_shape if isinstance(self.x, Quantized) else ()
        names = self._index(Address._fields)
        return {name for name, count in zip(names, counts, strict=False) if count > 1}

    def _index(self, at: tuple[Any, ...]) -> tuple[Any, ...]:
        page, slot, head = at
        return (page, slot, head) if self.layout == "nhd" else (page, head, slot)


@dataclass(frozen=True)
class Table:
    """Copies of `block_table` and `seq_lens`."""

    entries: Array
    lengths: Array
    shape: PagedShape

    @classmethod
    def of(cls, block_table: Any, seq_lens: Any, shape: PagedShape) -> Table:
        lengths = on_host(seq_lens)
        for request in np.flatnonzero((lengths < 0) | (lengths > shape.k_tokens))[:1]:
            raise ValueError(
                f"seq_lens[{request}] must be from 0 to {shape.k_tokens}, as block_table has "
                f"{shape.table_width} pages of {shape.page_size} keys for each request, "
                f"got {lengths[request]}"
            )
        return cls(on_host(block_table).astype(np.int64), lengths.astype(np.int64), shape)

    def pages_of(self, request: int) -> Array:
        return self.entries[request, : -(-self.lengths[request] // self.shape.page_size)]

    def entry(self, request: Any, index: Array) -> Array:
        """What a kernel finds at `block_table[request, index]`, if need be in the next row."""
        return self.entries.take(request * self.shape.table_width + index, mode="wrap")

    def label(self, request: int) -> str:
        """Such as "41 keys, in pages 7, 3, 12"."""
        length, pages = self.lengths[request], self.pages_of(request).tolist()
        keys = f"{length} key{'s' * int(length != 1)}"
        if len(pages) > _MOST_LISTED:
            pages[2:-1] = ["..."]
        listed = f", in page{'s' * (len(pages) > 1)} {', '.join(map(str, pages))}"
        return keys + listed * bool(pages)
