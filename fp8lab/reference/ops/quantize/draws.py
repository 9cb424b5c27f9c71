"""What a sound stochastic cast may give. A kernel has random numbers of its own, so each code may
be either neighbour of its value, as long as they are unbiased together."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...contract.limits import GAIN_SIGMAS
from ...numerics.arrays import Array
from ...numerics.casts import step_at
from ...numerics.formats import Format

_COARSEST_CHANCE = 2.0**-8  # Blackwell's cast to FP4 has 8 random bits for each value


@np.errstate(all="ignore")
def with_their_draw(own: Array, theirs: Array, scaled: Sequence[Array], format: Format) -> Array:
    """Our codes, but with the kernel's wherever they may come from a fair draw. `scaled` has the
    values before the rounding, in each order of the arithmetic."""
    values = [np.clip(x.astype(np.float64), -format.max, format.max) for x in scaled]
    least, most = np.min(values, axis=0), np.max(values, axis=0)
    low, high = step_at(least, format), step_at(most, format)
    allowed = (theirs >= np.floor(least / low) * low) & (theirs <= np.ceil(most / high) * high)
    x, got = values[0][allowed], theirs[allowed]
    step = step_at(x, format)
    chance, error = np.abs(x) / step % 1, (np.abs(got) - np.abs(x)) / step
    # These weights show a lean toward zero, toward one sign, and toward the nearer code.
    for weight in (np.ones_like(x), np.sign(x), chance - 0.5):
        deviation = np.sqrt(np.sum(weight**2 * chance * (1 - chance)))
        # The second term is Bernstein's, for draws that are too few to be Gaussian.
        limit = GAIN_SIGMAS * deviation + GAIN_SIGMAS**2 / 3 * np.abs(weight).max(initial=0)
        if abs(weight @ error) > limit + _COARSEST_CHANCE * np.abs(weight).sum():
            return own
    return np.where(allowed, theirs, own)
