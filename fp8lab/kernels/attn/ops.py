"""The two custom ops, and autograd between them. All that torch.compile cannot trace is inside.

An op takes only lists and plain values, so a call is packed into those here, and nowhere else.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference.ops.attention.cudnn import BACKWARD_AMAXES
from ...reference.ops.attention.options import Options
from ...reference.ops.attention.shapes import AttentionShape
from ..device import launching_on
from . import passes
from .call import Backward, Call, Forward, Scaled, Tensors
from .plan import Plan

_SCHEMA = (
    "(Tensor[] tensors, str names, SymInt[] sizes, float[] numbers, bool[] switches, str words, "
    "ScalarType dtype) -> Tensor[]"
)
_ABSENT = (0,) * 5  # an op cannot return None, so it returns this shape, which no result has


def forward(call: Call, tensors: Tensors) -> Forward:
    return Forward(*_present(_forward_op(*_pack(call, tensors))))


def backward(call: Call, tensors: Tensors) -> Backward:
    return Backward(*_present(_backward_op(*_pack(call, tensors))))


def _filled(results: Sequence[Any]) -> list[Tensor]:
    return [results[0].new_empty(_ABSENT, dtype=torch.uint8) if x is None else x for x in results]


def _present(results: Sequence[Tensor]) -> list[Any]:
    return [x if x.ndim < len(_ABSENT) else None for x in results]


def _named(tensors: Tensors) -> dict[str, Tensor]:
    named: dict[str, Any] = dict(zip(Tensors._fields[2:], tensors[2:], strict=True))
    for use, x in tensors.inputs.items():
        named.update({f"input.{use}": x.data, f"descale.{use}": x.descale})
    named.update({f"param.{name}": x for name, x in tensors.params.items()})
    return {name: x for name, x in named.items() if x is not None}


def _from_named(named: dict[str, Tensor]) -> Tensors:
    kinds: dict[str, dict[str, Tensor]] = {"": {}, "input": {}, "descale": {}, "param": {}}
    for path, x in named.items():
        kind, _, name = path.rpartition(".")
        kinds[kind][name] = x
    inputs = {use: Scaled(x, kinds["descale"].get(use)) for use, x in kinds["input"].items()}
    return Tensors(inputs, kinds["param"], **kinds[""])


def _pack(call: Call, tensors: Tensors) -> tuple[Any, ...]:
    s, o, named = call.shape, call.options, _named(tensors)
    formats = ",".join([f"{use}:{format}" for use, format in call.formats])
    return (
        list(named.values()),
        " ".join(named.keys()),
        [s.sequences, s.q_tokens, s.k_tokens, s.heads, s.kv_heads, s.dim, s.v_dim, o.left, o.right],
        [o.softmax_scale, o.softcap, o.dropout_p, o.empty_lse],
        [call.training, call.return_amax, call.return_codes, call.check_seqlens],
        " ".join([s.layout, o.causal_align, o.lse_base, o.lse_layout, formats, call.recipe]),
        call.dtype,
    )


def _unpack(*packed: Any) -> tuple[Call, Tensors]:
    tensors, names, (*counts, left, right), numbers, switches, words, dtype = packed
    layout, align, lse_base, lse_layout, formats, recipe = words.split(" ", 5)
    scale, softcap, dropout_p, empty_lse = numbers
    options = Options(
        scale, left, right, align, softcap, dropout_p, lse_base, lse_layout, empty_lse
    )
    formats = tuple(tuple(pair.split(":")) for pair in formats.split(","))
    call = Call(AttentionShape(layout, *counts), options, recipe, dtype, formats, *switches)
    return call, _from_named(dict(zip(names.split(), tensors, strict=True)))


def _define(name: str, run: Any, allocate: Any) -> Any:
    """`allocate` makes the results and launches nothing, which gives torch.compile their shapes."""

    def launched(*packed: Any) -> list[Tensor]:
        call, tensors = _unpack(*packed)
        plan = Plan(call, tensors.first.device)
        tensors = passes.with_device_offsets(plan, tensors)
        with launching_on(plan.device, "fp8lab.kernels.attention"):
            return _filled(run(plan, tensors))

    def allocated(*packed: Any) -> list[Tensor]:
        call, tensors = _unpack(*packed)
        return _filled(allocate(Plan(call, tensors.first.device), tensors))

    op = torch.library.custom_op(f"fp8lab::{name}", launched, mutates_args=(), schema=_SCHEMA)
    op.register_fake(allocated)
    return op


_forward_op = _define("attention", passes.forward, passes.new_forward)
_backward_op = _define("attention_backward", passes.backward, passes.new_backward)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    (call, tensors), results = _unpack(*inputs), Forward(*_present(output))
    saves_out = Plan(call, tensors.first.device).saves_out
    kept = tensors._replace(
        inputs={} if saves_out else {"out": Scaled(results.out)},
        params={name: x for name, x in tensors.params.items() if name not in BACKWARD_AMAXES},
        cu_seqlens_q=results.cu_seqlens_q,
        cu_seqlens_k=results.cu_seqlens_k,
        saved=results.saved,
    )
    ctx.save_for_backward(*_named(kept).values())
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.names, ctx.kept_names = list(_named(tensors)), list(_named(kept))
    ctx.floats = [use for use, format in call.formats if format == "float"]
    ctx.call = call._replace(
        dtype=tensors.inputs[ctx.floats[0]].data.dtype if ctx.floats else call.dtype,
        formats=(*call.formats, ("dout", "float")),
        return_amax=any(name in tensors.params for name in BACKWARD_AMAXES),
        return_codes=False,
    )


def _gradients(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """cuDNN's four backward amaxes come back as the gradients of their placeholders."""
    found = {}
    if grads[0] is not None:
        tensors = _from_named(dict(zip(ctx.kept_names, ctx.saved_tensors, strict=True)))
        tensors.inputs["dout"] = Scaled(grads[0], tensors.params.get("descale_dO"))
        results = backward(ctx.call, tensors)
        found = {f"input.{use}": getattr(results, f"d{use}") for use in ctx.floats}
        found |= {f"param.{name}": getattr(results, name) for name in BACKWARD_AMAXES}
    return [found.get(name) for name in ctx.names], *[None] * 6


_forward_op.register_autograd(_gradients, setup_context=_save)
