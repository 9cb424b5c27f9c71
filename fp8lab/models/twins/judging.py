"""Record two models, and judge their pairs of calls in order."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...check import Report, compare_kernel
from ...check.traced.arguments import Arguments
from ...check.traced.real_run import run_for_real
from ...reference.contract.sites import percent
from ...reference.cores.models import TensorCore
from ...reference.numerics.formats import Format
from ...reference.numerics.working import with_progress
from ...trace.program import result_of, seeded
from ...trace.sites import relative_errors
from ..report import ModelReport, ModuleResult, listed
from .pairing import Pair, chosen_pairs, matches, pair_calls
from .recording import ROOT, Call, Recording, module_names, named_arguments, record
from .replay import OwnCode
from .values import is_mask, is_plain, mapped, scratch_state, tensors_in
from .weights import blamed_on_weights

# The search for each one's cause takes seconds, and one mistake is often in every layer.
MOST_WRONG = 3


@dataclass(frozen=True)
class Settings:
    """As `compare_models` takes them."""

    dout: Any
    precision: Format | None
    logic: bool | None
    core: TensorCore
    layers: Sequence[str] | None
    whole: Sequence[str]


def compare(
    models: Sequence[Module], inputs: Sequence[Any], options: Mapping[str, Any], settings: Settings
) -> ModelReport:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        if "torch._dynamo" in sys.modules:  # otherwise nothing has been compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        root = next(iter(module_names(models[0])))
        arguments = Arguments(named_arguments(root, inputs, options), [])
        recordings = []
        for model in models:
            given = _as_taken_by(model, models, arguments.given, settings.dout is not None)
            call = partial(record, model, positional=len(inputs), dout=settings.dout)
            recordings.append(run_for_real(call, Arguments(given, []), stack, settings.core)[0])
        if settings.dout is not None and not recordings[0].gradients:
            raise TypeError(
                "dout must be left out, as reference_model's output has no gradient: it needs a "
                "float input or a parameter with requires_grad"
            )
        pairs, unpaired = pair_calls(recordings[0], recordings[1], settings.whole)
        for argument, patterns in (("layers", settings.layers or ()), ("whole", settings.whole)):
            for pattern in patterns:
                if not any(matches(pair.calls[0].name, [pattern]) for pair in pairs):
                    raise ValueError(
                        f"{argument} must match modules that both models call, such as "
                        f"{listed([pair.name for pair in pairs])}, got {pattern!r}"
                    )
        # One module's code may write into the state of another.
        stack.enter_context(scratch_state({x for model in models for x in model.modules()}))
        stack.enter_context(seeded(arguments.seeds))
        judge = _Judge(recordings, settings, unpaired, arguments.seeds)
        chosen = chosen_pairs(pairs, settings.layers)
        for pair in with_progress(pairs, "judging {} modules"):
            judge.add(pair, pair in chosen)
    notes = list(_differences(models[0], models[1], settings.dout is not None))
    if judge.zero_douts:
        why = "the gradients were not judged, as the dout that arrives there is all zeros"
        notes.append(f"{listed(judge.zero_douts)}: {why}")
    return ModelReport.of_modules(judge.results, unpaired, notes)


def _as_taken_by(
    model: Module, models: Sequence[Module], arguments: Mapping[str, Any], backward: bool
) -> dict[str, Any]:
    """Where the models differ in device or dtype, each gets the inputs in its own. As in
    `compare_kernel`, the gradients are of the inputs that require one, or else of all floats."""

    def first_weight(x: Module) -> Tensor | None:
        return next((w for w in x.parameters() if w.is_floating_point() and w.itemsize > 1), None)

    weights = [w for w in map(first_weight, models) if w is not None]
    own, dtypes, devices = (
        first_weight(model),
        {w.dtype for w in weights},
        {w.device for w in weights},
    )
    chosen = any(getattr(x, "requires_grad", False) for x in arguments.values())

    def is_data(x: Tensor) -> bool:
        return x.is_floating_point() and x.itemsize > 1 and not is_mask(x)

    # A third dtype is kept if it stands beside one of the models' own, as that of positions may.
    given = {x.dtype for x in tensors_in(arguments).values() if is_plain(x) and is_data(x)}
    if len(dtypes) > 1 and not given & dtypes:
        dtypes |= given

    def convert(path: str, x: Tensor) -> Tensor:
        leaf = backward and (x.requires_grad or (path in arguments and is_data(x) and not chosen))
        x = x.detach().clone() if x.is_inference() else x.detach()
        if own is not None:
            x = x.to(
                own.device if x.device in devices else None,
                own.dtype if x.dtype in dtypes else None,
            )
        return x.requires_grad_(leaf)

    return mapped(arguments, convert)


@dataclass
class _Judge:
    recordings: Sequence[Recording]
    settings: Settings
    unpaired: dict[str, str]
    seeds: Mapping[torch.device, Tensor]
    results: dict[str, ModuleResult] = field(default_factory=dict)
    zero_douts: list[str] = field(default_factory=list)  # the modules that only zeros come back to
    _replaceable: dict[Call, Pair] = field(default_factory=dict)
    _wrong: dict[Call, str] = field(default_factory=dict)  # by the reference's call

    def add(self, pair: Pair, chosen: bool) -> None:
        """Call this for the inner calls first."""
        if chosen:
            for code in self._smallest_first(pair):
                if self._settled_by(code):
                    break
        if pair.replaceable:
            self._replaceable |= dict.fromkeys(pair.calls, pair)

    def _smallest_first(self, pair: Pair) -> Iterator[OwnCode]:
        """With all inner calls replaced, then with those that take all of the rows, then with none.
        The rows that an expert takes depend on the data, so its recorded result may not fit."""

        def rows(x: Pair) -> list[int]:
            return [a.tensor.shape[:-1].numel() for a, _ in x.slots("inputs")][:1]

        yield OwnCode(pair, self._replaceable, self.recordings)
        dense = {call: x for call, x in self._replaceable.items() if rows(x) == rows(pair)}
        yield OwnCode(pair, dense, self.recordings)
        yield OwnCode(pair, {}, self.recordings)

    def _settled_by(self, code: OwnCode) -> bool:
        """False if the code needs more from the calls that are replaced than their results."""
        pair = code.pair
        try:
            repeats = code.repeats()
            if code.replaced and not repeats:
                return False
            inputs, douts = code.inputs(), code.douts()
            with seeded(self.seeds):
                ours = code.run(0, inputs, None, douts)
            with seeded(self.seeds):
                theirs = code.run(1, inputs, ours, douts)
        except Exception as error:
            if code.replaced:
                return False
            if pair.name == ROOT:
                raise
            first = str(error).strip().partition("\n")[0]
            self.unpaired[pair.name] = f"fails when run alone: {type(error).__name__}: {first}"
            pair.replaceable = False
            return True
        pair.replaceable &= repeats
        if code.wanted:
            result = self._judged(code, (ours, theirs))
            if code.misfit and result.report is not None and result.report.logic == "not run":
                return False
            self.results[pair.name] = result
            if douts and not any(x.any() for x in douts.values()):
                self.zero_douts.append(pair.name)
            self._wrong |= {pair.calls[0]: pair.name} if result.is_wrong else {}
        return True

    def _judged(self, code: OwnCode, real: Sequence[Mapping[str, Tensor]]) -> ModuleResult:
        pair, (ours, theirs) = code.pair, code.pair.calls
        errors = {name: _error(x, real[1][name]) for name, x in real[0].items()}
        forward = [x for name, x in errors.items() if name in code.wanted and x is not None]
        backward = [x for name, x in errors.items() if name not in code.wanted and x is not None]
        first = next(iter(code.wanted.values()))
        result = ModuleResult(
            type(theirs.module).__name__,
            own=max(forward, default=None),
            built_up=_error(first[0].tensor, first[1].tensor),
            own_backward=max(backward, default=None),
            built_up_backward=self._built_up_backward(pair) if backward else None,
            includes=tuple(dict.fromkeys(call.name for call in code.included)),
            not_checked=(*pair.unmatched("outputs", 0), *self._lone(code)),
        )
        if wrong := [self._wrong[x] for x in code.included if x in self._wrong]:
            return replace(result, why=f"it cannot be run apart from {wrong[0]}, which is wrong")
        if len(self._wrong) >= MOST_WRONG:
            return replace(result, why=f"{MOST_WRONG} are wrong already. layers= chooses others")
        report = self._report(code, list(real[0]), bool(backward))
        if report.findings and _draw_differently(ours, theirs):
            return replace(
                result, why="the sides differ, and both draw random numbers: call eval()"
            )
        if report.findings and code.unequal and self._passes_with_equal_weights(code, real[0]):
            report = blamed_on_weights(report, code.unequal)
        if report.findings:
            report = replace(report, notes=(*_hints(code), *report.notes))
        return result.with_report(report)

    def _passes_with_equal_weights(self, code: OwnCode, names: Collection[str]) -> bool:
        backward = any(name not in code.wanted for name in names)
        try:
            return self._report(code.with_equal_weights(), list(names), backward).ok
        except Exception:  # one side's code may not take the other's values, such as its indices
            return False

    def _report(self, code: OwnCode, names: Sequence[str], backward: bool) -> Report:
        def function(side: int) -> Any:
            def call(dout: Any = None, **inputs: Tensor) -> dict[str, Tensor]:
                return code.run(side, inputs, names, dout)

            return call

        # compare_kernel knows torch code by its tensor arguments.
        inputs: dict[str, Any] = code.inputs() or {"unused": torch.zeros(())}
        inputs |= {"dout": code.douts(), "grad": "returned"} if backward else {}
        inputs |= {key: getattr(self.settings, key) for key in ("precision", "logic", "core")}
        return compare_kernel(function(0), function(1), **inputs)

    def _built_up_backward(self, pair: Pair) -> float | None:
        """That of the first input that has a gradient, or else of the output."""
        ours, theirs = (x.gradients for x in self.recordings)
        for a, b in (*pair.slots("inputs"), *pair.slots("outputs")):
            if a.tensor in ours:
                x = ours[a.tensor]
                return _error(x, theirs.get(b.tensor, torch.zeros_like(x)))
        return None

    def _lone(self, code: OwnCode) -> list[str]:
        """What the reference gives and the model does not, beside its outputs."""
        call = code.pair.calls[0]
        inner = {id(x) for other in call.inner for x in other.tensors["written"].values()}
        written = code.pair.unmatched("written", 0).items()
        paths = [path for path, x in written if path not in call.arguments and id(x) not in inner]
        return paths + ([f"d({name})" for name in code.lone] if code.douts() else [])


def _error(reference: Tensor, model: Tensor) -> float | None:
    """The rms error over the reference's rms, or None for integers."""
    return relative_errors({"": result_of(model)}, {"": result_of(reference)}).get("")


