"""Catch the torch functions that the operators below them would not show."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from .controls import Controls
from .shadows import NARROW

_MOST_SCORES = 1 << 28  # of torch's attention, beyond which it is not written out
_LEAVING_TORCH = ("numpy", "__array__", "__dlpack__", "tolist")


class WideFunctions(TorchFunctionMode):
    def __init__(self, controls: Controls) -> None:
        super().__init__()
        self.controls = controls

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in _LEAVING_TORCH and args[0].is_floating_point():
            # A few numbers, such as scales, can be handed over unrounded.
            if name == "tolist" and args[0].numel() <= 64:
                return args[0].double().tolist()
            line = self.controls.lines.current()
            self.controls.facts.stop(f"takes floats out of torch, at {line}")
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("dtype") in NARROW:
            return function(*args, **kwargs | {"dtype": torch.float32}).to(kwargs["dtype"])
        if function is torch.lstm:  # oneDNN hands its backward pass a workspace of raw bytes
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                return function(*args, **kwargs)
        if function is torch.nn.functional.scaled_dot_product_attention:
            q, k = [*args, *(kwargs[x] for x in ("query", "key") if x in kwargs)][:2]
            if math.prod(q.shape[:-1]) * k.shape[-2] > _MOST_SCORES * (4 if q.is_cuda else 1):
                self.controls.facts.stop("calls torch's attention on more scores than can be kept")
            with sdpa_kernel(SDPBackend.MATH):
                return function(*args, **kwargs)
        return function(*args, **kwargs)
