"""The operations `reference.rms_norm_quantize` and `reference.swiglu_quantize`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...contract.expected import Expected
from ...contract.operation import Operation, Output
from ...numerics.arrays import Array, as_floats
from ...numerics.blocks import as_block
from ...numerics.formats import Format
from .arguments import as_gating, check_gate_and_up, check_norm
from .cases import NormCases, SwigluCases
from .exact import Norm, Swiglu
from .faults import FusedCastFaults
from .noise import Problem
from .steps import Other, other_gatings, other_norms


def rms_norm_quantize(
    x: Any,
    weight: Any,
    format: Format | str = "e4m3",
    *,
    residual: Any = None,
    eps: float = 1e-6,
    block: Sequence[int] | int | None = -1,
    rule: str = "amax",
    amax_floor: float = 0.0,
    amax_cap: float = math.inf,
) -> Mapping[str, Expected]:
    """What RMSNorm with a quantized output should give, for x (..., H) and weight (H,).

    With `h = x + residual`, `out` is `quantize(h * rsqrt(mean(h * h) + eps) * weight, ...)`, and
    both its values and its descales are judged. With a residual, h is a second output, `residual`.
    The other keywords are those of `quantize`, but by default each row has its own scale.
    """
    inputs = [_floats(x, "x")] + ([] if residual is None else [_floats(residual, "residual")])
    weight = _floats(weight, "weight")
    check_norm(inputs[0].shape, weight.shape, inputs[-1].shape, eps)
    norm, group = Norm(weight, float(eps)), (as_block(block, inputs[0].ndim) or (-1,))[-1]
    others = partial(other_norms, norm, residual is not None, group)
    cast = _cast(format, block, rule, amax_floor, amax_cap)
    return _solved(Problem(norm, tuple(inputs), cast), others)


def swiglu_quantize(
    x: Any,
    format: Format | str = "e4m3",
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    interleaved: bool | None = None,
    block: Sequence[int] | int | None = -1,
    rule: str = "amax",
    amax_floor: float = 0.0,
    amax_cap: float = math.inf,
) -> Mapping[str, Expected]:
    """What a gated activation with a quantized output should give, for x (..., 2 * I).

    The first half of a row is the gate and the second is up, or if `interleaved`, the even and the
    odd channels are. With `g = min(gate, limit)` and `u = clip(up, -limit, limit)`, `out` is
    `quantize(g * sigmoid(alpha * g) * (u + beta), ...)`, and its descales are judged too.

    `activation` is "silu", "gelu", "gelu_tanh", or gpt-oss's "swigluoai", which stands for limit=7,
    alpha=1.702, beta=1 and interleaved=True. A keyword that is None keeps the activation's value.
    The other keywords are those of `quantize`, but by default each row has its own scale.
    """
    x, gating = _floats(x, "x"), as_gating(activation, limit, alpha, beta, interleaved)
    check_gate_and_up(x.shape)
    cast = _cast(format, block, rule, amax_floor, amax_cap)
    problem = Problem(Swiglu.of(gating, x.shape[-1]), (x,), cast)
    return _solved(problem, partial(other_gatings, gating, x.shape[-1]))


# The cast of `out` depends on the arguments, so each call attaches it.
RMS_NORM_QUANTIZE = Operation.in_one_pass(
    rms_norm_quantize, outputs={"out": Output(), "residual": Output()}, cases=NormCases()
)
SWIGLU_QUANTIZE = Operation.in_one_pass(
    swiglu_quantize, outputs={"out": Output()}, cases=SwigluCases()
)


def _floats(x: Any, name: str) -> Array:
    return as_floats(x, name).astype(np.float64)


def _cast(*values: Any) -> dict[str, Any]:
    return dict(zip(("format", "block", "rule", "amax_floor", "amax_cap"), values, strict=True))


def _solved(problem: Problem, others: Callable[[], Iterable[Other[Any]]]) -> dict[str, Expected]:
    results = problem.solve()
    catalogue = FusedCastFaults(problem, results["out"], others)
    return {name: x.changed(catalogue=catalogue) for name, x in results.items()}
