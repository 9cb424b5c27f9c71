"""Other legitimate readings of an attention problem, which a failing kernel may follow."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ...numerics.formats import E4M3, E4M3FNUZ, E5M2
from ...numerics.quantized import Quantized
from ...numerics.rounding import InputCast
from .problem import Problem
from .recipes import CUDNN_MXFP8, FP8LAB, GENERIC, MXFP8, RECIPES, ROCM, Recipe

Reading = tuple[str, str, Problem]

_PER_HEAD, _PER_ROW = (-1, 1, -1), (1, 1, -1)
# Not "cudnn": its sums may shrink so far that it would excuse a real gain.
_CASTS = (
    (FP8LAB, "casts its inputs to e4m3 as fp8lab's own does", 'recipe="fp8lab"'),
    (GENERIC, "does not cast its inputs", 'recipe="generic"'),
    (
        GENERIC.with_inputs(InputCast(block=_PER_HEAD, rule="pow2")),
        "casts its inputs to e4m3 with power-of-two scales",
        f'recipe=GENERIC.with_inputs(InputCast(block={_PER_HEAD}, rule="pow2"))',
    ),
    (
        GENERIC.with_inputs(InputCast()),
        "casts its inputs to e4m3 with one scale for each tensor",
        "recipe=GENERIC.with_inputs(InputCast())",
    ),
    (
        GENERIC.with_inputs(InputCast(block=_PER_HEAD)),
        "casts its inputs to e4m3 with one scale for each sequence and head",
        f"recipe=GENERIC.with_inputs(InputCast(block={_PER_HEAD}))",
    ),
    (
        GENERIC.with_inputs(InputCast(block=_PER_ROW)),
        "casts its inputs to e4m3 with one scale for each token and head",
        f"recipe=GENERIC.with_inputs(InputCast(block={_PER_ROW}))",
    ),
    (
        GENERIC.with_inputs(InputCast(E5M2, _PER_HEAD)),
        "casts its inputs to e5m2 with one scale for each sequence and head",
        f'recipe=GENERIC.with_inputs(InputCast("e5m2", {_PER_HEAD}))',
    ),
    (ROCM, "casts its inputs to e4m3fnuz as ROCm's does", 'recipe="rocm"'),
    (MXFP8, "casts its inputs to MXFP8 in 32x32 blocks", 'recipe="mxfp8"'),
    (CUDNN_MXFP8, "casts its inputs to MXFP8 as cuDNN's does", 'recipe="cudnn_mxfp8"'),
)


def other_readings(problem: Problem) -> Iterator[Reading]:
    """Each reading's kind of finding, its message, and the problem read that way."""
    if not problem.given:  # a given LSE belongs to one reading
        yield from _masks_and_lse(problem)
    if _has_floats(problem):
        own = problem.recipe
        fixed = any(cast.descale for _, cast in own.casts)
        for recipe, habit, argument in (*_formats(problem), *(() if fixed else _CASTS)):
            if (recipe.inputs, recipe.casts) != (own.inputs, own.casts):
                message = f"the kernel {habit}: pass {argument}"
                yield "input_quantization", message, replace(problem, recipe=recipe, made={})


def hint(problem: Problem) -> str | None:
    if problem.recipe.inputs is None and _has_floats(problem):
        return (
            "the reference took the inputs as they are; if the kernel casts them to FP8 itself, "
            "pass its recipe=, or give the reference the Quantized inputs"
        )
    return None


def _masks_and_lse(problem: Problem) -> Iterator[Reading]:
    options, sequences = problem.options, range(problem.shape.sequences)

    def under(**change: object) -> Problem:
        return problem.changed(options=options._replace(**change))  # type: ignore[arg-type]

    anchored = options.left >= 0 or options.right >= 0 or problem.slopes is not None
    if anchored and any(len(set(problem.lengths(sequence))) > 1 for sequence in sequences):
        other = "top_left" if options.causal_align == "bottom_right" else "bottom_right"
        what = "its causal mask" if options.right == 0 else "its diagonal"
        message = f'the kernel anchors {what} in another corner: pass causal_align="{other}"'
        yield "causal_alignment", message, under(causal_align=other)
    base = "2" if options.lse_base == "e" else "e"
    message = f'the kernel\'s LSE has the base {base}: pass lse_base="{base}"'
    yield "lse_base", message, under(lse_base=base)
    units = (problem.unit((sequence, 0)) for sequence in sequences)
    if any(unit.seeing != slice(0, unit.sizes[0]) for unit in units):
        for value, text in ((0.0, "0"), (math.inf, "math.inf"), (-math.inf, "-math.inf")):
            if value != options.empty_lse:
                yield (
                    "empty_lse",
                    f"the kernel's LSE is {value:g} where a row sees no key: pass empty_lse={text}",
                    under(empty_lse=value),
                )


def _formats(problem: Problem) -> Iterator[tuple[Recipe, str, str]]:
    """The problem's own recipe in other FP8 formats."""
    recipe = problem.recipe
    if recipe.inputs is None:
        return
    preset = RECIPES.get(recipe.name)
    name = recipe.name.upper() if preset and preset.inputs == recipe.inputs else "recipe"
    if recipe.inputs.element == E4M3FNUZ:
        habit = "uses e4m3, as GPUs without fnuz formats do"
        yield recipe.with_formats(E4M3), habit, f'recipe={name}.with_formats("e4m3")'
    else:
        habit, argument = (
            "casts its inputs to e5m2",
            "with_inputs(replace({0}.inputs, format=E5M2))",
        )
        wide = recipe.with_inputs(replace(recipe.inputs, format=E5M2))
        yield wide, habit, f"recipe={name}.{argument.format(name)}"
    if recipe.inputs.element == E4M3 and "dout" in problem.inputs:
        argument = f'recipe={name}.with_formats(gradients="e5m2")'
        yield recipe.with_formats(gradients=E5M2), "has its gradients in e5m2", argument


def _has_floats(problem: Problem) -> bool:
    return not all(isinstance(x, Quantized) for x in problem.inputs.values())
