"""The two custom ops, and autograd between them. All that torch.compile cannot trace is inside."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ...reference.ops.attention.cudnn import BACKWARD_AMAXES
from ..device import launching_on
from .call import SCHEMA, unpack
from .passes import SAVED, Named, backward_pass, forward_pass, plan_of
from .plan import Plan

FORWARD_RESULTS = ("out", "out.descale", "lse", "amax_s", "out.amax", *SAVED)
BACKWARD_RESULTS = (
    *(f"{name}{ending}" for ending in ("", ".descale", ".amax") for name in ("dq", "dk", "dv")),
    "amax_dP",
)
_INPUTS = ("q", "k", "v")


def _run(
    step: Callable[[Plan], Named], names: Sequence[str], dry: bool, *packed: Any
) -> list[torch.Tensor]:
    """A result that was not made is an empty tensor of rank 5, which no other has."""
    call = unpack(*packed)
    like = packed[0][0]
    plan = plan_of(call, dry)
    with nullcontext() if dry else launching_on(like.device, "fp8lab.kernels.attention"):
        results = step(plan)
    return [
        results[name] if name in results else like.new_empty((0,) * 5, dtype=torch.uint8)
        for name in names
    ]


def _define(name: str, step: Callable[[Plan], Named], names: Sequence[str]) -> Any:
    def run(*packed: Any) -> list[torch.Tensor]:
        return _run(step, names, False, *packed)

    op = torch.library.custom_op(f"fp8lab::{name}", run, mutates_args=(), schema=SCHEMA)
    op.register_fake(partial(_run, step, names, True))
    return op


attention_op = _define("attention", forward_pass, FORWARD_RESULTS)
attention_backward_op = _define("attention_backward", backward_pass, BACKWARD_RESULTS)


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    call = unpack(*inputs)
    made = {name: x for name, x in zip(FORWARD_RESULTS, output, strict=True) if x.ndim < 5}
    kept = {
        name: x
        for name, x in call.tensors.items()
        if name.partition(".")[0].partition("_for_")[0] not in (*_INPUTS, *BACKWARD_AMAXES)
    }
    kept |= {name: x for name, x in made.items() if name in (*SAVED, "out.descale")}
    if "saved.out" not in kept:
        kept["out"] = made["out"]
    ctx.save_for_backward(*kept.values())
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.call, ctx.kept = call._replace(tensors={}), list(kept)
    ctx.inputs = {name: (x.shape, x.dtype) for name, x in call.tensors.items()}


def _gradients(ctx: Any, grads: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    """cuDNN's four backward amaxes come back as the gradients of their placeholders."""
    found: Named = {}
    if grads[0] is not None:
        tensors = {"dout": grads[0], **dict(zip(ctx.kept, ctx.saved_tensors, strict=True))}
        if "descale_dO" in tensors:
            tensors["dout.descale"] = tensors["descale_dO"]
        placeholders = any(name in ctx.inputs for name in BACKWARD_AMAXES)
        dtype = next((ctx.inputs[name][1] for name in _INPUTS if _is_float(ctx, name)), None)
        call = ctx.call._replace(
            tensors=tensors, flags=("amax",) * placeholders, dtype=dtype or ctx.call.dtype
        )
        results = dict(zip(BACKWARD_RESULTS, attention_backward_op(*call.pack()), strict=True))
        found = {name: results[f"d{name}"] for name in _INPUTS if _is_float(ctx, name)}
        for label, name in BACKWARD_AMAXES.items():
            if label in ctx.inputs:
                found[label] = results[label if name == "ds" else f"{name}.amax"]
    return [found.get(name) for name in ctx.inputs], None, None, None, None, None


def _is_float(ctx: Any, name: str) -> bool:
    return name in ctx.inputs and ctx.inputs[name][1].itemsize > 1


attention_op.register_autograd(_gradients, setup_context=_keep)
