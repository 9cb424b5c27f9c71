"""Offer attention's faults to the search, for the pass in which the failure shows first."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ....contract.common_values import with_ratios
from ....contract.expected import Expected, Place
from ....contract.fault import Catalogue, Fault, Sample
from ....numerics.arrays import Array
from ....numerics.formats import E4M3
from ....numerics.rounding import InputCast, Rounding
from ..emulate import Emulation
from ..problem import FORWARD, GRADIENTS, SUMMED, Problem
from ..ranges import Ranges
from ..recipes import GENERIC, PER_HEAD
from . import addresses, features, gradients, masks, softmax, terms
from .conventions import conventions, equivalents, has_right_lse, stricter
from .rerun import Changed, strip_at
from .temperature import fitted_scores

_LONG = 512  # with fewer keys, a sum that is never promoted is within noise
_FORMULAS = {"dbias": "dbias, of P * (dP - delta)", "dsinks": "dsinks, of -exp(sink - lse) * delta"}


class AttentionFaults(Catalogue):
    """`right` holds the results of `problem`."""

    # The LSE has the least noise, and the backward inherits the forward's faults.
    outputs = ("lse", "out", *GRADIENTS, *SUMMED)

    def __init__(self, problem: Problem, right: Mapping[str, Expected]) -> None:
        self.problem, self.right = problem, right

    def equivalents(self) -> Iterator[Fault]:
        return equivalents(self.problem, self.right)

    def conventions(self) -> Iterator[Fault]:
        return conventions(self.problem, self.right)

    def stricter(self) -> Iterator[Fault]:
        return stricter(self.problem)

    def faults(self, sample: Sample | None) -> Iterator[Fault]:
        if sample is None:
            yield from self._forward_faults(None) if not self.problem.given else ()
            yield from self._backward_faults(None) if "dq" in self.right else ()
            yield from terms.of_their_gradients(self.problem) if "dq" in self.right else ()
            return
        if sample.name in SUMMED:  # all else is right
            yield from (
                x for x in terms.of_their_gradients(self.problem) if x.outputs == (sample.name,)
            )
            return
        stage: Sequence[str]
        if sample.name in FORWARD:
            stage, found, usual = FORWARD, self._forward_faults(sample), set(FORWARD)
        else:
            stage, found = GRADIENTS, self._backward_faults(sample)
            usual = set(sample.failing)
            if sample.name != "dq" or "dk" in sample.failing:  # one kernel computes dk and dv
                usual |= {"dk", "dv"}
        for fault in found:
            if sample.name in (fault.outputs or stage):
                run = fault.run
                if isinstance(run, Changed) and run.chain:
                    run = replace(run, actual=sample.actual)
                outputs = [x for x in stage if x in (fault.outputs or usual)]
                yield replace(fault, run=run, outputs=outputs)

    def factors(self, name: str, place: Place) -> Mapping[str, float]:
        problem, options = self.problem, self.problem.options
        factors = {"the softmax scale": options.softmax_scale}
        factors["1 - dropout_p"] = 1 - options.dropout_p
        if name in ("dk", "dv"):
            factors["the count of query heads in a group"] = problem.shape.group
        if name in problem.results and name not in SUMMED and "head" in place:
            factors |= self._descales(name, place)
        return factors | {"P's scale": problem.recipe.p_forward.scale or 1, "e4m3's maximum": 448}

    def where_to_look(self, failing: Collection[str], passing: Collection[str]) -> str | None:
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
                words = "fix that first"
            else:
                return None
            following = "; the gradients may be wrong because of it" if gradients else ""
            return f"the forward pass is at fault: {words}{following}"
        if not gradients and right >= set(GRADIENTS):
            how = " and ".join(_FORMULAS[name] for name in SUMMED if name in wrong)
            return f"dq, dk and dv are right, so look at the sum that gives {how}" if how else None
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

    def _forward_faults(self, sample: Sample | None) -> Iterator[Fault]:
        problem, keys = self.problem, max(self.problem.all_lengths(1), default=0)
        strip = sample and strip_at(problem, sample)
        if sample:
            keys = problem.lengths(problem.locate(sample.name, sample.place)[0][0])[1]
        yield from terms.of_the_sinks(problem, sample, self.right)
        yield from terms.of_empty_rows(problem)
        yield from _of_either_pass(problem)
        yield from softmax.faults(problem, keys)
        if sample and strip and not has_right_lse(sample, self.right):
            known = self.factors(sample.name, sample.place)
            yield from fitted_scores(problem, sample, strip, known)
        yield from addresses.faults(self._with_codes, as_codes=True)
        yield from softmax.dropped_descales(self._with_codes, keys)
        in_fp8 = not problem.recipe.operand_format
        if strip and keys >= _LONG and in_fp8 and not problem.recipe.fast_accumulator:
            yield _never_promoted(problem)

    def _backward_faults(self, sample: Sample | None) -> Iterator[Fault]:
        problem, noise = self.problem, {}
        if not problem.given:
            if sample and sample.name == "dq" and not sample.actual.keys() & set(FORWARD):
                yield from _of_either_pass(problem)  # the unseen forward may have the fault too
                yield from terms.of_the_sinks(problem, None, self.right)
            # The kernel's delta and LSE still come from its own forward, with that one's noise.
            noise = {
                name: self.right[name].noise for name in problem.results if name not in FORWARD
            }
            problem = problem.changed(given={name: self.right[name].exact for name in FORWARD})
        own = *gradients.faults(problem), *features.of_the_backward(problem)
        for fault in (*own, *_of_either_pass(problem)):
            assert isinstance(fault.run, Changed)
            run = replace(fault.run, added_noise=noise)
            yield replace(fault, message=f"in the backward, {fault.message}", run=run)

    @cached_property
    def _with_codes(self) -> Problem:
        """The problem with FP8 operands. For float inputs, that is a guess at the kernel's cast."""
        problem = self.problem
        if problem.operands["k"].format or problem.recipe.operand_format:
            return problem
        return problem.changed(recipe=problem.recipe.with_inputs(InputCast(block=PER_HEAD)))

    def _descales(self, name: str, place: Place) -> dict[str, float]:
        """The descales of the inputs behind a slice, by description."""
        problem, descales, of_tensors = self.problem, {}, {}
        key, head = problem.locate(name, place)
        for input in ("q", "k", "v", "dout"):
            x = problem.operands.get("v_for_out" if input == "v" else input)
            part = None if x is None else x[problem.index(input, key)]
            if x is None or part is None or not part.values.size:
                continue
            at = head if name not in ("dk", "dv") and input in ("q", "dout") else 0
            if x.format:
                descales[input] = float(part.descale[0, at, 0])
            else:  # a kernel that casts it may scale by the head's amax, or by the tensor's
                descales[input] = float(np.abs(part.values[:, at]).max()) / E4M3.max
                of_tensors[f"{input}'s amax over 448"] = float(np.abs(x.values).max()) / E4M3.max
        return of_tensors | with_ratios(descales)


