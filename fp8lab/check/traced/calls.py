"""Call a reference and a kernel as people write them, and give their outputs the same names."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ...interop.arrays import copy_of
from ...interop.autograd import gradients
from ...reference.numerics.quantized import Quantized
from ...trace.program import Program, seeded, tensors_of
from ...trace.shadows import NARROW
from ..naming import named, named_like
from ..running import check_has_gradients, labelled, parameters_of, run_kernel
from .arguments import Arguments
from .pairs import Pairs


class Reference:
    """The user's reference. It is run once here, as it is, to learn what its outputs are: what it
    returns, the arguments that it writes into, and with `dout`, the gradients."""

    def __init__(self, function: Any, arguments: Arguments, own: Mapping[str, Any]) -> None:
        """`own` has the options that go to the reference alone."""
        self.function, self.arguments, self._own = function, arguments, own
        self.pairs = Pairs({})
        self.written: list[str] = []
        self.unread: Collection[str] = ()  # the tensors that tracing shows it not to read
        self.leaves: list[str] = []  # the arguments of which autograd gives the gradients
        self.has_dout = arguments.split(arguments.given)[2] is not None
        if self.has_dout and not self._takes_dout():
            self.leaves = self._differentiable()
        copy = copy_of(arguments.kept)
        versions = _versions(copy)
        with seeded(arguments.seeds):
            self.returned, parts = self._call(copy)
        tensors = tensors_of(copy)
        touched = {name for name, x in _versions(copy).items() if x != versions.get(name)}
        written = [name for name in tensors if name in touched | {*arguments.changed(copy)}]
        # What it both writes and returns is one output, which the kernel may give in either way.
        self.aliases = {
            output: name
            for name in written
            for output, x in parts.items()
            if isinstance(x, torch.Tensor)
            and x.untyped_storage() is tensors[name].untyped_storage()
        }
        self.written = [name for name in written if name not in self.aliases.values()]
        self.parts = copy_of(parts | {name: tensors[name] for name in self.written})
        if not self.parts:
            raise TypeError("ref must return its result or write it into an argument, got None")

    @property
    def is_torch(self) -> bool:
        parts = [getattr(x, "codes", x) for x in self.parts.values()]
        tensors = [isinstance(x, torch.Tensor) for x in parts]
        numbers = [isinstance(x, int | float) for x in parts]
        return any(tensors) and all(map(max, tensors, numbers))

    @property
    def gradient_names(self) -> list[str]:
        return [name for name in self.parts if name[1:] in self.leaves and name[0] == "d"]

    @property
    def program(self) -> Program:
        def call(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
            parts, tensors = self._call(arguments)[1], tensors_of(arguments)
            return self.pairs.joined(parts | {name: tensors[name] for name in self.written})

        parameters = parameters_of(self.function).items()
        defaults = {name: x.default for name, x in parameters if x.default is not x.empty}
        return Program(call, self.arguments.kept, self.arguments.seeds, defaults)

    def _call(self, arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """What it returns, and that by name with any gradients from autograd."""
        if not self.leaves:
            inputs, options, dout = self.arguments.split(arguments)
            options |= {"dout": dout} if self.has_dout else {}
            result = self.function(*inputs, **options, **self._own)
            return result, {} if result is None else named(result, None, "ref's result")
        with torch.enable_grad():
            arguments = with_leaves(arguments, self.leaves)
            inputs, options, dout = self.arguments.split(arguments)
            result = self.function(*inputs, **options, **self._own)
            parts = named(result, None, "ref's result")
            found = _gradients(parts, self.leaves_in(arguments, self.function), dout, "ref")
        return result, parts | {f"d{name}": x for name, x in found.items() if x is not None}

    def leaves_in(self, arguments: Mapping[str, Any], function: Any) -> dict[str, Any]:
        """The tensors to differentiate by: arguments, and a module's parameters."""
        own = dict(function.named_parameters()) if isinstance(function, torch.nn.Module) else {}
        found = own | dict(arguments)
        return {name: found[name] for name in self.leaves if name in found}

    def _takes_dout(self) -> bool:
        """One that takes any keywords may hand `dout` on to a reference that does."""
        parameters = parameters_of(self.function)
        if "dout" in parameters or all(x.kind != x.VAR_KEYWORD for x in parameters.values()):
            return "dout" in parameters
        try:
            return len(self._call(copy_of(self.arguments.kept))[1]) > 1
        except TypeError:
            return False

    def _differentiable(self) -> list[str]:
        """The arguments that require a gradient, or if none does, the float inputs."""
        tensors = {
            name: x
            for name, x in self.arguments.given.items()
            if isinstance(x, torch.Tensor) and x.is_floating_point() and name != "dout"
        }
        names = [name for name, x in tensors.items() if x.requires_grad] or [
            name
            for name in self.arguments.positional
            if getattr(tensors.get(name), "itemsize", 0) > 1
        ]
        if isinstance(self.function, torch.nn.Module):
            names += [name for name, x in self.function.named_parameters() if x.requires_grad]
        if not names:
            raise TypeError("inputs must have a float tensor to differentiate by, as dout is given")
        return names


def _versions(arguments: Mapping[str, Any]) -> dict[str, int]:
    return {name: x._version for name, x in tensors_of(arguments).items() if not x.is_inference()}


