"""Gather each request's keys into a packed attention problem, and bring its results back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...contract.axes import LAYOUT_AXES
from ...contract.expected import Expected, Place, Segments
from ...numerics.arrays import Array, as_offsets, dtype_name
from ...numerics.quantized import Quantized
from ...numerics.rounding import InputCast, Rounding
from ..attention.arguments import attention_problem
from ..attention.options import LSE_AXES
from ..attention.problem import Key, Problem
from ..attention.recipes import GENERIC, Recipe
from .arguments import PagedShape, paged_options, paged_shape
from .cache import Address, Cache, Table

# SGLang's grouped decode on an FP8 cache casts q and P to e4m3, neither with a scale.
SGLANG = replace(GENERIC, name="sglang", p_forward=Rounding(scale=1), forward_only=True).with_casts(
    q=InputCast(descale=1.0)
)


@dataclass(frozen=True)
class PagedProblem:
    """`packed` has a sequence for each request, and its LSE is (token, head) whatever the caller's
    `lse_layout` is. `caches` has "k" and "v"."""

    packed: Problem
    caches: Mapping[str, Cache]
    table: Table
    lse_layout: str

    @property
    def shape(self) -> PagedShape:
        return self.table.shape

    def address(self, key: Key, keys: Array) -> Address:
        """Where the table puts these keys of a unit, even those past its length."""
        entries, slots = divmod(keys, self.shape.page_size)
        pages = self.table.entry(key[0], entries) % self.shape.pages
        return Address(pages, slots, np.full_like(keys, key[1]))

    def to_packed(self, name: str, x: Array) -> Array:
        """A result in the caller's layout, as `packed` has it."""
        x = x.swapaxes(-1, -2) if self._has_heads_first(name) else x
        return x.reshape(self.packed.shape.of(name, self.packed.axes(name)))

    def packed_index(self, name: str, index: tuple[Array, ...]) -> tuple[Array, ...]:
        """The index of the same elements in `to_packed` of a result."""
        if self._has_heads_first(name):
            index = (*index[:-2], index[-1], index[-2])
        if not self.shape.packed:
            index = (index[0] * self.shape.q_tokens + index[1], *index[2:])
        return index

    def from_packed(self, name: str, x: Array) -> Array:
        if not self.shape.packed:
            x = x.reshape(self.shape.sequences, self.shape.q_tokens, *x.shape[1:])
        return x.swapaxes(-1, -2) if self._has_heads_first(name) else x

    def for_caller(self, results: Mapping[str, Expected]) -> dict[str, Expected]:
        """The results of `packed`, in the caller's layout and cut into requests."""
        return {name: self._expected(name, x) for name, x in results.items()}

    def _expected(self, name: str, x: Expected) -> Expected:
        arrays = {
            part: self.from_packed(name, array)
            for part in ("exact", "noise", "bias", "valid", "signed_bias")
            if (array := getattr(x, part)) is not None
        }
        replay = x.replay
        return x.changed(
            **arrays,
            axes=LSE_AXES[self.lse_layout] if name == "lse" else LAYOUT_AXES[self.shape.layout],
            segments=self._segments,
            replay=replay and (lambda place: replay(packed_place(place))),
            _emulate=lambda: self.from_packed(name, x.emulated),
        )

    @cached_property
    def _segments(self) -> Segments:
        count = self.shape.sequences
        labels = tuple(map(self.table.label, range(count)))
        if self.shape.packed:
            return Segments("token", self.packed.offsets_q or (), "request", labels)
        return Segments("batch", tuple(range(count + 1)), "request", labels)

    def _has_heads_first(self, name: str) -> bool:
        return name == "lse" and LSE_AXES[self.lse_layout][-1] != "head"


def packed_place(place: Place) -> Place:
    return {"sequence" if axis == "request" else axis: at for axis, at in place.items()}


