"""Other legitimate readings of attention's arguments, which a failing kernel may follow."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ....contract.expected import Expected
from ....contract.fault import Fault, Places, Rerun, Sample
from ....cores.models import ANY
from ....numerics.arrays import Array
from ....numerics.casts import round_to
from ....numerics.formats import BF16, E4M3, E4M3FNUZ, E5M2
from ....numerics.quantized import Quantized
from ....numerics.rounding import InputCast
from ....numerics.scaling import CASTS
from ..operands import Operand, quantized
from ..problem import FORWARD, SUMMED, Problem
from ..recipes import (
    BF16_RECIPE,
    CUDNN_MXFP8,
    FP8LAB,
    GENERIC,
    MXFP8,
    PER_HEAD,
    RECIPES,
    ROCM,
    Recipe,
)
from ..solve import solve
from .masks import other_corner
from .rerun import Changed, sampled_values
from .softmax import other_base

_RIGHT_LSE = 0.002
_PER_ROW = (1, 1, -1)
# What a kernel may do to its inputs, with the recipe for that, and how to write the recipe.
# "cudnn" is left out: its sums may shrink so far that it would excuse a real gain.
_CASTS = {
    "casts its inputs to e4m3 as fp8lab's own does": (FP8LAB, '"fp8lab"'),
    "does not cast its inputs": (GENERIC, '"generic"'),
    "casts its inputs to e4m3 with power-of-two scales": (
        GENERIC.with_inputs(InputCast(block=PER_HEAD, rule="pow2")),
        f'GENERIC.with_inputs(InputCast(block={PER_HEAD}, rule="pow2"))',
    ),
    "casts its inputs to e4m3 with one scale for each tensor": (
        GENERIC.with_inputs(InputCast()),
        "GENERIC.with_inputs(InputCast())",
    ),
    "casts its inputs to e4m3 with one scale for each sequence and head": (
        GENERIC.with_inputs(InputCast(block=PER_HEAD)),
        f"GENERIC.with_inputs(InputCast(block={PER_HEAD}))",
    ),
    "casts its inputs to e4m3 with one scale for each token and head": (
        GENERIC.with_inputs(InputCast(block=_PER_ROW)),
        f"GENERIC.with_inputs(InputCast(block={_PER_ROW}))",
    ),
    "casts its inputs to e5m2 with one scale for each sequence and head": (
        GENERIC.with_inputs(InputCast(E5M2, PER_HEAD)),
        f'GENERIC.with_inputs(InputCast("e5m2", {PER_HEAD}))',
    ),
    "casts its inputs to e4m3fnuz as ROCm's does": (ROCM, '"rocm"'),
    "casts its inputs to MXFP8 in 32x32 blocks": (MXFP8, '"mxfp8"'),
    "casts its inputs to MXFP8 as cuDNN's does": (CUDNN_MXFP8, '"cudnn_mxfp8"'),
}


class _Reading(Rerun):
    """The problem as another convention reads it. `right` holds the results of the `original`."""

    def __init__(self, problem: Problem, original: Problem, right: Mapping[str, Expected]) -> None:
        self.problem, self.original, self.right = problem, original, right
        self._whole: dict[str, Expected] = {}

    def preview(self, sample: Sample) -> Array | None:
        problem, recipe = self.problem, self.original.recipe
        if sample.name in SUMMED:
            raise ValueError("another reading would have moved the other gradients too")
        if sample.name not in problem.results:
            return None
        new, old = problem.recipe.inputs, recipe.inputs
        moves_only_ties = new and old and replace(new, cast=old.cast) == old
        if new != old and not moves_only_ties and has_right_lse(sample, self.right):
            raise ValueError("another cast of q and k would have moved the LSE")
        problem = problem.forward_alone if sample.name in FORWARD else problem
        return sampled_values(replace(problem, casts_per_unit=problem.recipe != recipe), sample)

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        problem = self.problem
        if places and all(place for _, place in places) and len(problem.unit_keys()) > 1:
            return solve(problem, sorted({key for at in places for key in problem.units_in(*at)}))
        self._whole = self._whole or solve(problem)
        return self._whole


class _Budget(_Reading):
    """A reading that has the same values, and another budget."""

    def preview(self, sample: Sample) -> None:
        return None


class _NarrowScores(_Budget):
    """Its budget is wide enough to hide a slight gain, which rounding the scores does not give."""

    def preview(self, sample: Sample) -> None:
        both = sample.actual[sample.name], self.right[sample.name].exact
        actual, exact = (np.nan_to_num(x[sample.index], posinf=0, neginf=0) for x in both)
        gain = np.vdot(actual, exact) / (np.vdot(exact, exact) or 1)
        if 2 * np.linalg.norm(actual - gain * exact) < np.linalg.norm(actual - exact):
            raise ValueError("a gain explains most of the error")


def stricter(problem: Problem) -> Iterator[Fault]:
    core = problem.recipe.accumulator
    if problem.recipe == replace(GENERIC, accumulator=core):
        recipe = replace(BF16_RECIPE, accumulator=core)
        recipe = recipe.for_dtypes(problem.half, quantized(problem.inputs))
        message = (
            "the kernel errs no more than one that keeps P in 16 bits: its worst slice passes "
            "under that far tighter budget too. To catch smaller faults"
        )
        yield Fault("precision", message, Changed(problem, {"recipe": recipe}), fix='recipe="bf16"')


def equivalents(problem: Problem, right: Mapping[str, Expected]) -> Iterator[Fault]:
    """The kernel casts its inputs in another order of the arithmetic, so some codes differ."""
    recipe = problem.recipe
    is_inexact = problem.has_float_inputs and recipe.inputs and recipe.inputs.rule == "amax"
    for cast in CASTS:
        inputs = {
            use: x.recast(cast) if isinstance(x, Quantized) else x
            for use, x in problem.inputs.items()
        }
        other = recipe
        if is_inexact and recipe.inputs:
            casts = tuple((use, replace(own, cast=cast)) for use, own in recipe.casts)
            other = replace(recipe, inputs=replace(recipe.inputs, cast=cast), casts=casts)
        if other != recipe or any(map(_has_other_codes, inputs.values(), problem.inputs.values())):
            run = _Reading(replace(problem, inputs=inputs, recipe=other, made={}), problem, right)
            message = f"ties in the inputs' cast fall as with cast={cast!r}, which is right too"
            yield Fault("rounding_mode", message, run, fix="")
    if is_inexact and recipe.inputs and replace(recipe.inputs, format=E4M3FNUZ) == ROCM.inputs:
        other_problem = replace(problem, made={}).changed(_CastInBfloat16, recipe=recipe)
        message = "the inputs are scaled in bf16, as ROCm's cast_to_fp8 does with a bf16 tensor"
        yield Fault("rounding_mode", message, _Reading(other_problem, problem, right), fix="")


class _CastInBfloat16(Problem):
    """The scale, the descale and the scaled value are each rounded to bf16."""

    def cast(self, name: str, x: Array | Quantized, cast: InputCast | None) -> Operand:
        exact = super().cast(name, x, cast)
        if isinstance(x, Quantized) or exact.format is None:
            return exact
        scale, descale = (round_to(np.array(y), BF16) for y in (1 / exact.descale, exact.descale))
        codes = round_to(round_to(self.view(name, x) * scale, BF16), exact.format)
        return Operand(codes * descale, descale, exact.format)


def _has_other_codes(new: Any, old: Any) -> bool:
    return new is not old and not np.array_equal(new.codes, old.codes)


def conventions(problem: Problem, right: Mapping[str, Expected]) -> Iterator[Fault]:
    if not problem.given:  # a given LSE belongs to one reading
        for kind, message, fix, change in _other_options(problem, right):
            other = problem.changed(options=problem.options._replace(**change))
            yield Fault(kind, message, _Reading(other, problem, right), {"variety": fix}, fix)
    if problem.recipe.accumulator.keeps_float32 and not problem.recipe.operand_format:
        narrow = problem.changed(recipe=replace(problem.recipe, accumulator=ANY))
        message = (
            "the narrow sums of Hopper's or Ada's tensor core would explain the difference. If the "
            "kernel ran on one of those"
        )
        yield Fault("core", message, _Budget(narrow, problem, right), {"core": "any"}, 'core="any"')
    if problem.recipe.operand_format and not problem.recipe.score_format:
        eager = problem.changed(recipe=replace(problem.recipe, score_format=BF16))
        message = (
            "scores that are stored in 16 bits, as between torch's separate operations, would "
            "explain the difference. If the kernel is meant to do that"
        )
        yield Fault(
            "precision", message, _NarrowScores(eager, problem, right), fix='recipe="bf16_eager"'
        )
    if problem.has_float_inputs:
        own, casts = problem.recipe, list(_other_formats(problem))
        if not any(cast.descale for _, cast in own.casts):  # which the caller has fixed
            casts += [(habit, *pair) for habit, pair in _CASTS.items()]
        uncast = {
            source: x
            for source, x in problem.made.items()
            if source[0] in problem.inputs and not source[1]
        }
        for habit, recipe, source in casts:
            if (recipe.inputs, recipe.casts) != (own.inputs, own.casts):
                run = _Reading(replace(problem, recipe=recipe, made=dict(uncast)), problem, right)
                fix = f"recipe={source}"
                yield Fault("input_quantization", f"the kernel {habit}", run, {"variety": fix}, fix)


@np.errstate(invalid="ignore")
def has_right_lse(sample: Sample, right: Mapping[str, Expected]) -> bool:
    """Whether the LSE is too close for any score to be off. Its budget alone is wider than that."""
    if "lse" not in sample.actual or "lse" in sample.failing:
        return False
    return not (np.abs(sample.actual["lse"] - right["lse"].exact) > _RIGHT_LSE).any()


def _other_options(
    problem: Problem, right: Mapping[str, Expected]
) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    """Each convention's kind, its message, the argument to pass, and the option that it changes."""
    options = problem.options
    has_diagonal = options.left >= 0 or options.right >= 0 or problem.slopes is not None
    if has_diagonal and problem.all_lengths(0) != problem.all_lengths(1):
        corner = other_corner(problem)
        what = "its causal mask" if options.right == 0 else "its diagonal"
        message = f"the kernel anchors {what} in another corner"
        yield "causal_alignment", message, f'causal_align="{corner}"', {"causal_align": corner}
    base = other_base(problem)
    message = f"the kernel's LSE has the base {base}"
    yield "lse_base", message, f'lse_base="{base}"', {"lse_base": base}
    if problem.sinks is not None and problem.dlse is None:
        other = not options.lse_includes_sinks
        message = f"the kernel's LSE {'includes the sinks' if other else 'leaves the sinks out'}"
        yield "lse_sinks", message, f"lse_includes_sinks={other}", {"lse_includes_sinks": other}
    if (right["lse"].exact == options.empty_lse).any():
        for value, source in ((0.0, "0"), (math.inf, "math.inf"), (-math.inf, "-math.inf")):
            if value != options.empty_lse:
                message = f"the kernel's LSE is {value:g} where a row sees no key"
                yield "empty_lse", message, f"empty_lse={source}", {"empty_lse": value}


def _other_formats(problem: Problem) -> Iterator[tuple[str, Recipe, str]]:
    """The problem's own recipe in other FP8 formats, in the form of `_CASTS`."""
    recipe = problem.recipe
    if recipe.inputs is None:
        return
    preset = RECIPES.get(recipe.name)
    name = recipe.name.upper() if preset and preset.inputs == recipe.inputs else "recipe"
    if recipe.inputs.element == E4M3FNUZ:
        habit = "uses e4m3, as GPUs without fnuz formats do"
        yield habit, recipe.with_formats(E4M3), f'{name}.with_formats("e4m3")'
    else:
        other = recipe.with_inputs(replace(recipe.inputs, format=E5M2))
        source = f"{name}.with_inputs(replace({name}.inputs, format=E5M2))"
        yield "casts its inputs to e5m2", other, source
    if recipe.inputs.element == E4M3 and "dout" in problem.inputs:
        source = f'{name}.with_formats(gradients="e5m2")'
        yield "has its gradients in e5m2", recipe.with_formats(gradients=E5M2), source
