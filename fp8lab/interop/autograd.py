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


def gradients(
    outs: Sequence[Any], leaves: Sequence[Any], douts: Sequence[Any], side: str = "impl"
) -> list[Any]:
    """None for a leaf that gets no gradient. `side` is "impl" or "ref", for the messages."""
    torch, given = sys.modules["torch"], []
    for out, dout in zip(outs, douts, strict=True):
        if not getattr(out, "requires_grad", False):
            otherwise = _OTHERWISE if side == "impl" else "Or let it take dout, and return them"
            raise TypeError(
                f"{side} must return a tensor that autograd can differentiate, for its gradients. "
                + otherwise
            )
        dout = torch.as_tensor(dout, device=out.device)
        if dout.shape != out.shape:
            raise ValueError(
                f"{side}'s output must have dout's shape {tuple(dout.shape)}, "
                f"got {tuple(out.shape)}"
            )
        given.append(dout.to(out.dtype, copy=True))  # some backward passes write into it
        if (
            side == "impl"
            and dout.dtype != out.dtype
            and not torch.equal(given[-1].double(), dout.double())
        ):
            raise TypeError(
                f"dout must have the output's dtype {out.dtype}, got {dout.dtype}: "
                "autograd would round it, and ref would see other values than impl"
            )
    return list(torch.autograd.grad(outs, leaves, given, allow_unused=True))
