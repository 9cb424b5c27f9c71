"""Name the mistake: try the operation's own list on a sample, then confirm the nearest in full."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..reference.contract.expected import Place
from ..reference.contract.suspects import Fault
from ..reference.numerics.arrays import Array
from .clues import Sample
from .families import Family
from .judge import Judge
from .slices import Slice

# A mistake must come this much nearer than the reference, and this near in units of noise.
_NEARER, _NEAR = 0.6, 4.0
_TIED = 1.25  # times the best distance
_MOST_TRIED, _WITNESSES = 4, 3
_FEWEST = 8  # elements in the failing slices: fewer match too many mistakes
_SLIGHT = 0.05
_LIKE_GAINS = ("gain", "format_mixup", "gqa_reduction", "lse_base", "accumulator", "tail")


@dataclass(frozen=True)
class Culprit:
    """A confirmed mistake. `explained` has the tensors whose finite values it accounts for, each
    with the NaN and Inf that it does not. `ties` fit the sample as well."""

    fault: Fault
    explained: Mapping[str, Array]
    ties: Sequence[Fault]
    distance: float
    sample: Sample

    @np.errstate(all="ignore")
    def beats_gain(self) -> bool:
        """A gain is near some mistake's effect too often by chance, unless it is that mistake's
        very mark, and is not slight."""
        known = self.sample.judged & np.isfinite(self.sample.actual * self.sample.exact)
        actual, exact = self.sample.actual[known], self.sample.exact[known]
        factor = float(actual @ exact / (exact @ exact or 1))
        as_gain = self.sample.distance(self.sample.exact * factor)
        marked = self.fault.kind in _LIKE_GAINS and abs(factor - 1) > _SLIGHT
        return marked or self.distance < 0.8 * as_gain


def culprit(family: Family) -> Culprit | None:
    judges, sample = family.judges, family.sample
    places = [(name, piece) for name, judge in judges.items() for piece in _failing(judge)]
    noisy = judges[sample.clue.name].expected.noise is not None
    if noisy and sum(judges[name].actual[piece.index].size for name, piece in places) < _FEWEST:
        return None
    if not np.any(sample.actual) and not any(_is_telling(judge) for judge in judges.values()):
        return None
    lead = judges[sample.clue.name]
    if _is_all_nan(lead):
        return None
    # A mistake that would show in slices that pass is not the one.
    failed = [piece.place for piece in _failing(lead)]
    passing = [piece for piece in lead.slices if piece.place not in failed]
    places += [
        (sample.clue.name, piece) for piece in passing[:: -(-len(passing) // _WITNESSES) or 1]
    ]
    near = _nearest(family)
    own = set(family.failing) - set(family.effects)
    for at, (distance, fault) in enumerate(near[:_MOST_TRIED]):
        explained = _explained(fault, judges, places, sample)
        # Zeros say little, so a mistake that gives them must account for every failing tensor.
        if explained and (np.any(sample.actual) or explained.keys() >= own):
            rivals = {
                other.kind: other
                for d, other in reversed(near[at + 1 :])
                if d <= _TIED * distance and other.kind != fault.kind
            }
            here = [(name, piece) for name, piece in places if piece.place == sample.clue.place]
            ties = [x for x in list(rivals.values())[-2:] if _explained(x, judges, here, sample)]
            return Culprit(fault, explained, ties, distance, sample)
    return None


def lead_on_nan(family: Family) -> str | None:
    """Nothing but NaN confirms no mistake, yet few of them give it."""
    if not _is_all_nan(family.judges[family.sample.clue.name]):
        return None
    return next(
        (
            f"NaN alone proves no cause. A read out of bounds would give it, and so would this: "
            f"{x.kind}: {x.message}"
            for distance, x in _nearest(family)
            if not distance
        ),
        None,
    )


def _is_all_nan(judge: Judge) -> bool:
    return not judge.failing and bool(np.isnan(judge.actual).all())


@np.errstate(all="ignore")
def _nearest(family: Family) -> list[tuple[float, Fault]]:
    """The mistakes that come near the sample, each with its distance."""
    sample = family.sample
    bound = min(_NEARER * sample.distance(sample.exact), _NEAR)
    tried = [(sample.distance_to(x.glance), x) for x in family.suspects.faults(sample.clue)]
    near = [pair for pair in tried if pair[0] < bound]
    least = min((distance for distance, _ in near), default=0)
    # Ties stay in order of likelihood.
    return sorted(near, key=lambda pair: max(pair[0], _TIED * least))


def _is_telling(judge: Judge) -> bool:
    """Any mistake can leave all zeros. It takes other values, or another tensor that passes."""
    return judge.ok or bool(np.any(judge.actual))


def _refutes(passing: Judge, trial: Judge) -> bool:
    """A mistake with a wide budget may cover a tensor that is plainly nearer to the reference."""
    both = passing.finite & trial.finite
    own, other = (np.linalg.norm(x.actual[both] - x.expected.exact[both]) for x in (passing, trial))
    return bool(other > 3 * own + 0.02 * np.linalg.norm(passing.actual[both]))


def _failing(judge: Judge) -> list[Slice]:
    finite = {id(piece) for piece, _ in judge.failing}
    return [p for p in judge.slices if id(p) in finite or judge.nonfinite[p.index].any()]


def _explained(
    fault: Fault, judges: Mapping[str, Judge], places: Sequence[tuple[str, Slice]], sample: Sample
) -> dict[str, Array]:
    """Nothing, unless every tensor that the fault speaks for is within noise of it wherever one of
    them fails. The clue's slice goes first, as most guesses end there."""
    everywhere: list[tuple[str, Place]] = [(name, piece.place) for name, piece in places]
    clue = sample.clue
    explained: dict[str, Array] = {}
    several = len({tuple(place.items()) for _, place in everywhere}) > 2
    for wanted in ([[(clue.name, clue.place)]] if several else []) + [everywhere]:
        try:
            with np.errstate(all="ignore"):
                results = fault.results(wanted)
        except ValueError:
            return {}
        explained = {}
        for name in sorted(results.keys() & judges.keys(), key=lambda x: x not in fault.checks):
            if judges[name].ok and name not in fault.checks:
                continue
            trial = Judge(judges[name].stored, results[name])
            fits = not (trial.nonfinite & np.isfinite(trial.actual)).any()
            fits = fits and trial.nearly_passes(replay=name in fault.checks)
            if judges[name].ok:
                fits &= not _refutes(judges[name], trial)
            if name == clue.name and not judges[name].failing:  # NaN alone must match as a pattern
                fits &= not trial.nonfinite.any()
            if not fits and name in fault.checks:
                return {}
            if fits and not judges[name].ok:
                explained[name] = trial.nonfinite & judges[name].nonfinite
    return explained
