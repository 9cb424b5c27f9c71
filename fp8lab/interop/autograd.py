"""A kernel's gradients, from torch autograd."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_OTHERWISE = "If impl computes its gradients itself, pass grad='returned'"


@contextmanager
def with_leaves(inputs: Sequence[Any]) -> Iterator[tuple[list[Any], list[Any]]]:
    """The inputs with each float tensor made a new leaf, and those leaves.

    The user's own tensors keep their `grad` and `requires_grad`.
    """
    torch = sys.modules.get("torch")
    tensors = [
        bool(torch and isinstance(x, torch.Tensor) and x.is_floating_point()) for x in inputs
    ]
    if torch is None or not any(tensors):
        kinds = ", ".join(type(x).__name__ for x in inputs) or "none"
        raise TypeError(
            f"inputs must be torch tensors for grad='autograd', got {kinds}. {_OTHERWISE}"
        )
    arguments = [
        x.detach().requires_grad_() if t else x for x, t in zip(inputs, tensors, strict=True)
    ]
    with torch.enable_grad():
        yield arguments, [x for x, t in zip(arguments, tensors, strict=True) if t]


def gradients(out: Any, leaves: Sequence[Any], dout: Any) -> list[Any]:
    """An input that the kernel gives no gradient has one of zeros."""
    torch = sys.modules["torch"]
    if not getattr(out, "requires_grad", False):
        raise TypeError(f"impl must return a tensor that autograd can differentiate. {_OTHERWISE}")
    dout = torch.as_tensor(dout, device=out.device)
    if dout.shape != out.shape:
        raise ValueError(
            f"impl's output must have dout's shape {tuple(dout.shape)}, got {tuple(out.shape)}"
        )
    if dout.dtype != out.dtype and not torch.equal(dout.to(out.dtype).double(), dout.double()):
        raise TypeError(
            f"dout must have the output's dtype {out.dtype}, got {dout.dtype}: "
            "autograd would round it, and ref would see other values than impl"
        )
    found = torch.autograd.grad(out, leaves, dout.to(out.dtype), allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)]
