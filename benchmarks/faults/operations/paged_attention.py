"""A split-KV kernel over a paged cache, in numpy, with the faults that such kernels have."""

from dataclasses import replace
from functools import partial

import numpy as np

from fp8lab.reference import Quantized
from tests.sound import inputs

from ..entry import Entry
from ..numerics import DTYPES, F32, cast, ceil_to, rounded
from ..oracles import Truth
from ..problems import FAMILIES, Problem

_DEGENERATE = ("v_with_mean", "sink_key", "repeated_tokens", "uneven_heads", "very_negative_rows")
_AXES_OF_A_SCALE = {"tensor": (0, 1, 2, 3), "head": (0, 1, 3), "token": (3,)}


def _parts(x):
    """The values of the codes, and descales with as many axes."""
    if not isinstance(x, Quantized):
        return x.astype(F32), np.ones((1,) * x.ndim, F32)
    codes = x.codes.view(DTYPES[x.format.name]).astype(F32)
    return codes, np.asarray(x.descale, F32).reshape(np.shape(x.descale) or (1,) * codes.ndim)


def _caches(k_cache, v_cache, cache_layout, v_dim, fault=None):
    """K's and V's codes and descales, each as (page, slot, head, dim)."""

    def as_nhd(x):
        return x.swapaxes(1, 2) if cache_layout == "hnd" else x

    def misread(x):
        pages, slots, heads, dim = as_nhd(x).shape
        if cache_layout == "hnd":
            return x.reshape(pages, slots, heads, dim)
        return x.reshape(pages, heads, slots, dim).swapaxes(1, 2)

    k, dk = _parts(k_cache)
    v, dv = (k[..., :v_dim], dk) if v_cache is None else _parts(v_cache)
    read = misread if fault == "other_layout" else as_nhd
    dk, dv = map(misread if fault == "descales_in_other_layout" else read, (dk, dv))
    return read(k), read(v), *((dv, dk) if fault == "descales_swapped" else (dk, dv))


def _offsets(q, cu_seqlens_q):
    if cu_seqlens_q is not None:
        return cu_seqlens_q
    return np.arange(len(q) + 1) * (q.shape[1] if q.ndim == 4 else 1)


def _shaped(out, lse, q, cu_seqlens_q):
    """(token, head, ...) results, as the reference lays them out."""
    lse = lse.reshape(q.shape[:-1])
    heads_first = q.ndim == 4 or cu_seqlens_q is not None
    return {
        "out": out.reshape(*q.shape[:-1], -1),
        "lse": lse.swapaxes(-1, -2) if heads_first else lse,
    }


def _addresses(table, request, keys, pages, size, tile, fault):
    entries, slots = np.divmod(keys, size)
    of_tile = keys // tile * tile // size
    entries = {
        "table_one_late": entries + 1,
        "table_one_early": np.maximum(entries - 1, 0),
        "slot_wraps_in_page": of_tile,
        "table_once_a_tile": of_tile,
    }.get(fault, entries)
    row = 0 if fault == "first_row_of_table" else request
    page = table[row, np.minimum(entries, table.shape[1] - 1)].astype(np.int64)
    page = {
        "table_ignored": keys // size,
        "table_ignored_rows_in_order": request * table.shape[1] + keys // size,
        "pages_taken_to_follow": table[request, 0] + keys // size,
        "page_number_one_high": page + 1,
        "table_once_a_tile": page + keys // size - of_tile,
    }.get(fault, page)
    return page % pages, keys % tile % size if fault == "slot_wraps_at_tile" else slots


