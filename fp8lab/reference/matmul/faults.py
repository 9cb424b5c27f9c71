"""A matmul done wrong, in the ways that kernels get it wrong."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..arrays import Array
from ..casts import round_to, step_at
from ..expected import Expected, Place
from ..formats import BF16, FP16, Format
from ..misreadings import misread_codes, misread_descales
from ..quantized import Quantized
from ..suspects import Clue, Fault, Suspects, distinct_tiles, with_ratios
from .operands import Operand, read_operand, step_depth
from .problem import Group, Layout, Problem
from .solve import solve

Edit = Callable[[Operand, Operand], tuple[Operand, Operand]]
_FITTED_COLUMNS = 8
_SLIGHT = 0.2


@dataclass(frozen=True)
class Mistake:
    """The `problem` that the kernel solves instead, with each group's operands after an `edit`.
    `narrow_sum` rounds every so many products: the sum as "values" or "codes", or each "part"."""

    kind: str
    message: str
    problem: Problem
    edit: Edit | None = None
    narrow_sum: tuple[Format, int, str] | None = None


def diagnosed(
    problem: Problem, a: Any, b: Any, lay_out: Callable[[Operand, Operand], Layout]
) -> dict[str, Expected]:
    """`solve`, with the suspects. `lay_out` makes the problem's layout of other operands."""
    found = solve(problem)
    found["out"].name, found["out"].suspects = "out", MatmulSuspects(problem, a, b, lay_out)
    return found


class MatmulSuspects(Suspects):
    def __init__(
        self, problem: Problem, a: Any, b: Any, lay_out: Callable[[Operand, Operand], Layout]
    ) -> None:
        self.problem, self.lay_out = problem, lay_out
        self.given = {
            name: x.to_numpy() if isinstance(x, Quantized) else np.copy(x) if _is_fp8(x) else None
            for name, x in (("a", a), ("b", b))
        }

    def faults(self, clue: Clue) -> Iterator[Fault]:
        right = _glance(Mistake("", "", self.problem), clue)
        error = np.abs(clue.actual["out"][clue.index] - right)
        slight = np.median(error) < _SLIGHT * np.median(np.abs(right)) or not np.median(error)
        kinds = (self._sums(slight), self._epilogues(), self._misreadings(), self._groups(clue))
        for mistake in (mistake for kind in kinds for mistake in kind):
            glance, results = partial(_glance, mistake, clue), partial(_results, mistake)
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
        if not all(x is not None for x in self.given.values()):
            return
        own = {name: read_operand(x, name) for name, x in self.given.items()}
        ways: dict[tuple[str, str, int], dict[str, Operand]] = defaultdict(dict)
        for name, x in self.given.items():
            seen = Counter[str]()
            for kind, words, operand in _misread(x, name):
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
        experts = np.concatenate([_values(group.b[columns]) for group in groups])
        for group in groups:
            rows = np.arange(actual.size // actual.shape[-1]).reshape(actual.shape[:-1])[group.rows]
            guesses = (_values(group.a) @ experts.T).reshape(len(rows), len(groups), len(columns))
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


def _misread(x: Any, name: str) -> Iterator[tuple[str, str, Operand]]:
    own = read_operand(x, name)
    if own.format is None:
        return
    x = x if isinstance(x, Quantized) else Quantized(x, 1.0, own.format)
    for words, format, values in misread_codes(x):
        yield "format_mixup", words, replace(own, codes=values, format=format)
    by_row = replace(x.blocks, shape=(*x.shape[:-1], 1))
    for kind, words, descales in misread_descales(x):
        spread = np.broadcast_to(by_row.spread(descales.astype(np.float64)), own.descale.shape)
        yield kind, words, replace(own, descale=spread)


def _values(x: Operand) -> Array:
    depth = x.codes.shape[1]
    return x.codes * (np.repeat(x.descale, x.deep, 1)[:, :depth] if x.deep else x.descale)


def _product(mistake: Mistake, a: Operand, b: Operand) -> tuple[Array, Array]:
    """With the step of the roundings on the way."""
    if mistake.narrow_sum is None:
        return _values(a) @ _values(b).T, np.zeros(())
    format, tile, what = mistake.narrow_sum
    total, largest = np.zeros(()), np.zeros(())
    if a.deep or b.deep:
        tile = min(tile, step_depth(a, b))
    for at in range(0, a.codes.shape[1], tile):
        unit = a.descale_at(at)[:, None] * b.descale_at(at)
        part = a.codes[:, at : at + tile].astype(np.float64) @ b.codes[:, at : at + tile].T
        if what == "part":
            total = total + round_to(part, format) * unit
            largest = np.hypot(largest, step_at(round_to(part, format), format) * unit / 2)
        else:
            grid = unit if what == "codes" else np.ones(())
            total = round_to((total + part * unit) / grid, format) * grid
            largest = np.maximum(largest, step_at(total / grid, format) * np.abs(grid))
    return total, largest


def _edited(mistake: Mistake) -> Problem:
    if mistake.edit is None:
        return mistake.problem
    layout = mistake.problem.layout
    groups = [Group(g.number, *mistake.edit(g.a, g.b), g.rows) for g in layout.groups]
    return replace(mistake.problem, layout=replace(layout, groups=groups))


def _glance(mistake: Mistake, clue: Clue) -> Array:
    problem, columns = mistake.problem, clue.index[-1][0]
    leading = problem.layout.shape[:-1]
    wanted = np.ravel_multi_index([axis[:, 0] for axis in clue.index[:-1]], leading)
    values, numbers = np.zeros(clue.index[0].shape), np.arange(np.prod(leading)).reshape(leading)
    for group in problem.layout.groups:
        _, into, rows = np.intersect1d(wanted, numbers[group.rows], return_indices=True)
        if len(rows):
            a, b = group.a[rows], group.b[columns]
            values[into] = _product(mistake, *(mistake.edit(a, b) if mistake.edit else (a, b)))[0]
    bias = problem.epilogue.bias
    return replace(problem.epilogue, bias=None if bias is None else bias[columns]).emulated(values)[
        1
    ]


def _results(mistake: Mistake, places: Sequence[tuple[str, Place]]) -> dict[str, Expected]:
    problem = _edited(mistake)
    numbers = {place.get("group") for _, place in places}
    out = solve(problem, numbers.pop() if len(numbers) == 1 else None)["out"]
    if mistake.narrow_sum and out.noise is not None:
        # The tensor core's own errors decide some of the roundings.
        out.exact, out.noise = out.exact.copy(), out.noise.copy()
        for group in problem.layout.groups:
            total, step = _product(mistake, group.a, group.b)
            out.exact[group.rows] = problem.epilogue.emulated(total)[1]
            step = step * abs(problem.epilogue.out_scale)
            out.noise[group.rows] = np.hypot(out.noise[group.rows], step)
    return {"out": out}
