"""Other legitimate readings of an attention problem, which a failing kernel may follow."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ..quantized import Quantized
from ..recipes import FP8LAB, GENERIC, InputCast
from .problem import Problem

_PER_HEAD, _PER_ROW = (-1, 1, -1), (1, 1, -1)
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
)


def other_readings(problem: Problem) -> Iterator[tuple[str, str, Problem]]:
    """Each reading's kind of finding, its message, and the problem read that way."""
    lengths = [problem.lengths(sequence) for sequence in range(problem.shape.sequences)]
    if problem.causal_align and any(queries != keys for queries, keys in lengths):
        other = "top_left" if problem.causal_align == "bottom_right" else "bottom_right"
        yield (
            "causal_alignment",
            f'the kernel anchors its causal mask in another corner: pass causal_align="{other}"',
            replace(problem, causal_align=other),
        )
    if any(
        queries and (not keys or problem.diagonal(sequence) < 0)
        for sequence, (queries, keys) in enumerate(lengths)
    ):
        for value, text in ((0.0, "0"), (math.inf, "math.inf"), (-math.inf, "-math.inf")):
            if value != problem.empty_lse:
                yield (
                    "empty_lse",
                    f"the kernel's LSE is {value:g} where a row sees no key: pass empty_lse={text}",
                    replace(problem, empty_lse=value),
                )
    if _has_floats(problem):
        for recipe, habit, argument in _CASTS:
            if recipe.inputs != problem.recipe.inputs:
                message = f"the kernel {habit}: pass {argument}"
                yield "input_quantization", message, replace(problem, recipe=recipe)


def hint(problem: Problem) -> str | None:
    if problem.recipe.inputs is None and _has_floats(problem):
        return (
            "the reference took the inputs as they are; if the kernel casts them to FP8 itself, "
            "pass its recipe=, or give the reference the Quantized inputs"
        )
    return None


def _has_floats(problem: Problem) -> bool:
    return not all(isinstance(x, Quantized) for x in problem.inputs.values())
