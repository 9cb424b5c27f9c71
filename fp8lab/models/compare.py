"""`compare_models`: find the first module of a torch model that is wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..check.core import core_of
from ..check.precision import as_precision
from ..interop.arrays import need_torch
from ..reference.cores.models import TensorCore, as_core
from ..reference.numerics.arrays import check_choice
from ..reference.numerics.formats import Format
from .report import ModelReport


def compare_models(
    reference_model: Any,
    model: Any,
    *inputs: Any,
    dout: Any = None,
    precision: Format | str | None = None,
    logic: bool | None = None,
    core: TensorCore | str | None = None,
    layers: str | Sequence[str] | None = None,
    whole: str | Sequence[str] = (),
    **options: Any,
) -> ModelReport:
    """Judge each module of `model` against the one of the same name in `reference_model`.

    `inputs` and `options` go to both models. Each module and its twin then get the same input, and
    are judged as by `compare_kernel`, with its `precision`, `logic` and `core`. A module answers
    for its own code, and not for that of the modules that it calls. With `dout`, the gradient of
    the first output or a tuple of one for each, the backward pass is judged too. Neither model is
    changed.

    `layers` keeps only the modules that match one of its patterns, such as "*.12", and those
    inside them. One that matches `whole` is judged together with all that is inside it.
    """
    torch = need_torch("fp8lab.compare_models")
    from .twins.judging import Settings, compare

    for name, x in (("reference_model", reference_model), ("model", model)):
        if not isinstance(x, torch.nn.Module):
            raise TypeError(f"{name} must be a torch.nn.Module, got {type(x).__name__}")
    if model is reference_model:
        raise ValueError(
            "model must be another object than reference_model. Conversions work in place, so "
            "convert a copy.deepcopy of it"
        )
    check_choice(logic, (None, True, False), "logic")
    chosen = None if layers is None else _patterns(layers, "layers")
    if chosen is not None and not chosen:
        raise ValueError(f"layers must be names or patterns, or None for all, got {layers!r}")
    core = as_core(core, default=core_of((list(model.parameters()), inputs, options)))
    settings = Settings(
        dout, as_precision(precision), logic, core, chosen, _patterns(whole, "whole")
    )
    return compare((reference_model, model), inputs, options, settings)


def _patterns(given: Any, name: str) -> Sequence[str]:
    patterns = [given] if isinstance(given, str) else given
    if not isinstance(patterns, list | tuple) or not all(isinstance(x, str) for x in patterns):
        raise TypeError(f"{name} must be names or patterns, such as '*.12.*', got {given!r}")
    return patterns
