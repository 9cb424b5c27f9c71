"""A layer computed in the other ways that kernels compute it, rightly or wrongly.

A fault is another recipe, a wrong operand, or a fault of one of the three matmuls. The matmuls do
not depend on each other, so a wrong operand is looked for in each that fails.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...contract import limits
from ...contract.common_values import with_ratios
from ...contract.expected import Expected, Place
from ...contract.fault import Catalogue, Fault, Places, Rerun, Sample, rerun_of
from ...numerics.arrays import Array
from ..matmul import solve as matmul
from ..matmul.faults import MatmulFaults, core_convention, other_cores
from ..matmul.problem import dense
from ..matmul.rerun import BitForBit, Changed
from .casts import CastOperand
from .layer import MATMULS, Layer, Use
from .miscasts import miscasts
from .recipes import LINEAR_RECIPES, LinearRecipe
from .solve import problem_of, product, summed, with_doubts

Operands = Mapping[Use, CastOperand]
_SUMMED = {"out": "input features", "dx": "output features", "dw": "tokens"}
_OTHER_RULES = {
    "amax": ("pow2",),
    "pow2": ("amax",),
    "nvfp4": ("nvfp4_te",),
    "nvfp4_te": ("nvfp4",),
}
_MX_RULES = ("mx_floor", "mx_rceil", "mx_ceil", "mx_even")


class LinearFaults(Catalogue):
    """`right` has the layer's results."""

    def __init__(self, layer: Layer, right: Mapping[str, Expected]) -> None:
        self.layer, self.right, self.outputs = layer, right, list(right)

    def conventions(self) -> Iterator[Fault]:
        if (recipe := self.layer.recipe) is None:
            return
        for core in other_cores(self.layer.core):
            yield core_convention(core, _OnItsCore(replace(self.layer, core=core)))
        for kind, words, fix, other in _other_recipes(recipe, "dx" in self.right):
            run = _Changed(replace(self.layer, recipe=other), {}, self.layer.matmuls)
            yield Fault(kind, f"the kernel {words}", run, {"variety": words}, f"recipe={fix}")

    def faults(self, sample: Sample | None) -> Iterator[Fault]:
        for name in self.layer.matmuls:
            if sample is None or sample.name == name:
                yield from self._of_operands(name, sample)
                yield from self._of_matmul(name, sample)
        if "dbias" in self.right and (sample is None or sample.name == "dbias"):
            message = "dbias is the sum of dout after its cast: sum the unquantized dout"
            yield Fault("cast_reused", message, _SumOfCast(self.layer), {"variety": "dbias"})

    def factors(self, name: str, place: Place) -> Mapping[str, float]:
        descales = {}
        for use in MATMULS.get(name, ()):
            cast = self.layer.operand(use).nearest
            if cast and (cast.tensor_descale or not cast.block):
                descales[str(use)] = float(cast.tensor_descale or cast.descales())
        return with_ratios(descales) | {"the number of tokens": len(self.layer.tensors["x"])}

    def where_to_look(self, failing: Collection[str], passing: Collection[str]) -> str | None:
        wrong = [name for name in self.layer.matmuls if name in failing]
        if not wrong or not set(passing) & set(MATMULS):
            return None
        casts = ", ".join(f"{a} and {b} for {name}" for name in wrong for a, b in [MATMULS[name]])
        return f"each matmul has casts of its own, so look at those of {casts}"

    @cached_property
    @np.errstate(all="ignore")
    def _miscasts(self) -> dict[tuple[str, str, int], dict[Use, CastOperand]]:
        """For each way to be wrong, the operands that it can befall."""
        ways: dict[tuple[str, str, int], dict[Use, CastOperand]] = defaultdict(dict)
        for use in (use for name in self.layer.matmuls for use in MATMULS[name]):
            seen, own = Counter[str](), self.layer.operand(use).operand
            for kind, words, other in miscasts(self.layer, use):
                seen[words] += 1  # several ways may have the same words
                same_codes = other.operand.codes is own.codes
                if not (same_codes and np.array_equal(other.operand.descale, own.descale)):
                    ways[kind, words, seen[words]][use] = other
        return ways

    def _of_operands(self, name: str, sample: Sample | None) -> Iterator[Fault]:
        """Each way on a, on b and on both; first with the other failing matmuls that it fits."""
        failing = [x for x in MATMULS if sample and x in sample.failing and x != name]
        fits = [_Fit(self.layer, x, self.right[x], sample.actual[x]) for x in failing if sample]
        for (kind, words, _), operands in self._miscasts.items():
            elsewhere = {use: x for fit in fits for use, x in fit.best(operands).items()}
            for here in _choices(name, operands):
                for changed in [{**here, **elsewhere}] * bool(elsewhere) + [dict(here)]:
                    names = [x for x, uses in MATMULS.items() if changed.keys() & set(uses)]
                    message = words.format(_listed(changed))
                    run = _Changed(self.layer, changed, names)
                    yield Fault(kind, message, run, {"variety": words.format("an operand")})

    def _of_matmul(self, name: str, sample: Sample | None) -> Iterator[Fault]:
        """Those of its sum and its epilogue."""
        layer, (a, b) = self.layer, self.layer.operands(name)
        problem = problem_of(layer, name, a, b)
        given = {"a": (None, a.operand), "b": (None, b.operand)}
        catalogue = MatmulFaults(problem, matmul.solve(problem)["out"], given, dense)
        where = f"in the matmul for {name}, whose K counts the {_SUMMED[name]}, "
        for fault in catalogue.faults(sample and _in_matrix(layer, sample)):
            message = fault.message if fault.kind == "epilogue" else where + fault.message
            run = _OfMatmul(layer, name, rerun_of(fault))
            yield replace(fault, message=message, run=run, outputs=(name,))


