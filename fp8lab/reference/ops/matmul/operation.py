"""The operations `reference.scaled_matmul` and `reference.grouped_matmul`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ...contract.expected import Expected
from ...contract.operation import Operation, Output
from ...cores.models import TensorCore, as_core
from ...numerics.arrays import Array, as_floats, check_choice, is_cupy, on_host
from ...numerics.formats import Format, as_format
from ...numerics.quantized import Quantized
from . import problem
from .cases import MatmulCases
from .epilogue import Epilogue
from .faults import MatmulFaults
from .operands import Operand, read_operand
from .problem import AXES, Layout, Problem
from .shapes import (
    ACCUMULATORS,
    PADDINGS,
    check_dense,
    check_epilogue,
    check_grouped,
    checked_index,
    grouping,
)
from .solve import solve


def scaled_matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    out_format: Format | str | None = None,
    out_scale: Any = None,
    accumulator: str = "promoted",
    product_format: Format | str | None = None,
    return_amax: bool = True,
    like: Any = None,
    core: TensorCore | str | None = None,
) -> Mapping[str, Expected]:
    """What an FP8 matmul should give, for a (M, K) and b (N, K): `out` and `amax`.

    With `y = activation(a @ b.T + bias)`, `amax` is the largest `|y|` and `out` is `y * out_scale`,
    clamped if `out_format` is FP8. `activation` is "relu", "gelu" or "gelu_tanh". The operands are
    `Quantized` with any blocks, FP8 arrays, or floats, which are taken as they are.

    A "promoted" accumulator leaves the tensor core for float32 every 128 products or sooner; a
    "fast" one only where a descale changes. `product_format` is for kernels that are not fused,
    and round `a @ b.T` to that format before the rest. `core` is the tensor core: Hopper's, unless
    `compare_kernel` or `sweep` finds the inputs on another GPU. If `like` is a CuPy array, the
    product and its budget are computed on that array's GPU.
    """
    left, right = read_operand(a, "a"), read_operand(b, "b")
    check_dense(left.codes.shape, right.codes.shape)
    bias, out_scale = _values(bias, "bias"), _values(out_scale, "out_scale")
    shapes = [None if x is None else x.shape for x in (bias, out_scale)]
    check_epilogue(len(right.codes), shapes[0], activation, shapes[1])
    epilogue = Epilogue(
        bias,
        activation,
        1.0 if out_scale is None else out_scale.item(),
        _format(out_format, "out_format"),
        _format(product_format, "product_format"),
    )
    posed = partial(Problem, epilogue=epilogue, **_summing(accumulator, core, like))
    found = _solved((a, b), (left, right), problem.dense, posed)
    return found if return_amax else {"out": found["out"]}


def grouped_matmul(
    a: Any,
    b: Any,
    *,
    group_sizes: Any = None,
    valid_rows: Any = None,
    group_ids: Any = None,
    padding: str = "ignore",
    accumulator: str = "promoted",
    out_format: Format | str | None = None,
    return_amax: bool = False,
    like: Any = None,
    core: TensorCore | str | None = None,
) -> Mapping[str, Expected]:
    """What a grouped FP8 matmul should give: `out`, whose rows of group g are `a's @ b[g].T`.

    b is (G, N, K). a is (M, K) with `group_sizes` (G,), which add up to M, or with `group_ids`
    (M,), in which -1 pads; or (G, M, K) with `valid_rows` (G,). Rows of padding are not judged,
    or with `padding="zero"` must be zeros. For lists of matrices a and b, the results are
    `out[0]`, `out[1]` and so on. The rest is as in `scaled_matmul`.
    """
    form, index = grouping(a, b, group_sizes, valid_rows, group_ids)
    check_choice(padding, PADDINGS, "padding")
    epilogue = Epilogue(out_format=_format(out_format, "out_format"))
    posed = partial(Problem, epilogue=epilogue, **_summing(accumulator, core, like))
    if form == "lists":
        if return_amax:
            raise ValueError("return_amax must be False when a and b are lists")
        results = {}
        for g, pair in enumerate(zip(a, b, strict=True)):
            names = f"a[{g}]", f"b[{g}]"
            left, right = map(read_operand, pair, names)
            check_dense(left.codes.shape, right.codes.shape, names)
            lay_out = partial(problem.dense, number=g)
            found = _solved(pair, (left, right), lay_out, posed)
            results[f"out[{g}]"] = found["out"]
        return results

    left, right = read_operand(a, "a"), read_operand(b, "b")
    index = on_host(index)
    check_grouped(left.codes.shape, right.codes.shape, index.shape, form, ("a", "b", form))
    index = checked_index(index, form, len(right.codes), left.codes.shape[-2])
    lay_out = partial(problem.grouped, form=form, index=index)
    found = _solved((a, b), (left, right), lay_out, partial(posed, zero_padding=padding == "zero"))
    return found if return_amax else {"out": found["out"]}


def _cost(a: Any = None, b: Any = None, *_: Any) -> int:
    """Eight products cost about what one unit of attention's cost does."""
    if not hasattr(a, "shape") or len(getattr(b, "shape", ())) < 2:
        return 0
    return math.prod(a.shape) * b.shape[-2] // 8


SCALED_MATMUL = Operation.in_one_pass(
    scaled_matmul,
    outputs={"out": Output(AXES), "amax": Output(())},
    cases=MatmulCases(grouped=False),
    reference_only=("core",),
    cost=_cost,
)
GROUPED_MATMUL = Operation.in_one_pass(
    grouped_matmul,
    outputs=SCALED_MATMUL.outputs,
    cases=MatmulCases(grouped=True),
    reference_only=("core",),
    cost=_cost,
)


def _summing(accumulator: str, core: TensorCore | str | None, like: Any) -> dict[str, Any]:
    """The fields of a `Problem` that say how and where its sums are made."""
    check_choice(accumulator, ACCUMULATORS, "accumulator")
    if like is not None and not is_cupy(like):
        raise TypeError(f"like must be a CuPy array or None, got {type(like).__name__}")
    return {"fast": accumulator == "fast", "core": as_core(core), "like": like}


def _solved(
    inputs: tuple[Any, Any],
    operands: tuple[Operand, Operand],
    lay_out: Callable[[Operand, Operand], Layout],
    posed: Callable[[Layout], Problem],
) -> dict[str, Expected]:
    whole = posed(lay_out(*operands))
    results = solve(whole)
    given = {"a": (inputs[0], operands[0]), "b": (inputs[1], operands[1])}
    catalogue = MatmulFaults(whole, results["out"], given, lay_out)
    return {name: x.changed(catalogue=catalogue) for name, x in results.items()}


def _values(x: Any, name: str) -> Array | None:
    if isinstance(x, Quantized):
        return x.dequantize(np.float64)
    return None if x is None else as_floats(x, name, integers=True).astype(np.float64)


def _format(format: Format | str | None, name: str) -> Format | None:
    if format is None:
        return None
    format = as_format(format, name)
    if not format.signed or format.bits > 32:
        raise ValueError(f"{name} must be a signed format of at most 32 bits, got {format.name}")
    return format
