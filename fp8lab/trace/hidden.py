"""Find rounding that cannot be switched off, so that it is never called a bug."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from ..reference.numerics.arrays import Array
from .budgets import flattened
from .program import Program, Run, tensors_of
from .shadows import NARROW

Change = Callable[[str, Tensor], Tensor]

# The inputs move by up to this share, which takes about a tenth of FP4's values to the next code.
_NUDGE = 2.0**-5
# The difference is taken for rounding if more than this share of its elements jump.
_JUMPING = 0.04
# With fewer elements than this, a jump may be missed by chance, so there are more trials.
_ENOUGH_ELEMENTS, _TRIALS = 64, 4


def made_unseen(first: Run, second: Run) -> bool:
    """Whether a function reads tensors that come from nowhere, and are new in each call. Its
    weights also come from nowhere, but they are the same tensors every time."""
    known = {x.untyped_storage() for x in first.facts.outside}
    return any(x.untyped_storage() not in known for x in second.facts.outside)


def rounded_beforehand(program: Program, kernel: Run, reference: Run | None) -> str | None:
    """A narrow tensor that only one side reads, such as a table of cosines or a quantized copy of
    the weights, may be the rounded form of what the other side uses."""
    given = tensors_of(program.arguments)
    for name in sorted(kernel.facts.read - reference.facts.read) if reference else ():
        if name in given and _fingerprint(given[name]):
            return f"only the kernel reads {name}, which was rounded before the call"
    sides = {"kernel": kernel, "reference": reference}
    held = {
        side: {_fingerprint(x): x for x in run.facts.outside} if run else {}
        for side, run in sides.items()
    }
    for side, other in (("kernel", "reference"), ("reference", "kernel")):
        for mark, x in held[side].items():
            if mark and mark not in held[other]:
                return (
                    f"the {side} holds a tensor of its own, of shape {tuple(x.shape)}, that was "
                    f"rounded to {NARROW[x.dtype].name} before the call"
                )
    return None


def _fingerprint(x: Tensor) -> tuple[int, float] | None:
    """It is alike for the same values in any order. Masks and the like have none."""
    if x.dtype not in NARROW:
        return None
    everything = x.detach().new_empty(0).set_(x.untyped_storage()).double().nan_to_num(0, 0, 0)
    fractions = torch.frexp(everything)[0].abs()
    if ((fractions == 0) | (fractions == 0.5)).all():
        return None
    return int(everything.count_nonzero()), float(fractions.sum())


def nudge(trial: int, sign: int) -> Change:
    """Moves each element of each argument by its own small share, one way or the other.

    The share follows from the element's size, since a kernel may rely on equal values being equal.
    The largest stay, as codes that grew would be clipped.
    """

    def change(name: str, x: Tensor) -> Tensor:
        if not x.numel() or (torch.frexp(x)[0].abs() == 0.5).all():
            return x  # scales, whose exponent alone may be read
        sizes = x.abs().nan_to_num(0, 0, 0)
        shares = (sizes.double().log() * 10_007 * (trial + 2**0.5)).remainder(2).to(x.dtype) - 1
        free = (sizes > 0) & ((sizes * (1 + _NUDGE) < sizes.max()) | (x.numel() == 1))
        return torch.where(free, x * (1 + sign * _NUDGE * shares), x)

    return change


@np.errstate(all="ignore")
def all_jump(
    kernel: Program,
    reference: Callable[[Change], Mapping[str, Array]],
    centres: tuple[Mapping[str, Array], Mapping[str, Array]],
    wrong: Mapping[str, Array],
    reference_steps: bool,
) -> bool:
    """Whether, in every output, the difference between the two sides jumps when their inputs move.

    A mistake in the logic moves smoothly with the inputs. Rounding, however it is written, is a
    staircase, and shows in the second difference. `centres` has the kernel's and the reference's
    values for the inputs as given, and `wrong` marks where they differ.
    """
    jumping, counts = dict.fromkeys(wrong, 0), dict.fromkeys(wrong, 0)
    few = any(np.count_nonzero(marks) < _ENOUGH_ELEMENTS for marks in wrong.values())
    for trial in range(_TRIALS if few else 1):
        changes = [nudge(trial, sign) for sign in (-1, 1)]
        ends = [(flattened(kernel.run(change=x).results), reference(x)) for x in changes]
        for name, marks in wrong.items():
            values = [[end[side][name] for end in ends] for side in (0, 1)]
            if any(x.shape != marks.shape for pair in values for x in pair):
                continue
            own, others = (sum(values[side]) - 2 * centres[side][name] for side in (0, 1))
            difference = centres[0][name] - centres[1][name]
            marks = marks & np.isfinite(difference + own + others)
            if not reference_steps:  # where it jumps all the same, it makes a choice, such as top-k
                sizes = _row_rms(centres[1][name], np.isfinite(centres[1][name]))
                marks = marks & ~(np.abs(others) > sizes / 4)
            jumped = np.abs(own - others) > _row_rms(difference, marks) / 2
            jumping[name] += int(np.count_nonzero(jumped & marks))
            counts[name] += int(np.count_nonzero(marks))
    return all(jumping[name] > _JUMPING * counts[name] for name in wrong)


def _row_rms(x: Array, where: Array) -> Array:
    axis = -1 if x.ndim else None
    squares = np.sum(x**2, axis, where=where, keepdims=True)
    return np.sqrt(squares / np.sum(where, axis, keepdims=True))
