"""One way to get attention wrong, and the changes to a unit that they are made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ....numerics.arrays import Array
from ....numerics.casts import round_to
from ....numerics.formats import E4M3
from ..operands import Operand
from ..problem import Key, Problem, of_keys
from ..unit import Unit

Edit = Callable[[Problem, Key, Unit], Unit]


@dataclass(frozen=True)
class Mistake:
    """`edit` changes each unit, and `changes` the fields of the problem. `only` names the results
    that it speaks for, if not all; it is dropped unless one of them is the clue."""

    kind: str
    message: str
    edit: Edit | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    only: tuple[str, ...] | None = None


def setting(**fields: Any) -> Edit:
    return lambda problem, key, unit: replace(unit, **fields)


def with_keys(unit: Unit, values: Callable[[str, Array], Array]) -> Unit:
    """`values` makes each of K's and V's operands anew. Masks stay where they were."""
    made = {
        use: Operand.of(values(use, x.values)) for use, x in unit.operands.items() if of_keys(use)
    }
    return replace(unit, operands={**unit.operands, **made})


def stored_keys(
    problem: Problem, key: Key, use: str, first: int, count: int, as_codes: bool = False
) -> Array:
    """Rows of K or V as they lie in memory, sequence after sequence, with zeros outside.
    `as_codes`, they get the unit's own descale."""
    whole = problem.operands[use][:, :, key[1]]
    rows, (sequences, length, _) = np.arange(first, first + count), whole.values.shape
    inside = (rows >= 0) & (rows < sequences * length)
    found = whole[divmod(rows * inside, length)]
    return (as_own(problem, key, use, found) if as_codes else found.values) * inside[:, None]


def as_own(problem: Problem, key: Key, use: str, other: Operand) -> Array:
    """Another place's codes, times the unit's own descale."""
    own = problem.operands[use].descale[problem.index(use, key)]
    return other.values / other.descale * (own.flat[0] if own.size else 1)


def first_key(problem: Problem, sequence: int) -> int:
    offsets = problem.offsets_k
    return offsets[sequence] if offsets else sequence * problem.shape.k_tokens


def unscaled(x: Array) -> Array:
    """What e4m3's range does to `x` at a scale of 1. The mantissa's rounding is left to noise."""
    return np.where(np.abs(x) < 2.0**E4M3.min_exponent, round_to(x, E4M3), x)


def truncated(x: Array) -> Array:
    """To e4m3's mantissa, toward zero, at a scale that is a power of two."""
    half, exponent = np.frexp(x)
    return np.ldexp(np.trunc(half * 16) / 16, exponent)
