"""A matmul done wrong, in the ways that kernels get it wrong."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...contract.expected import Expected, Place
from ...contract.suspects import Clue, Fault, Suspects, distinct_tiles, with_ratios
from ...numerics.formats import BF16, FP16
from ...numerics.quantized import Quantized
from ..quantize.misreadings import misread_codes, misread_descales
from .emulate import dequantized
from .mistake import Mistake, glance_of, results_of
from .operands import Operand
from .problem import Group, Layout, Problem
from .solve import other_readings, solve

Given = Mapping[str, tuple[Any, Operand]]  # a and b, as they came and as they were read
_FITTED_COLUMNS = 8
_SLIGHT = 0.2


def diagnosed(
    problem: Problem, given: Given, lay_out: Callable[[Operand, Operand], Layout]
) -> dict[str, Expected]:
    """`solve`, with the suspects. `lay_out` makes the problem's layout of other operands."""
    found = solve(problem)
    out, readings = found["out"], [other for *_, other in other_readings(problem)]
    out.name, out.suspects = "out", MatmulSuspects(problem, copy(out), given, lay_out)
    out.variants = tuple(
        replace(variant, glance=partial(glance_of, Mistake("", "", other)))
        for variant, other in zip(out.variants, readings, strict=True)
    )
    return found


