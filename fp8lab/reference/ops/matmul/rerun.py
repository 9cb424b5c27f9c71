"""Compute a matmul with something changed: its arguments, or the way in which it sums."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from ...contract.expected import Expected
from ...contract.fault import Places, Rerun, Sample
from ...numerics.arrays import Array
from ...numerics.casts import round_to, step_at
from ...numerics.formats import Format
from .emulate import dequantized, emulated_product
from .noise import Budgeted
from .operands import Operand, step_depth
from .problem import Problem
from .regular_inputs import emulated_sample
from .solve import solve


@dataclass(frozen=True)
class Changed(Rerun):
    """Another `problem`. Subclasses replace `product`, the step that sums."""

    problem: Problem
    _solved: dict[int | None, dict[str, Expected]] = field(default_factory=dict, init=False)

    def product(self, a: Operand, b: Operand) -> Array:
        return dequantized(a) @ dequantized(b).T

    def preview(self, sample: Sample) -> Array | None:
        if sample.name != "out":
            return None
        layout, epilogue = self.problem.layout, self.problem.epilogue
        values, sample_rows = np.zeros(sample.index[0].shape), np.full(layout.shape[:-1], -1)
        sample_rows[tuple(axis[:, 0] for axis in sample.index[:-1])] = np.arange(len(values))
        for group in layout.groups:
            into = sample_rows[group.rows]
            rows = np.flatnonzero(into >= 0)
            if len(rows):
                values[into[rows]] = self.product(group.a[rows], group.b[sample.columns])
        if epilogue.bias is not None:
            epilogue = replace(epilogue, bias=epilogue.bias[sample.columns])
        return epilogue.emulated(values)[1]

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        groups = {place.get("group") for _, place in places or ()}
        only = groups.pop() if len(groups) == 1 else None
        if only not in self._solved:
            self._solved[only] = self.solved(only)
        return self._solved[only]

    def solved(self, only: int | None) -> dict[str, Expected]:
        return solve(self.problem, only)


@dataclass(frozen=True)
class PartOfK(Changed):
    """Only the products from `first` up to `stop` are summed."""

    first: int
    stop: int

    def product(self, a: Operand, b: Operand) -> Array:
        return super().product(self._zeroed(a), b)

    def solved(self, only: int | None) -> dict[str, Expected]:
        groups = [replace(x, a=self._zeroed(x.a)) for x in self.problem.layout.groups]
        return solve(self.problem.with_groups(groups), only)

    def _zeroed(self, a: Operand) -> Operand:
        k = np.arange(a.codes.shape[1])
        return replace(a, codes=a.codes * ((k >= self.first) & (k < self.stop)))


@dataclass(frozen=True)
class NarrowSum(Changed):
    """After each `tile` of K something is rounded to `format`. `rounded` says what: "values" is the
    sum after its descales, "codes" the sum before them, and "part" the tile's own product.
    `right` is the output of a sound kernel."""

    right: Expected
    format: Format
    tile: int
    rounded: str

    def product(self, a: Operand, b: Operand) -> Array:
        return self._summed(a, b, with_steps=False)[0]

    def solved(self, only: int | None) -> dict[str, Expected]:
        """The tensor core's own errors decide some of the roundings, so their step is noise."""
        epilogue, exact, noise = self.problem.epilogue, self.right.exact.copy(), self.right.noise
        noise = np.array(noise)
        for group in self.problem.layout.groups:
            total, step = self._summed(group.a, group.b, with_steps=True)
            exact[group.rows] = epilogue.emulated(total)[1]
            noise[group.rows] = np.hypot(noise[group.rows], step * abs(epilogue.out_scale))
        return {"out": self.right.changed(exact=exact, noise=noise)}

    def _summed(self, a: Operand, b: Operand, with_steps: bool) -> tuple[Array, Array]:
        """The sum, and if asked for, the size of the roundings on the way."""
        blockwise, format = a.block_k or b.block_k, self.format
        tile = min(self.tile, step_depth(a, b)) if blockwise else self.tile
        total, step = np.zeros(()), np.zeros(())
        left, right = a.codes.astype(np.float64), b.codes.astype(np.float64).T
        for at in range(0, len(right), tile):
            if not at or blockwise:
                descale = a.descale_at(at)[:, None] * b.descale_at(at)
            part = left[:, at : at + tile] @ right[at : at + tile]
            if self.rounded == "part":
                part = round_to(part, format)
                total = total + part * descale
                if with_steps:
                    step = np.hypot(step, step_at(part, format) * descale / 2)
            else:
                grid = descale if self.rounded == "codes" else np.ones(())
                total = round_to((total + part * descale) / grid, format) * grid
                if with_steps:
                    step = np.maximum(step, step_at(total / grid, format) * np.abs(grid))
        return total, step


class BitForBit(Changed):
    """Besides keeping to the budget, a sample of the outputs must equal the emulation."""

    def product(self, a: Operand, b: Operand) -> Array:
        return emulated_product(a, b, self.problem.fast)

    def solved(self, only: int | None) -> dict[str, Expected]:
        return solve(_SampleEmulated(**vars(self.problem)), only)


class _SampleEmulated(Problem):
    def product(self, a: Operand, b: Operand) -> Budgeted:
        found = super().product(a, b)
        if found.exact.size:
            at, emulated = emulated_sample(a, b, self.fast)
            rows, columns, emulated = (np.asarray(x, like=found.exact) for x in (*at, emulated))
            found.exact[rows, columns] = emulated
            found.noise[rows, columns] = found.bias[rows, columns] = 0
        return found
