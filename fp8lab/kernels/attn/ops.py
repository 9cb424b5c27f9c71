"""Autograd between the two passes, and the custom ops that torch.compile and other tracers see.

A plain call from Python skips the ops, which would cost the host more than its launches do. An op
takes only lists and plain values, so a call is packed into those here, and nowhere else.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reference.ops.attention.cudnn import BACKWARD_AMAXES
from ...reference.ops.attention.options import Options
from ...reference.ops.attention.recipes import from_text
from ...reference.ops.attention.shapes import AttentionShape
from . import dispatch, passes
from .call import Backward, Call, Forward, Tensors, from_flat
from .plan import Plan, saves_out

_SCHEMA = (
    "(Tensor[] tensors, str names, SymInt[] sizes, float[] numbers, bool[] switches, str words, "
    "ScalarType dtype) -> Tensor[]"
)
_PLAIN = frozenset((Tensor, torch.nn.Parameter))
_ABSENT = (0,) * 5  # an op cannot return None, so it returns this shape, which no result has


def forward(call: Call, names: str, tensors: list[Tensor]) -> Forward:
    if _is_traced(tensors):
        return Forward(*_present(_forward_op(*_pack(call, names, tensors))))
    if call.training:
        return Forward(*_Attention.apply(call, names, *tensors))
    return dispatch.forward(call, names, tensors)


def backward(call: Call, names: str, tensors: list[Tensor]) -> Backward:
    if _is_traced(tensors) or torch.is_grad_enabled():  # the op refuses a second derivative
        return Backward(*_present(_backward_op(*_pack(call, names, tensors))))
    return dispatch.backward(call, names, tensors)


def _is_traced(tensors: list[Tensor]) -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or not _PLAIN.issuperset(map(type, tensors))
    )


def _filled(results: Sequence[Any]) -> list[Tensor]:
    return [results[0].new_empty(_ABSENT, dtype=torch.uint8) if x is None else x for x in results]


def _present(results: Sequence[Tensor]) -> list[Any]:
    return [x if x.ndim < len(_ABSENT) else None for x in results]


def _pack(call: Call, names: str, tensors: list[Tensor]) -> tuple[Any, ...]:
    s, o = call.shape, call.options
    formats = ",".join([f"{use}:{format}" for use, format in call.formats])
    gradients = call.differentiable_lse, call.dbias, call.dsinks
    return (
        tensors,
        names,
        [s.sequences, s.q_tokens, s.k_tokens, s.heads, s.kv_heads, s.dim, s.v_dim, o.left, o.right],
        [o.softmax_scale, o.softcap, o.dropout_p, o.empty_lse],
        [call.training, call.return_amax, call.return_codes, call.check_seqlens, *gradients],
        " ".join([s.layout, o.causal_align, o.lse_base, o.lse_layout, formats, call.recipe]),
        call.dtype,
    )


def _unpack(*packed: Any) -> tuple[Call, str, list[Tensor]]:
    tensors, names, (*counts, left, right), numbers, switches, words, dtype = packed
    layout, align, lse_base, lse_layout, formats, recipe = words.split(" ", 5)
    scale, softcap, dropout_p, empty_lse = numbers
    options = Options(
        scale, left, right, align, softcap, dropout_p, lse_base, lse_layout, empty_lse
    )
    formats = tuple(tuple(pair.split(":")) for pair in formats.split(","))
    call = Call(AttentionShape(layout, *counts), options, recipe, dtype, formats, *switches)
    return call, names, tensors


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
        call, names, given = _unpack(*packed)
        tensors = from_flat(names, given)
        return _filled(allocate(Plan(call, tensors.first.device), tensors))

    op = torch.library.custom_op(f"fp8lab::{name}", launched, mutates_args=(), schema=_SCHEMA)
    op.register_fake(allocated)
    return op


_forward_op = _define("attention", dispatch.forward, _new_forward)
_backward_op = _define("attention_backward", dispatch.backward, passes.new_backward)


class _Link(NamedTuple):
    """How a forward call leads to its backward."""

    call: Call
    names: str  # of the backward's tensors: dout, then what is kept
    kept: tuple[int, ...]  # positions among the forward's results, followed by its tensors
    gradients: tuple[int | None, ...]  # for each of the forward's tensors, a position in `Backward`


def _link(call: Call, names: str, dtypes: tuple[torch.dtype, ...]) -> _Link:
    """cuDNN's four backward amaxes come back as the gradients of their placeholders."""
    given = names.split()
    position = {name: len(Forward._fields) + i for i, name in enumerate(given)}
    floats = [use for use, format in call.formats if format == "float"]
    sources = {f"input.{use}": f"d{use}" for use in floats}
    sources |= {f"param.{name}": name for name in BACKWARD_AMAXES}
    kept = {
        name: at
        for name, at in position.items()
        if name not in sources and name.startswith(("param.", "alibi", "dropout"))
    }
    kept |= {name: position[name] for name in ("mask", "bias", "sinks") if name in position}
    sources |= {"bias": "dbias", "sinks": "dsinks"}
    if "sinks" in kept:
        kept["lse"] = Forward._fields.index("lse")
    if "param.descale_dO" in kept:
        kept["descale.dout"] = kept["param.descale_dO"]
    for name in ("saved", *(("cu_seqlens_q", "cu_seqlens_k") if call.shape.packed else ())):
        kept[name] = Forward._fields.index(name)
    if not saves_out(from_text(call.recipe), call.dtype):
        kept["input.out"] = Forward._fields.index("out")
    backward_call = replace(
        call,
        dtype=dtypes[given.index(f"input.{floats[0]}")] if floats else call.dtype,
        formats=(*call.formats, ("dout", "float")),
        return_amax=any(f"param.{name}" in given for name in BACKWARD_AMAXES),
        return_codes=False,
    )
    gradients = [Backward._fields.index(sources[x]) if x in sources else None for x in given]
    return _Link(backward_call, " ".join(["input.dout", *kept]), (*kept.values(),), (*gradients,))


_known_link = lru_cache(1024)(_link)  # not for a tracer, whose sizes have no hash


def _save(ctx: Any, link: _Link, results: Sequence[Any], tensors: Sequence[Tensor]) -> None:
    both = (*results, *tensors)
    ctx.save_for_backward(*[both[i] for i in link.kept])
    constant = [results[1], *results[2 + link.call.differentiable_lse :]]
    ctx.mark_non_differentiable(*[x for x in constant if x is not None])
    ctx.set_materialize_grads(False)
    ctx.link = link


def _gradients(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """`grads` are those of the fields of `Forward`."""
    call, names, _, gradients = ctx.link
    dout, dlse, tensors = grads[0], grads[2], list(ctx.saved_tensors)
    if call.differentiable_lse and dlse is not None:
        names, tensors = f"{names} dlse", [*tensors, dlse]
        dout = dlse.new_zeros(call.shape.of("out"), dtype=call.dtype) if dout is None else dout
    if dout is None:
        return [None] * len(gradients)
    results = backward(call, names, [dout, *tensors])
    return [None if i is None else results[i] for i in gradients]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, names: str, *tensors: Tensor) -> Any:
        results = dispatch.forward(call, names, tensors)
        _save(ctx, _known_link(call, names, (*[x.dtype for x in tensors],)), results, tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *_gradients(ctx, grads)


def _save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    call, names, tensors = _unpack(*inputs)
    _save(ctx, _link(call, names, tuple(x.dtype for x in tensors)), output, tensors)


_forward_op.register_autograd(
    lambda ctx, grads: (_gradients(ctx, grads), *[None] * 6), setup_context=_save_for_op
)
