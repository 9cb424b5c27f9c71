"""Find and replace the tensors in whatever modules take, return and keep."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from enum import Enum
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import Module, Parameter

_MASKED = -1e4  # an additive mask holds zeros, and values of at most this
_TORCHS_OWN = vars(Module()).keys() - {"_parameters", "_buffers"}  # hooks, children and so on


def mapped(value: Any, convert: Callable[[str, Tensor], Tensor], path: str = "") -> Any:
    """A copy with `convert(path, tensor)` in the place of each tensor. A path reads as Python does:
    "cache.layers[0].keys". Unlike `copy_of`, this copies objects of any class, even those with no
    tensor yet, as a call may fill a KV cache that it is given."""
    copies: dict[int, Any] = {}

    def visit(x: Any, path: str) -> Any:
        if isinstance(x, Tensor):
            return convert(path, x)
        if isinstance(x, tuple):
            items = [visit(item, f"{path}[{i}]") for i, item in enumerate(x)]
            if all(new is old for new, old in zip(items, x, strict=True)):
                return x
            return getattr(x, "_make", type(x))(items)
        if id(x) in copies or not (isinstance(x, list | dict) or _is_record(x)):
            return copies.get(id(x), x)
        try:
            new = copies[id(x)] = copy.copy(x)
        except TypeError:  # it wraps something native
            return x
        if new is x:  # there is only one of it, as of a logger
            return x
        if isinstance(x, list):
            new[:] = [visit(item, f"{path}[{i}]") for i, item in enumerate(x)]
            return new
        old, entries = (x, new) if isinstance(x, dict) else (vars(x), vars(new))
        for key, item in old.items():
            if (other := visit(item, f"{path}.{key}" if path else str(key))) is not item:
                entries[key] = other
        return new

    return visit(value, path)


def _is_record(x: Any) -> bool:
    """The copy of an object with `__del__` might free what the original still needs."""
    fixed = callable(x) or isinstance(x, Enum | ModuleType) or hasattr(type(x), "__del__")
    return not fixed and hasattr(x, "__dict__")


def tensors_in(value: Any, path: str = "") -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    mapped(value, found.setdefault, path)
    return found


def is_plain(x: Tensor) -> bool:
    """Whether it is dense, and of no subclass such as a quantized or a sharded one."""
    return type(x) in (Tensor, Parameter) and x.layout == torch.strided and not x.is_nested


def is_mask(x: Tensor) -> bool:
    return x.is_floating_point() and x.itemsize > 1 and bool(((x == 0) | (x <= _MASKED)).all())


def are_alike(a: Tensor, b: Tensor) -> bool:
    """Whether the one can stand for the other. FP8 codes cannot stand for values."""
    floats = all(x.is_floating_point() and x.itemsize > 1 for x in (a, b))
    return is_plain(a) and is_plain(b) and (floats or a.dtype == b.dtype) and a.shape == b.shape


def shared(reference: Tensor, model: Tensor) -> Tensor:
    """The reference's values, rounded so that both dtypes hold them exactly. They are in the
    narrower dtype, on the model's device, and if the dtype is the model's, with its strides."""
    values = reference.detach()
    if reference.dtype != model.dtype:
        most = min(torch.finfo(x.dtype).max for x in (reference, model))  # masks stay finite
        values = torch.where(values.isinf(), values, values.clamp(-most, most))
        values = values.to(model.dtype).to(reference.dtype)
    if reference.itemsize < model.itemsize or 0 in model.stride():
        return values.to(model.device, min(model.dtype, values.dtype, key=lambda x: x.itemsize))
    return model.detach().new_empty_strided(model.shape, model.stride()).copy_(values)


@contextmanager
def scratch_state(
    modules: Iterable[Module], replaced: Mapping[Tensor, Tensor] | None = None
) -> Iterator[None]:
    """Inside this block, the modules have copies of their buffers and their other attributes, so
    that a call leaves no trace. Their tensors in `replaced` give way to others."""
    states = [vars(x) for x in modules if not isinstance(x, torch.jit.ScriptModule)]
    copies: dict[Tensor, Tensor] = {}

    def own(_: str, x: Tensor) -> Tensor:
        if x not in copies:
            other = (replaced or {}).get(x, x)
            copies[x] = other if isinstance(x, Parameter) else other.clone()
            if is_plain(x):
                vars(copies[x]).update(vars(x))  # libraries hang scales and flags on their weights
        return copies[x]

    fresh = mapped([{key: x[key] for key in x.keys() - _TORCHS_OWN} for x in states], own)
    with ExitStack() as undo:
        for state, changes in zip(states, fresh, strict=True):
            undo.enter_context(mock.patch.dict(state, changes))
        yield
