"""Measure what each of a kernel's roundings costs, by switching them on one at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..reference.contract.sites import RoundingSite, percent
from ..reference.numerics.formats import DTYPE_FORMATS, TF32, Format
from ..reference.numerics.working import with_progress
from .program import Program, Result, Run
from .switches import ACCUMULATOR, Site, Switches, Tally

_FORMATS = {format.name: format for format in (*DTYPE_FORMATS.values(), TF32)}
# A cast is harmful if it costs this many times what a well-scaled one would. Rounding toward zero
# costs twice as much as rounding to nearest at best, so it has a limit of its own.
_HARMFUL, _HARMFUL_TRUNCATION = 3.0, 1.6


@dataclass(frozen=True)
class Harm:
    """A site that spoils these `outputs`. `kind` is that of the finding."""

    site: RoundingSite
    kind: str
    outputs: tuple[str, ...]
    text: str


@dataclass(frozen=True)
class Roundings:
    """`rounded` is the kernel's run with all its `sites` on. They are listed largest first."""

    rounded: Run
    sites: tuple[RoundingSite, ...]
    harms: tuple[Harm, ...]

    @property
    def formats(self) -> set[Format]:
        return {_FORMATS[site.format] for site in self.sites if site.format != ACCUMULATOR}


@np.errstate(all="ignore")
def relative_errors(results: Mapping[str, Result], exact: Mapping[str, Result]) -> dict[str, float]:
    """Each output's rms error over its rms. A wrong NaN or Inf makes it infinite."""
    found = {}
    for name, result in results.items():
        wanted = exact[name].values
        if result.format and result.codes.shape == wanted.shape:
            known = np.abs(wanted) < 1e29  # larger values stand for infinity
            error = np.linalg.norm((result.values - wanted)[known])
            share = float(error / (np.linalg.norm(wanted[known]) or 1))
            found[name] = math.inf if math.isnan(share) else share
    return found


def measure(
    kernel: Program, wide: Run, excused: Mapping[str, float], most_seconds: float
) -> Roundings:
    """`wide` is the kernel's run with no rounding. `excused` has the relative error that the
    reference's own roundings give each output: a kernel that does no worse is not at fault.

    Sites are left unmeasured once `most_seconds` of work are spent, unless they may be harmful.
    """
    everything = Switches()
    rounded = kernel.run(switches=everything)
    tallies = {site: x for site, x in everything.tallies.items() if x.changed}
    total = relative_errors(rounded.results, wide.results)

    def errors(switches: Switches) -> dict[str, float]:
        return relative_errors(kernel.run(switches=switches).results, wide.results)

    doubtful = [site for site, tally in tallies.items() if _is_suspect(site, tally)]
    fair: dict[str, float] = {}
    if doubtful:
        ideal = errors(Switches(way="ideal"))
        fair = {name: max(x, 1.5 * excused.get(name, 0)) for name, x in ideal.items()}
        if all(total.get(name, 0) <= 1.3 * x for name, x in fair.items()):
            doubtful = []

    sites, harms, spent = [], [], 0.0
    narrowest_first = sorted(tallies, key=lambda x: (_mantissa_bits(x), -tallies[x].changed))
    for site in with_progress(narrowest_first, "measuring each rounding, {} lines"):
        tally, share = tallies[site], {}
        if len(tallies) == 1:
            share = total
        elif site in doubtful or spent < most_seconds:
            share, spent = errors(Switches([site])), spent + wide.facts.seconds
        lost = tally.clipped / tally.values, tally.flushed / tally.values
        line = site[0]
        sites.append(RoundingSite(line.file, line.line, site[1], share, *lost, tally.truncates))
        if site in doubtful and (over := [n for n, x in share.items() if x > fair.get(n, 0)]):
            harms += _harm(sites[-1], tally, over, errors(Switches([site], "ideal")))
    sites.sort(key=lambda site: -site.largest_share)
    harms.sort(key=lambda harm: -harm.site.largest_share)
    return Roundings(rounded, tuple(sites), tuple(harms))


def _mantissa_bits(site: Site) -> int:
    return 13 if site[1] == ACCUMULATOR else _FORMATS[site[1]].mantissa_bits


def _is_suspect(site: Site, tally: Tally) -> bool:
    """The tensor cores' own truncation is not the kernel's choice."""
    return bool(tally.clipped or tally.subnormal or tally.truncates) and site[1] != TF32.name


def _harm(
    site: RoundingSite, tally: Tally, outputs: list[str], ideal: Mapping[str, float]
) -> list[Harm]:
    limit = _HARMFUL_TRUNCATION if tally.truncates else _HARMFUL
    spoiled = tuple(name for name in outputs if site.share[name] > limit * ideal.get(name, 0))
    if not spoiled:
        return []
    worst, format = max(spoiled, key=lambda name: site.share[name]), _FORMATS[site.format]
    if tally.clipped:
        kind, advice = "saturation", "lower the scale, or use a wider format"
        does = f"is given values beyond {format.max:g} ({percent(site.clipped)} of them)"
    elif tally.truncates:
        kind, does, advice = "rounding_mode", "goes toward zero", "round to nearest even"
    else:
        kind, advice = "underflow", "raise the scale, or use a wider format"
        does = (
            f"has {percent(tally.subnormal / tally.values)} of its values below the normal range, "
            f"and flushes {percent(site.flushed)} to zero"
        )
    cost = f"That makes {worst} NaN or Inf"
    if math.isfinite(site.share[worst]):
        cost = (
            f"That costs {worst} {percent(site.share[worst])}, where a well-scaled cast to "
            f"nearest would cost {percent(ideal[worst])}"
        )
    return [
        Harm(
            site, kind, spoiled, f"the rounding to {site.format} at {site} {does}. {cost}: {advice}"
        )
    ]
