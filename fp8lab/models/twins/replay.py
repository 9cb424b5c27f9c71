"""Run a module's own code again: what it computes itself, round the modules that it calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...check import compare_kernel
from ...check.running import parameters_of
from .pairing import Pair, Slot, Slots
from .recording import ROOT, Call, Recording, intercepted, named_arguments, run
from .values import are_alike, is_mask, mapped, scratch_state, shared, tensors_in

# A replay has repeated a call if it is within this many of its dtype's epsilon, as sums on a GPU
# come in any order. This decides what is judged together, and never a verdict.
_REPEATS = 8
# The gradients of a module's weights are judged in about this many numbers at most. Each costs some
# 200 bytes, and the size of a weight, unlike that of an activation, is not the user's choice.
_MOST_ELEMENTS = 1 << 20
_KEYWORDS = parameters_of(compare_kernel).keys()  # which no input may be named after


class OwnCode:
    """A pair of calls as two functions of the same tensors, for `compare_kernel`.

    The inner calls that are `replaced` do not run. Their results become inputs of the functions,
    and their arguments become outputs. So a module is blamed for nothing that they do, and each
    line of a model is judged once. The other inner calls are `included`.

    given: the inputs, by name.
    weights: the parameters and buffers that both sides hold, up to rounding. They are inputs too.
    wanted: the outputs, by name. The gradients follow them.
    """

    def __init__(
        self, pair: Pair, replaceable: Mapping[Call, Pair], recordings: Sequence[Recording]
    ) -> None:
        self.pair, self._recordings = pair, recordings
        self.replaced = _replaced(pair, replaceable)
        self._closed = {call for inner in self.replaced for call in inner.calls}
        self._met = [list(call.beneath(self._closed)) for call in pair.calls]
        self.included = [call for calls in self._met for call in calls if call not in self._closed]
        self._modules = [self._own_modules(side) for side in (0, 1)]
        self.given: dict[str, Slots] = {}
        self.wanted: dict[str, Slots] = {}
        self.weights: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self.unequal: dict[str, tuple[Tensor, Tensor]] = {}  # weights with other values
        self.lone: list[str] = []  # the parameters that have a gradient only in the reference
        self.misfit = False  # whether some run gave a replaced call other shapes than it had
        self._find_tensors()
        self._find_weights()
        self._masks = {
            name
            for name, (a, b) in self.wanted.items()
            if is_mask(a.tensor) and is_mask(b.tensor) and a.tensor.any()
        }

    def inputs(self) -> dict[str, Tensor]:
        """The reference's values, which no earlier fault of the model has spoiled."""
        found = {name: shared(a.tensor, b.tensor) for name, (a, b) in self.given.items()}
        for name, ((a, b), *_) in self.weights.items():
            found[name] = min(b, a, key=lambda x: x.itemsize).detach().to(b.device)
        return found

    def with_equal_weights(self) -> OwnCode:
        """The same code, in which both sides are given one side's values of the `unequal` ones."""
        other = copy(self)
        added = {self._free(name): [pair] for name, pair in self.unequal.items()}
        other.weights, other.unequal = self.weights | added, {}
        return other

    def douts(self) -> dict[str, Tensor]:
        """The gradients that the outputs had in the reference's backward pass."""
        known = self._recordings[0].gradients
        slots = {name: x for name, x in self.wanted.items() if x[0].tensor in known}
        return {name: shared(known[a.tensor], b.tensor) for name, (a, b) in slots.items()}

    def repeats(self) -> bool:
        """Whether each side, given its own inputs, does again what it did in the whole model. It
        does not if it depends on more than its arguments, or if its inner calls have effects."""
        for side, call in enumerate(self.pair.calls):
            own = {name: slots[side].tensor.detach().clone() for name, slots in self.given.items()}
            found = self.run(side, own, self.wanted)
            for name, slots in self.wanted.items() if call.drawn is None else ():
                if not _is_close(found[name], self._comparable(name, slots[side].tensor)):
                    return False
        return True

    def run(
        self,
        side: int,
        inputs: Mapping[str, Tensor],
        names: Collection[str] | None = None,
        douts: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """The outputs, and with `douts` the gradients. Those in `names` are given even if they are
        not there to be had: an output raises `LookupError`, and a gradient is zero."""
        leaves = {
            name: inputs[name].to(like[side]).detach().requires_grad_()
            for name, like in self._leaves().items()
            if douts
        }
        tensors, call = {**inputs, **leaves}, self.pair.calls[side]
        given = {slots[side]: tensors[name] for name, slots in self.given.items()}
        wanted = {slots[side]: name for name, slots in self.wanted.items()}
        found: dict[str, Tensor] = {}

        def filled(of: Call, part: str, value: Any, path: str = "") -> Any:
            def fill(path: str, x: Tensor) -> Tensor:
                x = given.get(Slot(of, part, path), x).to(x)
                return x.clone() if part == "outputs" or path in of.tensors["written"] else x

            return mapped(value, fill, path)

        def collect(of: Call, part: str, value: Any, path: str = "") -> None:
            for place, x in tensors_in(value, path).items():
                if (name := wanted.get(Slot(of, part, place))) and name not in found:
                    found[name] = x.clone() if part == "inputs" else x

        # Activation checkpointing makes the same calls again in the backward pass.
        turns = {module: cycle(calls) for module, calls in self._turns(side).items()}

        def stand_in(module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            inner, arguments = next(turns[module]), named_arguments(module, args, kwargs)
            if inner not in self._closed:
                return run(module, arguments, len(args))
            for path, x in tensors_in(arguments).items():
                if path in arguments and x.shape != inner.tensors["inputs"].get(path, x).shape:
                    self.misfit = True
                    raise LookupError(f"{inner.name} is given another shape than was recorded")
            collect(inner, "inputs", arguments)
            return filled(inner, "outputs", inner.result, "out")

        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(call.grad_enabled))
            weights = {
                pair[side]: tensors[name].to(pair[side])
                for name, pairs in self.weights.items()
                for pair in pairs
                if name in tensors
            }
            stack.enter_context(scratch_state(self._modules[side], weights))
            stack.enter_context(intercepted(list(turns), stand_in))
            arguments = filled(call, "inputs", call.arguments)
            with ExitStack() as casting:
                for device, dtype in call.autocast.items():
                    casting.enter_context(torch.autocast(device, dtype, cache_enabled=False))
                collect(call, "outputs", run(call.module, arguments, call.positional), "out")
            collect(call, "written", arguments)
            results = {name: self._comparable(name, found.get(name)) for name in self.wanted}
            gradients = _gradients(found, leaves, douts or {})
        most_rows = -(
            -sum(leaves[x].numel() for x in leaves if x in self.weights) // _MOST_ELEMENTS
        )
        for name, x in gradients.items():
            label = f"d{name}" if name.isidentifier() else f"d({name})"
            rows = min(most_rows, leaves[name].shape[:-1].numel()) if name in self.weights else 1
            label += f" in sums of {rows} rows" * (rows > 1)
            if (x is not None) if names is None else (label in names):
                results[label] = _summed(torch.zeros_like(leaves[name]) if x is None else x, rows)
        return results

    def _comparable(self, name: str, x: Tensor | None) -> Tensor:
        """A copy that no backward pass can write over. Each dtype masks with a number of its own,
        so masks are compared by what they keep."""
        if x is None or x.shape != self.wanted[name][0].tensor.shape:
            raise LookupError(f"it does not give {name} again")
        return x == 0 if name in self._masks else x.detach().clone()

    def _leaves(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The inputs that have gradients, as each side had them."""
        given = {n: (a.tensor, b.tensor) for n, (a, b) in self.given.items()}
        trained = {n: (a, b) for n, ((a, b), *_) in self.weights.items() if b.requires_grad}
        return {name: pair for name, pair in (given | trained).items() if pair[0].requires_grad}

    def _turns(self, side: int) -> dict[Module, list[Call]]:
        """All the calls to come of each module that has one replaced."""
        turns = defaultdict(list)
        for call in self._met[side]:
            turns[call.module].append(call)
        return {module: calls for module, calls in turns.items() if self._closed & set(calls)}

    def _own_modules(self, side: int) -> list[Module]:
        """Those whose weights the code may read. A fused kernel reads them with no call."""
        idle = {inner.calls[side].module for inner in self.replaced}

        def tree(module: Module) -> Iterator[Module]:
            yield module
            for child in module.children():
                if child not in idle:
                    yield from tree(child)

        running = [self.pair.calls[side], *(x for x in self._met[side] if x not in self._closed)]
        return list(dict.fromkeys(x for call in running for x in tree(call.module)))

    def _find_tensors(self) -> None:
        """A tensor that both sides only hand on needs no judging, unless it is the first output."""
        known: set[tuple[int, ...]] = set()

        def add(into: dict[str, Slots], of: Pair, part: str, always: bool = False) -> None:
            prefix = "" if of is self.pair else f"{self._relative(of.name)}."
            for slots in of.slots(part):
                identity = tuple(id(slot.tensor) for slot in slots)
                if always or identity not in known:
                    name = prefix + slots[0].path
                    while name in into or name in _KEYWORDS:
                        name += "_"
                    into[name] = slots
                known.add(identity)

        add(self.given, self.pair, "inputs", always=True)
        handed: dict[str, Slots] = {}
        for inner in self.replaced:
            add(handed, inner, "inputs")
            add(self.given, inner, "outputs", always=True)
            add({}, inner, "written")
        for slots in list(self.pair.slots("outputs"))[:1]:
            known.discard(tuple(id(slot.tensor) for slot in slots))
        add(self.wanted, self.pair, "outputs")
        add(self.wanted, self.pair, "written")
        self.wanted = {name: x for name, x in (self.wanted | handed).items() if x[0].tensor.numel()}

    def _find_weights(self) -> None:
        ours, theirs = (
            {
                self._relative(f"{recording.names[module]}.{key}"): x
                for module in modules
                if module in recording.names and not isinstance(module, torch.jit.ScriptModule)
                for key, x in (*module._parameters.items(), *module._buffers.items())
                if x is not None
            }
            for recording, modules in zip(self._recordings, self._modules, strict=True)
        )
        names: dict[Tensor, str] = {}  # weights that either side ties are one input
        for name, a in ours.items():
            b = theirs.get(name)
            if b is not None and are_alike(a, b):
                narrow, wide = sorted((a, b), key=lambda x: x.itemsize)
                if torch.equal(narrow, wide.to(narrow)) or torch.equal(narrow.to(wide), wide):
                    names[a] = names[b] = names.get(a) or names.get(b) or self._free(name)
                    self.weights.setdefault(names[a], []).append((a, b))
                    self.lone += [name] * (a.requires_grad and not b.requires_grad)
                    continue
                self.unequal[name] = a, b
            self.lone += [name] * a.requires_grad

    def _free(self, weight: str) -> str:
        return weight + "_" * (weight in self.given or weight in _KEYWORDS)

    def _relative(self, name: str) -> str:
        return name.removeprefix(f"{ROOT}.").removeprefix(f"{self.pair.calls[0].name}.")


def _replaced(pair: Pair, replaceable: Mapping[Call, Pair]) -> list[Pair]:
    """The outermost pairs that both sides call from inside this one."""
    closed = {x for call in pair.calls for x in call.beneath() if x in replaceable}
    while True:
        met = [x for call in pair.calls for x in call.beneath(closed) if x in closed]
        reached = set(met)
        if not (alone := {x for x in met if not reached.issuperset(replaceable[x].calls)}):
            return list(dict.fromkeys(replaceable[x] for x in met))
        closed -= alone


def _summed(x: Tensor, rows: int) -> Tensor:
    """Sums of neighbouring rows, so that every element counts. Each row of a sum has a factor of
    its own, so that their order counts too. Rows that are left over stay as they are."""
    if rows <= 1:
        return x
    x = x.flatten(0, -2).float()
    head, rest = x.tensor_split([len(x) // rows * rows])
    factors = torch.linspace(1, 2, rows, device=x.device)[:, None]
    return torch.cat([(head.unflatten(0, (-1, rows)) * factors).sum(1), rest])


def _is_close(a: Tensor, b: Tensor) -> bool:
    if not a.is_floating_point():
        return torch.equal(a, b)
    limit = _REPEATS * torch.finfo(a.dtype).eps
    a, b = (x.detach().double().nan_to_num(0, 0, 0) for x in (a, b))
    return bool((a - b).norm() <= limit * b.norm())


def _gradients(
    outputs: Mapping[str, Tensor], leaves: Mapping[str, Tensor], douts: Mapping[str, Tensor]
) -> dict[str, Tensor | None]:
    names = [name for name in douts if outputs[name].requires_grad]
    if not (names and leaves):
        return dict.fromkeys(leaves)
    given = [douts[name].to(outputs[name], copy=True) for name in names]
    outs = [outputs[name] for name in names]
    found = torch.autograd.grad(outs, list(leaves.values()), given, allow_unused=True)
    return dict(zip(leaves, found, strict=True))
