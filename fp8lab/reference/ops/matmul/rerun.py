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
    """The matmul of `problem`, whose arguments a fault has changed.

    Subclasses replace `product`, the step that sums.
    """

    problem: Problem
    _solved: dict[int | None, dict[str, Expected]] = field(default_factory=dict, init=False)

    def product(self, a: Operand, b: Operand) -> Array:
        return dequantized(a) @ dequantized(b).T

    def preview(self, sample: Sample) -> Array | None:
        if sample.name != "out":
            return None
        layout, epilogue = self.problem.layout, self.problem.epilogue
        values = np.zeros(sample.index[0].shape)
        # For each row of the output, its row in the sample, or -1.
        sample_rows = np.full(layout.shape[:-1], -1)
        sample_rows[tuple(axis[:, 0] for axis in sample.index[:-1])] = np.arange(len(values))
        for group in layout.groups:
            into = sample_rows[group.rows]
            rows = np.flatnonzero(into >= 0)
            if len(rows):
                values[into[rows]] = self.product(group.a[rows], group.b[sample.columns])
        if epilogue.bias is not None:
            epilogue = replace(epilogue, bias=epilogue.bias[sample.columns])
        _, stored = epilogue.emulated(values)
        return stored

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        groups = {place.get("group") for _, place in places or ()}
        only_group = groups.pop() if len(groups) == 1 else None
        if only_group not in self._solved:
            self._solved[only_group] = self.solved(only_group)
        return self._solved[only_group]

    def solved(self, only_group: int | None) -> dict[str, Expected]:
        return solve(self.problem, only_group)


@dataclass(frozen=True)
class PartOfK(Changed):
    """Only the products from `first` up to `stop` are summed."""

    first: int
    stop: int

    def product(self, a: Operand, b: Operand) -> Array:
        return super().product(self._zeroed(a), b)

    def solved(self, only_group: int | None) -> dict[str, Expected]:
        groups = [replace(x, a=self._zeroed(x.a)) for x in self.problem.layout.groups]
        return solve(self.problem.with_groups(groups), only_group)

    def _zeroed(self, a: Operand) -> Operand:
        k = np.arange(a.codes.shape[1])
        return replace(a, codes=a.codes * ((k >= self.first) & (k < self.stop)))


@dataclass(frozen=True)
class NarrowSum(Changed):
    """After each `tile` of K something is rounded to `format`. `rounded` says what: "values" is the
    sum after its descales, "codes" the sum before them, and "part" the tile's own product.
    `correct` is the output of a sound kernel."""

    correct: Expected
    format: Format
    tile: int
    rounded: str

    def product(self, a: Operand, b: Operand) -> Array:
        return self._summed(a, b, with_steps=False)[0]

    def solved(self, only_group: int | None) -> dict[str, Expected]:
        """The tensor core's own error can flip a rounding, so one step is added to the noise."""
        epilogue, exact, noise = (
            self.problem.epilogue,
            self.correct.exact.copy(),
            self.correct.noise,
        )
        noise = np.array(noise)
        for group in self.problem.layout.groups:
            total, step = self._summed(group.a, group.b, with_steps=True)
            _, exact[group.rows] = epilogue.emulated(total)
            noise[group.rows] = np.hypot(noise[group.rows], step * abs(epilogue.out_scale))
        return {"out": self.correct.changed(exact=exact, noise=noise)}

    def _summed(self, a: Operand, b: Operand, with_steps: bool) -> tuple[Array, Array]:
        """The sum, and if asked for, the size of the roundings on the way."""
        blockwise, format = a.block_k or b.block_k, self.format
        tile = min(self.tile, step_depth(a, b)) if blockwise else self.tile
        total, step = np.zeros(()), np.zeros(())
        a_codes, b_codes = a.codes.astype(np.float64), b.codes.astype(np.float64).T
        for at in range(0, len(b_codes), tile):
            if at == 0 or blockwise:
                descale = a.descale_at(at)[:, None] * b.descale_at(at)
            part = a_codes[:, at : at + tile] @ b_codes[at : at + tile]
            if self.rounded == "part":
                part = round_to(part, format)
                total = total + part * descale
                if with_steps:
                    step = np.hypot(step, step_at(part, format) * descale / 2)
            else:
                unit = descale if self.rounded == "codes" else np.ones(())
                total = round_to((total + part * descale) / unit, format) * unit
                if with_steps:
                    step = np.maximum(step, step_at(total / unit, format) * np.abs(unit))
        return total, step


class BitForBit(Changed):
    """Besides keeping to the budget, a sample of the outputs must equal the emulation."""

    def product(self, a: Operand, b: Operand) -> Array:
        return emulated_product(a, b, self.problem.fast, self.problem.core)

    def solved(self, only_group: int | None) -> dict[str, Expected]:
        return solve(_SampleEmulated(**vars(self.problem)), only_group)


class _SampleEmulated(Problem):
    """A sample of its products is the emulation itself, with no error allowed."""

    def product(self, a: Operand, b: Operand) -> Budgeted:
        found = super().product(a, b)
        if found.exact.size:
            at, emulated = emulated_sample(a, b, self.fast, self.core)
            rows, columns, emulated = (np.asarray(x, like=found.exact) for x in (*at, emulated))
            found.exact[rows, columns] = emulated
            found.noise[rows, columns] = found.bias[rows, columns] = 0
        return found
