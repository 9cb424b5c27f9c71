"""Pair the calls of two models by name, and the tensors of two calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor

from ...check.running import parameters_of
from ...reference.numerics.arrays import dtype_name
from ..report import listed
from .recording import ROOT, Call, Recording
from .values import are_alike, is_mask, is_plain


class Slot(NamedTuple):
    """The place of one tensor in `Call.tensors`."""

    call: Call
    part: str
    path: str

    @property
    def tensor(self) -> Tensor:
        return self.call.tensors[self.part][self.path]


Slots = tuple[Slot, Slot]  # as in every pair here, the reference's comes first


@dataclass(eq=False)
class Pair:
    """Two calls that can be given the same input. `paths` has, for each part of `Call.tensors`, the
    model's path for each of the reference's that has one.

    If it is `replaceable`, its recorded result may stand in for it while its caller is judged.
    """

    name: str
    calls: tuple[Call, Call]
    paths: Mapping[str, Mapping[str, str]]
    replaceable: bool

    def slots(self, part: str) -> Iterator[Slots]:
        for path, other in self.paths[part].items():
            yield Slot(self.calls[0], part, path), Slot(self.calls[1], part, other)

    def unmatched(self, part: str, side: int) -> dict[str, Tensor]:
        matched = {slots[side].path for slots in self.slots(part)}
        return {p: x for p, x in self.calls[side].tensors[part].items() if p not in matched}


def pair_calls(
    reference: Recording, model: Recording, whole: Sequence[str]
) -> tuple[list[Pair], dict[str, str]]:
    """The pairs, in the order in which the reference's calls ended, and for each module that is in
    none, the reason. Modules inside one that matches a pattern in `whole` are left out."""
    sides = {"reference": reference, "model": model}
    counts = [Counter(call.name for call in x.calls.values()) for x in sides.values()]
    names = [set(x.names.values()) for x in sides.values()]
    called = counts[0] | counts[1]
    wholes = {name for name in called if matches(name, whole)}
    inside = {name for name in names[0] | names[1] if wholes & _ancestors(name)}
    unpaired = {
        name: f"only in the {side}"
        for side, x in sides.items()
        for name in x.names.values()
        if name not in names[0] or name not in names[1]
    }
    parents = {x for name in called for x in _ancestors(name)}
    for name in reference.names.values():
        if name not in called and name not in parents:
            unpaired.setdefault(name, "called by neither model")
    pairs = []
    for name in called:
        if name not in unpaired and counts[0][name] != counts[1][name]:
            unpaired[name] = (
                f"called {_times(counts[0][name])} by the reference "
                f"and {_times(counts[1][name])} by the model"
            )
    for key, call in reference.calls.items():
        if call.name in unpaired or call.name in inside:
            continue
        twin = model.calls[key]
        paths = {part: _paired(x, twin.tensors[part]) for part, x in call.tensors.items()}
        pair = Pair(key, (call, twin), paths, not (call.overwrites or twin.overwrites))
        if not (why := _obstacle(pair)):
            pairs.append(pair)
        elif key == ROOT:
            raise ValueError(f"model must match reference_model as a whole, but it {why}")
        else:
            unpaired[key] = why
    return pairs, {name: why for name, why in unpaired.items() if name not in inside}


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def chosen_pairs(pairs: Sequence[Pair], patterns: Sequence[str] | None) -> set[Pair]:
    """Those of the modules that match, and of all that these hold or call. None chooses all."""
    if patterns is None:
        return set(pairs)
    calls = [pair.calls[0] for pair in pairs]
    held = {x for x in calls if matches(x.name, patterns)}
    names = {x.name for x in held}
    held |= {x for x in calls if names & _ancestors(x.name)}
    inside = held.union(*(x.beneath() for x in held))
    return {pair for pair in pairs if pair.calls[0] in inside}


def _ancestors(name: str) -> set[str]:
    return {ROOT, *(name[:i] for i, x in enumerate(name) if x == ".")} - {name}


def _times(count: int) -> str:
    return {0: "never", 1: "once"}.get(count, f"{count} times")


def _paired(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, str]:
    """By path. The rest go in order, as twins may name their arguments differently."""
    rest = [path for path in theirs if path not in ours]
    found = {}
    for path, x in ours.items():
        for other in [path] if path in theirs else rest:
            if are_alike(x, theirs[other]):
                found[path] = other
                rest = [p for p in rest if p != other]
                break
    return found


def _obstacle(pair: Pair) -> str | None:
    """Why the two calls cannot be compared, if so.

    Each side may keep masks and indices of its own, as attention's backends do. It may not keep an
    activation, which has errors from earlier modules. And a module must not be blamed for the
    options that its caller gave it, or for its caller's `no_grad`.
    """
    lone = [pair.unmatched("inputs", side).values() for side in (0, 1)]
    for x in (*lone[0], *lone[1]):
        if not is_plain(x) or (x.is_floating_point() and not is_mask(x)):
            return f"is given {_forms(lone[1])} where the reference has {_forms(lone[0])}"
    ours, theirs = (_options(call) for call in pair.calls)
    for name in [*pair.calls[0].arguments, *pair.calls[1].arguments]:
        if name in ours and name in theirs and ours[name] != theirs[name]:
            return f"is given {name}={theirs[name]!r} where the reference has {ours[name]!r}"
    outputs = [call.tensors["outputs"] for call in pair.calls]
    trained = pair.calls[0].grad_enabled and any(x.requires_grad for x in outputs[0].values())
    if trained and not pair.calls[1].grad_enabled:
        return "is called with gradients off where the reference has them on"
    for side in (0, 1):
        for path in list(outputs[side])[:1]:
            if path in pair.unmatched("outputs", side):
                forms = [_forms(x.values()) for x in outputs]
                return f"returns {forms[1]} where the reference has {forms[0]}"
    return None


def _options(call: Call) -> dict[str, Any]:
    defaults = {name: x.default for name, x in parameters_of(call.module).items()}
    plain = (bool, int, float, str, type(None))
    return {name: x for name, x in (defaults | call.arguments).items() if type(x) in plain}


def _forms(tensors: Iterable[Tensor]) -> str:
    def form(x: Tensor) -> str:
        if not is_plain(x):
            return f"a {'nested tensor' if x.is_nested else type(x).__name__}"
        return f"{dtype_name(x)}{list(x.shape)}"

    return listed(map(form, tensors)) or "nothing"
