"""Say what is true of a module that is wrong only because its twin holds other weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...check import Report
from ...diff import Finding
from ..report import listed

_FEWEST_VALUES = 16  # rounding a tensor with fewer different values may scale it
# Rounding toward zero gives a gain too, of up to the root of 3 times the error that it leaves.
_CLEAR_GAIN = 2.0
_CONFIRMED = "given the same values on both sides, the module passes"


def blamed_on_weights(report: Report, unequal: Mapping[str, tuple[Tensor, Tensor]]) -> Report:
    """The report on a module that passes once both sides share the `unequal` weights.

    A factor is no rounding. Any other difference may be a quantization, to a format that cannot be
    told from the values.
    """
    first, factors = report.findings[0], {name: _factor(*x) for name, x in unequal.items()}
    other = f"the model holds other values in {listed(unequal)} ({_CONFIRMED})"
    if all(factors.values()):
        words = listed(f"{name} is {x:.4g} times the reference's" for name, x in factors.items())
        cause = f"{words} ({_CONFIRMED})"
    elif first.kind == "precision":
        cause = (
            f"{other}. That costs no more than rounding to {first.params['precision']} would. "
            f"If they were quantized on purpose: pass {first.fix}"
        )
        return replace(report, findings=(replace(first, cause=cause), *report.findings[1:]))
    elif first.kind == "unexplained":
        cause = other
    else:
        return report
    failing = tuple(dict.fromkeys(name for x in report.findings for name in x.tensors))
    params = {"factors": {name: x for name, x in factors.items() if x}}
    finding = Finding("weights", failing, first.where, first.place, cause, params=params)
    return replace(report, verdict="fault", findings=(finding,))


def _factor(reference: Tensor, model: Tensor) -> float | None:
    """If the model's values are the reference's times a number, up to their dtypes' rounding."""
    if not reference.is_floating_point() or reference.itemsize == 1:
        return None
    a, b = (x.detach().cpu().double().flatten() for x in (reference, model))
    factor = float(a @ b / (a @ a))
    rest, eps = (b - factor * a).norm(), max(torch.finfo(x.dtype).eps for x in (reference, model))
    is_scaled = rest <= eps / 2 * b.norm() and abs(factor - 1) * a.norm() > _CLEAR_GAIN * rest
    return factor if is_scaled and len(a.unique()) >= _FEWEST_VALUES else None
