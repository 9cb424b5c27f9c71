"""Watch a torch model for its attention calls. Imported only once torch is known to be there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SDPA = functional.scaled_dot_product_attention


class _Watch(TorchFunctionMode):
    def __init__(self, record: Callable[..., None]) -> None:
        super().__init__()
        self._record = record

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            return self._attend(*args, **kwargs)
        if func is functional.multi_head_attention_forward:  # torch hides its inner calls from us
            with mock.patch.object(functional, "scaled_dot_product_attention", self._attend):
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _attend(self, *args: Any, **kwargs: Any) -> Any:
        out = _SDPA(*args, **kwargs)
        self._record(out, *args, **kwargs)
        return out


@contextmanager
def watch(model: Any, record: Callable[..., None]) -> Iterator[list[str]]:
    """Call `record(out, *arguments)` after each `scaled_dot_product_attention`. This yields a list
    that always holds the names of the modules that are running, the innermost last."""
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module or None, got {type(model).__name__}")
    running: list[str] = []

    def enter(name: str, *_: Any) -> None:
        running.append(name)

    def leave(*_: Any) -> None:
        del running[-1:]

    with ExitStack() as undo:
        for name, module in () if model is None else model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                undo.enter_context(module.register_forward_pre_hook(partial(enter, name)))
                undo.enter_context(module.register_forward_hook(leave, always_call=True))
        undo.enter_context(_Watch(record))
        yield running
