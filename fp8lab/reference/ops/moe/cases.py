"""The cases of a sweep of `moe`: uneven and empty experts, skipped slots, and values to clamp."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...contract.cases import Cases, Spec, SweepLimits, pick, without
from ...numerics.arrays import Array
from ...numerics.scaling import quantize
from ..fused_casts.cases import GATING_KEYWORDS, gating_options

# Of each expert's weights.
_BLOCKS = {"block": (128, 128), "row": (1, -1), "tensor": (-1, -1)}
_FLAGS = ("empty", "skipped", "strided")
_TOKENS = (1, 3, 17, 64, 65, 130)
_SIDES = (64, 128, 160, 256, 272)


class MoeCases(Cases):
    features = (*_BLOCKS, *_FLAGS, "ragged", "limit", "interleaved", "gpt_oss")
    optional = ("gelu",)
    keywords = GATING_KEYWORDS

    def specs(self, limits: SweepLimits, rng: np.random.Generator, count: int) -> Iterator[Spec]:
        scalings, gatings = [name for name in _BLOCKS if name in limits], gating_options(limits)
        if not scalings:
            raise ValueError(f"skip must leave one or more of {', '.join(_BLOCKS)}")

        def spec(scaling: str, experts: int, top_k: int, tokens: int, *sides: int) -> Spec:
            hidden, inner = map(limits.side, sides)
            sizes = {"experts": experts, "top_k": top_k, "tokens": limits.length(tokens)}
            return {"scaling": scaling, **sizes, "hidden": hidden, "inner": inner, "options": {}}

        flags = {flag: True for flag in _FLAGS[:2] if flag in limits}
        yield spec(scalings[0], 4, 2, 48, 384, 256)
        yield from (spec(scaling, 5, 2, 150, 272, 160) | flags for scaling in scalings)
        yield from (spec(scalings[0], 3, 2, 24, 128, 128) | {"options": x} for x in gatings[1:])
        for at in range(count):
            experts, top_k = pick(rng, ((1, 1), (3, 1), (4, 2), (6, 3), (9, 2), (8, 4)))
            sizes = pick(rng, _TOKENS), pick(rng, _SIDES), pick(rng, _SIDES)
            drawn = {flag: True for flag in _FLAGS if rng.random() < 0.4 and flag in limits}
            made = spec(scalings[at % len(scalings)], experts, top_k, *sizes)
            yield made | drawn | {"options": pick(rng, gatings[:1] * 3 + gatings)}

    def smaller(self, spec: Spec, limits: SweepLimits) -> Iterator[Spec]:
        yield from (without(spec, flag) for flag in _FLAGS if flag in spec)
        if spec["options"]:
            yield spec | {"options": {}}
        yield from (spec | {"tokens": length} for length in limits.shorter(spec["tokens"]))
        for experts, top_k in ((1, 1), (2, 1), (2, 2), (3, 2)):
            if experts < spec["experts"] and top_k <= spec["top_k"]:
                yield spec | {"experts": experts, "top_k": top_k}
        for side in ("hidden", "inner"):
            lengths = (n for n in limits.shorter_sides(spec[side]) if n >= _SIDES[0])
            yield from (spec | {side: length} for length in lengths)

    def arguments(
        self, spec: Spec, rng: np.random.Generator, limits: SweepLimits, padding: float
    ) -> tuple[list[Any], dict[str, Any]]:
        experts, top_k, tokens, hidden, inner = (
            spec[name] for name in ("experts", "top_k", "tokens", "hidden", "inner")
        )
        # Gate and up have an rms of about 3, so some reach a clamp.
        shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
        w1, w2 = (
            quantize(
                w * size / w.shape[2] ** 0.5, limits.input_format, block=_BLOCKS[spec["scaling"]]
            )
            for w, size in zip((_values(rng, shape) for shape in shapes), (2, 0.25), strict=True)
        )
        scores = rng.gumbel(size=(tokens, experts)) + rng.uniform(0, 1.5, experts)
        if "empty" in spec:  # the first, one in the middle and the last, if enough are left
            scores[:, [experts // 2, 0, -1][: max(experts - top_k - 1, 0)]] = -np.inf
        ids = np.argsort(-scores, 1)[:, :top_k].astype(np.int32)
        if "skipped" in spec:
            ids[1:][rng.random((tokens - 1, top_k)) < 0.2] = -1
        weights = rng.uniform(0.2, 0.9, ids.shape).astype(np.float32)
        return [_values(rng, (tokens, hidden)), w1, w2, weights, ids], dict(spec["options"])


def _values(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Sizes vary by expert, by row and by block, so that another's descale shows."""
    *experts, rows, depth = shape
    tiles = rng.uniform(
        -0.7, 0.7, (*experts, -(-rows // 128) if experts else rows, -(-depth // 128))
    )
    tiles = tiles.repeat(128 if experts else 1, -2).repeat(128, -1)[..., :rows, :depth]
    others = (rng.uniform(-0.6, 0.6, (*experts, n, 1)) for n in (1, rows))
    return rng.standard_normal(shape) * 2 ** (tiles + sum(others))
