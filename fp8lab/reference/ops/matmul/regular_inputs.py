"""Widen the budget where inputs are so regular that their errors do not average out.

Constants, ramps and repeated tokens are cut alike again and again. A sample of the outputs is
computed bit for bit to find out whether that happens.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...cores.models import HOPPER, TensorCore
from ...numerics.arrays import Array, on_host
from .emulate import emulated_product
from .noise import Budgeted
from .operands import Operand

_SAMPLE = (32, 64)
_USUAL, _USUAL_RMS = 2.5, 0.6  # the largest and the typical error on irregular inputs, over noise
_REPEATS = 8
_SHARED = 2  # the deviations by which all copies of a row may be off together


@np.errstate(all="ignore")
def widened_if_regular(
    found: Budgeted, a: Operand, b: Operand, fast: bool, core: TensorCore = HOPPER
) -> Budgeted:
    """`found`, with more noise or bias if the sample or repeated rows call for it."""
    if not found.exact.size or not a.codes.shape[1] or core.keeps_float32:
        return found
    rows, columns = (np.asarray(_repeated(x.codes), like=found.exact) for x in (a, b))
    factor, extra = 1.0, _SHARED * (rows[:, None] | columns)
    if a.format and b.format:
        forwards = np.arange(a.codes.shape[1])
        orders = [forwards]
        if (
            fast and not a.block_k and not b.block_k
        ):  # only then does a kernel's order of K matter much
            orders += [forwards[::-1], np.roll(forwards, len(forwards) // 2)]
        needs = [_shortfall(found, *emulated_sample(a, b, fast, core, order)) for order in orders]
        factor, shift = map(max, zip(*needs, strict=True))
        extra = extra + shift
    return Budgeted(found.exact, factor * found.noise, found.bias + extra * found.noise)


def _shortfall(found: Budgeted, at: tuple[Array, Array], emulated: Array) -> tuple[float, float]:
    """A factor for the noise, and the deviations to add to the bias. Bias hides a gain, so a few
    large errors among small ones raise only the noise."""
    index = tuple(np.asarray(x, like=found.exact) for x in at)
    exact, noise, bias = (on_host(x[index]) for x in (found.exact, found.noise, found.bias))
    known = np.isfinite(exact) & np.isfinite(emulated) & (noise > 0)
    exact, noise, bias = exact[known], noise[known], bias[known]
    error = emulated[known] - exact
    beyond = np.maximum(np.abs(error) - bias, 0) / noise
    worst = float(beyond.max(initial=_USUAL))
    weight = exact / (noise + bias) / (noise + bias)
    one_sided = np.abs(np.sum(weight * error)) - np.sum(np.abs(weight) * bias)
    shift = 2 * float(np.fmax(one_sided / np.sum(np.abs(weight) * noise), 0))
    if np.sum(beyond**2) > _USUAL_RMS**2 * beyond.size:
        return 1.0, shift + 4 * (worst - _USUAL)
    return worst / _USUAL, shift


def emulated_sample(
    a: Operand, b: Operand, fast: bool, core: TensorCore, order: Array | slice = slice(None)
) -> tuple[tuple[Array, Array], Array]:
    """The index of some outputs, and their bits if K is walked in this `order`."""
    rows, columns = (
        np.random.default_rng(0).permutation(len(x.codes))[:count]
        for x, count in zip((a, b), _SAMPLE, strict=True)
    )
    left, right = (replace(x, codes=x.codes[:, order]) for x in (a[rows], b[columns]))
    return (rows[:, None], columns), emulated_product(left, right, fast, core)


def _repeated(codes: Array) -> Array:
    """Marks the rows that have many copies. Equal rows have equal sums under any weights."""
    weights = np.random.default_rng(0).integers(1, 1 << 16, codes.shape[1]).astype(np.float64)
    keys = np.einsum("mk,k->m", codes, weights)
    _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[which] >= _REPEATS
