"""The exact product, and how far a tensor core may leave it.

A step cuts each product toward zero to a multiple of a unit, which on Hopper and Ada is 2^-13 of
the accumulator's size. So the products' signs give the mean error, which is the bias, and the rest
is noise. The other cores lose so little that their budget is simply the worst case.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...cores.errors import worst_loss
from ...cores.models import HOPPER, TensorCore
from ...numerics.arrays import Array, is_cupy
from ...numerics.formats import E4M3
from .operands import Operand, step_depth
from .shapes import PROMOTE_EVERY

_MARGIN, _SHORT = 1.5, 256  # on the variance: the errors of a short sum have heavy tails
# The side of the outputs that are computed at a time. On a CPU, a step's arrays stay in the cache.
_CPU_TILE, _GPU_TILE = 256, 4096


@dataclass(frozen=True)
class Budgeted:
    """Values, the standard deviation of their random error, and a bound on the one-sided one."""

    exact: Array
    noise: Array
    bias: Array


@dataclass(frozen=True)
class _Step:
    """One operand's share of a step, with what the model needs of each row."""

    codes: Array
    squares: Array  # a subnormal counts as the least normal, whose exponent it has
    signs: Array
    count: Array  # of the codes that are not zero
    fineness: Array  # 1 over the geometric mean of their last bits' values
    descale: Array

    @classmethod
    def of(cls, x: Operand, at: int, depth: int) -> _Step:
        codes = x.codes[:, at : at + depth]
        there = (codes != 0) & np.isfinite(codes)
        least = 2.0**x.format.min_exponent if x.format else 2.0**-20
        sizes = np.where(there, np.maximum(np.abs(codes), least), 1).astype(np.float32)
        count = there.sum(1, dtype=np.float32)
        bits = (x.format or E4M3).mantissa_bits
        return cls(
            codes.astype(np.float64),
            sizes * sizes * there,
            np.copysign(there, codes).astype(np.float32),
            count,
            np.exp2(bits - np.log2(sizes).sum(1) / np.maximum(count, 1)),
            x.descale_at(at),
        )

    def __getitem__(self, rows: slice) -> _Step:
        return _Step(*(x[rows] for x in vars(self).values()))


@np.errstate(all="ignore")
def product(a: Operand, b: Operand, fast: bool, core: TensorCore = HOPPER) -> Budgeted:
    """`a @ b.T`. A `fast` sum stays in the tensor core, unless a descale changes along K."""
    if core.keeps_float32:
        return _with_worst_case(a, b, core)
    depth, blockwise = step_depth(a, b), bool(a.block_k or b.block_k)
    shape = (len(a.codes), len(b.codes))
    exact, variance, drift = (np.zeros_like(a.codes, np.float64, shape=shape) for _ in range(3))
    carried = np.zeros_like(exact, np.float32) if fast and not blockwise else None
    side = _GPU_TILE if is_cupy(exact) else _CPU_TILE
    for at in range(0, a.codes.shape[1], depth):
        left, right = _Step.of(a, at, depth), _Step.of(b, at, depth)
        for row in range(0, shape[0], side):
            for column in range(0, shape[1], side):
                tile = m, n = slice(row, row + side), slice(column, column + side)
                held = None if carried is None else (exact[tile], carried[tile])
                part, spread, mean = _step(left[m], right[n], held, core)
                if blockwise:
                    factor = left.descale[m, None] * right.descale[n]
                    part, spread, mean = part * factor, spread * factor**2, mean * factor
                exact[tile] += part
                variance[tile] += spread
                drift[tile] += mean
    variance *= _MARGIN + _SHORT / max(a.codes.shape[1], PROMOTE_EVERY)
    noise, bias = np.sqrt(variance, out=variance), np.abs(drift, out=drift)
    bias += core.unit * np.abs(exact)  # each instruction's sum is cut too
    if not blockwise:
        for descale in (a.descale, b.descale.T):
            exact *= descale
            noise *= np.abs(descale)
            bias *= np.abs(descale)
    return Budgeted(exact, noise, bias)


def _with_worst_case(a: Operand, b: Operand, core: TensorCore) -> Budgeted:
    """The budget is the same however often the sum is promoted, and in whichever order."""
    shape, depth = (len(a.codes), len(b.codes)), step_depth(a, b)
    exact, squares, peak = (np.zeros_like(a.codes, np.float64, shape=shape) for _ in range(3))
    for at in range(0, a.codes.shape[1], depth):
        left, right = _Step.of(a, at, depth), _Step.of(b, at, depth)
        factor = left.descale[:, None] * right.descale
        exact += left.codes @ right.codes.T * factor
        squares += left.squares @ right.squares.T * factor**2
        np.maximum(peak, np.abs(exact), out=peak)
    bias = worst_loss(a.codes.shape[1], core) * (peak + np.sqrt(squares))
    return Budgeted(exact, np.zeros_like(exact), bias)


def _step(
    a: _Step, b: _Step, held: tuple[Array, Array] | None, core: TensorCore
) -> tuple[Array, Array, Array]:
    """The step's sum, and its error's variance and mean. If the sum is never promoted, `held` is
    the sum so far and that of the squares of its products, which is updated."""
    part, squares = a.codes @ b.codes.T, a.squares @ b.squares.T
    instructions = -(-a.codes.shape[1] // core.products)
    added = part.astype(np.float32)
    level = added * np.float32(0.5 - 0.5 / instructions)  # the mean before each instruction
    scatter = squares
    if held:
        level += held[0]
        scatter = np.add(held[1], squares, out=held[1])
    level *= level
    unit = core.unit * np.sqrt(level + squares / 4)
    # A product is cut only if its last bit lies under the unit.
    odds = unit * (a.fineness[:, None] / 2) * b.fineness
    cut = odds / (1 + odds)
    mean = (unit * cut) * (a.signs @ b.signs.T) / 2
    # Another order of the same products has partial sums of their usual size, not of this one's.
    terms = cut * np.minimum(a.count[:, None], b.count) / 4 + instructions / 2
    return part, core.unit**2 * (level + scatter / 2) * terms, mean
