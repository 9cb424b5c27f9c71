"""Check a sweep's arguments, and list its cases."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ... import reference
from ...reference.contract.cases import Limits, check_count, read_limits
from ...reference.numerics.arrays import check_choice
from ...reference.numerics.casts import coded_format
from ...reference.ops.attention import cases as attention
from ...reference.ops.matmul import cases as matmul
from ...reference.ops.quantize import cases as casts
from .case import Case

_OPERATIONS = ("attention", "attention_backward", "scaled_matmul", "grouped_matmul", "quantize")


def plan(
    ref: Any,
    /,
    *,
    skip: Collection[str] = (),
    also: Collection[str] = (),
    max_length: int = 8192,
    multiple_of: int = 1,
    dims: Sequence[int] | int | None = None,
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
    **options: Any,
) -> tuple[list[Case], Limits]:
    for_ref = {} if recipe is None else {"recipe": recipe}
    while isinstance(ref, partial) and not ref.args:
        ref, for_ref = ref.func, ref.keywords | for_ref
    operation = next((name for name in _OPERATIONS if getattr(reference, name) is ref), None)
    if operation is None:
        raise TypeError(
            f"ref must be one of fp8lab's references ({', '.join(_OPERATIONS)}), or a partial of "
            f"one with keywords, got {ref!r}. For a reference of your own, give inputs"
        )
    is_attention, fixed = operation.startswith("attention"), for_ref | options
    if not is_attention and (dims is not None or quantized):
        raise ValueError(f"dims and quantized are for attention, got them for {operation}")
    if operation == "quantize" and "format" not in fixed:
        raise TypeError('format must be given to sweep a cast, as in format="e4m3"')
    for name, value, least in (("seed", seed, 0), ("count", count, 0), ("repeats", repeats, 1)):
        check_count(value, name, least)
    check_choice(grad, ("autograd", "returned"), "grad")
    dtypes = ("float32", "float16") if device == "numpy" else ("bfloat16", "float16", "float32")
    dtype = str(dtype or ("float32" if operation == "quantize" else dtypes[0])).removeprefix(
        "torch."
    )
    check_choice(dtype, dtypes, "dtype")

    usual = attention.USUAL if is_attention else matmul.USUAL.get(operation, casts.USUAL)
    optional = attention.OPTIONAL if is_attention else matmul.OPTIONAL * (operation != "quantize")
    dims = (64, 128) if dims is None else dims
    limits = read_limits(usual, optional, skip, also, max_length, multiple_of, dims, fixed)
    if "layout" in fixed:
        check_choice(fixed["layout"], ("bshd", "bhsd"), "layout")
        limits = replace(limits, features=set(limits.features) - {"packed"})
    backward = operation == "attention" and "backward" in limits
    if backward and grad == "autograd" and (quantized or device == "numpy"):
        raise ValueError(
            'grad must be "returned", or skip must hold "backward": autograd needs torch tensors'
        )
    rng = np.random.default_rng(seed)
    specs = (
        attention.specs(limits, rng, count)
        if is_attention
        else casts.specs(limits, rng, count)
        if operation == "quantize"
        else matmul.specs(operation, limits, rng, count)
    )
    common = options, for_ref, backward, device and str(device), dtype
    rest = coded_format(input_format, "input_format").name, quantized, grad, outputs, repeats
    return [
        Case(operation, x, 1000 * seed + i, *common, *rest) for i, x in enumerate(specs)
    ], limits
