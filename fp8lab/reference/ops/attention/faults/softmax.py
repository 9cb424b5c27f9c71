"""Faults in the forward's softmax: its running maximum, its merge of splits, and the cast of P."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from ....contract.common_values import tile_words, tiles_by_effect
from ....contract.fault import Fault
from ....numerics.arrays import Array
from ....numerics.casts import round_to
from ....numerics.formats import E4M3, FP16
from ..exact import Strip, Unit
from ..operands import Operand
from ..problem import FORWARD, Key, Problem
from .rerun import as_subclass, fault

# From a strip with the right softmax: the numerators of P, and their denominator.
Softmax = Callable[[Strip], tuple[Array, Array]]
_LN2 = math.log(2)
_LEAST_LOG = -700.0  # so that no exponential overflows


@dataclass(frozen=True)
class OtherSoftmax(Unit):
    softmax: Softmax

    def strip(self, head: int, rows: slice, keys: slice) -> Strip:
        strip = super().strip(head, rows, keys)
        strip.u, total = self.softmax(strip)
        strip.total = np.where(strip.empty, 1, total)
        strip.log_u = np.log(strip.u, where=strip.u > 0, out=np.full_like(strip.u, -np.inf))
        strip.p = strip.u / strip.total
        return strip


class _Float16Sum(Unit):
    """P·V is summed in float16, of which only the overflow is imitated."""

    def strip(self, head: int, rows: slice, keys: slice) -> Strip:
        strip = super().strip(head, rows, keys)
        overflows = np.abs(strip.out * strip.total) > FP16.max
        strip.out = np.where(overflows, np.copysign(np.inf, strip.out), strip.out)
        return strip


def faults(problem: Problem, keys: int) -> Iterator[Fault]:
    """`keys` is the length of the sequence on which they will be tried."""

    def with_softmax(
        kind: str,
        variety: str,
        message: str,
        softmax: Softmax,
        only: tuple[str, ...] = FORWARD,
        tiles: tuple[int, ...] = (),
    ) -> Fault:
        edit = as_subclass(OtherSoftmax, softmax=softmax)
        return fault(problem, kind, variety, message, edit, only=only, tiles=tiles)

    for tiles in tiles_by_effect(lambda tile: min(tile, keys)):
        if tiles[0] >= keys:
            continue
        for stale in (("output",), ("sum",), ("output", "sum")):
            what = "the " + " and the ".join(stale)
            message = (
                f"{what} so far {'are' if len(stale) > 1 else 'is'} not rescaled when the running "
                f"maximum rises ({tile_words(tiles)}): multiply by exp(old maximum - new maximum)"
            )
            softmax = partial(_not_rescaled, tiles[0], stale, False)
            yield with_softmax("online_softmax", what, message, softmax, tiles=tiles)
        message = (
            f"each tile is taken against its own maximum, and added as it is ({tile_words(tiles)}):"
            " keep a running maximum, and rescale"
        )
        softmax = partial(_not_rescaled, tiles[0], ("output", "sum"), True)
        yield with_softmax("online_softmax", "tile_maximum", message, softmax, tiles=tiles)
    message = "the output is not divided by the softmax's sum: divide after the last tile"
    yield with_softmax("online_softmax", "unnormalised", message, _unnormalised, ("out",))

    for tile, (power, kind, how) in product(_split_tiles(keys), WRONG_MERGES):
        split = _split(keys, tile)
        message = f"two parts, split at key {split}, are merged {how}: weigh each by its sum"
        # A kernel may merge the outputs wrongly, and still store the right LSE.
        for only in (FORWARD, ("out",)) if power else (("out",),):
            yield with_softmax(kind, how, message, partial(_merged, tile, power), only)

    base = other_base(problem)
    message = f'the LSE has the base {base}: use that in every pass, and pass lse_base="{base}"'
    options = problem.options._replace(lse_base=base)
    yield fault(problem, "lse_base", "stored", message, only=("lse",), options=options)
    for factor, kind, what in (
        (0, "online_softmax", "lacks the running maximum"),
        (1 / _LN2, "lse_base", "has its running maximum still in base 2"),
        (_LN2, "lse_base", "has its running maximum times ln 2"),
    ):
        message = f"the LSE {what}: it is maximum + log(sum), both in one base"
        yield with_softmax(kind, what, message, partial(_maximum_times, factor), ("lse",))
    message = "the running maximum starts at 0, so low scores underflow: start it at -inf"
    yield with_softmax("online_softmax", "starts_at_zero", message, _from_zero)

    message = "P @ V is summed in float16, and overflows before its division: sum it in float32"
    yield fault(problem, "accumulator", "float16", message, as_subclass(_Float16Sum), only=("out",))

    advice = "multiply it by 256 first, and divide the sum by that"
    message = f"P is cast to e4m3 unscaled, so its small values are lost: {advice}"
    message += ' (if it is meant, as in ROCm\'s present forward, see recipe="rocm_main")'
    for tile in (keys or 1, 64):
        yield with_softmax("underflow", "p_unscaled", message, partial(_cast, tile, unscaled))
    message = "P is normalised before its cast, and underflows: cast exp(S - max) times 256"
    yield with_softmax("underflow", "p_normalised", message, _cast_after_dividing)
    for scale in (512, 1024, 2048, 4096):
        message = f"P is scaled by {scale}, and clips at 448: scale it by 448 or less"
        clip = partial(np.minimum, 448 / scale)
        yield with_softmax("saturation", "p_clipped", message, partial(_cast, 64, clip))
    message = "P's cast rounds toward zero: round to nearest even"
    for tile in (keys or 1, 32, 64, 128):
        yield with_softmax("rounding_mode", "p_truncated", message, partial(_cast, tile, truncated))


# Each part should be weighted by its sum. These weigh it by a power of its sum.
WRONG_MERGES = (
    (1 / _LN2, "lse_base", "by exp of a base-2 LSE"),
    (_LN2, "lse_base", "by exp2 of a natural LSE"),
    (0, "online_softmax", "with equal weights"),
)


def dropped_descales(problem: Problem, keys: int) -> Iterator[Fault]:
    """The problem's operands must have descales."""

    def dropped(tensors: str, tile: int | None, unit: Unit, problem: Problem, key: Key) -> Unit:
        first = _split(unit.sizes[2], tile) if tile else 0
        changed = {
            use: Operand.of(np.concatenate([x.values[:first], (x.values / x.descale)[first:]]))
            for use, x in unit.operands.items()
            if use[0] in tensors
        }
        return replace(unit, operands={**unit.operands, **changed})

    for tensors in ("k", "q", "qk", "kv", "qkv"):
        message = f"the descale of {' and of '.join(tensors)} is not applied: multiply by it"
        edit = partial(dropped, tensors, None)
        yield fault(problem, "softmax_scale", f"descale_{tensors}", message, edit)
    for tile, tensors in product(_split_tiles(keys), ("kv", "k", "v")):
        message = (
            f"the descale of {' and of '.join(tensors)} is not applied from key "
            f"{_split(keys, tile)} on: apply it in every split"
        )
        yield fault(problem, "gain", f"split_{tensors}", message, partial(dropped, tensors, tile))


