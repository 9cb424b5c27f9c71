"""Attention's cases."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...contract.cases import Limits, Spec, offsets_of, pick, shorter
from ...numerics.arrays import Array
from ...numerics.casts import round_to
from ...numerics.formats import Format

USUAL = (
    "backward",
    "causal",
    "window",
    "softmax_scale",
    "packed",
    "batch",
    "gqa",
    "unequal",
    "empty",
    "strided",
)
OPTIONAL = ("softcap", "alibi", "dropout", "v_dim")
# The feature to skip when a kernel does not know a keyword.
KEYWORDS = {"cu_seqlens_q": "packed", "cu_seqlens_k": "packed", "alibi_slopes": "alibi"}
KEYWORDS |= {"dropout_p": "dropout", "dropout_seed": "dropout"}
KEYWORDS |= {name: name for name in ("causal", "window", "softmax_scale", "softcap")}

_EDGES = (1, 2, 15, 17, 31, 33, 63, 64, 65, 97, 127, 128, 129, 191, 255, 256, 257, 300)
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
)


def specs(limits: Limits, rng: np.random.Generator, count: int) -> Iterator[Spec]:
    for pattern, queries, keys, features in _PLANNED:
        yield _spec(limits, rng, pattern, queries, keys, set(features.split()))
    for _ in range(count):
        drawn = {name for name in (*USUAL, *OPTIONAL) if rng.random() < 0.4}
        sequences = int(rng.integers(2, 6)) if "packed" in drawn else 1 + ("batch" in drawn)
        edges = (0, 0, *_EDGES) if {"empty", "packed"} <= drawn else _EDGES
        queries, keys = ([pick(rng, edges) for _ in range(sequences)] for _ in range(2))
        keys = keys if "unequal" in drawn else queries
        yield _spec(limits, rng, pick(rng, _PATTERNS), queries, keys, drawn)
    if "packed" in limits:  # offsets that do not fit 16 bits
        yield _spec(limits, rng, "gaussian", [128] * 260, [128] * 260, {"packed", "small"})


def _spec(
    limits: Limits,
    rng: np.random.Generator,
    pattern: str,
    queries: list[int],
    keys: list[int],
    wanted: set[str],
) -> Spec:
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
    dim = min(limits.dims) if small else pick(rng, limits.dims)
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
    return {
        "pattern": pattern,
        "queries": queries,
        "keys": keys,
        "heads": list(heads),
        "dims": [dim, pick(rng, limits.dims) if "v_dim" in has else dim],
        **{flag: True for flag in ("packed", "strided", "alibi") if flag in has},
        "options": {name: x for name, x in options.items() if name not in limits.fixed},
    }


def smaller(spec: Spec, limits: Limits) -> Iterator[Spec]:
    queries, keys, (heads, kv_heads) = spec["queries"], spec["keys"], spec["heads"]
    count = len(queries)
    for part in (slice(1), slice(count // 2), slice(count // 2, None), slice(1, None), slice(-1)):
        if 0 < len(queries[part]) < count and sum(queries[part]) and sum(keys[part]):
            yield spec | {"queries": queries[part], "keys": keys[part]}
    for fewer in ([1, 1], [2, 1], [2, 2], [4, 2]):
        if fewer[0] < heads and fewer[1] <= kv_heads and (fewer[0] == fewer[1] or heads > kv_heads):
            yield spec | {"heads": fewer}
    for flag in spec.keys() & {"strided", "alibi", "packed"}:
        if flag != "packed" or count == 1:
            yield {name: x for name, x in spec.items() if name != flag}
    for name in spec["options"]:
        yield spec | {"options": {k: x for k, x in spec["options"].items() if k[:7] != name[:7]}}
    if max(spec["dims"]) > min(limits.dims):
        yield spec | {"dims": [min(limits.dims)] * 2}
    for sides in (("queries", "keys"), ("queries",), ("keys",))[: 1 + 2 * ("unequal" in limits)]:
        longest = max(max(spec[side]) for side in sides)
        for length in (n for n in shorter(longest) if limits.allows([n])):
            yield spec | {side: [min(n, length) for n in spec[side]] for side in sides}


def arguments(
    spec: Spec, rng: np.random.Generator, format: Format, half: bool, scale: float | None
) -> tuple[list[Array], dict[str, Any]]:
    """[q, k, v, dout], which an amax cast to `format` keeps exactly, and the options."""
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
    q *= {"flat": 1 / 16, "sink": 1 / 4, "peaked": 4}.get(pattern, 1)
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
        options |= {"cu_seqlens_q": offsets_of(queries), "cu_seqlens_k": offsets_of(keys)}
    else:
        tensors = [x.reshape(len(queries), -1, *x.shape[1:]) for x in tensors]
    if spec.get("alibi"):
        options["alibi_slopes"] = (2.0 ** -np.linspace(1, 8, heads)).astype(np.float32)
    return tensors, options


def _top_near(size: Array, format: Format) -> Array:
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
