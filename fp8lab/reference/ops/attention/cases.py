"""The cases of a sweep of attention, with inputs that are built to reveal faults."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...contract.cases import Cases, Spec, SweepLimits, pick, without
from ...numerics.arrays import Array, check_choice
from ...numerics.casts import round_to
from ...numerics.formats import Format
from ...numerics.scaling import quantize

# Lengths at and beside the edges of tiles.
EDGES = (1, 2, 15, 17, 31, 33, 63, 64, 65, 97, 127, 128, 129, 191, 255, 256, 257, 300)
_DIMS = (64, 128)
_KEYWORDS = {name: name for name in ("causal", "window", "softmax_scale", "softcap")}
_KEYWORDS |= {"cu_seqlens_q": "packed", "cu_seqlens_k": "packed", "alibi_slopes": "alibi"}
_KEYWORDS |= {"dropout_p": "dropout", "dropout_seed": "dropout"}
_TERMS = ("mask", "bias", "sinks")
_KEYWORDS |= {name: name for name in _TERMS}
# The axes that a mask or a bias has in full. "b" is the batch, and "h" the heads.
_FORMS = {"full": "bhqk", "by_sequence": "bqk", "by_head": "hqk", "shared": "qk"}
_EMPTYING_FORMS = {"padding": "bk", "tiles": "bqk"}  # these hide all the keys of some rows
_PATTERNS = ("gaussian", "uneven", "v_mean", "negative", "tiny_gradients", "rising", "peaked")
# Each is (pattern, queries, keys, features). They come first, as the likeliest to name a cause.
_PLANNED: tuple[tuple[str, list[int], list[int], str], ...] = (
    ("gaussian", [200], [200], ""),
    ("v_mean", [170, 170], [170, 170], "causal gqa two"),
    ("uneven", [130, 41, 0, 97], [130, 41, 0, 97], "packed gqa two strided"),
    ("gaussian", [150], [150], "window softmax_scale"),
    ("gaussian", [70], [203], "causal"),
    ("gaussian", [140, 9, 0, 33], [75, 0, 5, 130], "packed causal"),
    ("rising", [64], [300], ""),
    ("negative", [50], [77], ""),
    ("tiny_gradients", [128], [128], ""),
    ("peaked", [100], [100], "causal window"),
    ("sink", [16], [8192], ""),
    ("flat", [16], [2048], ""),
    ("v_mean", [16], [8192], ""),
    ("flat", [2048], [256], ""),
    ("large_v", [16], [1024], ""),
)
# The same for the optional mask, bias and sinks. The first feature says which.
_PLANNED_TERMS: tuple[tuple[str, list[int], list[int], str], ...] = (
    ("gaussian", [150, 150], [150, 150], "mask full gqa two"),
    ("gaussian", [150, 150], [150, 150], "bias full gqa two"),
    ("v_mean", [70], [300], "sinks gqa two"),
    ("gaussian", [260, 260], [260, 260], "mask tiles"),
    ("gaussian", [140, 140], [140, 140], "mask padding causal"),
    ("gaussian", [70, 70], [131, 131], "bias by_head softcap"),
    ("gaussian", [140, 140], [140, 140], "bias tiles"),
    ("gaussian", [130, 9, 0, 33], [75, 0, 5, 130], "sinks packed causal softcap"),
)


class AttentionCases(Cases):
    features = (
        "backward", "causal", "window", "softmax_scale", "packed",
        "batch", "gqa", "unequal", "empty", "strided",
    )  # fmt: skip
    optional = ("softcap", "alibi", "dropout", "v_dim", *_TERMS)
    keywords = _KEYWORDS

    def checked(self, limits: SweepLimits) -> SweepLimits:
        if "layout" not in limits.fixed:
            return limits
        check_choice(limits.fixed["layout"], ("bshd", "bhsd"), "layout")
        return replace(limits, features=set(limits.features) - {"packed"})

    def specs(self, limits: SweepLimits, rng: np.random.Generator, count: int) -> Iterator[Spec]:
        terms = [case for case in _PLANNED_TERMS if case[3].split()[0] in limits]
        for pattern, queries, keys, features in (*_PLANNED, *terms):
            yield _spec(limits, rng, pattern, queries, keys, set(features.split()))
        for _ in range(count):
            names = (x for x in (*self.features, *self.optional) if x not in _TERMS or x in limits)
            drawn = {name for name in names if rng.random() < 0.4}
            sequences = int(rng.integers(2, 6)) if "packed" in drawn else 1 + ("batch" in drawn)
            edges = (0, 0, *EDGES) if {"empty", "packed"} <= drawn else EDGES
            queries, keys = ([pick(rng, edges) for _ in range(sequences)] for _ in range(2))
            keys = keys if "unequal" in drawn else queries
            yield _spec(limits, rng, pick(rng, _PATTERNS), queries, keys, drawn)
        if "packed" in limits:  # offsets that do not fit 16 bits
            yield _spec(limits, rng, "gaussian", [128] * 260, [128] * 260, {"packed", "small"})

    def smaller(self, spec: Spec, limits: SweepLimits) -> Iterator[Spec]:
        queries, keys, (heads, kv_heads) = spec["queries"], spec["keys"], spec["heads"]
        count, half, least_dim = len(queries), len(queries) // 2, min(limits.dims or _DIMS)
        for part in (slice(1), slice(half), slice(half, None), slice(1, None), slice(-1)):
            if 0 < len(queries[part]) < count and sum(queries[part]) and sum(keys[part]):
                yield spec | {"queries": queries[part], "keys": keys[part]}
        for fewer, fewer_kv in ((1, 1), (2, 1), (2, 2), (4, 2)):
            if fewer < heads and fewer_kv <= kv_heads and (fewer == fewer_kv or heads > kv_heads):
                yield spec | {"heads": [fewer, fewer_kv]}
        for flag in ("strided", "alibi", *_TERMS, "packed"):
            if flag in spec and (flag != "packed" or count == 1):
                yield without(spec, flag)
        for name in spec["options"]:
            yield self.without_option(spec, name)
        if max(spec["dims"]) > least_dim:
            yield spec | {"dims": [least_dim] * 2}
        alone = [("queries",), ("keys",)] if "unequal" in limits else []
        for sides in (("queries", "keys"), *alone):
            for length in limits.shorter(max(max(spec[side]) for side in sides)):
                yield spec | {side: [min(n, length) for n in spec[side]] for side in sides}

    def arguments(
        self, spec: Spec, rng: np.random.Generator, limits: SweepLimits, padding: float
    ) -> tuple[list[Any], dict[str, Any]]:
        format, half = limits.input_format, limits.dtype == "float16"
        inputs, options = drawn_inputs(spec, rng, format, half, limits.fixed.get("softmax_scale"))
        if limits.fixed.get("layout") == "bhsd":
            inputs = [x.swapaxes(1, 2) for x in inputs]
        if not limits.quantized:
            return inputs, options
        sizes = (0.7, 1.3, 3.1, 0.11)  # so that the descales differ, and are no powers of two
        return [quantize(x * n, format) for x, n in zip(inputs, sizes, strict=True)], options


class BackwardCases(AttentionCases):
    """The same cases for a backward pass alone, which is handed the right `out` and `lse`."""

    dout_is_an_input = True

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward

    def arguments(
        self, spec: Spec, rng: np.random.Generator, limits: SweepLimits, padding: float
    ) -> tuple[list[Any], dict[str, Any]]:
        inputs, options = super().arguments(spec, rng, limits, padding)
        right = self._forward(*inputs[:3], **{**options, **limits.fixed})
        out, lse = right["out"].exact, right["lse"].exact.astype(np.float32)
        return inputs, options | {"out": out, "lse": lse}


def _spec(
    limits: SweepLimits,
    rng: np.random.Generator,
    pattern: str,
    queries: list[int],
    keys: list[int],
    wanted: set[str],
) -> Spec:
    """A case with as many of the `wanted` features, and of these lengths, as the limits allow."""
    dims = limits.dims or _DIMS
    has = {feature for feature in wanted if feature in limits}
    small = "small" in wanted or max(*queries, *keys) > 1000
    if "unequal" not in limits:
        queries = keys = [min(max(pair), 2048) for pair in zip(queries, keys, strict=True)]
    if "packed" not in has:
        count = min(len(queries), 2 if "batch" in limits else 1)
        queries, keys = [queries[0] or 1] * count, [keys[0] or 1] * count
    least = int("empty" not in limits)
    queries, keys = ([limits.length(max(n, least)) for n in side] for side in (queries, keys))
    queries[0], keys[0] = queries[0] or limits.length(1), keys[0] or limits.length(1)
    grouped = [(4, 2)] if "two" in wanted else [(4, 2), (6, 2), (3, 1)]  # two KV heads
    heads = (1, 1) if small else pick(rng, grouped) if "gqa" in has else (2, 2)
    dim = min(dims) if small else pick(rng, dims)
    options: dict[str, Any] = {"causal": True} if "causal" in has else {}
    if "window" in has:
        options["window"] = (
            pick(rng, (7, 16, 40)),
            0 if "causal" in has else pick(rng, (0, 5, 19)),
        )
    if "softmax_scale" in has:
        options["softmax_scale"] = pick(rng, (0.05, 0.2))
    if "softcap" in has:
        options["softcap"] = pick(rng, (2.0, 30.0))
    if "dropout" in has:
        options |= {"dropout_p": 0.25, "dropout_seed": int(rng.integers(2**31))}
    has -= limits.fixed.keys() & _TERMS
    forms = [*_FORMS, *(_EMPTYING_FORMS if "empty" in limits else ())]
    forms = [form for form in forms if form in wanted] or forms
    return {
        "pattern": pattern,
        "queries": queries,
        "keys": keys,
        "heads": list(heads),
        "dims": [dim, pick(rng, dims) if "v_dim" in has else dim],
        **{flag: True for flag in ("packed", "strided", "alibi", "sinks") if flag in has},
        **{
            name: pick(rng, forms)
            for name in ("mask", "bias")
            if name in has and "packed" not in has
        },
        "options": {name: x for name, x in options.items() if name not in limits.fixed},
    }


def drawn_inputs(
    spec: Spec, rng: np.random.Generator, format: Format, half: bool, scale: float | None
) -> tuple[list[Array], dict[str, Any]]:
    """[q, k, v, dout], which lose nothing in an amax cast to `format`, and the options."""
    queries, keys, (heads, kv_heads), (dim, v_dim) = (
        spec[name] for name in ("queries", "keys", "heads", "dims")
    )
    shapes = [(queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, v_dim)]
    shapes.append((queries, heads, v_dim))
    q, k, v, dout = tensors = [rng.standard_normal((sum(n), h, d)) for n, h, d in shapes]
    options, pattern = dict(spec["options"]), spec["pattern"]
    scale = options.get("softmax_scale", scale) or dim**-0.5
    position = np.concatenate([np.arange(n) for n in keys])
    if pattern in ("v_mean", "sink", "flat"):
        v += 2
        dout += pattern == "flat"
    if pattern == "large_v":  # a sum over keys then overflows float16, though no result does
        v[..., ::2] += 300
    q *= {"flat": 1 / 16, "large_v": 1 / 16, "sink": 1 / 4, "peaked": 4}.get(pattern, 1)
    dout *= (2.0**-12 if half else 2.0**-30) if pattern == "tiny_gradients" else 1
    if pattern == "uneven":  # the logits keep their size
        sizes = 2.0 ** rng.integers(-3, 4, (3, len(keys), kv_heads, 1))
        of_queries = np.repeat(np.repeat(sizes, heads // kv_heads, 2), queries, 1)
        of_keys = np.repeat(sizes, keys, 1)
        q *= of_queries[0]
        k /= of_keys[0]
        v *= of_keys[1]
        dout *= of_queries[2]
    if pattern in ("sink", "negative", "rising"):  # channel 0 adds a logit to each key
        logit = {"sink": 8, "negative": -40, "rising": 6}[pattern]
        top = _top_near(np.asarray(abs(logit) / scale / 0.5), format)
        share = {"sink": position == 0, "negative": 1, "rising": position / max(keys)}[pattern]
        q[..., 0], k[..., 0] = logit / scale / top, np.reshape(top * share, (-1, 1))
    tensors = [_lossless(x, format) for x in tensors]
    if spec.get("packed"):
        options |= {"cu_seqlens_q": _offsets(queries), "cu_seqlens_k": _offsets(keys)}
    else:
        tensors = [x.reshape(len(queries), -1, *x.shape[1:]) for x in tensors]
    if spec.get("alibi"):
        options["alibi_slopes"] = (2.0 ** -np.linspace(1, 8, heads)).astype(np.float32)
    lengths = {"b": len(queries), "h": heads, "q": queries[0], "k": keys[0]}
    if "mask" in spec:
        options["mask"] = _mask(spec["mask"], lengths, rng)
    if "bias" in spec:
        seen = _mask(spec["bias"], lengths, rng)
        values = np.rint(rng.normal(0, 2, seen.shape) * 16) / 16  # which every dtype holds
        options["bias"] = np.where(seen | (spec["bias"] in _FORMS), values, -np.inf)
    if "sinks" in spec:  # each takes a fair share of the softmax
        options["sinks"] = rng.normal(np.log(max(keys)), 1.5, heads).astype(np.float32)
    return tensors, options


def _mask(form: str, sizes: dict[str, int], rng: np.random.Generator) -> Array:
    axes = (_FORMS | _EMPTYING_FORMS)[form]
    shape = [size if axis in axes else 1 for axis, size in sizes.items()]
    queries, keys = np.arange(sizes["q"])[:, None], np.arange(sizes["k"])
    if form == "padding":  # on the left and on the right
        ends = rng.integers(-(-len(keys) // 2), size=(2, *shape[:3], 1))
        return (keys >= ends[0]) & (keys < len(keys) - ends[1])
    if form == "tiles":
        tiles = rng.random((*shape[:2], len(queries) // 64 + 1, len(keys) // 64 + 1)) < 0.6
        tiles[..., 0, 0], tiles[..., 0, -1] = False, True  # some rows see no key at first
        rows = rng.random((*shape[:3], 1)) < 0.9
        return tiles[..., queries // 64, keys // 64] & rows
    diagonals = (keys == queries) | (keys == queries + len(keys) - len(queries))
    mask = (rng.random(shape) < 0.6) | diagonals
    return mask[0, 0] if form == "shared" else mask


def _offsets(lengths: list[int]) -> Array:
    return np.cumsum([0, *lengths]).astype(np.int32)


def _top_near(size: Array, format: Format) -> Array:
    """The format's maximum, times the power of two that brings it nearest to `size`."""
    return format.max * 2.0 ** np.rint(np.log2(np.maximum(size, 1e-300) / format.max))


def _lossless(x: Array, format: Format) -> Array:
    """Each row's largest element becomes the format's maximum times a power of two, and the rest
    lie on the grid of the whole tensor's scale. So every amax scale is a power of two."""
    sizes = np.abs(x)
    tops = _top_near(sizes.max(-1, keepdims=True), format)
    x = np.where(sizes == sizes.max(-1, keepdims=True), np.sign(x) * tops, np.clip(x, -tops, tops))
    descale = tops.max() / format.max
    x = round_to(x / descale, format) * descale
    # An MX scale that rounds down would clip a significand above the maximum's.
    half, exponent = np.frexp(x)
    most = np.frexp(format.max)[0]
    return np.ldexp(np.clip(half, -most, most), exponent)
