"""The cases of a sweep of paged attention: attention's inputs, scattered over a cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from ...contract.cases import Cases, Spec, SweepLimits, pick, without
from ...numerics.arrays import Array, check_choice
from ...numerics.blocks import Blocks
from ...numerics.casts import encode, round_to
from ...numerics.formats import Format
from ...numerics.quantized import Quantized
from ..attention.cases import EDGES, drawn_inputs
from .arguments import CACHE_AXES

_DIMS, _MLA_DIMS, _PAGE_SIZES = (64, 128), [576, 512], (16, 1, 5, 32, 64, 256)
# How a cache is stored: in FP8 with this block of (page, slot, head, dim), or as floats.
_BLOCKS = {"tensor": None, "head": (-1, -1, 1, -1), "token": (1, 1, 1, -1)}
_CACHES = (*_BLOCKS, "float")
_FORMS = ("decode", "packed", "multi_token")  # of q
_FLAGS = ("sinks", "fp8_q", "shared", "poison", "strided", "wild_table")
_KEYWORDS = {name: name for name in ("causal", "window", "softmax_scale", "softcap", "sinks")}
_KEYWORDS |= {"cu_seqlens_q": "packed", "cache_layout": "hnd", "v_dim": "mla"}
_PATTERNS = ("gaussian", "v_mean", "negative", "rising", "peaked")
_WIDEST_TILE = 256  # a kernel may read the table as far as its last tile reaches
_FAR, _LARGE = 2**23, 2**31  # elements that lie before the last request's pages
# Each is (pattern, queries, keys, page size, cache, features). They come first, as the likeliest to
# name a cause. Until "poison", the unused slots hold finite values, which show what was read.
_PLANNED: tuple[tuple[str, list[int], list[int], int, str, str], ...] = (
    ("gaussian", [1] * 4, [200, 37, 128, 75], 16, "tensor", "gqa"),
    ("v_mean", [1] * 3, [300, 45, 130], 16, "head", "gqa shared"),
    ("gaussian", [1] * 3, [700, 257, 64], 64, "token", "gqa"),
    ("gaussian", [4] * 3, [70, 131, 4], 16, "float", "multi_token causal hnd gqa"),
    ("gaussian", [1, 40, 1, 7], [90, 40, 33, 200], 32, "tensor", "packed causal gqa shared"),
    ("gaussian", [1] * 3, [150, 9, 64], 5, "tensor", "causal window softmax_scale"),
    ("gaussian", [1] * 4, [300, 20, 90, 1], 16, "tensor", "gqa sinks"),
    ("gaussian", [1] * 4, [33, 64, 5, 150], 16, "token", "gqa poison strided"),
    ("v_mean", [1] * 3, [260, 31, 97], 16, "tensor", "gqa fp8_q poison"),
    ("peaked", [3, 1, 0, 20], [100, 0, 50, 77], 16, "head", "packed causal window softcap empty"),
    ("negative", [1] * 2, [77, 19], 1, "tensor", "wild_table"),
    ("rising", [1] * 2, [1000, 300], 256, "tensor", "gqa wild_table"),
    ("gaussian", [1] * 2, [150, 70], 64, "tensor", "mla poison"),
    ("sink", [1], [8192], 16, "tensor", "small"),
    ("v_mean", [1], [8192], 64, "tensor", "small fp8_q"),
    ("gaussian", [1] * 2, [40, 70], 1, "tensor", "small far"),
)


class PagedCases(Cases):
    features = (
        *_FORMS, "causal", "window", "softmax_scale", "softcap", "sinks",
        "gqa", "mla", "hnd", "fp8_q", "shared", "poison", "strided",
    )  # fmt: skip
    optional = ("empty", "wild_table", "large")
    own_limits = ("page_sizes", "caches")
    keywords = _KEYWORDS

    def checked(self, limits: SweepLimits) -> SweepLimits:
        sizes = limits.own.get("page_sizes", _PAGE_SIZES)
        sizes = tuple(sizes) if isinstance(sizes, list | tuple | range) else (sizes,)
        if not sizes or not all(isinstance(n, Integral) and int(n) > 0 for n in sizes):
            raise ValueError(f"page_sizes must be one or more positive integers, got {sizes!r}")
        caches = limits.own.get("caches", tuple(_BLOCKS) if limits.quantized else _CACHES)
        caches = tuple(caches) if isinstance(caches, list | tuple) else (caches,)
        for cache in caches or (None,):
            check_choice(cache, _BLOCKS if limits.quantized else _CACHES, "caches")
        check_choice(limits.fixed.get("cache_layout", "nhd"), CACHE_AXES, "cache_layout")
        for name in limits.fixed.keys() & {"sinks", "cu_seqlens_q", "v_dim"}:
            raise ValueError(f"{name} must be left out, as it depends on each case's shapes")
        if not any(form in limits for form in _FORMS):
            raise ValueError(f"skip must leave one of {', '.join(_FORMS)}")
        if "large" in limits and caches == ("float",):
            raise ValueError('also="large" needs an FP8 cache, got caches="float"')
        if limits.dims == (_MLA_DIMS[0],) and "mla" not in limits:
            raise ValueError(f"dims={_MLA_DIMS[0]} is MLA's, which needs the keyword v_dim")
        return replace(limits, own={"page_sizes": tuple(map(int, sizes)), "caches": caches})

    def specs(self, limits: SweepLimits, rng: np.random.Generator, count: int) -> Iterator[Spec]:
        for *planned, features in _PLANNED:
            yield _spec(limits, rng, *planned, set(features.split()))  # type: ignore[arg-type,call-arg]
        for _ in range(count):
            drawn = {name for name in (*self.features, *self.optional) if rng.random() < 0.35}
            drawn -= {"large", "decode"} | ({"mla"} if rng.random() < 0.7 else set())
            requests = range(rng.integers(1, 5))
            queries = [pick(rng, (0, 1, 1, 2, 5, 17, 65)) for _ in requests]
            queries = queries if "packed" in drawn else [pick(rng, (1, 2, 5))] * len(requests)
            keys = [pick(rng, (0, 513, *EDGES)) for _ in requests]
            size, cache = (pick(rng, limits.own[name]) for name in self.own_limits)
            yield _spec(limits, rng, pick(rng, _PATTERNS), queries, keys, size, cache, drawn)
        if "large" in limits:
            cache = next(cache for cache in limits.own["caches"] if cache != "float")
            yield _spec(limits, rng, "gaussian", [1, 1], [40, 70], 16, cache, {"small", "large"})

    def smaller(self, spec: Spec, limits: SweepLimits) -> Iterator[Spec]:
        queries, keys, (heads, kv_heads) = spec["queries"], spec["keys"], spec["heads"]
        for part in (slice(1), slice(2), slice(-2, None), slice(1, None), slice(-1)):
            if 0 < len(queries[part]) < len(queries) and np.dot(queries[part], keys[part]):
                yield spec | {"queries": queries[part], "keys": keys[part]}
        for flag in (*_FLAGS, "far"):
            if flag in spec and not (flag == "fp8_q" and limits.quantized):
                yield without(spec, flag)
        for name in spec["options"]:
            if name != "v_dim" and (name != "causal" or "window" not in spec["options"]):
                yield self.without_option(spec, name)
        if spec["form"] != "decode" and "decode" in limits:
            yield spec | {"form": "decode", "queries": [1] * len(queries)}
        for name, limit in (("cache", "caches"), ("page_size", "page_sizes")):
            if spec[name] != (usual := limits.own[limit][0]) and "large" not in spec:
                yield spec | {name: usual}
        for fewer, fewer_kv in ((1, 1), (2, 1), (2, 2), (4, 2)):
            if fewer < heads and fewer_kv <= kv_heads and (fewer == fewer_kv or heads > kv_heads):
                yield spec | {"heads": [fewer, fewer_kv]}
        if spec["dims"] != _MLA_DIMS and spec["dims"][0] > (least := min(limits.dims or _DIMS)):
            yield spec | {"dims": [least] * 2}
        for length in limits.shorter(max(keys)):
            yield spec | {
                side: [min(n, length) for n in spec[side]] for side in ("queries", "keys")
            }

    def how_to_avoid(self, spec: Spec, limits: SweepLimits) -> list[str]:
        unusual = [spec["form"], *(flag for flag in _FLAGS if flag in spec)]
        unusual += [_KEYWORDS[name] for name in spec["options"] if name != "causal"]
        ways = [f"skip={name!r}" for name in unusual if name in self.features and name != "decode"]
        for name, limit in (("cache", "caches"), ("page_size", "page_sizes")):
            if spec[name] != limits.own[limit][0]:
                ways.append(f"{limit}={tuple(x for x in limits.own[limit] if x != spec[name])}")
        return ways

    def arguments(
        self, spec: Spec, rng: np.random.Generator, limits: SweepLimits, padding: float
    ) -> tuple[list[Any], dict[str, Any]]:
        format, options = limits.input_format, dict(spec["options"])
        plain = {name: spec[name] for name in ("pattern", "queries", "keys", "heads", "dims")}
        plain |= {"packed": True, "options": options}
        (q, k, v, _), packed = drawn_inputs(
            plain, rng, format, False, limits.fixed.get("softmax_scale")
        )
        q = round_to(q, format)  # so that it also loses nothing in a cast with no scale
        if spec["form"] == "multi_token":
            q = q.reshape(len(spec["queries"]), -1, *q.shape[1:])
        if spec["form"] == "packed":
            options["cu_seqlens_q"] = packed["cu_seqlens_q"]
        if "sinks" in spec:  # about as heavy as all the keys together
            options["sinks"] = rng.uniform(2, 6, spec["heads"][0]).astype(np.float32)
        pool = _Pool(spec, rng)
        is_hnd = {**options, **limits.fixed}.get("cache_layout") == "hnd"
        k_cache = pool.filled(k, format, is_hnd, padding)
        v_cache = None if "v_dim" in options else pool.filled(v, format, is_hnd, padding)
        queries = _quantized(q, None, format, rng) if "fp8_q" in spec else q
        return [queries, k_cache, v_cache, pool.table, np.array(spec["keys"], np.int32)], options


def _spec(
    limits: SweepLimits,
    rng: np.random.Generator,
    pattern: str,
    queries: list[int],
    keys: list[int],
    page_size: int,
    cache: str,
    wanted: set[str],
) -> Spec:
    """A case with as many of the `wanted` features, and of these sizes, as the limits allow."""
    has = {feature for feature in wanted if feature in limits}
    has |= {"causal"} if "window" in has and "causal" in limits else set()
    page_size = min(limits.own["page_sizes"], key=lambda size: abs(size - page_size))
    cache = cache if cache in limits.own["caches"] else limits.own["caches"][0]
    # An FP8 q goes with the descales that a kernel can fold into its scores and its output.
    has = has - {"fp8_q"} if cache in ("float", "token") else has
    has |= {"fp8_q"} if limits.quantized else set()
    forms = [form for form in _FORMS[1:] if form in has]
    # Several new tokens need a mask, and a kernel that cannot be told which has one of its own.
    if not forms or not ("causal" in limits or "causal" in limits.fixed):
        forms = [form for form in forms if form == "packed"] or [x for x in _FORMS if x in limits]
        queries = [1] * len(queries)
    least = int("empty" not in has)
    keys = [limits.length(max(n, least if request else 1)) for request, n in enumerate(keys)]
    if forms[0] == "packed":
        queries = [max(min(m, n), least) for m, n in zip(queries, keys, strict=True)]
        queries[0] = queries[0] or 1
    else:
        queries = [max(min(queries[0], *filter(None, keys)), 1)] * len(keys)
    dims = [dim for dim in limits.dims or _DIMS if dim != _MLA_DIMS[0]]
    is_mla = not dims or ("mla" in has and _MLA_DIMS[0] in (limits.dims or _MLA_DIMS))
    heads = pick(rng, [(4, 2), (6, 2), (8, 2)]) if "gqa" in has else (2, 2)
    heads = (4, 1) if is_mla else (1, 1) if "small" in wanted else heads
    options: dict[str, Any] = {"causal": True} if "causal" in has else {}
    for feature, name, choices in (
        ("window", "window", ((7, 0), (16, 0), (40, 0))),
        ("softmax_scale", "softmax_scale", (0.05, 0.2)),
        ("softcap", "softcap", (2.0, 30.0)),
        ("hnd", "cache_layout", ("hnd",)),
    ):
        options |= {name: pick(rng, choices)} if feature in has else {}
    options |= {"v_dim": _MLA_DIMS[1]} if is_mla else {}
    return {
        "pattern": pattern,
        "form": forms[0],
        "queries": queries,
        "keys": keys,
        "heads": list(heads),
        "dims": _MLA_DIMS if is_mla else [min(dims) if "small" in wanted else pick(rng, dims)] * 2,
        "page_size": page_size,
        "cache": cache,
        **{flag: True for flag in (*_FLAGS, "large") if flag in has},
        **({"far": True} if "far" in wanted else {}),
        "options": {name: x for name, x in options.items() if name not in limits.fixed},
    }


class _Pool:
    """A cache's pages, dealt to the requests in a random order.

    Past a request's last page, its row of the `table` names a free page, as engines leave it, or
    with "wild_table" no page at all. With "far" or "large", the last request's pages are moved to
    the end of a cache that is otherwise zeros.
    """

    def __init__(self, spec: Spec, rng: np.random.Generator) -> None:
        self.spec, self.rng = spec, rng
        size, keys = spec["page_size"], np.array(spec["keys"])
        width = -(-(keys.max() + -keys.max() % _WIDEST_TILE) // size) + 1
        self.pages = len(keys) * width + 1
        free, *dealt = rng.permutation(self.pages)
        table = np.reshape(dealt, (len(keys), width))
        in_use = np.arange(width) * size < keys[:, None]
        self.slots = np.concatenate(
            [
                row[np.arange(n) // size] * size + np.arange(n) % size
                for row, n in zip(table, keys, strict=True)
            ]
        )
        for request in range(1, len(keys) if "shared" in spec else 0):
            prefix = min(keys[0], keys[request]) * 2 // 3 // size
            table[request, :prefix] = table[0, :prefix]
        before = _LARGE if "large" in spec else _FAR * ("far" in spec)
        self.moved = np.arange(self.pages)
        self.moved[table[-1]] += -(-before // (size * spec["heads"][1] * spec["dims"][0]))
        unused = rng.choice([-1, 2**31 - 1], table.shape) if "wild_table" in spec else free
        self.table = np.where(in_use, self.moved[table], unused).astype(np.int32)

    def filled(
        self, rows: Array, format: Format, is_hnd: bool, padding: float
    ) -> Array | Quantized:
        """A cache that holds these rows of (token, head, dim). Its other slots hold values of
        requests that have ended, or with "poison", `padding`."""
        spec, rng = self.spec, self.rng
        shape = (self.pages, spec["page_size"], *rows.shape[1:])
        x = 2 * rng.standard_normal((self.pages * spec["page_size"], *rows.shape[1:]))
        x[self.slots] = rows
        poisoned = np.full(len(x), "poison" in spec)
        poisoned[self.slots] = False
        x, poisoned = x.reshape(shape), poisoned.reshape(shape[:2])
        order = (0, 2, 1, 3) if is_hnd else (0, 1, 2, 3)
        if spec["cache"] == "float":
            x[poisoned] = padding
            return self._spread_out(x).transpose(order)
        block = _BLOCKS[spec["cache"]]
        cast = _quantized(x, block, format, rng)
        cast.codes[poisoned] = format.nan_code if padding else 0
        descale = cast.descale
        if spec["cache"] == "token":
            descale[poisoned] = padding
            descale = self._spread_out(descale)
        if block:
            descale, block = descale.transpose(order).copy(), tuple(block[i] for i in order)  # type: ignore[assignment]
        return Quantized(self._spread_out(cast.codes).transpose(order), descale, format, block)

    def _spread_out(self, x: Array) -> Array:
        whole = np.zeros((self.moved.max() + 1, *x.shape[1:]), x.dtype)
        whole[self.moved] = x
        return whole


def _quantized(
    x: Array, block: tuple[int, ...] | None, format: Format, rng: np.random.Generator
) -> Quantized:
    """Each descale leaves a random headroom, so that no two are alike and none is a power of 2."""
    blocks = Blocks(x.shape, block)
    amax = blocks.reduce(np.abs(x))
    descale = np.asarray(amax / format.max * 2 ** rng.uniform(0, 3, amax.shape), np.float32)
    return Quantized(encode(x / blocks.spread(descale), format), descale, format, block)
