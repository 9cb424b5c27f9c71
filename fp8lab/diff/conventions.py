"""Find the legitimate variant of the reference that a failing kernel follows."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from ..reference.expected import Expected, Variant
from .clues import Sample
from .judge import Judge

_NEARER = 0.8


def convention(judges: Mapping[str, Judge], judge: Judge, sample: Sample) -> Variant | None:
    """The first variant under which everything passes. Each is tried on a sample of the tensor of
    `judge` first, and then on that slice."""
    piece = next(piece for piece in judge.slices if piece.place == sample.clue.place)
    bound = _NEARER * sample.distance(sample.exact)
    before = np.inf if judge.nonfinite[piece.index].any() else judge.score(piece).severity
    for variant in judge.expected.variants:
        if variant.glance and sample.distance_to(partial(variant.glance, sample.clue)) > bound:
            continue
        trial = Judge(judge.stored, variant.result(piece.place))
        score = trial.score(piece)
        promising = score.ok or (score.severity < before / 2 and trial.score(piece, replay=True).ok)
        if promising and not trial.nonfinite.any():
            others = (Judge(j.stored, _under(variant, j.expected)) for j in judges.values())
            if all(other.ok for other in others):
                return variant
    return None


def _under(variant: Variant, expected: Expected) -> Expected:
    """A tensor that has no such variant stays as it is."""
    own = (other for other in expected.variants if other.message == variant.message)
    return next((other.result(None) for other in own), expected)
