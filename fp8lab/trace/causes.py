"""Faults for any operation, made by changing the user's reference in one way at a time.

They go to the same search as an `Operation`'s, which names one only if the reference, changed in
that way, matches the kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations, islice
from typing import Any

import numpy as np
import torch

from ..diff.precision import narrower
from ..reference.contract.expected import Expected
from ..reference.contract.fault import Catalogue, Fault, Places, Rerun, Sample
from ..reference.numerics.arrays import Array
from ..reference.numerics.formats import BF16, E4M3, E5M2, FP16, TF32, Format
from . import steps
from .budgets import Budget, flattened, level_for
from .dither import Level
from .facts import Untraceable
from .misreadings import Misreading, misreadings
from .program import Program, Result, Run, tensors_of

_SECONDS, _FEWEST_RUNS = 15.0, 12  # of estimated work for the whole search
_FITTING_STEPS = 4


@dataclass(frozen=True, eq=False)
class Changed(Rerun):
    """The reference, run in another way. `run` takes a `dither`."""

    run: Callable[..., Run]
    level: Level

    def preview(self, sample: Sample) -> Array:
        values = flattened(self._results()).get(sample.name)
        if values is None or values.shape != sample.actual[sample.name].shape:
            raise ValueError("the change gives other outputs")
        return np.asarray(values[sample.index])

    def results(self, places: Places | None = None) -> Mapping[str, Expected]:
        return self._expected

    @cached_property
    def _expected(self) -> Mapping[str, Expected]:
        try:
            return Budget(self._results(), self.level).sample(self.run).expected()
        except Untraceable as error:
            raise ValueError("the reference fails with this change") from error

    def _results(self) -> Mapping[str, Result]:
        try:
            return self.run().results
        except Untraceable as error:
            raise ValueError("the reference fails with this change") from error


@dataclass(eq=False)
class Causes(Catalogue):
    """`plain` is the reference's run with no rounding, and `level` that of the failing budget.

    `formats` are those that the budget allows for. They are None in a comparison with rounding
    off, which is exact enough to tell apart finer changes. `kernel_reads` are the arguments
    that the kernel was seen to read, if it could be seen into.
    """

    program: Program
    plain: Run
    level: Level
    formats: Collection[Format] | None = None
    kernel_reads: Collection[str] | None = None
    outputs: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.outputs = list(flattened(self.plain.results))

    def conventions(self) -> Iterator[Fault]:
        if self.formats is None:
            return
        facts, now = self.plain.facts, self.level.narrowest
        candidates = [TF32 if facts.has_matmul and now is None else FP16, BF16, E4M3]
        candidates += [E5M2] if "dout" in self.program.arguments else []
        for format in candidates:
            if now is None or format.mantissa_bits < now.mantissa_bits:
                formats = [*self.formats, format]
                level = level_for(formats, facts.has_matmul, self.own_formats, self.level.core)
                yield narrower(format, Changed(self.program.run, level).results)

    @property
    def own_formats(self) -> set[Format]:
        return self.plain.facts.formats | self.program.formats

    def faults(self, sample: Sample | None) -> Iterator[Fault]:
        runs = max(int(_SECONDS / max(self.plain.facts.seconds, 1e-3)), _FEWEST_RUNS)
        return islice(self._faults(sample), runs)

    def where_to_look(self, failing: Collection[str], passing: Collection[str]) -> str | None:
        if self.kernel_reads is None:
            return None
        ours, theirs = self.plain.facts.read, set(self.kernel_reads)
        lone = {"reference": ours - theirs, "kernel": theirs - ours}
        found = [f"only the {side} reads {', '.join(sorted(x))}" for side, x in lone.items() if x]
        return ", and ".join(found) or None

    def _faults(self, sample: Sample | None) -> Iterator[Fault]:
        yield from self._misplaced_outputs(sample)
        yield from self._misread_tensors()
        yield from self._misread_options()
        listing = steps.Listing()
        self.program.run(edit=listing)
        for step in listing.steps:
            for kind, words, change in steps.changes(step):
                yield self._at_step(kind, words, change)
        if self.formats is None:
            for step in listing.steps:
                for words, change in steps.with_other_operands(step):
                    yield self._at_step("wrong_step", words, change)
        if self.formats is None and sample:
            for step in listing.steps:
                yield from self._fitted_constants(step, sample)

    def _fault(self, kind: str, words: str, run: Callable[..., Run], **params: Any) -> Fault:
        return Fault(kind, words, Changed(run, self.level), params)

    def _at_step(self, kind: str, words: str, change: steps.Change, **params: Any) -> Fault:
        line, run = change.step.line, partial(self.program.run, edit=change)
        return self._fault(
            kind, f"the kernel {words}", run, file=line.file, line=line.line, **params
        )

    def _misplaced_outputs(self, sample: Sample | None) -> Iterator[Fault]:
        for name, result in self.plain.results.items():
            part = "codes" if result.descale is None else "descale"
            label = name if result.descale is None else f"{name}.descale"
            for way in misreadings(torch.Size(getattr(result, part).shape)):
                if way.stored and result.format and (sample is None or name in sample.failing):
                    run = partial(self._stored, name, part, way)
                    words = f"{label} {way.stored}"
                    yield self._fault("misplaced", words, run, output=label, variety=way.variety)

    def _stored(self, name: str, part: str, way: Misreading, **how: Any) -> Run:
        run = self.program.run(**how)
        moved: Any = way.change(torch.from_numpy(getattr(run.results[name], part))).numpy()
        return Run({**run.results, name: replace(run.results[name], **{part: moved})}, run.facts)

    def _misread_tensors(self) -> Iterator[Fault]:
        """One at a time, and then two in the same way, as with the scales of both operands."""
        tensors = tensors_of(self.program.arguments)
        names = [
            x for x in tensors if tensors[x].is_floating_point() and x in self.plain.facts.read
        ]
        names.sort(key=lambda name: (name in (self.kernel_reads or ()), tensors[name].numel()))
        alike: dict[str, list[tuple[str, Misreading]]] = defaultdict(list)
        for name in names:
            for way in misreadings(tensors[name].shape):
                yield self._misread(way, name)
                if tensors[name].numel() < max(x.numel() for x in tensors.values()):
                    alike[way.variety].append((name, way))
        for found in alike.values():
            for (first, way), (second, _) in combinations(found, 2):
                yield self._misread(way, first, second)
        for first, second in combinations([x for x in names if x in self.program.arguments], 2):
            a, b = tensors[first], tensors[second]
            if (a.shape, a.dtype) == (b.shape, b.dtype):
                run = self.program.given(**{first: b, second: a}).run
                words = f"the kernel takes {first} for {second}, and {second} for {first}"
                yield self._fault(
                    "misread_argument", words, run, arguments=(first, second), variety="swapped"
                )

    def _misread(self, way: Misreading, *names: str) -> Fault:
        run = partial(self.program.run, change=lambda n, x: way.change(x) if n in names else x)
        words = "the kernel " + way.words.format(" and ".join(sorted(names)))
        arguments = tuple(sorted(names))
        return self._fault(way.kind, words, run, arguments=arguments, variety=way.variety)

    def _misread_options(self) -> Iterator[Fault]:
        """Arguments that are no float tensors: left at the reference's default, or slightly off."""
        for name, given in self.program.arguments.items():
            others: list[tuple[str, Any]] = []
            if name in self.program.defaults:
                others.append(("ignored_argument", self.program.defaults[name]))
            if isinstance(given, bool):
                others.append(("misread_argument", not given))
            elif isinstance(given, int):
                others += [("misread_argument", given + step) for step in (-1, 1)]
            for kind, other in others:
                if type(other) is not type(given) or (type(other) in _PLAIN and other != given):
                    verb = "ignores" if kind == "ignored_argument" else "misreads"
                    words = f"the kernel {verb} {name}, and computes as with {name}={other!r}"
                    run = self.program.given(**{name: other}).run
                    yield self._fault(kind, words, run, arguments=(name,), variety="option")

    def _fitted_constants(self, step: steps.Step, sample: Sample) -> Iterator[Fault]:
        """Fit each number in the step to the sample, by the secant method."""
        target = np.asarray(sample.actual[sample.name][sample.index], np.float64).ravel()

        def miss(position: int, value: float) -> Array:
            edit = steps.with_constant(step, position, value)
            values = Changed(partial(self.program.run, edit=edit), self.level).preview(sample)
            return np.nan_to_num(values.ravel() - target, posinf=0, neginf=0)

        for position, constant in step.constants:
            # A small constant, such as an epsilon, must move far before its effect shows.
            tried = [constant, constant * (10 if 0 < abs(constant) < 1e-4 else 1.02) or 1e-3]
            try:
                misses = [miss(position, value) for value in tried]
                for _ in range(_FITTING_STEPS):
                    slope = misses[-1] - misses[-2]
                    sizes = [np.linalg.norm(x) for x in (misses[-1], misses[0], slope)]
                    if not sizes[2] or sizes[0] < 1e-3 * sizes[1]:
                        break
                    along = float(misses[-1] @ slope) / sizes[2] ** 2
                    if np.linalg.norm(misses[-1] - along * slope) > sizes[1] / 2:
                        break  # this number moves the result in another direction
                    tried.append(tried[-1] - float(along) * (tried[-1] - tried[-2]))
                    misses.append(miss(position, tried[-1]))
            except ValueError:
                continue
            if np.linalg.norm(misses[-1]) < np.linalg.norm(misses[0]) / 2:
                value = tried[-1]
                words = (
                    f"uses {value:.6g} where the reference has {constant:.6g}"
                    + (f", a factor of {value / constant:.5g}" if constant else "")
                    + f", at {step.line}"
                )
                change = steps.with_constant(step, position, value)
                yield self._at_step("wrong_constant", words, change, value=value)


_PLAIN = (bool, int, float, str, tuple)
