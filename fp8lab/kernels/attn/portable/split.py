"""The split-KV forward, for a few queries and many keys, and the merge of its splits.

Its time goes into reading K and V, so it reads them where they lie, once for all the query heads
that share them, and widens FP8 to 16 bits in registers. A program takes one split of the keys.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ...scales import INF_BITS, magnitude_bits, power_of_two_scales, scales_of
from ..arguments import Scores
from ..padding import Axis, Strided, row_pointers, sequence_at, span, tile_pointers
from ..rounding import LEAST_AMAX, rounded
from ..scheme import TileCast
from ..scores import LOG2_E, capped_and_biased, with_sinks

_TO_FP16 = tl.constexpr(-14 << 23)  # the addend of a `Rule` that brings an amax under 2**15
_SIZES = ["q_count", "k_count", "sequences", "pages", "table_stride", "before", "after", "from_end"]


@dataclass(frozen=True)
class SplitConfig:
    """A tile's rows are `tokens` queries, each with `heads` of the heads that share a KV head."""

    rows: int
    tokens: int
    heads: int
    group: int
    keys: int  # of one step
    page_size: int
    run: int  # so many keys of a step, from a multiple of it on, lie in one page
    windowed: bool
    dim: int
    v_dim: int
    widths: tuple[int, ...]  # powers of two that cover `dim`: MLA's 576 is 512 and 64
    v_width: int
    v_is_k: bool  # V is the first of those parts of K, and is not read again
    by_key: tuple[bool, bool]  # whether the descales of K and of V change from key to key
    dtype: tl.dtype  # of the dots
    p_scale: float
    p_cast: TileCast | None  # if P goes through FP8
    q_cast: TileCast | None  # if q does, with a scale for each head: a tile has all its tokens


class Operand(NamedTuple):
    """Codes or floats, and any descales, by (page, slot, head) or by (sequence, token, head)."""

    data: Strided
    descale: Strided


class Results(NamedTuple):
    """With several splits, these have a head for each head and split, and a base-2 LSE."""

    out: Strided
    lse: Strided
    lse_factor: tl.tensor
    empty_lse: tl.tensor