def _of_either_pass(problem: Problem) -> Iterator[Fault]:
    yield from terms.of_either_pass(problem)
    yield from features.of_either_pass(problem)
    yield from masks.edges(problem)
    yield from masks.last_tiles(problem)
    yield from addresses.faults(problem)


class _FastAccumulator(Changed):
    """The budget of sums that are never promoted is too wide to rank by, so the sample is
    emulated bit for bit."""

    def preview(self, sample: Sample) -> Array:
        cast = self.base.recipe.inputs or InputCast(block=PER_HEAD, rule="pow2")
        fast = self.base.changed(recipe=replace(GENERIC, inputs=cast, fast_accumulator=True))
        strip, key = strip_at(fast, sample), fast.locate(sample.name, sample.place)[0]
        if strip is None or sample.name != "out":
            raise ValueError("only the output shows how the sums are accumulated")
        values = np.zeros((sample.rows.stop, strip.v.shape[1]))
        values[strip.rows] = Emulation(fast, [key], Ranges(fast, [key])).forward(strip, key)["out"]
        return values[sample.rows][:, sample.columns]


def _never_promoted(problem: Problem) -> Fault:
    p = Rounding(scale=256, headroom=2)
    ds = Rounding(admits=problem.recipe.ds_for_dq.admits, headroom=2)
    fast = replace(
        problem.recipe, p_forward=p, p_backward=p, ds_for_dq=ds, ds_for_dk=ds, fast_accumulator=True
    )
    message = (
        "the sum over keys stays in the tensor core, which cuts it toward zero: add each tile's "
        "product in float32, or pass a recipe with fast_accumulator=True"
    )
    run = _FastAccumulator(problem, {"recipe": fast}, FORWARD)
    return Fault("accumulator", message, run, outputs=FORWARD)
