"""A matmul computed in the other ways that kernels compute it, rightly or wrongly."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...contract.common_values import tile_words, tiles_by_effect, with_ratios
from ...contract.expected import Expected, Place
from ...contract.fault import Catalogue, Fault, Rerun, Sample
from ...cores.models import MODELS, TensorCore
from ...numerics.formats import BF16, FP16
from ...numerics.quantized import Quantized, as_quantized_if_fp8
from ...numerics.scaling import CASTS
from ..quantize.misreadings import misread_codes, misread_descales
from .emulate import dequantized
from .operands import Operand, read_operand
from .problem import Group, Layout, Problem
from .rerun import BitForBit, Changed, NarrowSum, PartOfK

_FITTED_COLUMNS = 8
# A sum that is kept in 16 bits is off by less than this share, unless it overflows.
_SLIGHT = 0.2


def other_cores(own: TensorCore) -> list[TensorCore]:
    """Those that may lose more than this one."""
    return [x for x in MODELS.values() if x != own and (own.keeps_float32 or not x.keeps_float32)]


def core_convention(core: TensorCore, run: Rerun, more_arguments: str = "") -> Fault:
    """`run` must ask that the bits agree, as another core's budget could hide a small fault."""
    message = f"the sums have the bits that the {core.name} tensor core gives"
    return Fault("core", message, run, {"core": core.name}, f'core="{core.name}"{more_arguments}')