def _draw_differently(a: Call, b: Call) -> bool:
    """A module that alone draws random numbers, to round by them, is judged as any other."""
    if a.drawn is None or b.drawn is None:
        return False
    return type(a.module) is not type(b.module) or not torch.equal(a.drawn, b.drawn)


def _hints(code: OwnCode) -> Iterator[str]:
    """What else differs in a module that is wrong."""
    if len({call.module.training for call in code.pair.calls}) > 1:
        yield "one side is in training mode, and the other is not"
    if code.unequal:
        errors = {name: _error(*tensors) for name, tensors in code.unequal.items()}
        found = [name + (f" (off by {percent(x)})" if x else "") for name, x in errors.items()]
        yield f"the two sides hold other values in {listed(found)}"
    if own := list(code.pair.unmatched("inputs", 0) | code.pair.unmatched("inputs", 1)):
        yield f"each side is given its own {listed(own)}, so the fault may be in the caller"
    if names := list(dict.fromkeys(call.name for call in code.included)):
        yield f"it is judged together with {listed(names)}, so the fault may be there"
    if names := list(dict.fromkeys(call.name for call in code.included if call.overwrites)):
        yield f"on one side or both, an argument is overwritten by {listed(names)}"


def _differences(reference: Module, model: Module, backward: bool) -> Iterator[str]:
    """Notes on the models as wholes."""
    ours, theirs = (dict(x.named_parameters(remove_duplicate=False)) for x in (reference, model))
    first: dict[Tensor, str] = {}
    for name, x in ours.items():
        tied = first.setdefault(x, name)
        if name in theirs and tied in theirs and theirs[name] is not theirs[tied]:
            yield f"the reference ties {name} to {tied}, and the model does not"
    frozen = [n for n, x in ours.items() if x.requires_grad and not theirs.get(n, x).requires_grad]
    if backward and frozen:
        yield f"only the reference has requires_grad, so the model does not train {listed(frozen)}"
    modules = [*reference.modules(), *model.modules()]
    if any(x._compiled_call_impl or "_orig_mod" in x._modules for x in modules):
        yield "compiled modules were run eagerly, so the compiler's code is not judged"
