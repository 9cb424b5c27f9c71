"""The operations `reference.attention` and `reference.attention_backward`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ...contract.axes import LAYOUT_AXES
from ...contract.expected import Expected
from ...contract.operation import Operation, Output
from ...cores.models import TensorCore
from .arguments import attention_problem
from .cases import AttentionCases, BackwardCases
from .faults.catalogue import AttentionFaults
from .problem import BIAS_AXES, SINK_AXES, Problem
from .recipes import Recipe
from .solve import solve


def attention(
    q: Any,
    k: Any,
    v: Any,
    dout: Any = None,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window: tuple[int, int] | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    layout: str | None = None,
    causal_align: str = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: Any = None,
    mask: Any = None,
    bias: Any = None,
    sinks: Any = None,
    dropout_p: float = 0.0,
    dropout_seed: Any = None,
    dropout_mask: Any = None,
    lse_base: str | int = "e",
    lse_layout: str | None = None,
    empty_lse: float = -math.inf,
    lse_includes_sinks: bool = True,
    dlse: Any = None,
    recipe: Recipe | str = "generic",
    fp8_params: Mapping[str, Any] | None = None,
    return_amax: bool = False,
    sample_heads: int | None = None,
    like: Any = None,
    core: TensorCore | str | None = None,
) -> Mapping[str, Expected]:
    """What an FP8 attention kernel should give: `out` and `lse`, and with `dout`, `dq`, `dk`, `dv`.

    Tensors are (batch, seq, head, dim), (batch, head, seq, dim) with `layout="bhsd"`, or packed as
    (token, head, dim) with both `cu_seqlens`. Query head `h` reads KV head `h // group`, and V may
    have a head dim of its own. Inputs that are `Quantized` or FP8 are taken as they are; others go
    through the recipe's cast, if it has one.

    `causal`, `window=(left, right)` and ALiBi count from the diagonal that `causal_align` anchors.
    Dropout needs the `dropout_seed` of fp8lab's kernel, or a `dropout_mask`. The LSE is
    (batch, head, seq) or (head, token), or has its heads last with `lse_layout` "bsh" or "th". A
    row that sees no key has an output of 0 and an LSE of `empty_lse`. `fp8_params` holds cuDNN's
    scales, and `return_amax` adds its amaxes to the result.

    `mask` is True where a query sees a key, and `bias` is added to the scores after the softcap.
    Both broadcast to (batch, head, query, key). `sinks` has a logit for each head, which joins the
    softmax's denominator and, unless `lse_includes_sinks` is False, the LSE. With `dout`, the
    result has `dbias` and `dsinks` too. `dlse` is the gradient that arrives at the LSE.

    `sample_heads` judges only that many pairs of a sequence and a KV head. If `like` or q is a CuPy
    array, the bulk of the work is done on its GPU. `core` replaces the recipe's tensor core.
    """
    options = dict(locals())
    tensors = {name: options.pop(name) for name in ("q", "k", "v", "dout")}
    return _solved(attention_problem(tensors, {}, **options))


def attention_backward(
    q: Any, k: Any, v: Any, dout: Any, *, out: Any, lse: Any, delta: Any = None, **options: Any
) -> Mapping[str, Expected]:
    """What a backward pass should make of this `out` and `lse`, right or not: `dq`, `dk`, `dv`.

    `delta`, laid out as `lse`, replaces `rowsum(out * dout)`; `out` may then be None. The options
    are those of `attention`.
    """
    tensors, forward = {"q": q, "k": k, "v": v, "dout": dout}, {"out": out, "lse": lse}
    return _solved(attention_problem(tensors, forward | {"delta": delta}, **options))


def _solved(problem: Problem) -> dict[str, Expected]:
    results = solve(problem)
    catalogue = AttentionFaults(problem, results)
    return {name: x.changed(catalogue=catalogue) for name, x in results.items()}


def _cost(q: Any = None, k: Any = None, *_: Any) -> int:
    """The products in the scores, whatever the layout, or 0 if the shapes do not tell."""
    q_shape, k_shape = (getattr(x, "shape", ()) for x in (q, k))
    return math.prod(q_shape) * max(k_shape[-3:-1], default=0)


# The axes are those of the default layout. Each call's results have their own.
_GRADIENTS = {f"d{name}": Output(LAYOUT_AXES["bshd"], gradient_of=name) for name in "qkv"}
_OF_TERMS = {
    "dbias": Output(BIAS_AXES, gradient_of="bias"),
    "dsinks": Output(SINK_AXES, gradient_of="sinks"),
}
_FORWARD = {"out": Output(LAYOUT_AXES["bshd"]), "lse": Output(("batch", "head", "seq"))}
_SHARED: dict[str, Any] = {"reference_only": ("sample_heads", "core"), "cost": _cost}
_SHARED["without_casts"] = {"recipe": "generic"}
_SHARED["aliases"] = {
    "q": ("query",),
    "k": ("key",),
    "v": ("value",),
    "out": ("o", "output", "attn_out", "attn_output"),
    "lse": ("softmax_lse", "logsumexp", "softmax_stats"),
    "delta": ("softmax_d",),
    "cu_seqlens": ("cu_seqlen",),
    "cu_seqlens_q": ("cu_seqlen_q", "cu_seq_q"),
    "cu_seqlens_k": ("cu_seqlen_k", "cu_seq_k", "cu_seqlens_kv"),
    "mask": ("attn_mask",),
    "bias": ("attn_bias", "position_bias"),
    "sinks": ("sink", "s_aux"),
    "causal": ("is_causal",),
    "softmax_scale": ("sm_scale", "attn_scale", "scale", "scaling"),
    "window": ("window_size",),
    "layout": ("qkv_layout", "qkv_format"),
}

ATTENTION = Operation.in_one_pass(
    attention, outputs=_FORWARD | _GRADIENTS | _OF_TERMS, cases=AttentionCases(), **_SHARED
)
ATTENTION_BACKWARD = Operation.in_one_pass(
    attention_backward, outputs=_GRADIENTS, cases=BackwardCases(attention), **_SHARED
)