class MatmulFaults(Catalogue):
    """`right` is the problem's output. `given` has a and b, each as it came and as it was read,
    and `lay_out` makes the problem's layout from two such operands."""

    outputs = ("out",)

    def __init__(
        self,
        problem: Problem,
        right: Expected,
        given: Mapping[str, tuple[Any, Operand]],
        lay_out: Callable[[Operand, Operand], Layout],
    ) -> None:
        self.problem, self.right, self.lay_out = problem, right, lay_out
        self.operands = {name: operand for name, (_, operand) in given.items()}
        inputs = {name: as_quantized_if_fp8(x) for name, (x, _) in given.items()}
        self.quantized = {n: x.to_numpy() for n, x in inputs.items() if isinstance(x, Quantized)}

    def equivalents(self) -> Iterator[Fault]:
        """The kernel may have cast a, b or both itself, in another order of the arithmetic."""
        for cast in CASTS:
            recast = {name: x.recast(cast) for name, x in self.quantized.items()}
            moved = {
                name: read_operand(x, name)
                for name, x in recast.items()
                if not np.array_equal(x.codes, self.quantized[name].codes)
            }
            for names in ("ab", "a", "b"):
                if moved.keys() >= set(names):
                    operands = self.operands | {name: moved[name] for name in names}
                    run = Changed(replace(self.problem, layout=self.lay_out(*operands.values())))
                    message = (
                        f"ties in the cast of {' and '.join(names)} fall as with cast={cast!r}"
                    )
                    yield Fault("rounding_mode", f"{message}, which is right too", run, fix="")

    def conventions(self) -> Iterator[Fault]:
        problem = self.problem
        if not problem.fast and problem.may_be_fast and problem.has_codes:
            # The fast budget is wide enough to hide small faults, so the bits must agree too.
            message = "the kernel never promotes its sum to float32"
            run = BitForBit(replace(problem, fast=True))
            yield Fault("accumulator", message, run, {"variety": "fast"}, 'accumulator="fast"')
        yield from self._other_cores() if problem.has_codes else ()
        for own, other, form in (("gelu", "gelu_tanh", "tanh"), ("gelu_tanh", "gelu", "erf")):
            if problem.epilogue.activation == own:
                message, fix = f"the kernel computes GELU with {form}", f'activation="{other}"'
                yield Fault("activation", message, self._with_epilogue(activation=other), fix=fix)

    def faults(self, sample: Sample | None) -> Iterator[Fault]:
        yield from self._parts_of_k()
        yield from self._narrow_sums(sample)
        yield from self._epilogues()
        yield from self._misread_operands()
        if len(self.problem.layout.groups) > 1:
            yield from self._other_matrices(sample) if sample else ()
            yield from self._other_groups_descales()

    def factors(self, name: str, place: Place) -> Mapping[str, float]:
        groups = self.problem.layout.groups
        group = next(g for g in groups if g.number == place.get("group", groups[0].number))
        descales = {
            side: float(x.descale.flat[0])
            for side, x in (("a", group.a), ("b", group.b))
            if x.format and x.descale.size and not np.ptp(x.descale)
        }
        return with_ratios(descales) | {"out_scale": abs(self.problem.epilogue.out_scale)}

    def _other_cores(self) -> Iterator[Fault]:
        own = self.problem
        for core in other_cores(own.core):
            problem = replace(own, core=core)
            for fast in (False, True) if problem.may_be_fast or core.keeps_float32 else (False,):
                more = ""
                if problem.may_be_fast and fast != own.fast:
                    more = f', accumulator="{"fast" if fast else "promoted"}"'
                yield core_convention(core, BitForBit(replace(problem, fast=fast)), more)

    def _parts_of_k(self) -> Iterator[Fault]:
        problem, depth = self.problem, int(self.operands["a"].codes.shape[-1])
        for tiles in tiles_by_effect(lambda tile: (depth - 1) // tile * tile):
            last, words = (depth - 1) // tiles[0] * tiles[0], tile_words(tiles)
            if last <= 0:
                continue
            which = "last partial" if depth % tiles[0] else "last"
            message = (
                f"the {which} tile of K is skipped ({words}): round the count of tiles up, and "
                "mask the last"
            )
            yield _fault("tail", which, message, PartOfK(problem, 0, last), tiles=tiles)
            message = f"only the last tile of K is kept ({words}): add each tile to the sum"
            run = PartOfK(problem, last, depth)
            yield _fault("accumulator", "overwritten", message, run, tiles=tiles)
        message = "the last value of K is left out: check < against <= in its mask"
        yield _fault("tail", "last value", message, PartOfK(problem, 0, depth - 1))

    def _narrow_sums(self, sample: Sample | None) -> Iterator[Fault]:
        ways = [(BF16, "values"), (BF16, "codes"), (FP16, "values"), (FP16, "part")]
        tiles = [32, 64, 128]
        if sample:  # these are costly, so large errors get only the one that can overflow
            right = self.right.exact[sample.index]
            error = np.median(np.abs(sample.actual["out"][sample.index] - right))
            if error and not error < _SLIGHT * np.median(np.abs(right)):
                ways, tiles = ways[-1:], tiles[-1:]
        for format, rounded in ways:
            what = "each tile's product" if rounded == "part" else "the sum"
            message = f"{what} is rounded to {format.name} on the way: keep it in float32"
            for tile in tiles:
                run = NarrowSum(self.problem, self.right, format, tile, rounded)
                yield _fault("accumulator", f"{what} in {format.name}", message, run)

    def _with_epilogue(self, **changes: Any) -> Changed:
        return Changed(replace(self.problem, epilogue=replace(self.problem.epilogue, **changes)))

    def _epilogues(self) -> Iterator[Fault]:
        own, changed = self.problem.epilogue, self._with_epilogue
        if own.bias is not None:
            message = "the bias is not added: add it after the descales"
            yield _fault("epilogue", "no_bias", message, changed(bias=None))
            message = "the bias is added twice: add it once"
            yield _fault("epilogue", "bias_twice", message, changed(bias=2 * own.bias))
        if own.activation:
            message = "the activation is not applied: apply it"
            yield _fault("epilogue", "no_activation", message, changed(activation=None))
        if own.out_scale != 1 and own.out_format and own.out_format.bits <= 8:
            message = "out_scale is not applied: multiply by it before the clamp"
            yield _fault("gain", "no_out_scale", message, changed(out_scale=1.0))
            message = "the output is divided by out_scale: multiply by it"
            yield _fault("gain", "divided", message, changed(out_scale=1 / (own.out_scale or 1)))

    def _misread_operands(self) -> Iterator[Fault]:
        for kind, message, misread in misread_operands(self.quantized, self.operands):
            layout = self.lay_out(*(self.operands | misread).values())
            yield _fault(kind, message, message, Changed(replace(self.problem, layout=layout)))

    def _other_matrices(self, sample: Sample) -> Iterator[Fault]:
        """Find, from a few columns, which group's matrix each row was really multiplied by."""
        actual, groups = sample.actual["out"], self.problem.layout.groups
        columns, leading = sample.columns[:_FITTED_COLUMNS], actual.shape[:-1]
        matrices = np.concatenate([dequantized(group.b[columns]) for group in groups])
        regrouped, moves = [], []
        for group in groups:
            rows = np.arange(actual.size // actual.shape[-1]).reshape(leading)[group.rows]
            guesses = dequantized(group.a) @ matrices.T
            guesses = guesses.reshape(len(rows), len(groups), len(columns))
            misfits = np.abs(guesses - actual[group.rows][:, None, columns]).sum(2)
            # -1 stands for the group's own matrix, unless another fits far better.
            best = np.where(misfits.min(1) < misfits[:, group.number] / 4, misfits.argmin(1), -1)
            for other in np.unique(best).tolist():
                taken, b = best == other, group.b if other < 0 else groups[other].b
                at = np.unravel_index(rows[taken], leading)
                regrouped.append(Group(group.number, group.a[taken], b, at))
                if other >= 0:
                    moves.append(f"{taken.sum()} rows of group {group.number} by b[{other}]")
        if moves:
            listed = ", ".join(moves if len(moves) <= 3 else [*moves[:3], "..."])
            message = (
                f"rows are multiplied by another group's matrix ({listed}): check the groups' "
                "offsets, and the empty ones"
            )
            run = Changed(self.problem.with_groups(regrouped))
            yield _fault("group_mapping", "matrix", message, run)

    def _other_groups_descales(self) -> Iterator[Fault]:
        problem, groups = self.problem, self.problem.layout.groups
        of_a = self.operands["a"].descale
        of_a = of_a.reshape(-1, of_a.shape[-1])
        changed = [replace(g, a=replace(g.a, descale=of_a[: len(g.a.descale)])) for g in groups]
        message = "a's descales start anew in each group: add the group's first row to their index"
        yield _fault("scale_layout", "restart", message, Changed(problem.with_groups(changed)))
        for which, sources in (
            ("first", [groups[0]] * len(groups)),
            ("previous", [groups[-1], *groups[:-1]]),
            ("next", [*groups[1:], groups[0]]),
        ):
            pairs = zip(groups, sources, strict=True)
            changed = [replace(g, b=replace(g.b, descale=other.b.descale)) for g, other in pairs]
            message = (
                f"b's descales are the {which} group's: add the group's offset to their pointer"
            )
            yield _fault("group_mapping", which, message, Changed(problem.with_groups(changed)))


def _fault(kind: str, variety: str, message: str, run: Changed, **params: Any) -> Fault:
    """`variety` tells this fault from the others of its kind."""
    return Fault(kind, message, run, {"variety": variety, **params}, outputs=("out",))


def misread_operands(
    quantized: Mapping[str, Quantized], own: Mapping[str, Operand]
) -> Iterator[tuple[str, str, dict[str, Operand]]]:
    """Each misreading's kind, message and operands by name: each one alone, and all together."""
    ways: dict[tuple[str, str, int], dict[str, Operand]] = defaultdict(dict)
    for name, x in quantized.items():
        seen = Counter[str]()  # several misreadings may have the same words
        for kind, words, other in _misread(x, own[name]):
            seen[words] += 1
            if other.format != own[name].format or (other.descale != own[name].descale).any():
                ways[kind, words, seen[words]][name] = other
    for (kind, words, _), misread in ways.items():
        for names in dict.fromkeys((*((name,) for name in misread), tuple(misread))):
            yield kind, words.format(" and ".join(names)), {name: misread[name] for name in names}


def _misread(x: Quantized, own: Operand) -> Iterator[tuple[str, str, Operand]]:
    if own.format is None:
        return
    for words, format, values in misread_codes(x):
        yield "format_mixup", words, replace(own, codes=values, format=format)
    by_row = replace(x.blocks, shape=(*x.shape[:-1], 1))
    for kind, words, descales in misread_descales(x):
        spread = np.broadcast_to(by_row.spread(descales.astype(np.float64)), own.descale.shape)
        yield kind, words, replace(own, descale=spread)
