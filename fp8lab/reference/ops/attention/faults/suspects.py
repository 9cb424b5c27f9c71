"""Offer `diff` attention's mistakes, for the pass that its clue points to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ....contract.expected import Expected, Place
from ....contract.suspects import Clue, Fault, Suspects, with_ratios
from ....numerics.arrays import Array
from ....numerics.formats import E4M3
from ....numerics.rounding import InputCast
from ..emulate import Emulation
from ..glance import glance, has_right_lse, strip_at
from ..problem import GRADIENTS, Key, Problem
from ..ranges import Ranges
from ..recipes import GENERIC
from . import gradients, reach, softmax
from .mistake import Mistake
from .softmax import FORWARD
from .temperature import temperature

Solver = Callable[[Problem, list[Key]], Mapping[str, Expected]]
_PER_HEAD = InputCast(block=(-1, 1, -1))
_LONG = 512  # keys, under which a sum that is never promoted is within noise


class AttentionSuspects(Suspects):
    def __init__(
        self,
        problem: Problem,
        exact: Mapping[str, Array],
        noise: Mapping[str, Array],
        solve: Solver,
    ) -> None:
        self.problem, self.exact, self.noise, self.solve = problem, exact, noise, solve
        self._forwards: dict[int, Problem] = {}

    def lead(self, failing: Sequence[str]) -> str | None:
        """The LSE has the least noise, and the backward inherits the forward's faults."""
        return next((name for name in ("lse", "out", *GRADIENTS) if name in failing), None)

    def effects(self, failing: Collection[str]) -> Collection[str]:
        return set(failing) & set(GRADIENTS) if set(failing) & set(FORWARD) else ()

    def stage(self, name: str) -> str:
        return "forward" if name in FORWARD else "backward"

    def faults(self, clue: Clue) -> Iterator[Fault]:
        if clue.name in FORWARD:
            yield from self._forward_faults(clue)
            return
        checks = [name for name in GRADIENTS if name in clue.failing or name == clue.name]
        checks += ["dk", "dv"] * (clue.name != "dq" or "dk" in clue.failing)
        # With no forward to see, a mask may be wrong in both passes.
        unseen = not self.problem.given and not clue.actual.keys() & set(FORWARD)
        for mistake in reach.mistakes(self.problem) if unseen and clue.name == "dq" else ():
            yield from self._fault(mistake, self.problem, clue, checks)
        for mistake in (*gradients.mistakes(self._backward), *reach.mistakes(self._backward)):
            mistake = replace(mistake, message=f"in the backward, {mistake.message}")
            yield from self._fault(mistake, self._backward, clue, checks)

    def factors(self, name: str, place: Place) -> Mapping[str, float]:
        problem, options = self.problem, self.problem.options
        factors = {
            "the softmax scale": options.softmax_scale,
            "1 - dropout_p": 1 - options.dropout_p,
        }
        if name in ("dk", "dv"):
            factors["the count of query heads in a group"] = problem.shape.group
        if name in problem.results and "head" in place:
            key, head = problem.locate(name, place)
            descales = {}
            for input in ("q", "k", "v", "dout"):
                x = problem.operands.get("v_for_out" if input == "v" else input)
                part = None if x is None else x[problem.index(input, key)]
                if x is None or part is None or not part.values.size:
                    continue
                at = head if name not in ("dk", "dv") and input in ("q", "dout") else 0
                if x.format:
                    descales[input] = float(part.descale[0, at, 0])
                else:  # a kernel that casts it may have either of these
                    descales[input] = float(np.abs(part.values[:, at]).max()) / E4M3.max
                    factors[f"{input}'s amax over 448"] = float(np.abs(x.values).max()) / E4M3.max
            factors |= with_ratios(descales)
        return factors | {"P's scale": problem.recipe.p_forward.scale or 1, "e4m3's maximum": 448}

    def blame(self, failing: Collection[str], passing: Collection[str]) -> str | None:
        wrong, right = set(failing), set(passing)
        gradients = wrong & set(GRADIENTS)
        if wrong & set(FORWARD):
            if "lse" in right:
                words = "the LSE is right, so look after the softmax: P's cast, V, or the store"
            elif "out" in right:
                words = "out is right, so look at how the LSE is computed and stored"
            elif wrong >= set(FORWARD):
                words = "the LSE is wrong too, so look at the scores and the masks first"
            elif gradients:
                words = "mend that first"
            else:
                return None
            following = "; the gradients may follow from it" * bool(gradients)
            return f"the forward pass is at fault: {words}{following}"
        if not gradients or not right:
            return None
        if gradients == {"dq", "dk"} and "dv" in right:
            words = "dv is right, so P is too; look at dP, delta and dS"
        elif gradients == {"dq"} and "dk" in right:
            words = "dk is right, so dS is too; look at the dQ kernel's loop over keys"
        elif "dq" in right and gradients == {"dk", "dv"}:
            words = "dq is right, so look at the dK/dV kernel's loops over queries and heads"
        elif len(gradients) == 1 and len(right & set(GRADIENTS)) == 2:
            words = f"only {min(gradients)} is wrong, so look at its own matmul, descale and store"
        else:
            words = "look at how it recomputes P, and at dout"
        return f"the backward pass is at fault: {words}"

    @cached_property
    def _with_codes(self) -> Problem:
        """If the inputs came as floats, a guess at the kernel's own cast."""
        if self.problem.operands["k"].format:
            return self.problem
        return self.problem.changed(recipe=self.problem.recipe.with_inputs(_PER_HEAD))

    @cached_property
    def _backward(self) -> Problem:
        """The backward pass alone, after a forward that is right."""
        given = self.problem.given or {name: self.exact[name] for name in FORWARD}
        return self.problem.changed(given=given)

    def _forward_of(self, base: Problem) -> Problem:
        if id(base) not in self._forwards:
            self._forwards[id(base)] = base.forward_alone()
        return self._forwards[id(base)]

    def _forward_faults(self, clue: Clue) -> Iterator[Fault]:
        problem = self.problem
        key, head = problem.locate(clue.name, clue.place)
        keys, strip = problem.lengths(key[0])[1], strip_at(problem, clue)
        mistakes = [*reach.mistakes(problem), *softmax.mistakes(problem, keys)]
        if strip:
            rows = {
                name: problem.view(name, x)[problem.index(name, key)][strip.rows, head]
                for name, x in clue.actual.items()
                if name in FORWARD
            }
            out, lse = (rows.get(name) for name in FORWARD)
            lse = None if lse is None else lse.astype(np.float64) / problem.options.lse_unit
            if all(np.isfinite(x).all() for x in rows.values()) and clue.name in rows:
                out = None if out is None else out.astype(np.float64)
                if not has_right_lse(clue, self.exact):
                    known = self.factors(clue.name, clue.place)
                    mistakes += temperature(strip, out, lse, known)
        for mistake in mistakes:
            yield from self._fault(mistake, problem, clue, FORWARD)
        for mistake in (*reach.misread_codes(problem), *softmax.dropped_descales(problem, keys)):
            yield from self._fault(mistake, self._with_codes, clue, FORWARD)
        if clue.name == "out" and strip and keys >= _LONG and not problem.recipe.fast_accumulator:
            for fault in self._fault(softmax.fast_accumulator(problem), problem, clue, FORWARD):
                yield replace(fault, glance=partial(self._never_promoted, clue, key))

    def _never_promoted(self, clue: Clue, key: Key) -> Array:
        """The budget of such sums is too wide to tell by, so the sample is emulated."""
        cast = self.problem.recipe.inputs or InputCast(block=(-1, 1, -1), rule="pow2")
        fast = self.problem.changed(recipe=replace(GENERIC, inputs=cast, fast_accumulator=True))
        strip = strip_at(fast, clue)
        assert strip is not None
        values = np.zeros((clue.rows.stop, strip.v.shape[1]))
        values[strip.rows] = Emulation(fast, [key], Ranges(fast, [key])).forward(strip, key)["out"]
        return values[clue.rows][:, clue.index[-1][0]]

    def _fault(
        self, mistake: Mistake, base: Problem, clue: Clue, checks: Collection[str]
    ) -> Iterator[Fault]:
        names = mistake.only or base.results
        if clue.name not in names:
            return
        changes = {"edit": mistake.edit, **mistake.changes}
        glanced = (self._forward_of(base) if clue.name in FORWARD else base).changed(**changes)

        def results(places: Sequence[tuple[str, Place]]) -> dict[str, Expected]:
            problem = base.changed(**changes)
            both = set(names) & set(GRADIENTS) & {name for name, _ in places}
            whole = problem if both else problem.forward_alone()
            keys = {problem.locate(name, place)[0] for name, place in places if name in names}
            found = self.solve(whole, sorted(keys))
            for name in names if problem.given and not self.problem.given else ():
                own = found[name].noise if name in found else None
                if own is not None:  # the kernel's delta and LSE still come from its own forward
                    found[name].noise = np.hypot(own, self.noise[name])
            return {name: found[name] for name in names if name in found}

        stage = FORWARD if clue.name in FORWARD else GRADIENTS
        required = [name for name in mistake.only or checks if name in stage]
        yield Fault(
            mistake.kind, mistake.message, partial(glance, glanced, clue), results, required
        )
