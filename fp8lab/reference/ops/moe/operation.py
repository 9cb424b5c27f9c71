"""The operation `reference.moe`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...contract.expected import Expected
from ...contract.operation import Operation, Output
from ...cores.models import TensorCore, as_core
from ...numerics.arrays import Array, as_floats, check_choice, on_host
from ...numerics.quantized import Quantized, as_quantized_if_fp8
from ..fused_casts.arguments import as_gating
from ..fused_casts.exact import Swiglu
from ..matmul.operands import read_operand
from ..matmul.shapes import ACCUMULATORS
from .arguments import check_shapes
from .cases import MoeCases
from .exact import Layer
from .faults import MoeFaults
from .noise import AXES, Budget


def moe(
    x: Any,
    w1: Any,
    w2: Any,
    topk_weights: Any,
    topk_ids: Any,
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    interleaved: bool | None = None,
    accumulator: str = "fast",
    core: TensorCore | str | None = None,
) -> Mapping[str, Expected]:
    """What an FP8 mixture of experts should give, for x (T, H), w1 (E, 2 * I, H) and w2 (E, H, I).

    Token t gets `topk_weights[t, j] * w2[e] @ swiglu(w1[e] @ x[t])` from each of its slots j, with
    `e = topk_ids[t, j]`. An id of -1 adds nothing. The gate's rows of w1 come first, and the
    activation's keywords are those of `swiglu_quantize`.

    w1 and w2 are `Quantized`. The kernel may cast x and the hidden values to e4m3 with scales of
    its own, which counts as noise; an x that comes `Quantized` is taken as it is. `accumulator` and
    `core` are those of `scaled_matmul`. The budget of "fast" admits both accumulators.
    """
    gating = as_gating(activation, limit, alpha, beta, interleaved)
    check_choice(accumulator, ACCUMULATORS, "accumulator")
    given = {name: as_quantized_if_fp8(t) for name, t in (("x", x), ("w1", w1), ("w2", w2))}
    x, w1, w2 = (read_operand(t, name) for name, t in given.items())
    weights, ids = as_floats(topk_weights, "topk_weights").astype(np.float64), on_host(topk_ids)
    check_shapes(x.codes.shape, w1.codes.shape, w2.codes.shape, weights.shape, ids.shape)
    quantized = {name: t.to_numpy() for name, t in given.items() if isinstance(t, Quantized)}
    swiglu, ids = Swiglu.of(gating, w1.codes.shape[1]), _checked_ids(ids, len(w1.codes))
    layer = Layer(x, w1, w2, weights, ids, swiglu, casts_x="x" not in quantized)
    budget = Budget(layer, accumulator == "fast", as_core(core))
    out = budget.solve()
    return {"out": out.changed(catalogue=MoeFaults(budget, out, gating, quantized))}


MOE = Operation.in_one_pass(
    moe, outputs={"out": Output(AXES)}, cases=MoeCases(), reference_only=("core",)
)


def _checked_ids(ids: Array, experts: int) -> Array:
    if ids.dtype.kind not in "iu":
        raise TypeError(f"topk_ids must hold integers, got {ids.dtype}")
    for token, slot in np.argwhere((ids >= experts) | (ids.astype(np.int64) < -1))[:1]:
        raise ValueError(
            f"topk_ids must hold experts from 0 to {experts - 1}, or -1 for none, "
            f"got {ids[token, slot]} at token {token}, slot {slot}"
        )
    return ids.astype(np.int64)
