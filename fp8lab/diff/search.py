"""Search an operation's catalogue for the fault or the convention that a failing kernel follows.

Each candidate is first tried on a small sample of the failure. Those that come near are computed
in full, with their own budgets, and one is named only if the kernel is within noise of it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from ..reference.contract import limits
from ..reference.contract.fault import Catalogue, Fault, VariantCatalogue, rerun_of
from ..reference.numerics.arrays import Array
from .judge import Judge
from .sample import FailingSample, sample_of
from .slices import Slice

# Faults of these kinds can leave a result that is simply too large or too small.
_RESCALING = ("gain", "format_mixup", "gqa_reduction", "lse_base", "accumulator", "tail")


@dataclass(frozen=True)
class Match:
    """A confirmed fault. `explained` has the tensors whose finite values it accounts for, each
    with a mask of the NaN and Inf that it does not. `ties` are other faults that fit as well."""

    fault: Fault
    explained: Mapping[str, Array]
    ties: Sequence[Fault] = ()
    distance: float = 0.0


class Search:
    """The search for one call's results, some of which fail.

    `judges` goes by the names that the catalogue knows, and `labels` gives the user's names.
    """

    def __init__(
        self, catalogue: Catalogue, labels: Mapping[str, str], judges: Mapping[str, Judge]
    ) -> None:
        self.catalogue, self.labels, self.judges = catalogue, labels, judges
        # Faults compute only the catalogue's outputs. A convention must make every tensor pass.
        self.covered = {name: x for name, x in judges.items() if name in catalogue.outputs}
        self.failing = [name for name, judge in self.covered.items() if not judge.ok]
        candidates = sorted(self.failing, key=catalogue.outputs.index)
        candidates = candidates or [name for name, judge in judges.items() if not judge.ok]
        # Wrong finite values tell more than NaN does.
        self._lead_name = next((n for n in candidates if judges[n].failing), candidates[0])
        self.lead = judges[self._lead_name]

    @cached_property
    def sample(self) -> FailingSample:
        return sample_of(self.judges, self._lead_name)

    @property
    def consequences(self) -> list[str]:
        """The failing gradients, if the forward pass from which they are computed fails too."""
        gradients = [name for name in self.failing if self.judges[name].expected.gradient_of]
        return gradients if len(gradients) < len(self.failing) else []

    @np.errstate(all="ignore")
    def match(self) -> Match | None:
        return self._convention() or self._fault()

    @np.errstate(all="ignore")
    def equivalent(self) -> tuple[Fault, dict[str, Judge]] | None:
        """Another way to compute the same that passes, with its judges by the user's names."""
        for fault, trials in self._passing(self.catalogue.equivalents()):
            return fault, {self.labels[name]: trial for name, trial in trials.items()}
        return None

    def notes(self) -> Iterator[str]:
        """Leads for a failure that no convention explains."""
        if self._is_all_nan():
            for fault in [fault for distance, fault in self._nearest if not distance][:1]:
                yield (
                    "NaN alone proves no cause. A read out of bounds would give it, and so would "
                    f"this: {fault.kind}: {fault.message}"
                )
        if advice := self.catalogue.where_to_look(self.failing, self.covered.keys() - self.failing):
            yield advice

    @np.errstate(all="ignore")
    def beats_gain(self, match: Match) -> bool:
        """Prefer the fault to a plain scale error if it fits clearly better, or if its kind
        rescales and the factor is well away from 1. Many faults resemble a small gain."""
        sample = self.sample
        known = sample.judged & np.isfinite(sample.values * sample.exact)
        actual, exact = sample.values[known], sample.exact[known]
        factor = float(actual @ exact / (exact @ exact or 1))
        if match.fault.kind in _RESCALING and abs(factor - 1) > limits.CLEAR_GAIN:
            return True
        return match.distance < limits.BEATS_GAIN * sample.distance(sample.exact * factor)

    def _distance(self, fault: Fault, sample: FailingSample | None = None) -> float | None:
        """How far the fault is from the sample; None for a convention that has no preview, which
        may differ from the reference in its budget alone."""
        sample, rerun = sample or self.sample, rerun_of(fault)
        try:
            values = rerun.preview(sample)
            if values is None and fault.fix is None:
                whole = rerun.results([(sample.name, sample.place)]).get(sample.name)
                return sample.distance_if_alike(whole.exact[sample.index]) if whole else np.inf
            return None if values is None else sample.distance_if_alike(values)
        except ValueError:  # the fault cannot be computed on these inputs
            return np.inf

    def _convention(self) -> Match | None:
        for fault, _ in self._passing(self.catalogue.conventions()):
            wrong = (name for name, judge in self.judges.items() if not judge.ok)
            return Match(fault, dict.fromkeys(wrong, np.zeros((), bool)))
        return None

    def _passing(self, readings: Iterable[Fault]) -> Iterator[tuple[Fault, dict[str, Judge]]]:
        """The readings under which every tensor passes, each with its judges."""
        for fault in readings:
            distance = self._distance(fault)
            bound = limits.CONVENTION_NEARER * self.sample.distance(self.sample.exact)
            if (distance or 0) > bound or not self._is_promising(fault, distance):
                continue
            results, trials = rerun_of(fault).results(), {}
            for name, judge in self.judges.items():
                trials[name] = Judge(judge.stored, results.get(name, judge.expected))
                if not trials[name].ok:
                    break
            else:
                if not _is_refuted(self.lead, trials[self._lead_name]):
                    yield fault, trials

    def _is_promising(self, convention: Fault, distance: float | None) -> bool:
        """Try it on single slices, as a call's whole result is costly to compute again."""
        lead, sample, rerun = self.lead, self.sample, rerun_of(convention)
        piece = next(piece for piece in lead.slices if piece.place == sample.place)
        name, first = next((name, x) for name, x in self.judges.items() if not x.ok)
        nearly_sure = distance is not None and distance < 1 and first is lead
        other = rerun.results(None if nearly_sure else [(sample.name, sample.place)])
        if sample.name not in other:
            return False
        trial = Judge(lead.stored, other[sample.name])
        after, before = (judge.score(piece, brief=True) for judge in (trial, lead))
        much_better = lead.nonfinite[piece.index].any() or after.severity < before.severity / 2
        if trial.nonfinite[piece.index].any() or not (after.ok or much_better):
            return False
        # It must also change something in a slice of the first tensor that replays did not save.
        hopeless = [piece for piece, _ in first.failing if piece.place in first.replayed]
        if first is lead or not hopeless:
            return True
        own, at = first.expected, hopeless[0].index
        changed = rerun.results([(name, hopeless[0].place)]).get(name, own)
        pairs = ((own.exact, changed.exact), (own.noise, changed.noise), (own.bias, changed.bias))
        known = [(a[at], b[at]) for a, b in pairs if a is not None and b is not None]
        return not all(np.allclose(a, b, rtol=1e-9, atol=0) for a, b in known)

    @cached_property
    @np.errstate(all="ignore")
    def _nearest(self) -> list[tuple[float, Fault]]:
        """The faults that come near the sample, each with its distance, the nearest first."""
        sample = self.sample
        bound = min(limits.FAULT_NEARER * sample.distance(sample.exact), limits.FAULT_DISTANCE)
        faults = self.catalogue.faults(sample) if self.failing else ()
        tried = [(self._distance(fault) or 0.0, fault) for fault in faults]
        near = [pair for pair in tried if pair[0] < bound]
        tied = limits.TIED * min((distance for distance, _ in near), default=0)
        return sorted(near, key=lambda pair: max(pair[0], tied))

    def _fault(self) -> Match | None:
        """The nearest one that fits the failing slices, and a few passing ones too."""
        sample, judges = self.sample, self.covered
        places = [(name, piece) for name, x in judges.items() for piece in x.failing_slices]
        elements = sum(judges[name].actual[piece.index].size for name, piece in places)
        if self.lead.expected.noise is not None and elements < limits.FEWEST_ELEMENTS:
            return None
        # Any fault can leave all zeros, or all NaN. It takes other values, or a tensor that passes.
        only_zeros = not any(judge.ok or np.any(judge.actual) for judge in judges.values())
        if only_zeros or self._is_all_nan():
            return None
        failed = [piece.place for piece in self.lead.failing_slices]
        passing = [piece for piece in self.lead.slices if piece.place not in failed]
        stride = -(-len(passing) // limits.PASSING_SLICES_CHECKED) or 1
        places += [(sample.name, piece) for piece in passing[::stride]]
        causes = set(self.failing) - set(self.consequences)
        for rank in self._worth_confirming():
            distance, fault = self._nearest[rank]
            explained = self._explained(fault, places)
            # Zeros say little, so a fault that gives them must account for every failing tensor.
            if explained and (np.any(sample.values) or explained.keys() >= causes):
                return Match(fault, explained, self._ties(rank, places), distance)
        return None

    def _worth_confirming(self) -> Iterator[int]:
        """The ranks of the nearest faults, and then of as many more that are near other samples
        too. A sample of one row, as in decoding, can leave dozens that fit it equally well."""
        most, nearest = limits.MOST_CONFIRMED, self._nearest
        yield from range(min(most, len(nearest)))
        if len(nearest) <= most:
            return
        lead, failing = self._lead_name, self.lead.failing
        pieces = failing[:: -(-len(failing) // most) or 1]
        samples = [sample_of(self.judges, name) for name in self.failing if name != lead]
        samples += [sample_of(self.judges, lead, piece.place) for piece, _ in pieces]

        def is_near(fault: Fault) -> bool:
            own = (x for x in samples if x.name in (fault.outputs or (lead,)))
            return all((self._distance(fault, x) or 0) < limits.FAULT_DISTANCE for x in own)

        further = (rank for rank in range(most, len(nearest)) if is_near(nearest[rank][1]))
        yield from islice(further, most)

    def _ties(self, rank: int, places: Sequence[tuple[str, Slice]]) -> list[Fault]:
        """Up to two faults of other kinds that fit the sample's slice as well as this one does."""
        distance, fault = self._nearest[rank]
        rivals: dict[str, Fault] = {}
        for other_distance, other in self._nearest[rank + 1 :]:
            if other_distance <= limits.TIED * distance and other.kind != fault.kind:
                rivals.setdefault(other.kind, other)
        here = [(name, piece) for name, piece in places if piece.place == self.sample.place]
        return [other for other in list(rivals.values())[:2] if self._explained(other, here)]

    def _explained(self, fault: Fault, places: Sequence[tuple[str, Slice]]) -> dict[str, Array]:
        """`Match.explained`, or nothing unless all of the fault's outputs fit in these slices."""
        rounds = [[(name, piece.place) for name, piece in places]]
        if len({tuple(piece.place.items()) for _, piece in places}) > 2:
            rounds.insert(0, [(self.sample.name, self.sample.place)])  # most faults fail here
        explained: dict[str, Array] = {}
        for wanted in rounds:
            try:
                results = rerun_of(fault).results(wanted)
            except ValueError:
                return {}
            required, explained = fault.outputs or results.keys(), {}
            for name in sorted(results.keys() & self.covered, key=lambda x: x not in required):
                judge = self.judges[name]
                if judge.ok and name not in required:
                    continue
                trial = Judge(judge.stored, results[name])
                fits = self._fits(judge, trial, replay=name in required)
                if not fits and name in required:
                    return {}
                if fits and not judge.ok:
                    explained[name] = trial.nonfinite & judge.nonfinite
        return explained

    def _fits(self, judge: Judge, trial: Judge, replay: bool) -> bool:
        """`judge` holds a tensor against the reference, and `trial` holds it against a fault."""
        if (trial.nonfinite & np.isfinite(trial.actual)).any():
            return False
        if judge is self.lead and not judge.failing and trial.nonfinite.any():
            return False  # where only NaN fails, the fault must give the very same NaN
        if not trial.nearly_passes(replay):
            return False
        if judge is self.lead and _is_refuted(judge, trial):
            return False
        if not judge.ok:
            return True
        both = judge.finite & trial.finite
        own, other = (np.linalg.norm((x.actual - x.expected.exact)[both]) for x in (judge, trial))
        size = np.linalg.norm(judge.actual[both])
        return not other > limits.REFUTING_FACTOR * own + limits.REFUTING_SHARE * size

    def _is_all_nan(self) -> bool:
        return not self.lead.failing and bool(np.isnan(self.lead.actual).all())


def _is_refuted(judge: Judge, trial: Judge) -> bool:
    return any(_refutes(judge, trial, piece) for piece in trial.slices)


def _refutes(judge: Judge, trial: Judge, piece: Slice) -> bool:
    """Whether the kernel has clearly more or less of the fault's effect than the fault itself.

    A wide budget can hold both. This test goes by the errors that the kernel really has.
    """
    at, noise = piece.index, judge.expected.noise
    if noise is None:
        return False
    judged = judge.finite[at] & trial.finite[at] & (noise[at] > 0)
    exact, unit = judge.expected.exact[at][judged], noise[at][judged]
    effect = (trial.expected.exact[at][judged] - exact) / unit
    moved = (judge.actual[at][judged] - exact) / unit
    if effect.size < limits.FEWEST_ELEMENTS or np.mean(effect**2) < limits.LEAST_EFFECT**2:
        return False
    amount = moved @ effect / (effect @ effect)
    spread = np.std(moved - amount * effect) / np.linalg.norm(effect)
    return bool(abs(amount - 1) > max(limits.WRONG_AMOUNT, limits.AMOUNT_SIGMAS * spread))


def searches(judges: Mapping[str, Judge]) -> Iterator[Search]:
    """One for each call that has a failing tensor. `judges` goes by the user's names."""
    loose = {label: x.expected for label, x in judges.items() if not x.expected.catalogue}
    loose = {label: x for label, x in loose.items() if x.variants}
    calls: dict[Catalogue, dict[str, str]] = {}
    for label, judge in judges.items():
        if judge.expected.catalogue and judge.expected.name:
            calls.setdefault(judge.expected.catalogue, {}).setdefault(judge.expected.name, label)
    calls[VariantCatalogue(loose)] = {label: label for label in loose}
    for catalogue, labels in calls.items():
        own = {name: judges[label] for name, label in labels.items()}
        if not all(judge.ok for judge in own.values()):
            yield Search(catalogue, labels, own)
