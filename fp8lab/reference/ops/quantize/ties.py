"""How ties may fall in a sound cast.

A scaled value often lies just halfway between two codes, as 16-bit inputs have few digits. In
float32 it lands on that tie or beside it, depending on the order of the arithmetic, and on a GPU
also on its approximate division. Either code is then right.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...contract.limits import FLOAT32_ROUNDINGS
from ...numerics.arrays import Array
from ...numerics.casts import step_at
from ...numerics.formats import Format


@np.errstate(all="ignore")
def with_their_ties(
    own: Array, theirs: Array, scaled: Sequence[Array], inexact: Array, format: Format
) -> Array:
    """Our codes, but with the kernel's wherever it broke a tie in a way that a sound cast may.

    `scaled` has the values before the rounding, in each order of the arithmetic. `inexact` marks
    the elements whose scale is no power of two; the others have only one right code.
    """
    steps = scaled[0] / step_at(scaled[0], format)
    near = inexact & (np.abs(steps % 1 - 0.5) <= FLOAT32_ROUNDINGS * np.abs(steps))
    step = step_at(scaled[0][near], format)
    down = np.floor(steps[near]) * step
    up, tie, ours, got = down + step, down + step / 2, own[near], theirs[near]
    allowed = ((got == down) | (got == up)) & (np.abs(got) <= format.max)
    # Where every order lands right on the tie, a kernel that always goes one way has a wrong cast.
    on_tie = np.all([x[near] == tie for x in scaled], axis=0)
    outward, inward = np.where(tie > 0, up, down), np.where(tie > 0, down, up)
    if any((got == rule)[on_tie].all() for rule in (outward, inward, up, down)):
        allowed &= ~on_tie
    codes = own.copy()
    codes[near] = np.where(allowed, got, ours)
    return codes
