"""The tight check: a kernel against its recipe's emulation, value for value."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..diff import Actual, diff
from ..reference.contract.expected import Expected
from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import round_to, step_at
from .naming import named
from .pairing import Options, pairs
from .report import Report

_FIRST = 3


def compare_emulated(actual: Any, expected: Any) -> Report:
    """Say how many elements equal `.emulated`, rounded to their dtype, and where the first differ.

    The arguments are those of `compare`, with one of fp8lab's references as `expected`. It is `ok`
    only if all are equal, and its `notes` have the counts. The two zeros are one value.
    """
    wanted = named(expected, None, "expected")
    got = named(actual, list(wanted), "actual")
    if not got or got.keys() - wanted.keys():
        raise ValueError(
            f"actual must hold one or more of {', '.join(wanted)}, got {', '.join(got) or 'none'}"
        )
    values, targets, notes = {}, {}, []
    for name in (name for name in wanted if name in got):
        if not isinstance(wanted[name], Expected):
            raise TypeError(
                f"expected[{name!r}] must be a result of one of fp8lab's references, "
                f"got {type(wanted[name]).__name__}"
            )
        stored, frame = pairs(name, got[name], wanted[name], Options(None, None, None, None))[name]
        target, steps = _rounded(frame.emulated, stored)
        values[name] = Actual(stored.values)
        targets[name] = frame.with_values(target)
        notes.append(f"{name}: {_agreement(stored.values, targets[name], steps)}")
    report = Report.of(diff(values, targets), [name for name in wanted if name not in got])
    return replace(report, notes=tuple(notes))


@np.errstate(all="ignore")
def _rounded(emulated: Array, stored: Actual) -> tuple[Array, Array]:
    """The emulation as the kernel would store it, and the step between such values."""
    assert stored.format is not None
    scaled = np.asarray(emulated / stored.descale, np.float64)
    codes = np.where(np.isfinite(scaled), round_to(scaled, stored.format), scaled)
    return codes * stored.descale, step_at(codes, stored.format) * np.abs(stored.descale)


@np.errstate(all="ignore")
def _agreement(actual: Array, target: Expected, steps: Array) -> str:
    valid = np.ones(target.shape, bool) if target.valid is None else target.valid
    differ = valid & (actual != target.exact) & ~(np.isnan(actual) & np.isnan(target.exact))
    count, wrong = int(valid.sum()), int(differ.sum())
    if not wrong:
        return f"all {count:,} elements equal the emulation"
    first = ", ".join(str(index.tolist()) for index in np.argwhere(differ)[:_FIRST])
    furthest = np.nan_to_num(np.abs(actual - target.exact) / steps, nan=np.inf)[differ].max()
    share = int(10_000 * (1 - wrong / count)) / 100  # never rounded up to 100
    return (
        f"{count - wrong:,} of {count:,} elements ({share}%) equal the emulation; the others are "
        f"up to {furthest:.3g} steps off, the first at {first}"
    )
