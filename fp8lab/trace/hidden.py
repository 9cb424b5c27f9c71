"""Find rounding that cannot be switched off, so that it is never called a bug."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..reference.numerics.arrays import Array
from ..reference.numerics.working import with_progress
from .budgets import flattened
from .facts import Untraceable
from .program import Program, Run, tensors_of
from .sawtooth import VANISHED, has_teeth
from .shadows import NARROW

Change = Callable[[str, Tensor], Tensor]
# The kernel's and the reference's values, by output.
Sides = tuple[Mapping[str, Array], Mapping[str, Array]]

# The inputs move by up to this share, which takes about a tenth of FP4's values to the next code.
_NUDGE = 2.0**-5
# The difference is taken for rounding if more than this share of its elements jump.
_JUMPING = 0.04
# With fewer elements than this, a jump may be missed by chance, so there are more trials.
_ENOUGH_ELEMENTS, _TRIALS = 64, 4
# A sweep goes this many nudges each way, which is about a whole step of FP4.
_REACH = 8
# A sweep that sees fewer separate choices than this may miss their rounding by chance.
_ENOUGH_CHOICES = 5
# The shares of a sweep's elements that may have a step, and that may flicker. Some do flicker
# with no rounding, as they pass in and out of a top-k.
_STEPPING, _FLICKERING = 0.01, 0.1
# The sixth difference leaves almost nothing of a curve, and 5 or 10 times the height of a step. So
# between these multiples of the difference between the sides, it shows a step of about that size.
_LOW_STEP, _HIGH_STEP = 2, 32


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


def nudge(trial: int, times: float) -> Change:
    """Moves each element of each argument by `times` its own small share.

    The share follows from the element's size, since a kernel may rely on equal values being equal.
    The largest stay, as codes that grew would be clipped.
    """

    def change(name: str, x: Tensor) -> Tensor:
        if _stays(x):
            return x
        sizes = x.abs().nan_to_num(0, 0, 0)
        shares = (sizes.double().log() * 10_007 * (trial + 2**0.5)).remainder(2).to(x.dtype) - 1
        free = (sizes > 0) & ((sizes * (1 + _NUDGE) < sizes.max()) | (x.numel() == 1))
        return torch.where(free, x * (1 + times * _NUDGE * shares), x)

    return change


def _shrink(share: float) -> Change:
    """Moves all elements alike, so that means and amaxes move too. None grows, to be clipped."""
    return lambda name, x: x if _stays(x) else x * (1 - share)


def _stays(x: Tensor) -> bool:
    """Powers of two may be scales, whose exponent alone is read."""
    return bool((torch.frexp(x)[0].abs() == 0.5).all())


@np.errstate(all="ignore")
def all_jump(
    kernel: Program,
    reference: Callable[[Change], Mapping[str, Array]],
    centres: Sides,
    wrong: Mapping[str, Array],
    reference_steps: bool,
) -> bool:
    """Whether, in every output, the difference between the two sides jumps as rounding would when
    their inputs move.

    A mistake in the logic moves smoothly with the inputs. Rounding, however it is written, is a
    staircase, and shows in the second difference. `centres` has the kernel's and the reference's
    values for the inputs as given, and `wrong` marks where they differ.

    A mistake that touches only chosen elements, such as each row's argmax, jumps too: it vanishes
    where the choice moves on. If those are all the jumps of an output, longer sweeps decide.

    Nudges seldom take a row's mean, an amax or one of a few values to its next step. So where an
    output seldom jumps, its largest differences are followed further, to look for one jump.
    """

    def sides(change: Change) -> Sides:
        return flattened(kernel.run(change=change).results), reference(change)

    def moved(trial: int, times: float) -> Sides:
        return sides(nudge(trial, times)) if times else centres

    def jumps_further_on(name: str) -> bool:
        def together(share: float) -> Array:
            return _stacked(sides(_shrink(share)) if share else centres, name, wrong[name])

        def apart(share: float) -> Array:  # for values that are rounded relative to their amax
            return _stacked(moved(0, share / _NUDGE), name, wrong[name])

        # A step that the reference spells out, such as a scale's `ceil`, is asked of the kernel.
        paths = (together, apart) if few else (together,)
        return any(has_teeth(path, wrong[name], kernels_only=reference_steps) for path in paths)

    jumping, vanishing, counts = (dict.fromkeys(wrong, 0) for _ in range(3))
    few = any(np.count_nonzero(marks) < _ENOUGH_ELEMENTS for marks in wrong.values())
    for trial in range(_TRIALS if few else 1):
        ends = [moved(trial, times) for times in (-1, 1)]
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
            jumped = marks & (np.abs(own - others) > _row_rms(difference, marks) / 2)
            least = np.abs(np.subtract(values[0], values[1])).min(0)
            vanished = least <= VANISHED * np.abs(difference)
            jumping[name] += int(np.count_nonzero(jumped))
            vanishing[name] += int(np.count_nonzero(jumped & vanished))
            counts[name] += int(np.count_nonzero(marks))
    seldom = [name for name in wrong if jumping[name] <= _JUMPING * counts[name]]
    if not all(map(jumps_further_on, seldom)):
        return False
    if reference_steps:  # two staircases agree exactly between their steps
        return True
    return not any(
        jumping[name] - vanishing[name] < _JUMPING * (counts[name] - vanishing[name])
        and all(_only_switches(partial(moved, trial), name, marks) for trial in range(_TRIALS))
        for name, marks in wrong.items()
        if name not in seldom
    )


def _only_switches(moved: Callable[[int], Sides], name: str, marks: Array) -> bool:
    """Whether, along a sweep of the inputs, the difference at `marks` is a smooth one that the
    kernel alone switches on and off.

    Rounding fails this in one of three ways. If it rounds the chosen values, the difference jumps
    while it is on. If it tips a choice that both sides make, the reference makes the same switch a
    little further on, so it has a step of about the difference's size. If the reference stays on a
    tie, the kernel flickers between the two answers.
    """
    try:
        own, others = _sweep(moved, name, marks)
    except Untraceable:  # a side may refuse inputs that have moved this far
        return False
    differences = own - others
    sizes = np.abs(differences)
    largest = sizes.max(0)
    on = sizes > VANISHED * largest
    switches = np.count_nonzero(on[1:] != on[:-1], axis=0)

    nearby = np.max([sizes[:-2], sizes[1:-1], sizes[2:]], 0)
    jumps = on[:-2] & on[1:-1] & on[2:] & (np.abs(np.diff(differences, 2, axis=0)) > nearby / 2)
    # Beside the smallest differences even a curve would pass for a step, so they are raised.
    heights = np.abs(np.diff(others, 6, axis=0)) / np.maximum(largest, np.median(largest))
    steps = (heights > _LOW_STEP) & (heights < _HIGH_STEP)
    stepping = jumps.any(0) | steps.any(0) | ~np.isfinite(largest)
    # Elements that switch at the same points may all follow from one choice.
    choices = np.unique(on[:, switches > 0], axis=1).shape[1]
    return bool(
        choices >= _ENOUGH_CHOICES
        and stepping.mean() <= _STEPPING
        and np.mean(switches > 2) <= _FLICKERING
    )


def _sweep(moved: Callable[[int], Sides], name: str, marks: Array) -> Array:
    """By side, point and element, the values of the elements that differ at the middle of the
    sweep, which are the `marks`, or at either end."""

    def at(times: int) -> Array:
        return _stacked(moved(times), name, marks)

    first, middle, last = at(-_REACH), at(0), at(_REACH)
    usual = np.median(np.abs(middle[0] - middle[1])[marks])
    kept = marks | (np.fmax(np.abs(first[0] - first[1]), np.abs(last[0] - last[1])) > usual / 4)
    between = with_progress(range(1 - _REACH, _REACH), "moving the inputs, {} runs")
    return np.stack([first[:, kept], *(at(times)[:, kept] for times in between), last[:, kept]], 1)


def _stacked(sides: Sides, name: str, marks: Array) -> Array:
    if any(side[name].shape != marks.shape for side in sides):
        raise Untraceable("changes the shape of an output")
    return np.stack([side[name] for side in sides])


def _row_rms(x: Array, where: Array) -> Array:
    axis = -1 if x.ndim else None
    squares = np.sum(x**2, axis, where=where, keepdims=True)
    return np.sqrt(squares / np.sum(where, axis, keepdims=True))
