"""Causes that show in one tensor, whatever the operation. Each is claimed only if the tensor
passes against the reference changed in that way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..reference.contract import limits
from ..reference.contract.common_values import TILES, tile_words
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import step_at
from .judge import Judge


@dataclass(frozen=True)
class Cause:
    """What is wrong with the elements in `mask`. The other fields go into the `Finding`."""

    kind: str
    mask: Array
    text: str
    factor: float | None = None
    params: Mapping[str, Any] = field(default_factory=dict)


def passes_as(judge: Judge, ignore: Array, **changes: Any) -> bool:
    """Whether the finite elements pass if the reference's `exact`, `noise` or `bias` were these."""
    old = judge.expected
    parts: dict[str, Any] = {"exact": old.exact, "noise": old.noise, "bias": old.bias} | changes
    changed = old.with_values(**parts, valid=judge.finite & ~ignore, replay=old.replay)
    return Judge(judge.stored, changed).nearly_passes()


def tail(judge: Judge, wrong: Array) -> Cause | None:
    """Just the rows, or the columns, past the last whole tile of every slice hold no result."""
    exact = judge.expected.exact
    with np.errstate(all="ignore"):
        got, wanted = (np.nan_to_num(x[wrong]).astype(np.float64) for x in (judge.actual, exact))
        cosine = got @ wanted / np.linalg.norm(got) / np.linalg.norm(wanted)
    if np.isfinite(judge.actual[wrong]).all() and cosine > 0.7:  # a result, though a wrong one
        return None
    valid = judge.finite | judge.nonfinite
    for axis, noun in ((0, "rows"), (1, "columns")):
        tiles, spared = list(TILES), False
        for piece in judge.slices:
            judged = judge.rows(valid, piece).any(1 - axis)
            lines = np.asarray(judge.rows(wrong, piece).any(1 - axis))
            nonzero = judged & judge.rows(exact, piece).any(1 - axis)
            length = int(np.flatnonzero(judged).max(initial=-1)) + 1
            past = {n: np.arange(len(lines)) >= length // n * n for n in tiles}
            tiles = [n for n in tiles if not ((lines != past[n]) & (nonzero | lines)).any()]
            spared |= bool((nonzero & ~lines).any())
            if not tiles:
                break
        if tiles and spared:
            text = (
                f"the last partial tile of {noun} holds no result ({tile_words(tiles)}): "
                "round the count of tiles up, and mask the last"
            )
            return Cause("tail", wrong, text, params={"variety": noun, "tiles": tuple(tiles)})
    return None


def overflow(judge: Judge) -> Cause | None:
    """NaN or Inf just where the values reach the end of the output's range."""
    format, exact, wrong = judge.stored.format, judge.expected.exact, judge.nonfinite
    if format is None or format.bits > 16 or np.isfinite(judge.actual[wrong]).any():
        return None
    if exact.size > 1 and not judge.finite.any():  # any fault can leave nothing but NaN
        return None
    top = np.broadcast_to(format.max * np.abs(judge.stored.descale), exact.shape)
    if not (np.abs(exact[wrong]) >= 0.9 * top[wrong]).all():
        return None
    text = f"values beyond {format.name}'s range became NaN or Inf: clamp before the cast"
    return Cause("saturation", wrong, text, params={"variety": "overflow"})


@np.errstate(all="ignore")
def of_the_output_cast(judge: Judge, wrong: Array, ignore: Array) -> Iterator[Cause]:
    """The result was clipped, flushed or truncated."""
    expected, judged = judge.expected, judge.finite & ~ignore
    sizes, exact = np.where(judged, np.abs(judge.actual), 0), expected.exact
    top, least = float(sizes.max()), float(sizes.min(where=sizes > 0, initial=np.inf))
    if top and np.count_nonzero(wrong & (sizes == top)) > 1:
        clipped = np.clip(exact, -top, top)
        if (sizes[judged] < top).any() and passes_as(judge, ignore, exact=clipped):
            text = f"values are clipped at {top:.4g}: lower the scale, or raise the amax"
            yield Cause("saturation", wrong, text)
    if np.count_nonzero(wrong) < limits.FEWEST_ELEMENTS:
        return
    if top and np.count_nonzero(wrong & (sizes == 0)) >= limits.FEWEST_ELEMENTS / 2:
        small = np.abs(exact) < 8 * least
        widened = (0 if expected.bias is None else expected.bias) + least * small
        survivors = np.count_nonzero(small & (sizes > 0)) >= limits.FEWEST_ELEMENTS
        if (
            survivors
            and small[judged & (sizes == 0)].all()
            and np.median(np.abs(exact[wrong & (sizes == 0)])) < least
            and passes_as(judge, ignore, bias=widened)
        ):
            text = f"values under about {least:.2g} are flushed to zero: raise the scale"
            yield Cause("underflow", wrong, text)
    format, descale = judge.stored.format, np.abs(judge.stored.descale)
    if format and format.bits <= 16:
        half = np.nan_to_num(step_at(exact / descale, format) * descale / 2)
        for words, shift in (("toward zero", -np.sign(exact)), ("down", -1)):
            if passes_as(judge, ignore, exact=exact + shift * half * (exact != 0)):
                text = f"the cast to {format.name} rounds {words}: round to nearest even"
                yield Cause("rounding_mode", wrong, text)


@np.errstate(all="ignore")
def description(judge: Judge, wrong: Array) -> str:
    """What the errors look like, where nothing explains them."""
    actual, exact = judge.actual[wrong].astype(np.float64), judge.expected.exact[wrong]
    errors, size = actual - exact, np.linalg.norm(exact)
    if len(errors) < limits.FEWEST_ELEMENTS:
        return "a few elements"
    if not size:
        return "the reference is zero there"
    words = [f"the errors are {np.linalg.norm(errors) / size:.2g} times as large as the values"]
    if abs(np.vdot(actual, exact)) < 0.3 * size * np.linalg.norm(actual):
        words.append("the values are unrelated to the reference's")
    elif np.ptp(errors) < 0.2 * np.abs(errors).mean():
        words.append(f"all are off by about {errors.mean():.3g}")
    else:
        ways = {"too small in size": errors * exact < 0, "too large in size": errors * exact > 0}
        ways |= {"too high": errors > 0, "too low": errors < 0}
        words += [
            f"nearly all are {way}" for way, x in ways.items() if x.mean() > limits.NEARLY_ALL
        ]
    return ", and ".join(words[:2])
