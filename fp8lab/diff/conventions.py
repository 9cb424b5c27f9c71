"""Find the legitimate variant of the reference that a failing kernel follows."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..reference.expected import Expected, Variant
from .judge import Judge
from .outcome import TensorResult


def convention(judges: Mapping[str, Judge], worst: TensorResult) -> Variant | None:
    """The first variant under which everything passes. Each is tried on the worst slice first."""
    judge = judges[worst.name]
    if not worst.expected.variants:
        return None
    marked = np.where(worst.failing, worst.error, -1)
    piece = max(judge.slices, key=lambda piece: float(marked[piece.index].max()))
    before = np.inf if judge.nonfinite[piece.index].any() else judge.score(piece).severity
    for variant in worst.expected.variants:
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
