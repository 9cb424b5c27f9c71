"""The checks that the references and the kernels share, in plain Python for `torch.compile`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from ...numerics.arrays import check_choice

Shape = Sequence[int]


class Gating(NamedTuple):
    """`function(min(gate, limit)) * (clip(up, -limit, limit) + beta)`. The function "silu" is
    `g * sigmoid(alpha * g)`. If `interleaved`, gate is the even channels and up the odd ones."""

    function: str
    limit: float = math.inf
    alpha: float = 1.0
    beta: float = 0.0
    interleaved: bool = False


# The names are vLLM's.
ACTIVATIONS = {
    "silu": Gating("silu"),
    "gelu": Gating("gelu"),
    "gelu_tanh": Gating("gelu_tanh"),
    "swigluoai": Gating("silu", limit=7.0, alpha=1.702, beta=1.0, interleaved=True),
}


def as_gating(activation: str, limit: Any, alpha: Any, beta: Any, interleaved: Any) -> Gating:
    """The named activation, with each keyword that is not None in place of its own value."""
    check_choice(activation, tuple(ACTIVATIONS), "activation")
    check_choice(interleaved, (None, False, True), "interleaved")
    own = ACTIVATIONS[activation]
    if alpha is not None and own.function != "silu":
        raise ValueError(f"alpha must be left out with activation={activation!r}: it is SiLU's")
    if limit is not None and not (isinstance(limit, Real) and float(limit) > 0):
        raise ValueError(f"limit must be a positive number, or None, got {limit!r}")
    return Gating(
        own.function,
        own.limit if limit is None else float(limit),
        own.alpha if alpha is None else _finite(alpha, "alpha"),
        own.beta if beta is None else _finite(beta, "beta"),
        own.interleaved if interleaved is None else interleaved,
    )


def check_gate_and_up(x: Shape) -> None:
    if not x or x[-1] % 2:
        raise ValueError(f"x must have shape (..., 2 * I), for gate and up, got {tuple(x)}")


def check_norm(x: Shape, weight: Shape, residual: Shape | None, eps: Any) -> None:
    if not x:
        raise ValueError("x must have shape (..., H), got ()")
    if tuple(weight) != (x[-1],):
        raise ValueError(f"weight must have shape ({x[-1]},), got {tuple(weight)}")
    if residual is not None and tuple(residual) != tuple(x):
        raise ValueError(f"residual must have x's shape {tuple(x)}, got {tuple(residual)}")
    if _finite(eps, "eps") < 0:
        raise ValueError(f"eps must not be negative, got {eps}")


def _finite(x: Any, name: str) -> float:
    if not (isinstance(x, Real) and -math.inf < float(x) < math.inf):
        raise ValueError(f"{name} must be a finite number, got {x!r}")
    return float(x)
