"""Watch a torch model for its attention calls. Imported only once torch is known to be there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from inspect import getmodule, signature
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SDPA = functional.scaled_dot_product_attention
_EAGER = "eager_attention_forward"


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


def _recording(eager: Callable[..., Any], record: Callable[..., None]) -> Callable[..., Any]:
    """Hugging Face's `eager_attention_forward`, which takes the sinks from its module."""

    @wraps(eager)
    def attend(*args: Any, **kwargs: Any) -> Any:
        results, given = eager(*args, **kwargs), signature(eager).bind(*args, **kwargs).arguments
        module, tensors = given["module"], (given[name] for name in ("query", "key", "value"))
        if hasattr(module, "sinks"):
            dropout = given.get("dropout", 0.0) * module.training
            own = {"scale": given.get("scaling"), "sinks": module.sinks, "heads_last": True}
            record(results[0], *tensors, given["attention_mask"], dropout, **own)
        return results

    return attend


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
        with_sinks = (x for x in (() if model is None else model.modules()) if hasattr(x, "sinks"))
        for source in {getmodule(type(module).forward) for module in with_sinks}:
            if eager := getattr(source, _EAGER, None):
                undo.enter_context(mock.patch.object(source, _EAGER, _recording(eager, record)))
        undo.enter_context(_Watch(record))
        yield running