def other_base(problem: Problem) -> str:
    return "2" if problem.options.lse_base == "e" else "e"


def unscaled(x: Array) -> Array:
    """What e4m3's range does to `x` at a scale of 1. The noise covers the mantissa."""
    return np.where(np.abs(x) < 2.0**E4M3.min_exponent, round_to(x, E4M3), x)


def truncated(x: Array) -> Array:
    """`x` cut toward zero to e4m3's mantissa, at a scale that is a power of two."""
    half, exponent = np.frexp(x)
    return np.ldexp(np.trunc(half * 16) / 16, exponent)


def _running_maxima(strip: Strip, tile: int, of_tile_alone: bool = False) -> Array:
    """For each key, the largest `log_u` up to the end of its tile, or within its tile alone."""
    skipped, count = strip.keys.start % tile, strip.log_u.shape[1]
    padding = (0, 0), (skipped, -(skipped + count) % tile)
    padded = np.pad(strip.log_u, padding, constant_values=_LEAST_LOG)
    maxima = np.maximum(padded.reshape(len(padded), -1, tile).max(2), _LEAST_LOG)
    maxima = maxima if of_tile_alone else np.maximum.accumulate(maxima, 1)
    return np.repeat(maxima, tile, 1)[:, skipped : skipped + count]


def _not_rescaled(
    tile: int, stale: tuple[str, ...], of_tile_alone: bool, strip: Strip
) -> tuple[Array, Array]:
    too_large = np.exp(strip.log_u - _running_maxima(strip, tile, of_tile_alone))
    total = strip.total
    if "sum" in stale:
        total = strip.denominator(strip.row_max, too_large.sum(1, keepdims=True))[0]
    return too_large if "output" in stale else strip.u, total


def _unnormalised(strip: Strip) -> tuple[Array, Array]:
    return strip.u, np.ones_like(strip.total)


def _split(keys: int, tile: int) -> int:
    """The first key of the second half, if halves are whole tiles."""
    return -(-keys // (2 * tile)) * tile


def _split_tiles(keys: int) -> list[int]:
    """Tile sizes that each split the keys at another place."""
    return list({_split(keys, tile): tile for tile in (1, 32, 128, 64)}.values())


def _merged(tile: int, power: float, strip: Strip) -> tuple[Array, Array]:
    """This moves the strip's `row_max` too, so that the LSE is the merged one."""
    keys = strip.unit.sizes[2]
    late = np.arange(strip.keys.start, strip.keys.stop) >= _split(keys, tile)
    sums = [np.sum(strip.u, 1, keepdims=True, where=part) for part in (~late, late)]
    sums[0] += strip.sink_term(strip.row_max)
    shares = [np.where(x > 0, x**power, 0) for x in sums]
    first, second = (share / np.where(x > 0, x, 1) for share, x in zip(shares, sums, strict=True))
    strip.row_max = strip.row_max * power
    # With equal weights, a part that a row does not see still counts.
    parts = np.full_like(strip.total, 1 + (_split(keys, tile) < keys))
    return strip.u * np.where(late, second, first), shares[0] + shares[1] if power else parts


def _maximum_times(factor: float, strip: Strip) -> tuple[Array, Array]:
    strip.row_max = strip.row_max * factor
    return strip.u, strip.total


def _from_zero(strip: Strip) -> tuple[Array, Array]:
    maxima = np.maximum(_running_maxima(strip, 64), np.minimum(-strip.row_max, -_LEAST_LOG))
    return unscaled(256 * np.exp(strip.log_u - maxima)) * np.exp(maxima) / 256, strip.total


def _cast(tile: int, cast: Callable[[Array], Array], strip: Strip) -> tuple[Array, Array]:
    maxima = _running_maxima(strip, tile)
    return cast(np.exp(strip.log_u - maxima)) * np.exp(maxima), strip.total


def _cast_after_dividing(strip: Strip) -> tuple[Array, Array]:
    return unscaled(strip.p) * strip.total, strip.total