def paged_problem(
    *,
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    seq_lens: Any,
    cu_seqlens_q: Any,
    cache_layout: str,
    v_dim: int | None,
    lse_layout: str | None,
    sinks: Any,
    recipe: Recipe | str | None,
    sample_heads: int | None,
    core: Any,
    **shared: Any,
) -> PagedProblem:
    """The `shared` keywords are those of `attention_options`."""
    shape = paged_shape(
        q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, cache_layout, v_dim
    )
    if not shape.sequences:
        raise ValueError(f"q must hold at least one request, got the shape {tuple(q.shape)}")
    options = paged_options(shape, lse_layout, **shared)
    table = Table.of(block_table, seq_lens, shape)
    if cu_seqlens_q is not None:
        offsets_q = np.array(as_offsets(cu_seqlens_q, shape.q_tokens, "cu_seqlens_q"))
    else:
        offsets_q = np.arange(shape.sequences + 1) * (1 if shape.one_token else shape.q_tokens)
    k = Cache.of(k_cache, "k_cache", cache_layout, shape.dim)
    v = replace(k, channels=shape.v_dim)
    if v_cache is not None:
        v = Cache.of(v_cache, "v_cache", cache_layout, shape.v_dim)
    # Keys before the window are seen by no query, and an engine may have freed their pages.
    queries = np.diff(offsets_q)
    before = 0 if options.left < 0 else table.lengths - queries - options.left
    gathered = _Keys(table, np.where(queries > 0, before, table.lengths))
    tensors = {"q": _packed_queries(q, shape), "k": gathered.of(k), "v": gathered.of(v)}
    if recipe is None:
        is_fp8 = isinstance(q, Quantized) or dtype_name(q).startswith("float8")
        recipe = "generic" if is_fp8 else "bf16"
    packed = attention_problem(
        tensors | {"dout": None},
        {},
        cu_seqlens_q=offsets_q,
        cu_seqlens_k=gathered.offsets,
        lse_layout="th",
        sinks=sinks,
        recipe=SGLANG if recipe == SGLANG.name else recipe,
        sample_heads=sample_heads,
        core=core,
        **shared,
    )
    return PagedProblem(packed, {"k": k, "v": v}, table, options.lse_layout)


class _Keys:
    """Every key of every request, in order. Those before a request's `first_seen` are read as
    zeros unless they are there and finite; the others must be."""

    def __init__(self, table: Table, first_seen: Array) -> None:
        shape = table.shape
        self.offsets = np.concatenate([[0], np.cumsum(table.lengths)])
        self.requests = np.repeat(np.arange(shape.sequences), table.lengths)
        self.keys = np.arange(self.offsets[-1]) - self.offsets[self.requests]
        self.seen = self.keys >= first_seen[self.requests]
        entries, slots = divmod(self.keys, shape.page_size)
        pages = table.entries[self.requests, entries]
        self.missing = (pages < 0) | (pages >= shape.pages)
        for at in np.flatnonzero(self.missing & self.seen)[:1]:
            request = self.requests[at]
            raise ValueError(
                f"block_table[{request}, {entries[at]}] must be one of the cache's {shape.pages} "
                f"pages, as seq_lens[{request}] is {table.lengths[request]} and a page holds "
                f"{shape.page_size} keys, got {pages[at]}"
            )
        pages = np.where(self.missing, 0, pages)
        self.at = Address(pages[:, None], slots[:, None], np.arange(shape.kv_heads)[None])

    def of(self, cache: Cache) -> Array | Quantized:
        """As (token, head, dim)."""
        rows = cache.read(self.at)
        values = rows.dequantize() if isinstance(rows, Quantized) else rows
        wrong = self.missing | ~np.isfinite(values).all((1, 2))
        for at in np.flatnonzero(wrong & self.seen)[:1]:
            raise ValueError(
                f"{cache.name} must be finite within seq_lens, got NaN or Inf for key "
                f"{self.keys[at]} of request {self.requests[at]}, in page {self.at.page[at, 0]} "
                f"at slot {self.at.slot[at, 0]}"
            )
        if not wrong.any():
            return rows
        wrong = wrong[:, None, None]
        if not isinstance(rows, Quantized):
            return np.where(wrong, 0, rows)
        codes, descale = np.where(wrong, 0, rows.codes), np.where(wrong, 1, rows.descale)
        return replace(rows, codes=codes, descale=descale)


def _packed_queries(q: Any, shape: PagedShape) -> Any:
    if shape.packed:
        return q
    if not isinstance(q, Quantized):
        return q.reshape(-1, shape.heads, shape.dim)
    requests, rows = divmod(np.arange(shape.sequences * shape.q_tokens)[:, None], shape.q_tokens)
    at = Address(requests, rows, np.arange(shape.heads)[None])
    return Cache.of(q, "q", "nhd", shape.dim).read(at)
