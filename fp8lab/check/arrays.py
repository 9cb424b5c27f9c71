"""Compare results that are already computed."""

from __future__ import annotations

from collections.abc import Callable
from os import PathLike
from typing import Any, Literal

from ..diff import Actual, diff
from ..reference.contract.casting import with_descales
from ..reference.contract.expected import Expected
from ..reference.numerics.formats import Format
from .naming import as_vector_beside, named, named_like
from .pairing import Options, pairs
from .precision import as_precision, with_precision
from .report import Report
from .writing import MAX_TENSORS


def compare(
    actual: Any,
    expected: Any,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    cu_seqlens: Any = None,
    layout: str | None = None,
    precision: Format | str | None = None,
) -> Report:
    """Say whether `actual` differs from `expected` by rounding alone.

    Each is one array or `Quantized`, a sequence of them, or a mapping by name; one array stands for
    `out`. A reference's result brings its own budget. Two `Quantized`, or two FP8 arrays, are
    compared code for code. Against any other array the budget is the coarser dtype's rounding at
    the size of each row. `atol` and `rtol` replace all of these. `cu_seqlens` and `layout` name the
    axes of plain arrays, so that places and images go by sequence and head. `precision`
    allows plain arrays a few roundings to that format; `expect` gives a far better budget.
    """
    options = Options(atol, rtol, cu_seqlens, layout)
    return compare_each(actual, expected, lambda name: options, as_precision(precision))


def compare_each(
    actual: Any, expected: Any, options: Callable[[str], Options], precision: Format | None = None
) -> Report:
    """`compare`, with options for each tensor by its name."""
    actual, expected = as_vector_beside(actual, expected), as_vector_beside(expected, actual)
    wanted = named(expected, None, "expected")
    got = named_like(actual, wanted, "actual")
    unknown = [name for name in got if name not in wanted]
    if unknown or not got:
        raise ValueError(
            f"actual must hold one or more of {', '.join(map(repr, wanted)) or 'no tensors'}, "
            f"got {', '.join(map(repr, unknown)) or 'none'}"
        )
    values: dict[str, Actual] = {}
    budgets: dict[str, Expected] = {}
    for name in wanted:
        if name in got:
            for part, pair in pairs(name, got[name], wanted[name], options(name)).items():
                values[part], budgets[part] = pair
    plain = [name for name, x in wanted.items() if not isinstance(x, Expected)]
    budgets = with_precision(budgets, plain, precision)
    all_names = with_descales({n: x for n, x in wanted.items() if isinstance(x, Expected)})
    unchecked = [name for name in wanted | all_names if name not in values]
    return Report.of(diff(values, budgets), unchecked, values)


def vis_close(
    actual: Any,
    expected: Any,
    *,
    out_dir: str | PathLike[str] | None = None,
    max_sequences: int | Literal["auto"] | None = "auto",
    max_tensors: int | None = MAX_TENSORS,
    tile: int | None = None,
    msg: str | Callable[[str], str] | None = None,
    **as_compare: Any,
) -> None:
    """Silent if `compare` passes. Otherwise write the images and raise AssertionError.

    `msg` and the options for the images are those of `Report.check`.
    """
    __tracebackhide__ = True
    report = compare(actual, expected, **as_compare)
    report.check(out_dir, max_sequences=max_sequences, max_tensors=max_tensors, tile=tile, msg=msg)
