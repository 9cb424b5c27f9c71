"""Faults of split-KV kernels, which cut a request's keys into splits and merge their results.

Kernels cut in too many ways to try each in full. So every mistake is first tried at every size of
split on the sample alone, and other slices then decide among the rules that give that size.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from ....contract.common_values import TILES
from ....contract.fault import Fault, Sample
from ....numerics.arrays import Array
from ...attention.exact import Strip
from ...attention.faults.rerun import as_subclass, fault, strip_at
from ...attention.faults.softmax import WRONG_MERGES, OtherSoftmax
from ...attention.problem import Problem
from .descales import WHOSE

_COUNTS = (2, 3, 4, 5, 6, 7, 8, 16, 32, 64)
_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_MOST_TIED, _MOST_OFFERED = 64, 3
_MOST_SLICES, _ROWS = 8, 4  # that decide among them
_SLIGHT = 0.005  # a fitted factor nearer to 1 than this is none


class Rule(NamedTuple):
    """So many `splits`, each a multiple of `step` keys; or with None, splits of `step` keys."""

    splits: int | None
    step: int

    def size(self, keys: int) -> int:
        steps = -(-keys // (self.splits * self.step)) if self.splits else 1
        return max(steps, 1) * self.step


class Splits:
    """A strip's keys in splits of `size`. `of_key` numbers them, from 0 to `count` - 1."""

    def __init__(self, strip: Strip, size: int) -> None:
        self.of_key = np.arange(strip.keys.start, strip.keys.stop) // size
        self.count = -(-strip.unit.sizes[2] // size)
        self._starts = np.flatnonzero(np.diff(self.of_key, prepend=-1))

    def reduced(self, how: np.ufunc, x: Array) -> Array:
        """(query, key) as (query, split), for the splits that the strip has keys of."""
        return how.reduceat(x, self._starts, 1)

    def spread(self, x: Array) -> Array:
        return x[:, self.of_key - self.of_key[0]]


Chosen = Callable[[Splits], Array]  # marks the keys of some splits
_CHOSEN: dict[str, Chosen] = {
    "the first split": lambda splits: splits.of_key == 0,
    "the last split": lambda splits: splits.of_key == splits.count - 1,
    "the second split": lambda splits: splits.of_key == 1,
    "every split but the first": lambda splits: splits.of_key > 0,
    "every split but the last": lambda splits: splits.of_key < splits.count - 1,
}


@dataclass(frozen=True)
class _Mistake:
    """`softmax(strip, splits)` gives the numerators of P and their denominator, and may move the
    strip's `row_max`. If there is a `factor`, it is fitted, and `softmax` takes it first."""

    kind: str
    what: str
    advice: str
    softmax: Callable[..., tuple[Array, Array]]
    factor: float | None = None

    def __call__(self, strip: Strip, splits: Splits) -> tuple[Array, Array]:
        return self.softmax(*[self.factor] * (self.factor is not None), strip, splits)


@dataclass(frozen=True)
class _Rows:
    """Some rows of one head of a request, and the kernel's `out` for them."""

    strip: Strip
    actual: Array

    def error(self, mistake: _Mistake, splits: Splits) -> Array:
        u, total = mistake(copy(self.strip), splits)
        return np.ravel(self.actual - u @ self.strip.v / total) / np.linalg.norm(self.actual)

    def misfit(self, mistake: _Mistake, splits: Splits) -> float:
        return float(np.nan_to_num(np.sum(self.error(mistake, splits) ** 2), nan=np.inf))

    def fitted(self, mistake: _Mistake, splits: Splits, steps: int) -> _Mistake:
        """With its factor, if it has one, after so many steps of Gauss and Newton's method."""
        for _ in range(steps):
            if mistake.factor is not None:
                error = self.error(mistake, splits)
                nudged = replace(mistake, factor=mistake.factor + 0.01)
                slope = (error - self.error(nudged, splits)) / 0.01
                step = float(slope @ error / (slope @ slope or 1))
                mistake = replace(mistake, factor=mistake.factor + step)
        return mistake


def faults(problem: Problem, sample: Sample, page_size: int) -> Iterator[Fault]:
    """Those that come nearest to a sample of `out`."""
    request, lengths = sample.place["sequence"], problem.all_lengths(1)
    if (rows := _rows(problem, sample)) is None:
        return
    rules_by_size: dict[int, list[Rule]] = defaultdict(list)
    for rule in _rules(lengths, page_size):
        rules_by_size[min(rule.size(lengths[request]), lengths[request])].append(rule)
    mistakes, tried = list(_mistakes(problem)), []
    for size in rules_by_size:
        splits = Splits(rows.strip, size)
        for mistake in mistakes:
            mistake = rows.fitted(mistake, splits, 1)
            tried.append((rows.misfit(mistake, splits), size, mistake))
    tried.sort(key=lambda found: found[0])
    # Where one key has all of the sample's weight, many of them fit it equally well.
    tied = [found for found in tried[:_MOST_TIED] if found[0] <= 2 * tried[0][0]]
    others, offers = _other_slices(problem, sample), []
    for _, size, mistake in max(tied, tried[:_MOST_OFFERED], key=len):
        mistake = rows.fitted(mistake, Splits(rows.strip, size), 3)
        if mistake.factor is None or abs(mistake.factor - 1) > _SLIGHT:
            for rule in rules_by_size[size]:
                misfit = sum(x.misfit(mistake, _splits(rule, x.strip)) for x in (rows, *others))
                offers.append((misfit, mistake, rule))
    offers = sorted(offers, key=lambda offer: offer[0])[:_MOST_OFFERED]
    # A fitted factor can imitate the other mistakes, so it comes after them.
    for _, mistake, rule in sorted(offers, key=lambda offer: offer[1].factor is not None):
        where = f"splits of {rule.size(lengths[request])} keys in request {request}"
        message = f"{mistake.what.format(mistake.factor)} ({where}): {mistake.advice}"
        edit = as_subclass(OtherSoftmax, softmax=partial(_softmax, mistake, rule))
        found = fault(problem, mistake.kind, mistake.what.replace("{:.3g}", "n"), message, edit)
        fitted = {} if mistake.factor is None else {"factor": mistake.factor}
        # A kernel may merge the outputs wrongly, and still store the right LSE.
        yield replace(found, outputs=("out",), params={**found.params, **fitted})


def _mistakes(problem: Problem) -> Iterator[_Mistake]:
    advice = "weigh each by exp(its LSE - the whole LSE)"
    for power, kind, how in WRONG_MERGES:
        yield _Mistake(kind, f"the splits are merged {how}", advice, partial(_by_power, power))
    for how, weights in _WEIGHTS.items():
        yield _Mistake("online_softmax", f"the splits are {how}", advice, partial(_merged, weights))
    for which in ("the last split", "every split but the first"):
        dropped = partial(_dropped, _CHOSEN[which])
        yield _Mistake("online_softmax", f"{which} is left out", "merge them all", dropped)
    coded = {use[0] for use in ("k", "v_for_out") if problem.operands[use].format}
    for (tensors, whose), (which, chosen) in product(WHOSE.items(), _CHOSEN.items()):
        for power, how in ((-1, "not applied"), (1, "applied twice")):
            if coded >= set(tensors):
                softmax = partial(_by_descales, tensors, chosen, power)
                what = f"the descale of {whose} is {how} in {which}"
                yield _Mistake("gain", what, "apply it once in every split", softmax)
        if len(tensors) == 1 and which.startswith("the"):
            what = f"{whose} is {{:.3g}} times its value in {which}"
            softmax = partial(_by_factor, tensors, chosen)
            yield _Mistake("gain", what, "check the scales that it gets", softmax, 1.0)


def _rows(problem: Problem, sample: Sample) -> _Rows | None:
    key, head = problem.locate("out", sample.place)
    strip = strip_at(problem, sample)
    if strip is None:
        return None
    actual = problem.view("out", sample.actual["out"])[problem.index("out", key)][strip.rows, head]
    is_telling = np.isfinite(actual).all() and actual.any()
    return _Rows(strip, actual.astype(np.float64)) if is_telling else None


def _other_slices(problem: Problem, sample: Sample) -> list[_Rows]:
    """The last rows of a few slices, spread over the lengths of the requests and over the heads."""
    by_length = {problem.lengths(request)[1]: request for request in range(problem.shape.sequences)}
    requests = [request for _, request in sorted(by_length.items(), reverse=True)]
    places = [(request, head) for head in range(problem.shape.heads) for request in requests]
    found = []
    for request, head in places[:_MOST_SLICES]:
        queries, place = problem.lengths(request)[0], {"sequence": request, "head": head}
        rows = slice(max(queries - _ROWS, 0), queries)
        found.append(_rows(problem, replace(sample, place=place, rows=rows)))
    return [rows for rows in found if rows]


def _rules(lengths: list[int], page_size: int) -> list[Rule]:
    """One for each different way of cutting these requests."""
    rules = [Rule(None, size) for size in _SIZES]
    rules += [Rule(*pair) for pair in product(_COUNTS, sorted({1, page_size, *TILES}))]
    distinct = sorted(set(lengths))
    by_effect = {tuple(min(rule.size(n), n) for n in distinct): rule for rule in rules}
    return [rule for sizes, rule in by_effect.items() if list(sizes) != distinct]


def _splits(rule: Rule, strip: Strip) -> Splits:
    return Splits(strip, rule.size(strip.unit.sizes[2]))


def _softmax(mistake: _Mistake, rule: Rule, strip: Strip) -> tuple[Array, Array]:
    """The largest numerator is brought back to 1, where the budget of P's cast expects it."""
    u, total = mistake(strip, _splits(rule, strip))
    top = np.abs(u).max(1, keepdims=True)
    top = np.where(top > 0, top, 1)
    strip.row_max = strip.row_max + np.log(top)
    return u / top, total / top


def _total(x: Array) -> Array:
    return x.sum(1, keepdims=True)


# From each split's sum and its largest term, both against the row's maximum, and its count of keys:
# the weights of the splits' normalised outputs, and what their sum is divided by.
Weights = Callable[[Array, Array, Array], tuple[Array, Array]]
_WEIGHTS: dict[str, Weights] = {
    "added with no weights": lambda sums, tops, keys: (sums > 0, np.ones_like(sums[:, :1])),
    "weighted by their counts of keys": lambda sums, tops, keys: (keys, _total(keys)),
    "weighted by their maxima alone": lambda sums, tops, keys: (tops, _total(tops * (sums > 0))),
    "merged with no common maximum": lambda sums, tops, keys: (sums / tops, _total(sums / tops)),
    "merged with outputs not rescaled": lambda sums, tops, keys: (sums / tops, _total(sums)),
    "merged with sums not rescaled": lambda sums, tops, keys: (sums, _total(sums / tops)),
}


def _merged(weights: Weights, strip: Strip, splits: Splits) -> tuple[Array, Array]:
    """The sink, if there is one, takes its right share."""
    sums, tops = splits.reduced(np.add, strip.u), splits.reduced(np.maximum, strip.u)
    keys = splits.reduced(np.add, strip.seen.astype(int))
    shares, total = weights(sums, np.where(tops > 0, tops, 1), keys)
    u = strip.u * splits.spread(shares / np.where(sums > 0, sums, 1))
    return u, np.where(total > 0, total / _total(strip.p), 1)


def _by_power(power: float, strip: Strip, splits: Splits) -> tuple[Array, Array]:
    def weights(sums: Array, tops: Array, keys: Array) -> tuple[Array, Array]:
        shares = np.where(sums > 0, sums**power, 0)
        return shares, _total(shares)

    strip.row_max = strip.row_max * power
    return _merged(weights, strip, splits)


def _dropped(chosen: Chosen, strip: Strip, splits: Splits) -> tuple[Array, Array]:
    u = strip.u * ~(chosen(splits) & (splits.count > 1))
    return u, strip.denominator(strip.row_max, _total(u))[0]


def _by_descales(
    tensors: str, chosen: Chosen, power: int, strip: Strip, splits: Splits
) -> tuple[Array, Array]:
    factors = {
        use[0]: np.where(chosen(splits), strip.operand(use).descale[:, 0] ** float(power), 1)
        for use in ("k", "v_for_out")
        if use[0] in tensors
    }
    return _scaled(strip, **factors)


def _by_factor(
    tensor: str, chosen: Chosen, factor: float, strip: Strip, splits: Splits
) -> tuple[Array, Array]:
    return _scaled(strip, **{tensor: np.where(chosen(splits), factor, 1)})


def _scaled(strip: Strip, k: Array | None = None, v: Array | float = 1.0) -> tuple[Array, Array]:
    """Each row of K and of V is so many times its value."""
    if k is None:
        return strip.u * v, strip.total
    scores = strip.logits(strip.dots * k)[0]
    strip.row_max = np.maximum(scores.max(1, keepdims=True), strip.first_maximum)
    u = np.exp(scores - strip.row_max)
    return u * v, strip.denominator(strip.row_max, _total(u))[0]