@dataclass(frozen=True)
class _Changed(Rerun):
    """The matmuls in `names`, with some `operands` in place of the layer's own."""

    layer: Layer
    operands: Operands
    names: Sequence[str]

    def preview(self, sample: Sample) -> Array | None:
        if sample.name not in self.names:
            return np.full(sample.index[0].shape, np.nan)
        rows, columns = _in_matrix(self.layer, sample).index
        return self.part(sample.name, rows[:, 0], columns[0])

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        return self._solved

    def part(self, name: str, rows: Array, columns: Array) -> Array:
        (a, b), bias = self._operands(name), self.layer.bias
        values = a.values(rows) @ b.values(columns).T
        return values + bias[columns] if name == "out" and bias is not None else values

    @cached_property
    def _solved(self) -> dict[str, Expected]:
        return {name: product(self.layer, name, *self._operands(name)) for name in self.names}

    def _operands(self, name: str) -> list[CastOperand]:
        return [self.operands.get(use) or self.layer.operand(use) for use in MATMULS[name]]


@dataclass(frozen=True)
class _OfMatmul(Rerun):
    """A fault of the matmul for `name`, which `run` computes as a matrix."""

    layer: Layer
    name: str
    run: Rerun

    def preview(self, sample: Sample) -> Array | None:
        return self.run.preview(_in_matrix(self.layer, sample))

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        found, operands = self.run.results()["out"], self.layer.operands(self.name)
        return {self.name: with_doubts(self.layer, self.name, found, *operands)}


@dataclass(frozen=True)
class _OnItsCore(Rerun):
    """All of the layer's matmuls. Those that a tensor core sums must have its bits."""

    layer: Layer

    def preview(self, sample: Sample) -> Array | None:
        if sample.name not in self._runs:
            raise ValueError("no tensor core computes this")
        return self._runs[sample.name].preview(sample)

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        wanted = dict(places) if places else self._runs
        return {name: run.results()[name] for name, run in self._runs.items() if name in wanted}

    @cached_property
    def _runs(self) -> dict[str, Rerun]:
        layer = self.layer
        problems = {x: problem_of(layer, x, *layer.operands(x)) for x in layer.matmuls}
        return {
            name: _OfMatmul(layer, name, BitForBit(x) if x.has_codes else Changed(x))
            for name, x in problems.items()
        }


@dataclass(frozen=True)
class _SumOfCast(Rerun):
    layer: Layer

    def results(self, places: Places | None = None) -> dict[str, Expected]:
        dout = self.layer.operand(Use("dout", False))
        found = summed(self.layer, dout.values())
        if dout.doubt is not None:
            found = found.changed(noise=found.noise + np.linalg.norm(dout.doubt, axis=0))
        return {"dbias": found}


