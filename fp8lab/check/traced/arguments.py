"""The arguments of a check, by name, with a copy from before any call."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...interop.arrays import copy_of
from ...trace.program import random_state, tensors_of
from ..running import parameters_of

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass
class Arguments:
    """`given` has the user's own arguments by name, of which the first are `positional`. `kept` is
    a copy from before any call, and `seeds` the random state."""

    given: dict[str, Any]
    positional: list[str]
    kept: dict[str, Any] = field(init=False)
    seeds: dict[torch.device, torch.Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self.kept, self.seeds = copy_of(self.given), random_state(self.given)

    @classmethod
    def of(
        cls, function: Any, inputs: Sequence[Any], options: Mapping[str, Any], dout: Any
    ) -> Arguments:
        names = positional_names(function, len(inputs), options)
        extra = {} if dout is None else {"dout": dout}
        return cls(dict(zip(names, inputs, strict=True)) | dict(options) | extra, names)

    def split(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any], Any]:
        """The inputs, the options and `dout`."""
        options = {name: x for name, x in arguments.items() if name not in self.positional}
        dout = options.pop("dout", None)
        return [arguments[name] for name in self.positional], options, dout

    def changed(self, arguments: Mapping[str, Any]) -> list[str]:
        """The names of the tensors that a call has written other bytes into."""
        before = tensors_of(self.kept)
        return [name for name, x in tensors_of(arguments).items() if differ(x, before.get(name))]


def positional_names(function: Any, count: int, taken: Collection[str]) -> list[str]:
    """Inputs are named after the function's parameters."""
    names = [name for name, x in parameters_of(function).items() if x.kind in _POSITIONAL]
    return [
        names[i] if i < len(names) and names[i] not in taken else f"input{i}" for i in range(count)
    ]


def differ(a: torch.Tensor, b: torch.Tensor | None) -> bool:
    if b is None or type(a.detach()) is not torch.Tensor or a.layout != torch.strided:
        return False
    bits = [x.detach().reshape(-1).contiguous().view(torch.uint8) for x in (a, b)]
    return not torch.equal(*bits)
