"""Mistakes in the forward's softmax: its running maximum, its descales, and the cast of P."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from ....contract.suspects import distinct_tiles
from ....numerics.arrays import Array
from ....numerics.rounding import Rounding
from ..exact import Strip
from ..operands import Operand
from ..problem import Key, Problem
from ..unit import Unit
from .mistake import Mistake, setting, truncated, unscaled

FORWARD = ("out", "lse")
Weights = tuple[Array, Array]  # the numerators, and their denominator
_FLOOR = -700.0  # of a logarithm, so that no exponential overflows


def mistakes(problem: Problem, keys: int) -> Iterator[Mistake]:
    """`keys` is the length of the clue's sequence."""

    def weighing(kind: str, message: str, weigh: Callable[[Strip], Weights]) -> Mistake:
        return Mistake(kind, message, setting(weigh=weigh), only=FORWARD)

    for tile, words in distinct_tiles(lambda tile: min(tile, keys)):
        if tile >= keys:
            continue
        for stale, what in ((1, "the output"), (2, "the sum"), (3, "the output and the sum")):
            message = (
                f"{what} so far {'are' if stale == 3 else 'is'} not rescaled when the running "
                f"maximum rises ({words}): multiply by exp(old maximum - new maximum)"
            )
            yield weighing("online_softmax", message, partial(_not_rescaled, tile, stale, False))
        message = (
            f"each tile is taken against its own maximum, and added as it is ({words}): "
            "keep a running maximum, and rescale"
        )
        yield weighing("online_softmax", message, partial(_not_rescaled, tile, 3, True))
    message = "the output is not divided by the softmax's sum: divide after the last tile"
    yield Mistake("online_softmax", message, setting(weigh=_unnormalised), only=("out",))
    for tile in _split_tiles(keys):
        for power, kind, how in (
            (1 / math.log(2), "lse_base", "by exp of a base-2 LSE"),
            (math.log(2), "lse_base", "by exp2 of a natural LSE"),
            (0, "online_softmax", "with equal weights"),
        ):
            message = (
                f"two parts, split at key {_split(keys, tile)}, are merged {how}: weigh each by "
                "its sum"
            )
            edit = setting(weigh=partial(_merged, tile, power))
            yield Mistake(kind, message, edit, only=FORWARD if power else ("out",))
            yield from [Mistake(kind, message, edit, only=("out",))] * bool(power)
    base = "2" if problem.options.lse_base == "e" else "e"
    message = f'the LSE has the base {base}: use that in every pass, and pass lse_base="{base}"'
    changes = {"options": problem.options._replace(lse_base=base)}
    yield Mistake("lse_base", message, None, changes, only=("lse",))
    for share, kind, what in (
        (0, "online_softmax", "lacks the running maximum"),
        (1 / math.log(2), "lse_base", "has its running maximum still in base 2"),
        (math.log(2), "lse_base", "has its running maximum times ln 2"),
    ):
        message = f"the LSE {what}: it is maximum + log(sum), both in one base"
        yield Mistake(kind, message, setting(weigh=partial(_top_times, share)), only=("lse",))
    message = "the running maximum starts at 0, so low scores underflow: start it at -inf"
    yield weighing("online_softmax", message, _from_zero)

    advice = "multiply it by 256 first, and divide the sum by that"
    message = f"P is cast to e4m3 unscaled, so its small values are lost: {advice}"
    for tile in (keys or 1, 64):
        yield weighing("underflow", message, partial(_cast, tile, unscaled))
    message = "P is normalised before its cast, and underflows: cast exp(S - max) times 256"
    yield weighing("underflow", message, lambda s: (unscaled(s.u / s.total) * s.total, s.total))
    for scale in (512, 1024, 2048, 4096):
        message = f"P is scaled by {scale}, and clips at 448: scale it by 448 or less"
        clip = partial(np.minimum, 448 / scale)
        yield weighing("saturation", message, partial(_cast, 64, clip))
    message = "P's cast rounds toward zero: round to nearest even"
    for tile in (keys or 1, 32, 64, 128):
        yield weighing("rounding_mode", message, partial(_cast, tile, truncated))


