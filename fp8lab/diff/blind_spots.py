"""Say what a passing check does not show: how small a fault it would have missed, and where."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..reference.contract import limits
from ..reference.contract.expected import Expected
from ..reference.contract.fault import rerun_of
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import round_to, step_at
from .judge import Judge
from .outcome import Actual
from .places import locate
from .score import Score, score
from .slices import Slice


def nothing_judged(judges: Mapping[str, Judge]) -> str | None:
    """Why the check shows nothing, if so. A whole tensor may rightly be -Inf, but not NaN."""
    for name, judge in judges.items():
        valid = True if judge.expected.valid is None else judge.expected.valid
        if (
            judge.actual.size > 1
            and not judge.finite.any()
            and np.isnan(judge.actual).any(where=valid)
        ):
            return (
                f"{name} has no finite value on either side, so nothing in it was judged: "
                "look for a NaN or Inf in the inputs or their scales"
            )
    if any(judge.finite.any() for judge in judges.values()):
        return None
    return "nothing was judged: every tensor is empty, not valid, or infinite on both sides"


def zeros_pass(judge: Judge) -> bool:
    """Whether a tensor of zeros would pass as well."""
    enough = limits.BEYOND_REPLAYS if judge.expected.replay else 1
    for piece in judge.slices:
        for replay in (False, True):
            rows = judge.parts(piece, replay=replay)
            zeros = replace(rows, actual=np.broadcast_to(0.0, rows.actual.shape))
            found = score(zeros, brief=True, enough=enough)
            if found.ok:
                break
            if replay or found.severity > enough:
                return False
    return True


@np.errstate(all="ignore")
def passing_zeros(name: str, judge: Judge) -> str | None:
    """A note on whole rows or channels of zeros that passed, though the reference has values."""
    mask = None
    for piece in judge.slices:
        actual = judge.rows(judge.actual, piece)
        if actual[0].all() and actual[:, 0].all():
            continue
        zero = actual == 0
        lines = zero.all(1, keepdims=True) | zero.all(0, keepdims=True)
        if lines.any():
            mask = np.zeros(judge.actual.shape, bool) if mask is None else mask
            judge.mark(mask, piece, lines & (judge.rows(judge.expected.exact, piece) != 0))
    if mask is None or not (mask := mask & judge.finite).any():
        return None
    return (
        f"{name} is zero where the reference is not ({locate(mask, judge.expected)[1]}). That "
        "could not have failed, as the values there are smaller than their rounding errors"
    )


def stricter_readings(judges: Collection[Judge]) -> Iterator[str]:
    """Advice to use a tighter budget, for a kernel that needs little of its own. Only its worst
    slice is tried under the other, so that a passing check stays cheap."""
    for catalogue in dict.fromkeys(x.expected.catalogue for x in judges if x.expected.catalogue):
        own = [x for x in judges if x.expected.catalogue is catalogue and x.expects_values]
        own = [x for x in own if x.expected.name in catalogue.outputs]
        scored = [(found.rms, judge, piece) for judge in own for piece, found in judge.scored]
        if not scored:
            continue
        rms, judge, piece = max(scored, key=lambda entry: entry[0])
        name = str(judge.expected.name)
        for reading in catalogue.stricter() if rms < limits.LITTLE_OF_THE_BUDGET else ():
            tighter = rerun_of(reading).results([(name, piece.place)])[name]
            if Judge(judge.stored, tighter).score(piece).ok:
                yield reading.advice


def sensitivities(judge: Judge) -> Callable[[bool], float | None]:
    """A function that finds how large a scale error on the whole tensor, or with True on any one
    channel, would fail. It may have to replay roundings, so it runs only when it is asked."""
    stored, expected = judge.stored, judge.expected
    most = limits.MOST_REPLAYED_FOR_SENSITIVITY if expected.replay else np.inf
    scored = [(piece, found) for piece, found in judge.scored if found.error.size <= most]
    if not scored:
        return lambda by_channel: None
    piece, _ = min(scored, key=lambda pair: (pair[1].gain.least_visible, -pair[1].error.size))
    return lambda by_channel: _least_failing(stored, expected, piece, by_channel)


@np.errstate(all="ignore")
def _least_failing(
    stored: Actual, expected: Expected, piece: Slice, by_channel: bool
) -> float | None:
    """Scale the kernel's own values in one slice, by more and more, until they fail both ways."""
    rows = Judge(stored, expected).parts(piece, replay=True)
    descale = 1.0 if rows.descale is None else rows.descale

    def fails(factor: float) -> bool:
        scaled = rows.actual * np.float64(factor)
        if rows.format:
            scaled = round_to(scaled / descale, rows.format) * descale
        return _fails(score(replace(rows, actual=scaled)), by_channel)

    if rows.noise is None:
        allowed: Array | float = 0.0 if rows.bias is None else rows.bias
        if rows.format:
            allowed = allowed + step_at(rows.exact / descale, rows.format) * np.abs(descale) / 2
        shares = np.abs(allowed / rows.exact)
        size = float(np.min(shares, where=rows.judged & (rows.exact != 0), initial=np.inf))
    else:
        size = score(rows).gain.least_visible
    while 0 < size < 1:
        size *= 1.1
        if fails(1 + size) and fails(1 - size):
            return size
        size *= 1.3 if by_channel or size < 1e-4 else 1
    return None if size else 0.0


def _fails(found: Score, in_every_column: bool) -> bool:
    if not in_every_column:
        return not found.ok
    wrong = (found.error > found.limit).any(0)
    return bool((wrong | found.fits.wrong_columns() if found.fits else wrong).all())
