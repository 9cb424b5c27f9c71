"""Autograd between the two passes, and the custom ops that torch.compile and other tracers see.

A plain call from Python skips the ops, which would cost the host more than its launches do. An op
takes only lists and plain values, so a call is packed into those here, and nowhere else.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference.ops.attention.cudnn import BACKWARD_AMAXES
from ...reference.ops.attention.options import Options
from ...reference.ops.attention.recipes import from_text
from ...reference.ops.attention.shapes import AttentionShape
from . import dispatch, passes
from .call import Backward, Call, Forward, Scaled, Tensors
from .plan import Plan, saves_out

_SCHEMA = (
    "(Tensor[] tensors, str names, SymInt[] sizes, float[] numbers, bool[] switches, str words, "
    "ScalarType dtype) -> Tensor[]"
)
_SINGLE = Tensors._fields[2:]  # those that are one tensor or None
_ABSENT = (0,) * 5  # an op cannot return None, so it returns this shape, which no result has


def forward(call: Call, tensors: Tensors) -> Forward:
    if _is_traced(tensors):
        return Forward(*_present(_forward_op(*_pack(call, tensors))))
    if not call.training:
        with torch.no_grad():
            return dispatch.forward(call, tensors)
    leaves = {name: x for name, x in _named(tensors).items() if x.requires_grad}
    return Forward(*_Attention.apply(call, tensors, tuple(leaves), *leaves.values()))


def backward(call: Call, tensors: Tensors) -> Backward:
    if _is_traced(tensors) or torch.is_grad_enabled():  # the op refuses a second derivative
        return Backward(*_present(_backward_op(*_pack(call, tensors))))
    return dispatch.backward(call, tensors)


def _is_traced(tensors: Tensors) -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or any(type(x.data) not in (Tensor, torch.nn.Parameter) for x in tensors.inputs.values())
    )


def _filled(results: Sequence[Any]) -> list[Tensor]:
    return [results[0].new_empty(_ABSENT, dtype=torch.uint8) if x is None else x for x in results]


def _present(results: Sequence[Tensor]) -> list[Any]:
    return [x if x.ndim < len(_ABSENT) else None for x in results]


def _named(tensors: Tensors) -> dict[str, Tensor]:
    named = {name: x for name, x in zip(_SINGLE, tensors[2:], strict=True) if x is not None}
    for use, (data, descale) in tensors.inputs.items():
        named[f"input.{use}"] = data
        if descale is not None:
            named[f"descale.{use}"] = descale
    for name, x in tensors.params.items():
        named[f"param.{name}"] = x
    return named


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


def _new_forward(plan: Plan, tensors: Tensors) -> Forward:
    offsets: dict[str, Any] = {
        name: tensors.first.new_empty(plan.shape.sequences + 1, dtype=torch.int32)
        for name in ("cu_seqlens_q", "cu_seqlens_k")
    }
    return passes.new_forward(plan, tensors)._replace(**offsets if plan.shape.packed else {})


def _define(name: str, run: Any, allocate: Any) -> Any:
    """`allocate` makes the results and launches nothing, which gives torch.compile their shapes."""

    def launched(*packed: Any) -> list[Tensor]:
        return _filled(run(*_unpack(*packed)))

    def allocated(*packed: Any) -> list[Tensor]:
        call, tensors = _unpack(*packed)
        return _filled(allocate(Plan(call, tensors.first.device), tensors))

    op = torch.library.custom_op(f"fp8lab::{name}", launched, mutates_args=(), schema=_SCHEMA)
    op.register_fake(allocated)
    return op


_forward_op = _define("attention", dispatch.forward, _new_forward)
_backward_op = _define("attention_backward", dispatch.backward, passes.new_backward)


def _save(ctx: Any, call: Call, tensors: Tensors, results: Forward) -> None:
    params, recipe = tensors.params, from_text(call.recipe)
    kept = _named(
        Tensors(
            {} if saves_out(recipe, call.dtype) else {"out": Scaled(results.out)},
            {name: x for name, x in params.items() if name not in BACKWARD_AMAXES},
            results.cu_seqlens_q, results.cu_seqlens_k, tensors.alibi_slopes, tensors.dropout_seed,
            saved=results.saved,
        )
    )  # fmt: skip
    ctx.save_for_backward(*kept.values())
    ctx.set_materialize_grads(False)
    ctx.kept_names, ctx.floats = list(kept), [use for use, kind in call.formats if kind == "float"]
    ctx.call = Call(
        call.shape, call.options, call.recipe,
        tensors.inputs[ctx.floats[0]].data.dtype if ctx.floats else call.dtype,
        (*call.formats, ("dout", "float")), training=False,
        return_amax=not params.keys().isdisjoint(BACKWARD_AMAXES), return_codes=False,
        check_seqlens=False,
    )  # fmt: skip


def _gradients(ctx: Any, dout: Tensor | None) -> list[Tensor | None]:
    """Those of the tensors in `ctx.names`. cuDNN's four backward amaxes come back as the gradients
    of their placeholders."""
    found = {}
    if dout is not None:
        tensors = _from_named(dict(zip(ctx.kept_names, ctx.saved_tensors, strict=True)))
        tensors.inputs["dout"] = Scaled(dout, tensors.params.get("descale_dO"))
        results = backward(ctx.call, tensors)
        found = {f"input.{use}": getattr(results, f"d{use}") for use in ctx.floats}
        if ctx.call.return_amax:
            found |= {f"param.{name}": getattr(results, name) for name in BACKWARD_AMAXES}
    return [found.get(name) for name in ctx.names]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, tensors: Tensors, names: Any, *leaves: Tensor) -> Any:
        results, ctx.names = dispatch.forward(call, tensors), names
        _save(ctx, call, tensors, results)
        ctx.mark_non_differentiable(*[x for x in results[1:] if x is not None])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *others: None) -> Any:
        return None, None, None, *_gradients(ctx, dout)


def _save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, *_unpack(*inputs), Forward(*_present(output)))
    ctx.mark_non_differentiable(*output[1:])
    ctx.names = inputs[1].split()


_forward_op.register_autograd(
    lambda ctx, grads: (_gradients(ctx, grads[0]), *[None] * 6), setup_context=_save_for_op
)