def _merged(parts, sink, splits, fault):
    """`parts` has each split's maximum, sum and unnormalised output."""
    tops, sums, accs = (np.stack(x) for x in zip(*parts, strict=True))
    if fault == "last_split_dropped" and len(tops) > 1:
        tops, sums, accs = tops[:-1], sums[:-1], accs[:-1]
    top = np.maximum(tops.max(0), sink)
    top = np.where(np.isfinite(top), top, 0)
    rescale, outs = np.exp(tops - top), accs / np.where(sums > 0, sums, 1)
    times = {"sinks_ignored": 0, "sink_in_each_split": len(tops), "sink_in_all_splits": splits}
    total = (sums * rescale).sum(0) + times.get(fault, 1) * np.exp(sink - top)
    weights = sums * rescale / np.where(total > 0, total, 1)
    wrong = {
        "merge_equal_weights": (sums > 0) * F32(1),
        "merge_by_maxima": rescale,
        "merge_not_rescaled": sums,
        "merge_exp2_of_natural_lse": (sums * rescale) ** np.log(F32(2)),
    }.get(fault)
    if wrong is not None:
        weights = wrong / np.maximum(wrong.sum(0), 1e-30) * weights.sum(0)
    return (weights * outs).sum(0), top + np.log(total)


@np.errstate(all="ignore")
def paged(
    q, k_cache, v_cache, block_table, seq_lens, *, cu_seqlens_q=None, cache_layout="nhd",
    v_dim=None, causal=False, softmax_scale=None, window=None, softcap=None, sinks=None,
    recipe=None, splits=4, split_size=None, tile=32, dequantizes=False, lse_base=None, fault=None,
):  # fmt: skip
    """P is cast to e4m3 if q is FP8 or the `recipe` is "generic", and otherwise to bf16.
    A kernel that `dequantizes` rounds `code * descale` to bf16; others keep the descales apart.
    The LSE is returned only with an `lse_base`, which must be "e"."""
    in_fp8 = isinstance(q, Quantized) or recipe == "generic"
    q, dq = _parts(q)
    rows_q = (q * dq).reshape(-1, *q.shape[-2:])
    k, v, dk, dv = _caches(k_cache, v_cache, cache_layout, v_dim, fault)
    (pages, size, kv_heads, dim), heads = k.shape, q.shape[-2]
    scale = F32(dim**-0.5 if softmax_scale is None else softmax_scale)
    left, right = (np.inf if side < 0 else side for side in window or (-1, -1))
    out, lse = np.zeros((len(rows_q), heads, v.shape[-1]), F32), np.zeros(rows_q.shape[:2], F32)
    offsets = _offsets(q, cu_seqlens_q)

    def loaded(request, head, keys, which, length):
        """A tile of K and of V, with their descales. `which` says which split it is in."""
        page, slot = _addresses(block_table, request, keys, pages, size, tile, fault)
        at = np.stack([page, slot, np.full_like(page, head // (heads // kv_heads))])
        if fault == "offset_wraps":  # as 32 bits do in a cache that is 2**15 times as large
            row = np.ravel_multi_index(at, k.shape[:3]) % (2**16 // ceil_to(dim, 64))
            at = np.stack(np.unravel_index(row, k.shape[:3]))
        of_scales = {
            "descales_of_head_0": (*at[:2], 0),
            "descales_by_query_head": (*at[:2], head % kv_heads),
            "descales_skip_the_table": (keys // size, *at[1:]),
            "descales_of_slot_0": (at[0], 0, at[2]),
        }.get(fault, at)
        for_k, for_v = (
            d[tuple(i % n for i, n in zip(of_scales, d.shape[:3], strict=True))][..., 0]
            * np.ones(len(keys), F32)
            for d in (dk, dv)
        )
        for_k = for_k ** {"k_descale_missing": 0, "k_descale_twice": 2}.get(fault, 1)
        for_v = for_v ** {"v_descale_missing": 0, "v_descale_twice": 2}.get(fault, 1)
        for_k = for_k ** (fault != "k_descale_in_first_split_only" or "first" in which)
        for_v = for_v ** (fault != "v_descale_in_first_split_only" or "first" in which)
        for_v = for_v ** (1 + (fault == "v_descale_twice_in_last_split" and "last" in which))
        for_v = for_v * F32(1.05 if fault == "v_scale_off_in_one_split" and "first" in which else 1)
        for_k = for_k * F32(1.05 if fault == "k_scale_off_in_one_split" and "first" in which else 1)
        inside = (keys < length)[:, None]
        k_tile, v_tile = np.where(inside, k[tuple(at)], 0), v[tuple(at)]
        if fault != "tail_of_v_loaded":
            v_tile = np.where(inside, v_tile, 0)
        for_k, for_v = (np.where(inside[:, 0], d, 1) for d in (for_k, for_v))
        if dequantizes:
            pairs = (k_tile, for_k), (v_tile, for_v)
            return *(rounded(x * d[:, None], "bf16") for x, d in pairs), F32(1), F32(1)
        return k_tile, v_tile, for_k, for_v

    for request, head in np.ndindex(len(seq_lens), heads):
        rows, own = slice(*offsets[request : request + 2]), int(seq_lens[request])
        length = {
            "tail_unmasked": ceil_to(own, size),
            "tile_unmasked": ceil_to(own, tile),
            "partial_page_dropped": own // size * size or own,
            "full_last_page_dropped": own - size * (own % size == 0 and own > 0),
            "newest_key_dropped": own - 1,
        }.get(fault, own)
        scored = ceil_to(own, size) if fault == "tail_of_zeros" else length
        position = np.arange(scored - (rows.stop - rows.start), scored)[:, None]
        step = split_size or max(ceil_to(-(-scored // splits), tile), tile)
        parts = []
        for first in range(0, max(scored, 1), step):
            which = ["first"] * (first == 0) + ["last"] * (first + step >= scored)
            top = np.full((len(position), 1), -np.inf, F32)
            total, acc = np.zeros_like(top), np.zeros_like(out[rows, head])
            for start in range(first, min(first + step, scored), tile):
                keys = np.arange(start, min(start + tile, ceil_to(scored, size), first + step))
                k_tile, v_tile, for_k, for_v = loaded(request, head, keys, which, length)
                s = rows_q[rows, head] @ k_tile.T * (scale * for_k)
                s = softcap * np.tanh(s / softcap) if softcap else s
                ahead = keys - position
                seen = (keys < scored) & (ahead >= -left) & (ahead <= (0 if causal else right))
                s = np.where(seen, s, -np.inf)
                new_top = np.maximum(top, s.max(1, keepdims=True))
                base = np.where(np.isinf(new_top), 0, new_top)
                p, rescale, top = np.exp(s - base), np.exp(top - base), new_top
                total = total * rescale + p.sum(1, keepdims=True)
                p = rounded(p * 256) / 256 if in_fp8 else rounded(p, "bf16")
                acc = acc * rescale + (p * for_v) @ v_tile
            parts.append((top, total, acc))
        sink = -np.inf if sinks is None else sinks[head]
        out[rows, head], lse[rows, head, None] = _merged(parts, sink, splits, fault)
    out *= F32(1.02 if fault == "gain_of_2_percent" else 1)
    results = _shaped(out.astype(DTYPES["bf16"]), lse, q, cu_seqlens_q)
    return results if lse_base else {"out": results["out"]}


@np.errstate(all="ignore")
def exact(
    q, k_cache, v_cache, block_table, seq_lens, *, cu_seqlens_q=None, cache_layout="nhd",
    v_dim=None, causal=False, softmax_scale=None, window=None, softcap=None, sinks=None,
    recipe=None, lse_base=None,
):  # fmt: skip
    """In float64, request by request."""
    q = np.multiply(*_parts(q), dtype=np.float64)
    k, v, dk, dv = _caches(k_cache, v_cache, cache_layout, v_dim)
    k, v = np.multiply(k, dk, dtype=np.float64), np.multiply(v, dv, dtype=np.float64)
    rows_q, offsets = q.reshape(-1, *q.shape[-2:]), _offsets(q, cu_seqlens_q)
    left, right = (np.inf if side < 0 else side for side in window or (-1, -1))
    outs, lses = [], []
    for request, length in enumerate(seq_lens):
        pages, own = (
            block_table[request, : -(-length // k.shape[1])],
            rows_q[offsets[request] : offsets[request + 1]],
        )
        keys, values = (
            x[pages].reshape(-1, *x.shape[2:])[:length].repeat(q.shape[-2] // k.shape[2], 1)
            for x in (k, v)
        )
        s = np.einsum("qhd,khd->qhk", own, keys) * (softmax_scale or q.shape[-1] ** -0.5)
        s = softcap * np.tanh(s / softcap) if softcap else s
        ahead = np.arange(length) - np.arange(length - len(own), length)[:, None, None]
        s = np.where((ahead >= -left) & (ahead <= (0 if causal else right)), s, -np.inf)
        lse = np.logaddexp.reduce(s, -1)
        lse = lse if sinks is None else np.logaddexp(lse, sinks)
        outs.append(np.einsum("qhk,khd->qhd", np.nan_to_num(np.exp(s - lse[..., None])), values))
        lses.append(lse)
    return _shaped(np.concatenate(outs), np.concatenate(lses), q, cu_seqlens_q)


def _pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _tensors(rng, seed, longer):
    """Each request's (queries, keys), and packed q, k and v."""
    family = FAMILIES[seed % 3]
    if family == "real":
        lengths, (q, k, v, _) = inputs._real(rng, True)
    else:
        keys = [
            _pick(rng, int(rng.integers(1, 600)), 16 * int(rng.integers(2, 30)))
            for _ in range(rng.integers(2, 6))
        ]
        lengths = [(min(n, 20), n + longer) for n in keys]
        if family == "degenerate":
            q, k, v, _ = inputs._synthetic(_DEGENERATE[seed // 3 % len(_DEGENERATE)], rng, lengths)
        else:
            heads, kv_heads = _pick(rng, (4, 2), (8, 2), (4, 4), (4, 1))
            (queries, keys), dim = np.sum(lengths, axis=0), _pick(rng, 64, 128)
            q, k, v = (
                rng.standard_normal((n, h, dim))
                for n, h in ((queries, heads), *[(keys, kv_heads)] * 2)
            )
    form, least = _pick(rng, "decode", "decode", "packed", "dense"), min(lengths)[0]
    new = [
        {"decode": 1, "dense": min(3, least)}.get(form, min(m, _pick(rng, 1, 1, 20)))
        for m, _ in lengths
    ]
    ends = np.cumsum([m for m, _ in lengths])
    q = np.concatenate([q[end - m : end] for end, m in zip(ends, new, strict=True)])
    return form, new, [n for _, n in lengths], *(rounded(x, "bf16") for x in (q, k, v))


def _stored(x, scaling, rng):
    if scaling == "bf16":
        return rounded(x, "bf16")
    amax = np.abs(x).max(_AXES_OF_A_SCALE[scaling], keepdims=True)
    descale = (np.where(amax > 0, amax, 1) / 448 * 2 ** rng.uniform(0, 2, amax.shape)).astype(F32)
    block = [-1 if axis in _AXES_OF_A_SCALE[scaling] else 1 for axis in range(4)]
    return Quantized(cast(x / descale).view(np.uint8), descale, "e4m3", block)


def _problem(rng, seed, entry, longer, scalings=None, sizes=None, sinks=0.15, poison=0.3):
    """`sinks` and `poison` are the shares of problems with sinks, and with NaN in unused slots."""
    form, new, lengths, q, k, v = _tensors(rng, seed, longer)
    size = _pick(rng, *sizes or (16, 16, 16, 1, 8, 24, 32, 64, 128))
    scaling = _pick(rng, *scalings or ("tensor", "tensor", "head", "token", "bf16"))
    width = ceil_to(max(lengths), 128) // size + 2
    pages = len(lengths) * width + 1
    table = rng.permutation(pages)[1:].reshape(-1, width).astype(np.int32)
    slots = np.concatenate(
        [
            (row[:, None] * size + np.arange(size)).ravel()[:n]
            for row, n in zip(table, lengths, strict=True)
        ]
    )
    unused = np.ones(pages * size, bool)
    unused[slots] = False
    is_poisoned, is_hnd = rng.random() < poison, rng.random() < 0.3
    floats, caches = [], []
    for x in (k, v):
        pool = x[rng.integers(len(x), size=pages * size)]  # what other requests have left
        pool[slots] = x
        pool = pool.reshape(pages, size, *x.shape[1:])
        cache = _stored(pool, scaling, rng)
        codes = cache if scaling == "bf16" else cache.codes
        if is_poisoned:
            codes[unused.reshape(pages, size)] = np.nan if scaling == "bf16" else 0x7F
        if is_hnd and scaling != "bf16":
            block = [cache.block[axis] for axis in (0, 2, 1, 3)]
            cache = Quantized(
                *(y.swapaxes(1, 2).copy() for y in (codes, cache.descale)), "e4m3", block
            )
        elif is_hnd:
            cache = cache.swapaxes(1, 2).copy()
        floats.append(pool.swapaxes(1, 2) if is_hnd else pool)
        caches.append(cache)
    keywords = {"causal": form != "decode" or rng.random() < 0.5, **entry.options}
    keywords |= {"cache_layout": "hnd"} if is_hnd else {}
    keywords |= {"window": (int(rng.integers(20, 200)), 0)} if rng.random() < 0.15 else {}
    keywords |= {"softcap": 30.0} if rng.random() < 0.15 else {}
    keywords |= {"sinks": rng.uniform(1, 6, q.shape[1]).astype(F32)} if rng.random() < sinks else {}
    keywords |= {"cu_seqlens_q": np.cumsum([0, *new], dtype=np.int32)} if form == "packed" else {}
    q = q.reshape(len(new), -1, *q.shape[1:]) if form == "dense" else q
    rest = table, np.array(lengths, np.int32)
    return Problem((q, *caches, *rest), keywords, (q, *floats, *rest))


def _truth(problem):
    """The baseline casts P to e4m3."""
    baseline = paged(*problem.inputs, **problem.keywords | {"recipe": "generic"})
    found = (exact(*x, **problem.keywords) for x in (problem.unquantized, problem.inputs))
    names = ("out", "lse")[: 1 + ("lse_base" in problem.keywords)]
    return Truth(*({name: x[name].astype(float) for name in names} for x in (*found, baseline)))


def _kernel(options, **keywords):
    return Entry(
        "", "paged_attention", partial(paged, **keywords), options=options,
        problem=_problem, truth=_truth,
        limits={"also": ("empty", "wild_table")},
    )  # fmt: skip


def _on(entry, **problems):
    return replace(entry, problem=partial(_problem, **problems))


# Four kernels, among which the faults are shared out.
_FOUR_SPLITS = _kernel({"lse_base": "e"})
_SIXTEEN_SPLITS = _kernel({}, splits=16, tile=16, dequantizes=True)
_SPLITS_OF_128 = _kernel({}, split_size=128, tile=64)
_FP8_P = _kernel({"lse_base": "e", "recipe": "generic"}, splits=3)
_SCALED = {"scalings": ("tensor", "head", "token")}
_STALE = {"poison": 0}
ENTRIES = (
    _FOUR_SPLITS.sound("four_splits"),
    _SIXTEEN_SPLITS.sound("sixteen_splits"),
    _SPLITS_OF_128.sound("splits_of_128"),
    _FP8_P.sound("fp8_p"),
    _FOUR_SPLITS.faulty("tail_unmasked", "tail"),
    _SPLITS_OF_128.faulty("tile_unmasked", "tail"),
    _SIXTEEN_SPLITS.faulty("tail_of_zeros", "tail"),
    _on(_SPLITS_OF_128, poison=1).faulty("tail_of_v_loaded", "tail"),
    _FP8_P.faulty("partial_page_dropped", "tail"),
    _SIXTEEN_SPLITS.faulty("full_last_page_dropped", "tail"),
    _FOUR_SPLITS.faulty("newest_key_dropped", "tail mask_offset"),
    _on(_FOUR_SPLITS, **_STALE).faulty("table_ignored", "page_table"),
    _on(_FP8_P, **_STALE).faulty("table_ignored_rows_in_order", "page_table"),
    _on(_SPLITS_OF_128, **_STALE).faulty("pages_taken_to_follow", "page_table"),
    _on(_SIXTEEN_SPLITS, **_STALE).faulty("table_one_late", "page_table"),
    _FP8_P.faulty("table_one_early", "page_table"),
    _on(_FOUR_SPLITS, **_STALE).faulty("page_number_one_high", "page_table"),
    _SIXTEEN_SPLITS.faulty("first_row_of_table", "page_table"),
    _on(_SPLITS_OF_128, **_STALE).faulty("table_once_a_tile", "page_table"),
    _on(_FOUR_SPLITS, **_STALE).faulty("offset_wraps", "wrapped_offset"),
    _SPLITS_OF_128.faulty("slot_wraps_in_page", "wrapped_offset"),
    _on(_FP8_P, sizes=(64, 128)).faulty("slot_wraps_at_tile", "wrapped_offset"),
    _on(_FOUR_SPLITS, **_STALE).faulty("other_layout", "cache_layout"),
    _on(_FP8_P, **_SCALED).faulty("k_descale_missing", "softmax_scale"),
    _on(_SIXTEEN_SPLITS, **_SCALED).faulty("k_descale_twice", "softmax_scale"),
    _on(_FOUR_SPLITS, **_SCALED).faulty("v_descale_missing", "gain"),
    _on(_SPLITS_OF_128, **_SCALED).faulty("v_descale_twice", "gain"),
    # Where a window hides the first split, this gives the very bits of "k_descale_missing".
    _on(_FOUR_SPLITS, **_SCALED).faulty("k_descale_in_first_split_only", "gain softmax_scale"),
    _on(_FP8_P, **_SCALED).faulty("v_descale_in_first_split_only", "gain"),
    _on(_SPLITS_OF_128, **_SCALED).faulty("v_descale_twice_in_last_split", "gain"),
    _FOUR_SPLITS.faulty("v_scale_off_in_one_split", "gain"),
    _SPLITS_OF_128.faulty("k_scale_off_in_one_split", "gain softmax_scale"),
    _SIXTEEN_SPLITS.faulty("gain_of_2_percent", "gain"),
    _on(_FOUR_SPLITS, **_SCALED).faulty("descales_swapped", "scale_layout"),
    _on(_SIXTEEN_SPLITS, scalings=("head", "token")).faulty("descales_of_head_0", "scale_layout"),
    _on(_FP8_P, scalings=("head", "token")).faulty("descales_by_query_head", "scale_layout"),
    _on(_SPLITS_OF_128, scalings=("token",)).faulty("descales_skip_the_table", "scale_layout"),
    _on(_FOUR_SPLITS, scalings=("token",)).faulty("descales_of_slot_0", "scale_layout"),
    _on(_FP8_P, scalings=("token",)).faulty("descales_in_other_layout", "scale_layout"),
    _FOUR_SPLITS.faulty("merge_equal_weights", "online_softmax"),
    _SIXTEEN_SPLITS.faulty("merge_by_maxima", "online_softmax"),
    _FP8_P.faulty("merge_not_rescaled", "online_softmax"),
    _SPLITS_OF_128.faulty("merge_exp2_of_natural_lse", "lse_base"),
    _FOUR_SPLITS.faulty("last_split_dropped", "online_softmax tail"),
    _on(_SIXTEEN_SPLITS, sinks=1).faulty("sinks_ignored", "sinks"),
    _on(_SPLITS_OF_128, sinks=1).faulty("sink_in_each_split", "sinks"),
    _on(_FP8_P, sinks=1).faulty("sink_in_all_splits", "sinks"),
)