def with_leaves(arguments: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The user's own tensors keep their `grad` and `requires_grad`."""
    return {n: x.detach().requires_grad_() if n in names else x for n, x in arguments.items()}


def _gradients(
    parts: Mapping[str, Any], leaves: Mapping[str, Any], dout: Any, side: str
) -> dict[str, Any]:
    """`dout` goes with the first output, or if it is a sequence, with each in turn. Each side gets
    a copy, as some backward passes write into it."""
    douts = list(dout) if isinstance(dout, list | tuple) else [dout]
    if len(douts) > len(parts):
        raise ValueError(
            f"dout must have at most one gradient for each of {side}'s {len(parts)} outputs, "
            f"got {len(douts)}"
        )
    pairs = [(out, x) for out, x in zip(parts.values(), douts, strict=False) if x is not None]
    found = gradients([x for x, _ in pairs], list(leaves.values()), [x for _, x in pairs], side)
    return dict(zip(leaves, found, strict=True))


class Kernel:
    """The kernel, with its outputs named as the reference's are."""

    def __init__(
        self, function: Any, reference: Reference, grad: str, outputs: Sequence[str | None] | None
    ) -> None:
        self.function, self.reference, self.arguments = function, reference, reference.arguments
        self._grad, self._outputs = grad, outputs
        self._into: list[str] | None = None  # the arguments that it writes into

    def __call__(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        reference = self.reference
        inputs, options, dout = self.arguments.split(arguments)
        if reference.leaves and self._grad == "autograd":
            return self._through_autograd(arguments)
        if reference.leaves:
            result = labelled(self.function(*inputs, **options, dout=dout), self._outputs)
            check_has_gradients(result, reference.parts, reference.gradient_names)
        elif dout is not None:
            result = run_kernel(
                self.function, inputs, options, dout, self._grad, self._outputs,
                reference.returned, None,
            )  # fmt: skip
        else:
            result = labelled(self.function(*inputs, **options), self._outputs)
        if self._into is None:
            self._into = self.arguments.changed(arguments)
        return self._named(result, tensors_of(arguments))

    def _named(self, result: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
        reference, into = self.reference, self._into or []
        returned = {name: x for name, x in reference.parts.items() if name not in reference.written}
        written = {name: tensors[name] for name in reference.written}
        if result is None and returned:
            found = {name: tensors[argument] for name, argument in reference.aliases.items()}
            others = [x for x in into if x not in written and x not in reference.aliases.values()]
            # A buffer from torch.empty may happen to hold the result already.
            others = others or [x for x in tensors if x in reference.unread and x not in written]
            rest = [name for name in returned if name not in found]
            found |= {name: tensors[x] for name, x in zip(rest, others, strict=False)}
            if not found:
                raise TypeError(
                    "impl must return its result or write it into an argument, got None"
                )
            return found | written
        if result is None or (not returned and written.keys() & into):
            return written
        if isinstance(result, Quantized) and reference.pairs.scales:
            return written | {next(iter(reference.pairs.scales)): result}
        return written | named_like(result, reference.parts, "impl's result")

    def _through_autograd(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        reference, wanted = self.reference, self.reference.gradient_names
        forward = {name: x for name, x in reference.parts.items() if name not in wanted}
        with torch.enable_grad():
            arguments = with_leaves(arguments, reference.leaves)
            inputs, options, dout = self.arguments.split(arguments)
            result = labelled(self.function(*inputs, **options), self._outputs)
            parts = named_like(result, forward, "impl's result")
            if not parts.keys() >= {first := next(iter(forward))}:
                raise ValueError(f"impl must return {first!r} for its gradients, got {list(parts)}")
            ordered = {name: parts[name] for name in forward if name in parts}
            parts = {name: _detached_copy(x) for name, x in parts.items()}
            leaves = reference.leaves_in(arguments, self.function)
            found = _gradients(ordered, leaves, dout, "impl")
        missing = [name for name, x in found.items() if x is None and f"d{name}" in wanted]
        chosen = any(getattr(x, "requires_grad", False) for x in self.arguments.given.values())
        if missing and not chosen:
            raise ValueError(
                f"impl must give a gradient for {', '.join(missing)}, as ref does. If it is not "
                "meant to, set requires_grad on just the inputs whose gradients are to be checked"
            )
        return parts | {
            f"d{name}": torch.zeros_like(leaves[name]) if x is None else x
            for name, x in found.items()
            if f"d{name}" in wanted
        }

    @property
    def program(self) -> Program:
        def call(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
            return self.joined(self(arguments))

        return Program(call, self.arguments.kept, self.arguments.seeds)

    def joined(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        """Its outputs in the reference's form: bytes as FP8, and codes with their descales."""
        found = dict(parts)
        for name, x in parts.items():
            wanted: Any = getattr(self.reference.parts[name], "dtype", None)
            if (
                getattr(x, "dtype", None) == torch.uint8
                and wanted in NARROW
                and wanted.itemsize == 1
            ):
                found[name] = x.view(wanted)
        return self.reference.pairs.joined(found)


def _detached_copy(x: Any) -> Any:
    """A backward pass may write over what the forward pass returned."""
    return x.detach().clone() if isinstance(x, torch.Tensor) else x
