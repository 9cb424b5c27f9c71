"""Check a sweep's arguments, and list its cases."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from ...reference.contract.cases import Cases, SweepLimits
from ...reference.contract.operation import BUILT_IN, Operation
from ...reference.numerics.arrays import check_choice
from ...reference.numerics.casts import coded_format
from ..recipe import honours_no_recipe
from .case import Case


@honours_no_recipe
def plan(
    ref: Any,
    /,
    *,
    skip: Collection[str] = (),
    also: Collection[str] = (),
    max_length: int | None = None,
    multiple_of: int = 1,
    dims: Any = None,
    device: Any = None,
    dtype: Any = None,
    input_format: Any = "e4m3",
    quantized: bool = False,
    seed: int = 0,
    count: int = 24,
    repeats: int = 3,
    grad: str = "autograd",
    outputs: Sequence[str | None] | None = None,
    recipe: Any = None,
    core: Any = None,
    **options: Any,
) -> tuple[list[Case], SweepLimits]:
    for_ref = {} if recipe is None else {"recipe": recipe}
    while isinstance(ref, partial) and not ref.args:
        ref, for_ref = ref.func, ref.keywords | for_ref
    if not isinstance(ref, Operation):
        raise TypeError(
            f"ref must be one of fp8lab's references ({', '.join(BUILT_IN)}), an Operation, or a "
            f"partial of one with keywords, got {ref!r}. For a plain function, give inputs"
        )
    if core is not None:
        (for_ref if "core" in ref.reference_only else options)["core"] = core
    cases = ref.sweep_cases
    max_length = cases.max_length if max_length is None else max_length
    dims = (int(dims),) if isinstance(dims, Integral) else dims
    counts: list[tuple[str, Any, int]] = [
        ("seed", seed, 0),
        ("count", count, 0),
        ("repeats", repeats, 1),
    ]
    counts += [("multiple_of", multiple_of, 1), ("max_length", max_length, multiple_of)]
    counts += [] if dims is None else [("dims", dim, 1) for dim in tuple(dims) or [None]]
    for name, value, least in counts:
        if not isinstance(value, Integral) or int(value) < least:
            raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    check_choice(grad, ("autograd", "returned"), "grad")
    dtypes = ("float32", "float16") if device == "numpy" else ("bfloat16", "float16", "float32")
    default_dtype = cases.dtype if cases.dtype in dtypes else dtypes[0]
    dtype = str(dtype or default_dtype).removeprefix("torch.")
    check_choice(dtype, dtypes, "dtype")

    own = {name: options.pop(name) for name in cases.own_limits if name in options}
    limits = SweepLimits(
        features=_features(cases, skip, also),
        fixed=for_ref | options,
        dtype=dtype,
        input_format=coded_format(input_format, "input_format"),
        quantized=quantized,
        max_length=int(max_length),
        multiple_of=int(multiple_of),
        dims=None if dims is None else tuple(map(int, dims)),
        own=own,
    )
    limits = cases.checked(limits)
    backward = "backward" in limits and not cases.dout_is_an_input
    if backward and grad == "autograd" and (quantized or device == "numpy"):
        raise ValueError(
            'grad must be "returned", or skip must hold "backward": autograd needs torch tensors'
        )
    case = partial(
        Case,
        operation=ref.name if BUILT_IN.get(ref.name) is ref else ref,
        options=options,
        for_ref=for_ref,
        backward=backward,
        device=device and str(device),
        dtype=dtype,
        input_format=limits.input_format.name,
        quantized=quantized,
        grad=grad,
        outputs=outputs,
        repeats=repeats,
    )
    specs = cases.specs(limits, np.random.default_rng(seed), count)
    return [case(spec=spec, seed=1000 * seed + i) for i, spec in enumerate(specs)], limits


def _features(cases: Cases, skip: Collection[str], also: Collection[str]) -> set[str]:
    known, chosen = (*cases.features, *cases.optional), {}
    for name, given in (("skip", skip), ("also", also)):
        chosen[name] = {given} if isinstance(given, str) else set(given)
        if unknown := chosen[name] - set(known):
            raise ValueError(
                f"{name} must hold features among {', '.join(known) or 'none'}, "
                f"got {', '.join(sorted(map(repr, unknown)))}"
            )
    return (set(cases.features) | chosen["also"]) - chosen["skip"]
