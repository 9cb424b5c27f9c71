"""The budgets of the fused casts. They admit a rounding to 16 bits after every step, as in a chain
of separate bf16 kernels, which fused kernels often imitate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...contract.casting import with_cast
from ...contract.expected import Expected
from ...contract.membership import Membership
from ...contract.rounded import budget
from ...numerics.arrays import Array
from ...numerics.blocks import Blocks, as_block
from ...numerics.casts import round_to
from ...numerics.formats import BF16, FP16, Format
from .exact import Norm, Swiglu

BF16_ERROR = 2.0 ** -(BF16.mantissa_bits + 1)  # the largest of one rounding, as a share
_TANH_ERROR = 2.0**-16  # times the gate: for kernels that take `1 + tanh` or `1 + erf`
_LOOKED_AT = 1 << 16  # elements of x, to tell its dtype
_HINT = "the budget allows each step a rounding to bf16, and none to anything narrower"


@dataclass(frozen=True)
class Problem:
    """`quantize(step(*inputs), **cast)`. A norm's second input, if any, is its residual."""

    step: Norm | Swiglu
    inputs: tuple[Array, ...]
    cast: Mapping[str, Any]

    @np.errstate(all="ignore")
    def solve(self) -> dict[str, Expected]:
        y = self.step(*self.inputs)
        axes = ("dim",) if y.ndim == 1 else (*_leading_axes(y.ndim - 1), "dim")
        blocks = Blocks(y.shape, as_block(self.cast["block"], y.ndim))
        # Kernels differ in how much of a block one NaN or Inf spoils.
        valid = ~np.isfinite(y) | blocks.spread(np.isfinite(blocks.reduce(np.abs(y))))
        noise, bias = self._budget(y)
        before = Expected(
            y, noise=noise, bias=bias, axes=axes, valid=None if valid.all() else valid, hint=_HINT
        )
        results = {"out": _by_scale_group(with_cast(before, self.cast), blocks)}
        if len(self.inputs) > 1:
            results["residual"] = Expected.rounded(self.inputs[0] + self.inputs[1], axes=axes)
        return {name: x.changed(name=name) for name, x in results.items()}

    def _budget(self, y: Array) -> tuple[Array, Array]:
        step, x = self.step, self.inputs[0]
        if isinstance(step, Norm):
            # The sum with a residual, 1 / rms, the normalised value, and its product with weight.
            noise, bias = budget(y, [BF16] * (2 + len(self.inputs)))
            last_factor = step.weight
        else:
            # The sigmoid, its product with the gate, up + beta, and the last product.
            noise, bias = budget(y, [BF16] * (3 + bool(step.beta)))
            gate = np.clip(x[..., step.gate], *step.gate_range)
            last_factor = step.of_up(x[..., step.up])
            bias += _TANH_ERROR * np.abs(np.maximum(gate, -20) * last_factor)
            # An activation magnifies a rounding of a negative gate, or of alpha times it.
            wide = not _holds(x, BF16) and not _holds(x, FP16)
            moved = np.abs(step.of_gate(gate * (1 - BF16_ERROR)) - step.of_gate(gate))
            bias += (wide + (step.alpha != 1)) * moved * np.abs(last_factor)
            bias += wide * BF16_ERROR * np.abs(step.of_gate(gate) * (last_factor - step.beta))
        if _holds(x, FP16) and not _holds(x, BF16):  # fp16's smallest values are coarser
            bias += FP16.smallest_step / 2 * (1 + np.abs(last_factor))
        return noise, bias


def _holds(x: Array, format: Format) -> bool:
    """Whether x may have come in this format. The reference gets copies in a wider dtype."""
    values = x.ravel()[:: x.size // _LOOKED_AT | 1]
    return bool(np.all(round_to(values, format) == values, where=np.isfinite(values)))


def _leading_axes(count: int) -> tuple[str, ...]:
    return {1: ("row",), 2: ("batch", "row")}.get(count, tuple(f"axis {i}" for i in range(count)))


def _by_scale_group(out: Expected, blocks: Blocks) -> Expected:
    """Have findings name the blocks along a row, in both the values and the descales."""
    assert out.storage
    assert out.storage.descales
    descales, size, width = out.storage.descales, blocks.sizes[-1], blocks.shape[-1]
    if descales.axes:
        descales = descales.changed(axes=(*descales.axes[:-1], "scale_group"))
    groups = None
    if 0 < size < width:
        groups = Membership("dim", "scale_group", np.arange(width)[:, None] // size)
    return out.changed(storage=replace(out.storage, descales=descales), membership=groups)