@triton.jit
def _tile(
    x: Strided, place: tl.tuple, inside: tl.tensor, channels: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    pointers = tile_pointers(x, place[0], place[1], place[2], channels)
    return tl.load(pointers, inside[:, None] & (channels < DIM)[None, :], 0.0)


@triton.jit
def _descales(x: Operand, place: tl.tuple, inside: tl.tensor) -> tl.tensor:
    found = 1.0
    if x.descale.base is not None:
        pointers = row_pointers(x.descale.base, x.descale.strides, place[0], place[1], place[2])
        found = tl.load(pointers, inside, 0.0)
    return found


@triton.jit
def _widened(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return x.to(TYPE) if tl.float16 == TYPE else x.to(tl.float32).to(TYPE)


@triton.jit
def _queries(q: Operand, place: tl.tuple, exists: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The parts of q as operands, and each row's descale. A power of two brings each row into the
    range of fp16, which then holds a bf16 value exactly, down to 2**-31 of the row's largest."""
    parts: tl.tuple = ()
    bits = tl.zeros(exists.shape, tl.int32)
    for i in tl.static_range(len(CONFIG.widths)):
        channels = i * CONFIG.widths[0] + tl.arange(0, CONFIG.widths[i])
        parts += (_tile(q.data, place, exists, channels, CONFIG.dim).to(tl.float32),)
        bits = tl.maximum(bits, tl.max(magnitude_bits(parts[i]), 1))
    CAST: tl.constexpr = CONFIG.q_cast
    if CAST is None:
        scale, _ = power_of_two_scales(bits, _TO_FP16, False)
        descale = tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale)
    else:
        together = place[2][:, None] == place[2][None, :]
        RULE: tl.constexpr = CAST.rule
        bounds = CAST.floor_bits, INF_BITS
        scale, descale = scales_of(tl.max(tl.where(together, bits[None, :], 0), 1), bounds, RULE)
    operands: tl.tuple = ()
    for i in tl.static_range(len(CONFIG.widths)):
        x = parts[i] * scale[:, None]
        operands += (_widened(x if CAST is None else x.to(CAST.dtype), CONFIG.dtype),)
    return operands, descale * _descales(q, place, exists)


@triton.jit
def _page(table: tl.tuple, keys: tl.tensor, wanted: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The pages of some keys, with page 0 for any that does not exist, and which those are."""
    entries, count = table
    page = tl.load(entries + keys // CONFIG.page_size, wanted, 0)
    is_bad = (page < 0) | (page >= count)
    return tl.where(is_bad, 0, page).to(tl.int32), is_bad


@triton.jit
def _pages(
    table: tl.tuple, key: tl.tensor, bounds: tl.tuple, inside: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """`_page` for a step's keys. If they lie in a few pages, each page's number is one scalar, and
    its address is computed once. That saves a third of the loop's instructions."""
    lanes = tl.arange(0, CONFIG.keys)
    if CONFIG.run < 8:
        pages, are_bad = _page(table, key + lanes, inside, CONFIG)
        any_bad = tl.max(are_bad.to(tl.int32)) > 0
    else:
        pages, any_bad = 0 * lanes, False
        for i in tl.static_range(CONFIG.keys // CONFIG.run):
            first = key + i * CONFIG.run
            wanted = (first + CONFIG.run > bounds[0]) & (first < bounds[1])
            page, is_bad = _page(table, first, wanted, CONFIG)
            pages, any_bad = tl.where(lanes // CONFIG.run == i, page, pages), any_bad | is_bad
    return pages, any_bad


@triton.jit(do_not_specialize=_SIZES)
def split_kernel(
    operands: tl.tuple,
    scores: Scores,
    results: Results,
    cu_seqlens_q: tl.tensor,
    block_table: tl.tensor,
    seq_lens: tl.tensor,
    q_count: tl.tensor,
    k_count: tl.tensor,
    sequences: tl.tensor,
    pages: tl.tensor,
    table_stride: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    from_end: tl.tensor,
    TILES_OF_HEADS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """With no `block_table`, a sequence is one page of `k_count` keys. With one, that is the most
    that it can hold. A length or a page that does not exist is not followed, and gives NaN."""
    operands = operands  # Triton 3.6 mistypes constants in nested tuples until they are assigned
    scores = scores
    results = results
    q, k, v = operands
    ROWS: tl.constexpr = CONFIG.rows
    KEYS: tl.constexpr = CONFIG.keys
    TOKENS: tl.constexpr = CONFIG.tokens
    V_WIDTH: tl.constexpr = CONFIG.v_width
    DTYPE: tl.constexpr = CONFIG.dtype
    P_CAST: tl.constexpr = CONFIG.p_cast
    PER_GROUP: tl.constexpr = (CONFIG.group + CONFIG.heads - 1) // CONFIG.heads
    split, splits = tl.program_id(1), tl.num_programs(1)
    of_heads, row = tl.program_id(0) % TILES_OF_HEADS, tl.program_id(0) // TILES_OF_HEADS * TOKENS
    axis = Axis(cu_seqlens_q, q_count, 0)
    sequence = sequence_at(axis, sequences, row, TOKENS)
    first_token, q_length, start = span(axis, sequence, TOKENS)
    row -= start
    if (row < 0) | (row >= q_length):
        return
    lanes, kv_head = tl.arange(0, ROWS), of_heads // PER_GROUP
    rows = row + lanes // CONFIG.heads
    members = of_heads % PER_GROUP * CONFIG.heads + lanes % CONFIG.heads
    exists = (rows < tl.minimum(row + TOKENS, q_length)) & (members < CONFIG.group)
    tokens, heads = first_token + rows, kv_head * CONFIG.group + members
    queries, to_logit = _queries(q, (sequence, tokens, heads), exists, CONFIG)
    to_logit *= scores.softmax_scale * LOG2_E
    whole_head = sequence, 0 * sequence, kv_head
    if not CONFIG.by_key[0]:
        to_logit *= _descales(k, whole_head, True)

    length = k_count if seq_lens is None else tl.load(seq_lens + sequence)
    is_bad = (length < 0) | (length > k_count)
    length = tl.where(is_bad, 0, length).to(tl.int32)
    diagonal = (length - q_length) * from_end
    # No row sees a key outside `low` to `stop`, so neither it nor its page number is read.
    low = tl.maximum(row + diagonal - before, 0)
    stop = tl.minimum(tl.minimum(row + TOKENS, q_length) + diagonal + after, length)
    share = tl.cdiv(tl.maximum(tl.cdiv(stop, KEYS) - low // KEYS, 0), splits) * KEYS
    first_key = low // KEYS * KEYS + split * share
    stop = tl.minimum(first_key + share, stop)
    lows, highs = rows + diagonal - before, tl.minimum(rows + diagonal + after, length - 1)

    top = tl.full([ROWS], -1e38, tl.float32)  # the largest logit so far
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, V_WIDTH], tl.float32)
    v_unit = LEAST_AMAX if CONFIG.by_key[1] else _descales(v, whole_head, True)  # that of `acc`
    for key in range(first_key, stop, KEYS):
        keys = tl.arange(0, KEYS)  # counted from `key`
        inside = keys < stop - key
        if CONFIG.windowed:
            inside &= keys >= low - key
        if block_table is None:
            place = sequence, key + keys, kv_head
        else:
            table = block_table + sequence.to(tl.int64) * table_stride, pages
            page, any_bad = _pages(table, key, (low, stop), inside, CONFIG)
            slots = keys if KEYS % CONFIG.page_size == 0 else (key + keys).to(tl.uint32)
            place, is_bad = (page, slots % CONFIG.page_size, kv_head), is_bad | any_bad
        s = tl.zeros([ROWS, KEYS], tl.float32)
        for i in tl.static_range(len(CONFIG.widths) - 1, -1, -1):
            channels = i * CONFIG.widths[0] + tl.arange(0, CONFIG.widths[i])
            tile = _widened(_tile(k.data, place, inside, channels, CONFIG.dim), CONFIG.dtype)
            s = tl.dot(queries[i], tile.T, s)
        if CONFIG.by_key[0]:
            s *= _descales(k, place, inside)[None, :]
        s, factor, _derivative = capped_and_biased(s, to_logit[:, None], scores, 0, 0)
        seen = keys[None, :] <= (highs - key)[:, None]
        if CONFIG.windowed:
            seen &= keys[None, :] >= (lows - key)[:, None]
        s = tl.where(seen, s * factor, float("-inf"))
        new_top = tl.maximum(top, tl.max(s, 1))
        p, rescale = tl.exp2(s - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, tl.fma(total, rescale, tl.sum(p, 1))
        if CONFIG.by_key[1]:  # P takes V's descales over the largest so far, and so fits fp16
            descales = _descales(v, place, inside)
            unit = tl.maximum(v_unit, tl.max(tl.abs(descales)))
            p *= (descales / unit)[None, :]
            rescale *= v_unit / unit
            v_unit = unit
        p *= CONFIG.p_scale
        if P_CAST is not None:
            p = rounded(p, 0.0, DTYPE, P_CAST)[0]
        if not CONFIG.v_is_k:
            tile = _tile(v.data, place, inside, tl.arange(0, V_WIDTH), CONFIG.v_dim)
            tile = _widened(tile, CONFIG.dtype)
        acc = tl.dot(p.to(CONFIG.dtype), tile, acc * rescale[:, None])

    total = tl.where(is_bad, float("nan"), total)
    shift, weight = -top, 1.0 / CONFIG.p_scale
    if scores.sinks is not None:  # they count once, in the first split
        sinks = tl.load(scores.sinks + heads, exists & (split == 0), float("-inf"))
        total, shift, rescale = with_sinks(total, shift, sinks.to(tl.float32) * LOG2_E)
        weight *= rescale
    place = sequence, tokens, heads * splits + split
    channels = tl.arange(0, V_WIDTH)
    _store(results, place, exists, channels, (acc, weight, v_unit), total, shift)


@triton.jit
def _store(
    results: Results,
    place: tl.tuple,
    exists: tl.tensor,
    channels: tl.tensor,
    factors: tl.tuple,
    total: tl.tensor,
    shift: tl.tensor,
) -> None:
    """The `factors` of `total` times the output are a tile, one for each row, and one for all."""
    sees_none = total == 0
    total = tl.where(sees_none, 1.0, total)
    out = factors[0] * (factors[1] / total)[:, None] * factors[2]
    pointers = tile_pointers(results.out, place[0], place[1], place[2], channels)
    tl.store(pointers, out, exists[:, None] & (channels < results.out.dim)[None, :])
    lse = tl.where(sees_none, results.empty_lse, (tl.log2(total) - shift) * results.lse_factor)
    pointers = row_pointers(results.lse.base, results.lse.strides, place[0], place[1], place[2])
    tl.store(pointers, lse, exists & (tl.min(channels) == 0))


@triton.jit(do_not_specialize=["q_count", "heads", "splits"])
def merge_kernel(
    outs: tl.tensor,
    lses: tl.tensor,
    results: Results,
    q_count: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Some channels of one query and head: the mean of its splits, weighted by their sums of P."""
    results = results
    row, dim = tl.program_id(0) + tl.arange(0, 1), results.out.dim
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    parts = tl.program_id(0).to(tl.int64) * splits + tl.arange(0, SPLITS)
    exists = tl.arange(0, SPLITS) < splits
    lse = tl.load(lses + parts, exists, float("-inf"))
    inside = exists[:, None] & (channels < dim)[None, :]
    out = tl.load(outs + parts[:, None] * dim + channels[None, :], inside, 0.0)
    top = tl.maximum(tl.max(lse, 0, keep_dims=True), -1e38)
    weights = tl.exp2(lse - top)
    acc, total = tl.sum(out * weights[:, None], 0, True), tl.sum(weights, 0, True)
    place = row // heads // q_count, row // heads % q_count, row % heads
    _store(results, place, row >= 0, channels, (acc, 1.0, 1.0), total, -top)
