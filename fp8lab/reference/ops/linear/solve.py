"""A layer's results: each matmul's own budget, with what its casts leave in doubt."""

from __future__ import annotations

from functools import cache, partial

import numpy as np

from ...contract.expected import Expected
from ...contract.limits import REPLAYS
from ...numerics.arrays import Array
from ...numerics.casts import round_to, step_at
from ...numerics.formats import BF16
from ..matmul import solve as matmul
from ..matmul.epilogue import Epilogue
from ..matmul.problem import Problem, dense
from .casts import CastOperand, half_format
from .layer import Layer

_HINT = (
    "the budget is that of the recipe's own casts. Describe others, or other signs of a rotation, "
    "with a LinearRecipe. Under autocast, give the reference the tensors that the layer casts"
)
_STOCHASTIC = (
    "dx and dw are judged by their mean and variance, so a kernel that rounds dout to nearest, or "
    "draws the same numbers at every step, passes too"
)
# The outputs' errors are sums of fewer independent ones. Their rms and their gain may be off by
# this many deviations over the root of that number.
_FEW_ERRORS = 4
_SAMPLED_ROWS = 256
_FLOAT32 = 2.0**-24


def solve(layer: Layer) -> dict[str, Expected]:
    results = {name: product(layer, name, *layer.operands(name)) for name in layer.matmuls}
    if layer.bias is not None and "dout" in layer.tensors:
        results["dbias"] = summed(layer, layer.tensors["dout"])
    return results


def product(layer: Layer, name: str, a: CastOperand, b: CastOperand) -> Expected:
    return with_doubts(layer, name, matmul.solve(problem_of(layer, name, a, b))["out"], a, b)


def problem_of(layer: Layer, name: str, a: CastOperand, b: CastOperand) -> Problem:
    """A layer may round its product to 16 bits before it adds the bias. One whose x has 16 bits
    may round dw to those before it widens that to the dtype of w."""
    epilogue, recipe = Epilogue(), layer.recipe
    if name == "out" and layer.bias is not None:
        epilogue = Epilogue(layer.bias.astype(np.float64), product_format=layer.half or BF16)
    elif name == "dw" and not half_format(layer.tensors["w"]):
        epilogue = Epilogue(product_format=layer.half)
    accumulator = recipe and (
        recipe.forward_accumulator if name == "out" else recipe.backward_accumulator
    )
    return Problem(dense(a.operand, b.operand), epilogue, accumulator == "fast", core=layer.core)


@np.errstate(all="ignore")
def with_doubts(
    layer: Layer, name: str, found: Expected, a: CastOperand, b: CastOperand
) -> Expected:
    """`found` is the matmul's result. It gets its casts' noise, and the shape of the output."""
    assert found.noise is not None
    assert found.bias is not None
    noise, bias, shape = found.noise, found.bias, layer.shape(name)
    for x, other, turn in ((a, b, np.asarray), (b, a, np.transpose)):
        if x.doubt is None or x.shift is None:
            continue
        variance, values = x.doubt**2, np.nan_to_num(other.values())
        squares = values**2 + (0 if other.doubt is None else other.doubt**2)
        added = turn(np.sqrt(variance @ squares.T))
        noise = np.hypot(noise, added)
        bias = bias + turn(x.shift[:, None]) * np.abs(found.exact)
        bias += added * _FEW_ERRORS / np.sqrt(_independent_errors(variance, values))
    if name == "out" and layer.bias is not None and layer.half:  # it may round a float32 bias
        bias = bias + np.nan_to_num(np.abs(layer.bias - round_to(layer.bias, layer.half)))
    stochastic = name != "out" and layer.recipe and layer.recipe.dout.is_stochastic
    ties = None if stochastic else a.doubt, b.doubt  # a stochastic rounding has none
    replays = cache(partial(_replayed_ties, a, b, *ties))
    return Expected(
        found.exact.reshape(shape),
        noise=noise.reshape(shape),
        bias=bias.reshape(shape),
        axes=("out_feature", "in_feature") if name == "dw" else _axes(len(shape)),
        replay=(lambda place: replays()) if any(x is not None for x in ties) else None,
        emulate=partial(_emulated, found, shape),
        hint=_HINT,
        caveat=_STOCHASTIC if stochastic else found.caveat,
        name=name,
        gradient_of=None if name == "out" else name[1:],
        copy=False,
    )


@np.errstate(all="ignore")
def summed(layer: Layer, dout: Array) -> Expected:
    """dbias: a float32 sum over the tokens, in any order."""
    dout = dout.astype(np.float64)
    exact = dout.sum(0)
    noise = _FLOAT32 * len(dout) ** 0.5 * (np.abs(exact) + np.linalg.norm(dout, axis=0))
    bias = 4 * _FLOAT32 * np.abs(dout).sum(0)
    if layer.half and layer.bias is not None and not half_format(layer.bias):
        bias += step_at(exact, layer.half) / 2
    return Expected(
        exact, noise=noise, bias=bias, axes=("feature",), name="dbias", gradient_of="bias"
    )


@np.errstate(all="ignore")
def _replayed_ties(a: CastOperand, b: CastOperand, of_a: Array | None, of_b: Array | None) -> Array:
    """Errors of the product, as ties fall at random. `of_a` and `of_b` have each value's step.

    The ties in one row of an operand reach a whole row or column of the product. Where the other
    operand's rows are alike, that looks like a gain: a large one if a block's scale may round to 0.
    """
    rng, left, right = np.random.default_rng(0), a.values(), b.values()
    errors = np.zeros((REPLAYS, len(left), len(right)), np.float32)

    def drawn(steps: Array) -> Array:
        """A tie moves its value half of the time, so it has half of the step's variance."""
        return steps * rng.choice([-(0.5**0.5), 0.5**0.5], steps.shape)

    for error in errors:
        if of_a is not None:
            error += drawn(of_a) @ right.T
        if of_b is not None:
            error += left @ drawn(of_b).T
    return np.nan_to_num(errors, copy=False, posinf=0, neginf=0)


def _independent_errors(variance: Array, other: Array) -> float:
    """Each row of an operand has errors of its own. They reach as many independent columns of the
    product as the other operand has independent rows, which its rows' correlations tell."""
    rows = other[:: -(-len(other) // _SAMPLED_ROWS) or 1] * np.sqrt(variance.mean(0))
    sizes = np.linalg.norm(rows, axis=1)
    rows = rows[sizes > 0] / sizes[sizes > 0, None]
    rank = len(rows) ** 2 / np.sum((rows @ rows.T) ** 2) if len(rows) else 1
    return float(np.fmax(np.count_nonzero(variance.any(1)) * rank, 1))


def _axes(rank: int) -> tuple[str, ...]:
    """None of them is called "batch", as the samples share their casts and are judged as one."""
    outer = ["sample"] if rank == 3 else [f"axis {i}" for i in range(rank - 2)]
    return (*outer, "token", "feature")[-rank:]


def _emulated(found: Expected, shape: tuple[int, ...]) -> Array:
    return found.emulated.reshape(shape)
