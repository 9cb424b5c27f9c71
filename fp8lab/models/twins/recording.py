"""Run a model once, and record every call of its modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakTensorKeyDictionary

from ...check.traced.arguments import differ, positional_names
from ...interop.arrays import copy_of
from .values import is_plain, mapped, scratch_state, tensors_in

ROOT = "(model)"
# torch.compile and torch's checkpoint and FSDP wrappers put these into a module's name.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


@dataclass(eq=False)
class Call:
    """One call of a module, with copies of its tensors.

    arguments: by name, as they were before the call. The first ones were `positional`.
    tensors: by path, the "inputs" in the arguments, the "outputs" in the result, and those in the
        arguments that it has "written" or added.
    inner: the calls that it made itself.
    autocast: the dtype of each kind of device for which autocast was on.
    drawn: the random state after the call, if the call changed it.
    """

    name: str
    module: Module
    arguments: dict[str, Any]
    positional: int
    tensors: dict[str, dict[str, Tensor]]
    grad_enabled: bool
    autocast: dict[str, torch.dtype]
    result: Any = None
    inner: list[Call] = field(default_factory=list)
    drawn: Tensor | None = None

    def beneath(self, closed: Container[Call] = ()) -> Iterator[Call]:
        """The calls inside this one, in order, but none that is inside a `closed` one."""
        for call in self.inner:
            yield call
            if call not in closed:
                yield from call.beneath(closed)

    @property
    def overwrites(self) -> bool:
        """Whether it works in place on an argument that is a tensor."""
        return any(path in self.arguments for path in self.tensors["written"])


@dataclass
class Recording:
    """`calls` are in the order in which they ended. A module's second call has "#2" after its
    name. `gradients` has the gradient of each recorded tensor that the backward pass reached."""

    names: dict[Module, str]
    calls: dict[str, Call] = field(default_factory=dict)
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)


def module_names(model: Module) -> dict[Module, str]:
    """A wrapper gives its name to the module that it wraps."""
    by_name = {
        ".".join(x for x in name.split(".") if x not in _WRAPPED) or ROOT: module
        for name, module in model.named_modules()
    }
    return {module: name for name, module in by_name.items()}


def named_arguments(
    module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    return dict(zip(positional_names(module, len(args), kwargs), args, strict=True)) | dict(kwargs)


def run(module: Module, arguments: Mapping[str, Any], positional: int) -> Any:
    """Call a module with its hooks, even if its calls are `intercepted`."""
    items = list(arguments.items())
    return module._call_impl(*(x for _, x in items[:positional]), **dict(items[positional:]))


@contextmanager
def intercepted(modules: Sequence[Module], instead: Callable[..., Any]) -> Iterator[None]:
    """Calls of these modules become `instead(module, args, kwargs)`.

    A hook could not keep a module from running. It would also change the path that torch's own
    layers take, and the user's hooks would lie outside it. So this uses the attribute through
    which `Module.compile` replaces a call.
    """

    def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        return instead(module, args, kwargs)

    with ExitStack() as undo:
        for x in modules:
            undo.enter_context(mock.patch.dict(vars(x), _compiled_call_impl=partial(call, x)))
        yield


def record(model: Module, arguments: Mapping[str, Any], positional: int, dout: Any) -> Recording:
    """With `dout`, the backward pass is run too. The model and its arguments stay as they are."""
    with ExitStack() as undo:
        undo.enter_context(torch.set_grad_enabled(dout is not None))
        undo.enter_context(scratch_state(model.modules()))
        recorder = _Recorder(model, undo)
        root = next(iter(recorder.recording.names))
        # A leaf of autograd could not be changed in place.
        fresh = mapped(arguments, lambda _, x: x.clone() if x.requires_grad else copy_of(x))
        with intercepted(list(recorder.recording.names), recorder.called):
            result = recorder.call(root, fresh, positional)
        if dout is not None:
            leaves = [*model.parameters(), *tensors_in(arguments).values()]
            _backward(result, [x for x in leaves if x.requires_grad], dout)
    return recorder.recording


class _Recorder:
    def __init__(self, model: Module, undo: ExitStack) -> None:
        self.recording, self._undo = Recording(module_names(model)), undo
        self._copies = WeakTensorKeyDictionary()
        self._running: list[Call] = []
        self._counts: Counter[str] = Counter()

    def called(self, module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.call(module, named_arguments(module, args, kwargs), len(args))

    def call(self, module: Module, arguments: dict[str, Any], positional: int) -> Any:
        name, before = self.recording.names[module], mapped(arguments, self._copy)
        inputs = tensors_in(before)
        devices = {x.device.type for x in inputs.values()}
        autocast = {x: torch.get_autocast_dtype(x) for x in devices if torch.is_autocast_enabled(x)}
        call = Call(
            name, module, before, positional, {"inputs": inputs}, torch.is_grad_enabled(), autocast
        )
        state = _random_state(devices)
        self._running.append(call)
        try:
            result = run(module, arguments, positional)
        finally:
            self._running.pop()
        call.result = mapped(result, self._copy, "out")
        after = {path: self._copy(path, x) for path, x in tensors_in(arguments).items()}
        call.tensors["outputs"] = tensors_in(call.result, "out")
        call.tensors["written"] = {p: x for p, x in after.items() if x is not inputs.get(p)}
        call.drawn = None if torch.equal(state, now := _random_state(devices)) else now
        if self._running:
            self._running[-1].inner.append(call)
        self._counts[name] += 1
        count = self._counts[name]
        self.recording.calls[name if count == 1 else f"{name}#{count}"] = call
        return result

    def _copy(self, _: str, x: Tensor) -> Tensor:
        """A tensor has one copy for as long as its bytes stay the same, however many calls get it.
        So the copy's identity tells where a tensor was only handed on."""
        if not is_plain(x):
            return x
        kept = self._copies.get(x)
        if kept is None or kept.shape != x.shape or differ(x, kept):
            whole = 4 * x.numel() * x.itemsize >= x.untyped_storage().nbytes()
            kept = copy_of(x) if whole else x.detach().clone().requires_grad_(x.requires_grad)
            self._copies[x] = kept
            if x.requires_grad:
                self._follow(x, kept)
        return kept

    def _follow(self, x: Tensor, kept: Tensor) -> None:
        """Record x's gradient. A view loses its hook if it is changed in place, and then has its
        part of the gradient of its base."""
        gradients, base = self.recording.gradients, x._base

        def keep(place: Any, gradient: Tensor | None) -> None:
            if gradient is not None and kept not in gradients:
                own = gradient.flatten().clone().as_strided(*place) if place else gradient
                gradients[kept] = own.detach().clone()

        self._undo.enter_context(x.register_hook(partial(keep, None)))
        if base is not None and base.grad_fn and base.is_contiguous() and base.dtype == x.dtype:
            place = x.shape, x.stride(), x.storage_offset() - base.storage_offset()
            self._undo.enter_context(base.register_hook(partial(keep, place)))


def _random_state(devices: Container[str]) -> Tensor:
    return torch.cuda.get_rng_state() if "cuda" in devices else torch.get_rng_state()


def _backward(result: Any, leaves: Sequence[Tensor], dout: Any) -> None:
    """`dout` goes with the first output, or if it is a sequence, with each in turn."""
    outputs = tensors_in(result, "out")
    douts = dout if isinstance(dout, list | tuple) else [dout]
    if len(douts) > len(outputs) or all(x is None for x in douts):
        raise ValueError(
            f"dout must have gradients for one or more of the outputs {', '.join(outputs)}, "
            f"got {sum(x is not None for x in douts)} of {len(douts)}"
        )
    outs, given = [], []
    for (name, out), x in zip(outputs.items(), douts, strict=False):
        if x is not None and (x := torch.as_tensor(x)).shape != out.shape:
            raise ValueError(
                f"dout must have the shape of {name}, {tuple(out.shape)}, got {tuple(x.shape)}"
            )
        if x is not None and out.requires_grad:
            outs.append(out)
            given.append(x.to(out, copy=True))
    if outs and leaves:
        torch.autograd.grad(outs, leaves, given, allow_unused=True)