def dropped_descales(problem: Problem, keys: int) -> Iterator[Mistake]:
    """For a problem whose operands have descales."""

    def dropped(names: str, tile: int | None, problem: Problem, key: Key, unit: Unit) -> Unit:
        changed, first = {}, _split(unit.sizes[2], tile) if tile else 0
        for use, x in unit.operands.items():
            if use[0] in names:
                changed[use] = Operand.of(
                    np.concatenate([x.values[:first], x.values[first:] / x.descale[first:]])
                )
        return replace(unit, operands={**unit.operands, **changed})

    for names in ("k", "q", "qk", "kv", "qkv"):
        message = f"the descale of {' and of '.join(names)} is not applied: multiply by it"
        yield Mistake("softmax_scale", message, partial(dropped, names, None))
    for tile, names in product(_split_tiles(keys), ("kv", "k", "v")):
        message = (
            f"the descale of {' and of '.join(names)} is not applied from key {_split(keys, tile)} "
            "on: apply it in every split"
        )
        yield Mistake("gain", message, partial(dropped, names, tile))


def fast_accumulator(problem: Problem) -> Mistake:
    ds = Rounding(admits=problem.recipe.ds_for_dq.admits, headroom=2)
    p = Rounding(scale=256, headroom=2)
    fast = replace(
        problem.recipe, p_forward=p, p_backward=p, ds_for_dq=ds, ds_for_dk=ds, fast_accumulator=True
    )
    message = (
        "the sum over keys stays in the tensor core, which cuts it toward zero: add each tile's "
        "product in float32, or pass a recipe with fast_accumulator=True"
    )
    return Mistake("accumulator", message, None, {"recipe": fast}, only=FORWARD)


def _tile_tops(strip: Strip, tile: int, own: bool = False) -> Array:
    """For each key, the running maximum of `log_u` at its tile, or the tile's own."""
    lead, count = strip.keys.start % tile, strip.log_u.shape[1]
    padded = np.pad(strip.log_u, ((0, 0), (lead, -(lead + count) % tile)), constant_values=_FLOOR)
    tops = np.maximum(padded.reshape(len(padded), -1, tile).max(2), _FLOOR)
    tops = tops if own else np.maximum.accumulate(tops, 1)
    return np.repeat(tops, tile, 1)[:, lead : lead + count]


def _not_rescaled(tile: int, stale: int, own: bool, strip: Strip) -> Weights:
    raised = np.exp(strip.log_u - _tile_tops(strip, tile, own))
    total = raised.sum(1, keepdims=True) if stale & 2 else strip.total
    return raised if stale & 1 else strip.u, total


def _unnormalised(strip: Strip) -> Weights:
    return strip.u, np.ones_like(strip.total)


def _split(keys: int, tile: int) -> int:
    return -(-keys // (2 * tile)) * tile


def _split_tiles(keys: int) -> list[int]:
    return list({_split(keys, tile): tile for tile in (1, 32, 128, 64)}.values())


def _merged(tile: int, power: float, strip: Strip) -> Weights:
    """It moves the strip's `top` too, so that the LSE is the merged one."""
    late = np.arange(strip.keys.start, strip.keys.stop) >= _split(strip.unit.sizes[2], tile)
    sums = [np.sum(strip.u, 1, keepdims=True, where=part) for part in (~late, late)]
    shares = [np.where(x > 0, x**power, 0) for x in sums]
    first, second = (share / np.where(x > 0, x, 1) for share, x in zip(shares, sums, strict=True))
    strip.top = strip.top * power
    # With equal weights, a part that a row does not see still counts.
    parts = np.full_like(strip.total, 1 + (_split(strip.unit.sizes[2], tile) < strip.unit.sizes[2]))
    return strip.u * np.where(late, second, first), shares[0] + shares[1] if power else parts


def _top_times(share: float, strip: Strip) -> Weights:
    strip.top = strip.top * share
    return strip.u, strip.total


def _from_zero(strip: Strip) -> Weights:
    tops = np.maximum(_tile_tops(strip, 64), np.minimum(-strip.top, -_FLOOR))
    return unscaled(256 * np.exp(strip.log_u - tops)) * np.exp(tops) / 256, strip.total


def _cast(tile: int, cast: Callable[[Array], Array], strip: Strip) -> Weights:
    tops = _tile_tops(strip, tile)
    return cast(np.exp(strip.log_u - tops)) * np.exp(tops), strip.total
