"""One recorded attention call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..interop.arrays import in_own_dtype
from ..reference.numerics.arrays import Array, on_host
from .masks import as_visible, read_mask


@dataclass(eq=False, repr=False)
class Call:
    """The arguments of `reference.attention(q, k, v, dout, **options)`, as copies in numpy.

    `dout` is None until a backward pass reaches the call. `unsupported` says what the model did
    that `options` cannot express, if anything.
    """

    q: Array
    k: Array
    v: Array
    dout: Array | None = None
    options: dict[str, Any] = field(default_factory=dict)
    unsupported: str | None = None

    def __repr__(self) -> str:
        tensors = {"q": self.q, "k": self.k, "v": self.v, "dout": self.dout}
        words = [f"{name}={None if x is None else x.shape}" for name, x in tensors.items()]
        words += [f"{name}={value!r}" for name, value in self.options.items()]
        words += [f"unsupported={self.unsupported!r}"] * bool(self.unsupported)
        return f"Call({', '.join(words)})"

    def follow(self, out: Any, arranged: Callable[[Array], Array] = np.asarray) -> None:
        """Take `dout` from the gradient of `out`. Those of several backward passes add up."""

        def keep(gradient: Any) -> None:
            if gradient is not None:
                dout = arranged(in_own_dtype(gradient, "dout"))
                self.dout = dout if self.dout is None else self.dout + dout

        if out.requires_grad:
            out.register_hook(keep)


def from_sdpa(
    out: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Call:
    """From torch's call, as (batch, seq, head, dim). A padded batch is packed."""
    lead = tuple(out.shape[:-3])

    def dense(x: Array) -> Array:
        x = x.reshape((1,) * (3 - x.ndim) + x.shape)
        x = np.broadcast_to(x, (*lead, *x.shape[-3:]))
        return x.reshape(int(np.prod(lead)), *x.shape[-3:]).swapaxes(1, 2).copy()

    tensors = {"query": query, "key": key, "value": value}
    q, k, v = (dense(in_own_dtype(x, name)) for name, x in tensors.items())
    options: dict[str, Any] = {"causal": bool(is_causal)}
    if is_causal and q.shape[1] != k.shape[1]:
        options["causal_align"] = "top_left"
    unsupported = f"dropout of {dropout_p:g}: call model.eval()" if dropout_p else None
    rows = None
    variant = getattr(getattr(attn_mask, "variant", None), "name", None)
    if variant:  # of torch.nn.attention.bias, which holds no values
        align = "top_left" if variant == "UPPER_LEFT" else "bottom_right"
        options = {"causal": True, "causal_align": align}
    elif attn_mask is not None:
        visible = (
            as_visible(on_host(attn_mask), (*q.shape[:2], k.shape[1])) if len(lead) < 2 else None
        )
        if visible is not None and is_causal:
            visible = np.tril(visible)
        found = None if visible is None else read_mask(visible)
        if found is None:
            unsupported = "an attn_mask that is not made of padding, causality and a window"
        else:
            queries, keys, options = found
            if not (queries.all() and keys.all()):
                q, k, v, rows = q[queries], k[keys], v[keys], queries
                for name, kept in (("cu_seqlens_q", queries), ("cu_seqlens_k", keys)):
                    options[name] = np.cumsum([0, *kept.sum(1)]).tolist()
    if scale is not None:
        options["softmax_scale"] = float(scale)
    call = Call(q, k, v, None, options, unsupported)
    call.follow(out, lambda dout: dense(dout) if rows is None else dense(dout)[rows])
    return call