class _Fit:
    """The worst rows and columns of a failing result, on which wrong operands are tried."""

    def __init__(self, layer: Layer, name: str, right: Expected, actual: Array) -> None:
        self.layer, self.name = layer, name
        exact, actual = (x.reshape(layer.matrix_shape(name)) for x in (right.exact, actual))
        misses = _misses(actual, exact)
        self.rows = np.argsort(-misses.sum(1))[: limits.SAMPLE_ROWS]
        self.columns = np.argsort(-misses[self.rows].sum(0))[: limits.SAMPLE_COLUMNS]
        self.actual = actual[np.ix_(self.rows, self.columns)]
        self.miss = misses[np.ix_(self.rows, self.columns)].mean()

    def best(self, operands: Operands) -> Operands:
        """Those of these operands that bring the result nearest, if that is clearly nearer."""
        best: Operands = {}
        least = limits.FAULT_NEARER * self.miss
        for changed in _choices(self.name, operands):
            guess = _Changed(self.layer, changed, ()).part(self.name, self.rows, self.columns)
            if (miss := _misses(self.actual, guess).mean()) < least:
                best, least = changed, miss / limits.TIED
        return best


@np.errstate(all="ignore")
def _misses(actual: Array, guess: Array) -> Array:
    """From 0 to 1, whatever the values' size."""
    return np.where(
        actual == guess, 0, np.fmin(abs(actual - guess) / (abs(actual) + abs(guess)), 1)
    )


def _choices(name: str, operands: Operands) -> list[Operands]:
    uses = [use for use in MATMULS[name] if use in operands]
    sets = [[use] for use in uses] + [uses] * (len(uses) == 2)
    return [{use: operands[use] for use in chosen} for chosen in sets]


def _listed(operands: Operands) -> str:
    """Such as "x and w (in out), w.T (in dx)"."""
    parts = {name: [str(x) for x in uses if x in operands] for name, uses in MATMULS.items()}
    return ", ".join(f"{' and '.join(uses)} (in {name})" for name, uses in parts.items() if uses)


def _in_matrix(layer: Layer, sample: Sample) -> Sample:
    """The same elements, as a sample of the matmul's own "out"."""
    shape = layer.matrix_shape(sample.name)
    flat = np.ravel_multi_index(sample.index, layer.shape(sample.name))
    rows, columns = (np.unique(x) for x in np.divmod(flat, shape[1]))
    index = tuple(np.broadcast_arrays(rows[:, None], columns))
    actual = {"out": sample.actual[sample.name].reshape(shape)}
    return Sample("out", {}, slice(rows[0], rows[-1] + 1), index, actual, ["out"])


def _other_recipes(
    own: LinearRecipe, backward: bool
) -> Iterator[tuple[str, str, str, LinearRecipe]]:
    """Each with its kind of finding, what the kernel does, and its source text."""
    source = f'LINEAR_RECIPES["{own.name}"]' if LINEAR_RECIPES.get(own.name) == own else "recipe"
    bases = {source: own}
    for name, other in LINEAR_RECIPES.items():
        if other != own:
            bases[f'LINEAR_RECIPES["{name}"]'] = other
            yield "input_quantization", f"follows the {name} recipe", f'"{name}"', other
    for text, base in bases.items():
        follows = "" if base is own else f"follows the {base.name} recipe, but "
        for rule in _OTHER_RULES.get(base.x.rule, _MX_RULES):
            if rule != base.x.rule:
                words, fix = (
                    f"{follows}takes its scales by another rule",
                    f'with_casts(rule="{rule}")',
                )
                yield "input_quantization", words, f"{text}.{fix}", base.with_casts(rule=rule)
        if backward and (format := {"e4m3": "e5m2", "e5m2": "e4m3"}.get(base.dout.format)):
            words, fix = (
                f"{follows}casts dout to {format}",
                f'with_casts("dout", format="{format}")',
            )
            other = base.with_casts("dout", format=format)
            yield "input_quantization", words, f"{text}.{fix}", other
    if backward and own.rotation:
        fix = f"dataclasses.replace({source}, rotation=None)"
        yield "rotation", "does not rotate the operands of dw", fix, replace(own, rotation=None)
