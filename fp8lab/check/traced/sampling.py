"""The budget of a kernel that cannot be seen into, sampled from the reference."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import torch

from ...reference.contract.expected import Expected
from ...reference.cores.models import TensorCore
from ...reference.numerics.arrays import Array
from ...reference.numerics.formats import TF32, Format
from ...trace.budgets import SAMPLES, Budget, level_for
from ...trace.causes import Causes
from ...trace.facts import Untraceable
from ...trace.hidden import made_unseen
from ...trace.program import Run, result_of, tensors_of
from .calls import Reference
from .pairs import pairs_of

_OTHER_FILL = 1.5


class Traced:
    """A reference that can be traced, with its run with no rounding. Raises `Untraceable`."""

    def __init__(self, reference: Reference, core: TensorCore) -> None:
        self.core = core
        if not reference.is_torch:
            raise Untraceable("does not give torch tensors")
        self.program = reference.program
        first = replace(self.program, fill=_OTHER_FILL).run(watching=True)
        pairs = reference.pairs = pairs_of(self.program, first)
        self.plain = self.program.run()
        if made_unseen(first, self.plain):
            reference.pairs = replace(pairs, scales={})
            raise Untraceable("computes where it cannot be seen into, as a CUDA extension does")
        reference.unread = tensors_of(self.program.arguments).keys() - self.plain.facts.read
        self.as_given = {name: result_of(x) for name, x in pairs.joined(reference.parts).items()}
        self._undefined = self._left_undefined(first)
        self._gradients = {name: name[1:] for name in reference.gradient_names}

    def _left_undefined(self, refilled: Run) -> dict[str, Array]:
        """The elements for which the reference has no answer: those that it never writes, which
        differ in a run with another `fill`, and those where its own roundings overflow."""
        found: dict[str, Array] = {}
        for name, result in self.plain.results.items():
            given, other = self.as_given[name].codes, refilled.results.get(name, result).codes
            if given.shape == other.shape == result.codes.shape:
                unwritten = (result.codes == self.program.fill) & (other == _OTHER_FILL)
                marks = unwritten | (~np.isfinite(given) & np.isfinite(result.codes))
                found |= {name: marks} if marks.any() else {}
        return found

    @property
    def formats(self) -> set[Format]:
        """Those of its inputs, its casts and its results."""
        results = {x.format for x in self.plain.results.values() if x.format}
        on_gpu = any(x.device.type == "cuda" for x in tensors_of(self.program.arguments).values())
        tf32 = on_gpu and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return (
            self.program.formats | self.plain.facts.formats | results | ({TF32} if tf32 else set())
        )

    def described(self, budget: Budget, causes: Causes | None = None) -> dict[str, Expected]:
        found = {}
        for name, x in budget.expected().items():
            valid = x.valid
            if name in self._undefined:
                valid = np.asarray(~self._undefined[name] & (True if valid is None else valid))
            gradient_of = self._gradients.get(name)
            found[name] = x.changed(valid=valid, catalogue=causes, gradient_of=gradient_of)
        return found

    def sampled(
        self, precision: Format | None, seen: Collection[Format] = ()
    ) -> Mapping[str, Expected]:
        """With no `precision`, a kernel may use the reference's formats and those `seen` in it."""
        formats = {*self.formats, *seen}
        if precision:
            formats = {x for x in formats if x.mantissa_bits >= precision.mantissa_bits} | {
                precision
            }
        level = level_for(formats, self.plain.facts.has_matmul, self.formats, self.core)
        budget = Budget(self.plain.results, level).sample(self.program.run)
        names = " and ".join(x.name for x in (level.half, level.fp8) if x) or "float32"
        caveat = f"the budget is sampled from {SAMPLES} runs of the reference, rounded to {names}"
        causes = Causes(self.program, self.plain, level, formats)
        return {n: x.changed(caveat=caveat) for n, x in self.described(budget, causes).items()}
