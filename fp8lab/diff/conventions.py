"""Find the legitimate variant of the reference that a failing kernel follows."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from ..reference.contract.expected import Expected, Place, Variant
from .clues import Sample
from .judge import Judge

_NEARER = 0.8


def convention(judges: Mapping[str, Judge], judge: Judge, sample: Sample) -> Variant | None:
    """The first variant under which everything passes. Each is tried on a sample of the tensor of
    `judge` first, and then, unless that is within noise, on that slice."""
    piece = next(piece for piece in judge.slices if piece.place == sample.clue.place)
    first = next(other for other in judges.values() if not other.ok)
    bound = _NEARER * sample.distance(sample.exact)
    for variant in judge.expected.variants:
        distance = variant.glance and sample.distance_to(partial(variant.glance, sample.clue))
        if distance and distance > bound:
            continue
        likely = distance is not None and distance < 1 and first is judge
        trial = Judge(judge.stored, variant.result(None if likely else piece.place))
        score, own = (x.score(piece, brief=True) for x in (trial, judge))
        before = np.inf if judge.nonfinite[piece.index].any() else own.severity
        promising = score.ok or score.severity < before / 2
        promising &= not trial.nonfinite[piece.index].any()
        if promising and (first is judge or _moves(variant, first)):
            others = (Judge(j.stored, _under(variant, j.expected)) for j in judges.values())
            if all(other.ok for other in others):
                return variant
    return None


def _moves(variant: Variant, judge: Judge) -> bool:
    """False if it changes neither values nor budget in a slice that fails in spite of replays."""
    piece = next((piece for piece, _ in judge.failing if piece.place in judge.replayed), None)
    if piece is None:
        return True
    own = judge.expected
    other = _under(variant, own, piece.place)
    pairs = ((own.exact, other.exact), (own.noise, other.noise), (own.bias, other.bias))
    return not all(
        np.allclose(a[piece.index], b[piece.index], rtol=1e-9, atol=0)
        for a, b in pairs
        if a is not None and b is not None
    )


def _under(variant: Variant, expected: Expected, place: Place | None = None) -> Expected:
    """A tensor that has no such variant stays as it is."""
    own = (other for other in expected.variants if other.message == variant.message)
    return next((other.result(place) for other in own), expected)