class MatmulSuspects(Suspects):
    def __init__(
        self,
        problem: Problem,
        out: Expected,
        given: Given,
        lay_out: Callable[[Operand, Operand], Layout],
    ) -> None:
        self.problem, self.out, self.lay_out = problem, out, lay_out
        self.given = {
            name: x.to_numpy() if isinstance(x, Quantized) else np.copy(x) if _is_fp8(x) else None
            for name, (x, _) in given.items()
        }
        self._own = {name: operand for name, (_, operand) in given.items()}

    def faults(self, clue: Clue) -> Iterator[Fault]:
        right = glance_of(Mistake("", "", self.problem), clue)
        error = np.abs(clue.actual["out"][clue.index] - right)
        slight = np.median(error) < _SLIGHT * np.median(np.abs(right)) or not np.median(error)
        kinds = (self._sums(slight), self._epilogues(), self._misreadings(), self._groups(clue))
        for mistake in (mistake for kind in kinds for mistake in kind):
            glance, results = (
                partial(glance_of, mistake, clue),
                partial(results_of, mistake, self.out),
            )
            yield Fault(mistake.kind, mistake.message, glance, results, ("out",))

    def factors(self, name: str, place: Place) -> Mapping[str, float]:
        groups = self.problem.layout.groups
        group = next(g for g in groups if g.number == place.get("group", groups[0].number))
        descales = {
            side: float(x.descale.flat[0])
            for side, x in (("a", group.a), ("b", group.b))
            if x.format and x.descale.size and not np.ptp(x.descale)
        }
        return with_ratios(descales) | {"out_scale": abs(self.problem.epilogue.out_scale)}

    @cached_property
    def _depth(self) -> int:
        return int(self.problem.layout.groups[0].a.codes.shape[1])

    def _sums(self, slight: bool) -> Iterator[Mistake]:
        def kept(first: int, stop: int, a: Operand, b: Operand) -> tuple[Operand, Operand]:
            inside = (np.arange(self._depth) >= first) & (np.arange(self._depth) < stop)
            return replace(a, codes=a.codes * inside), b

        depth, problem = self._depth, self.problem
        for tile, words in distinct_tiles(lambda tile: (depth - 1) // tile * tile):
            if tile >= depth:
                continue
            which = "last partial" if depth % tile else "last"
            message = (
                f"the {which} tile of K is skipped ({words}): round the count of tiles up, and "
                "mask the last"
            )
            yield Mistake("tail", message, problem, partial(kept, 0, (depth - 1) // tile * tile))
            message = f"only the last tile of K is kept ({words}): add each tile to the sum"
            edit = partial(kept, (depth - 1) // tile * tile, depth)
            yield Mistake("accumulator", message, problem, edit)
        message = "the last value of K is left out: check < against <= in its mask"
        yield Mistake("tail", message, problem, partial(kept, 0, depth - 1))
        for format, what in ((BF16, "values"), (BF16, "codes"), (FP16, "values"), (FP16, "part")):
            kept_in = "each tile's product" if what == "part" else "the sum"
            message = f"{kept_in} is rounded to {format.name} on the way: keep it in float32"
            for tile in (32, 64, 128) if slight else (128,) * (what == "part"):
                yield Mistake("accumulator", message, problem, None, (format, tile, what))

    def _epilogues(self) -> Iterator[Mistake]:
        def changed(kind: str, message: str, **fields: Any) -> Mistake:
            return Mistake(kind, message, replace(self.problem, epilogue=replace(own, **fields)))

        own = self.problem.epilogue
        if own.bias is not None:
            yield changed("epilogue", "the bias is not added: add it after the descales", bias=None)
            yield changed("epilogue", "the bias is added twice: add it once", bias=2 * own.bias)
        if own.activation:
            yield changed("epilogue", "the activation is not applied: apply it", activation=None)
        if own.out_scale != 1 and own.out_format and own.out_format.bits <= 8:
            message = "out_scale is not applied: multiply by it before the clamp"
            yield changed("gain", message, out_scale=1.0)
            message = "the output is divided by out_scale: multiply by it"
            yield changed("gain", message, out_scale=1 / (own.out_scale or 1))

    def _misreadings(self) -> Iterator[Mistake]:
        own = self._own
        ways: dict[tuple[str, str, int], dict[str, Operand]] = defaultdict(dict)
        for name, x in self.given.items():
            seen = Counter[str]()
            for kind, words, operand in _misread(x, own[name]):
                seen[words] += 1
                if (
                    operand.format != own[name].format
                    or (operand.descale != own[name].descale).any()
                ):
                    ways[kind, words, seen[words]][name] = operand
        for (kind, words, _), operands in ways.items():
            for names in dict.fromkeys((*((name,) for name in operands), tuple(operands))):
                layout = self.lay_out(*(operands[n] if n in names else x for n, x in own.items()))
                message = words.format(" and ".join(names))
                yield Mistake(kind, message, replace(self.problem, layout=layout))

    def _groups(self, clue: Clue) -> Iterator[Mistake]:
        """Fit each row's expert to a few of its columns."""
        problem, actual = self.problem, clue.actual["out"]
        groups, moved, made = problem.layout.groups, [], []
        if len(groups) < 2:
            return
        columns = clue.index[-1][0][:_FITTED_COLUMNS]
        experts = np.concatenate([dequantized(group.b[columns]) for group in groups])
        for group in groups:
            rows = np.arange(actual.size // actual.shape[-1]).reshape(actual.shape[:-1])[group.rows]
            guesses = (dequantized(group.a) @ experts.T).reshape(
                len(rows), len(groups), len(columns)
            )
            misfits = np.abs(guesses - actual[group.rows][:, None, columns]).sum(2)
            best = np.where(misfits.min(1) < misfits[:, group.number] / 4, misfits.argmin(1), -1)
            for expert in np.unique(best).tolist():
                at = np.unravel_index(rows[best == expert], actual.shape[:-1])
                b = group.b if expert < 0 else groups[expert].b
                made.append(Group(group.number, group.a[best == expert], b, at))
                count = np.count_nonzero(best == expert)
                moved += [f"{count} rows of group {group.number} by b[{expert}]"] * (expert >= 0)
        if moved:
            message = (
                f"rows are multiplied by another group's matrix ({', '.join(moved[:3])}"
                f"{', ...' * (len(moved) > 3)}): check the groups' offsets, and the empty ones"
            )
            layout = replace(problem.layout, groups=made)
            yield Mistake("group_mapping", message, replace(problem, layout=layout))
        first = self._own["a"].descale
        first = first.reshape(-1, first.shape[-1])
        made = [replace(g, a=replace(g.a, descale=first[: len(g.a.descale)])) for g in groups]
        message = "a's descales start anew in each group: add the group's first row to their index"
        yield Mistake(
            "scale_layout", message, replace(problem, layout=replace(problem.layout, groups=made))
        )
        for step, which in (
            (None, "the first group's"),
            (-1, "the previous group's"),
            (1, "the next group's"),
        ):
            donors = [
                groups[0 if step is None else (g.number + step) % len(groups)] for g in groups
            ]
            made = [
                replace(g, b=replace(g.b, descale=donor.b.descale))
                for g, donor in zip(groups, donors, strict=True)
            ]
            message = f"b's descales are {which}: add the group's offset to their pointer"
            layout = replace(problem.layout, groups=made)
            yield Mistake("group_mapping", message, replace(problem, layout=layout))


def _is_fp8(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.name.startswith("float8")


def _misread(x: Any, own: Operand) -> Iterator[tuple[str, str, Operand]]:
    if x is None or own.format is None:
        return
    x = x if isinstance(x, Quantized) else Quantized(x, 1.0, own.format)
    for words, format, values in misread_codes(x):
        yield "format_mixup", words, replace(own, codes=values, format=format)
    by_row = replace(x.blocks, shape=(*x.shape[:-1], 1))
    for kind, words, descales in misread_descales(x):
        spread = np.broadcast_to(by_row.spread(descales.astype(np.float64)), own.descale.shape)
        yield kind, words, replace(own, descale=spread)
