"""The operation `reference.linear`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...contract.expected import Expected
from ...contract.operation import Operation, Output
from ...cores.models import TensorCore, as_core
from ...numerics.arrays import Array, as_floats
from ...numerics.quantized import Quantized, as_quantized_if_fp8
from .cases import LinearCases
from .faults import LinearFaults
from .layer import Layer
from .recipes import LinearRecipe, as_linear_recipe
from .shapes import check_linear
from .solve import solve


def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    dout: Any = None,
    recipe: LinearRecipe | str | None = "rowwise",
    core: TensorCore | str | None = None,
) -> Mapping[str, Expected]:
    """What a quantized Linear layer should give, for x (..., K) and w (N, K): `out`, and with
    `dout` also `dx`, `dw` and, if there is a bias, `dbias`.

    The arguments are unquantized. `recipe` says how the layer casts them: "tensorwise", "rowwise",
    "blockwise", "mxfp8", "nvfp4", a `LinearRecipe`, or None for no casts. `core` is the tensor
    core, as in `scaled_matmul`.
    """
    x, w = _unquantized(x, "x"), _unquantized(w, "w")
    bias = None if bias is None else _unquantized(bias, "bias")
    check_linear(x.shape, w.shape, None if bias is None else bias.shape)
    leading, tokens = x.shape[:-1], math.prod(x.shape[:-1])
    tensors = {"x": x.reshape(tokens, w.shape[1]), "w": w}
    if dout is not None:
        dout = _unquantized(dout, "dout")
        if dout.shape != (shape := (*leading, len(w))):
            raise ValueError(f"dout must have the output's shape {shape}, got {dout.shape}")
        tensors["dout"] = dout.reshape(tokens, len(w))
    recipe = None if recipe is None else as_linear_recipe(recipe)
    layer = Layer(tensors, bias, leading, recipe, as_core(core))
    results = solve(layer)
    catalogue = LinearFaults(layer, results)
    return {name: found.changed(catalogue=catalogue) for name, found in results.items()}


LINEAR = Operation.in_one_pass(
    linear,
    outputs={"out": Output()} | {f"d{x}": Output(gradient_of=x) for x in ("x", "w", "bias")},
    cases=LinearCases(),
    reference_only=("core",),
    without_casts={"recipe": None},
)


def _unquantized(x: Any, name: str) -> Array:
    """A copy, as the faults are tried after the kernel has run."""
    if isinstance(as_quantized_if_fp8(x), Quantized):
        raise TypeError(
            f"{name} must be unquantized, as the layer casts it along both axes. "
            "For operands that are quantized already, use scaled_matmul"
        )
    return np.array(as_floats(x, name))
