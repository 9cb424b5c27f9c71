"""One recorded attention call, and how a call of torch's attention becomes one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..interop.arrays import in_own_dtype
from ..reference.numerics.arrays import Array

_HIDDEN = -1e4  # to hide a key, models add this, the dtype's lowest value or -inf to its score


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
        words += [f"{name}={getattr(x, 'shape', x)!r}" for name, x in self.options.items()]
        if self.unsupported:
            words.append(f"unsupported={self.unsupported!r}")
        return f"Call({', '.join(words)})"

    def follow(self, out: Any, arranged: Callable[[Array], Array] = np.asarray) -> None:
        """Set `dout` from the gradient of `out` once a backward pass reaches it. `arranged` gives
        it the layout of q. The gradients of several backward passes add up."""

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
    sinks: Any = None,
    heads_last: bool = False,
) -> Call:
    """Record a call of torch's `scaled_dot_product_attention` that returned `out`.

    The tensors become (batch, seq, head, dim), or packed sequences if the mask shows padding.
    A call of Hugging Face's own attention may have `sinks` too, and its `out` has `heads_last`.
    """
    batch = tuple(out.shape[:-3])

    def as_bshd(x: Array) -> Array:
        x = x.reshape((1,) * (3 - x.ndim) + x.shape)
        x = np.broadcast_to(x, (*batch, *x.shape[-3:]))
        return x.reshape(int(np.prod(batch)), *x.shape[-3:]).swapaxes(1, 2).copy()

    tensors = {"query": query, "key": key, "value": value}
    q, k, v = (as_bshd(in_own_dtype(x, name)) for name, x in tensors.items())
    options: dict[str, Any] = {"causal": bool(is_causal)}
    if is_causal and q.shape[1] != k.shape[1]:
        options["causal_align"] = "top_left"
    unsupported = f"dropout of {dropout_p:g}: call model.eval()" if dropout_p else None
    real_queries: Any = ...  # an index that leaves out the padding
    variant = getattr(getattr(attn_mask, "variant", None), "name", None)
    if variant:  # a causal mask from torch.nn.attention.bias, which holds no values
        align = "top_left" if variant == "UPPER_LEFT" else "bottom_right"
        options = {"causal": True, "causal_align": align}
    elif attn_mask is not None:
        (name, term), found = _mask_or_bias(in_own_dtype(attn_mask, "attn_mask"), batch), None
        if name == "mask" and (term == term[:, :1]).all():
            visible = np.broadcast_to(term[:, 0], (*q.shape[:2], k.shape[1]))
            found = _padding_and_options(np.tril(visible) if is_causal else visible)
        if found is None:
            options[name] = term
        else:
            queries, keys, options = found
            if not (queries.all() and keys.all()):
                q, k, v, real_queries = q[queries], k[keys], v[keys], queries
                for name, kept in (("cu_seqlens_q", queries), ("cu_seqlens_k", keys)):
                    options[name] = np.cumsum([0, *kept.sum(1)]).tolist()
    if scale is not None:
        options["softmax_scale"] = float(scale)
    if sinks is not None:
        options["sinks"] = in_own_dtype(sinks, "sinks").reshape(-1)
    call = Call(q, k, v, None, options, unsupported)
    call.follow(out, lambda dout: (dout if heads_last else as_bshd(dout))[real_queries])
    return call


def _mask_or_bias(x: Array, batch: tuple[int, ...]) -> tuple[str, Array]:
    """The reference's keyword for an `attn_mask`, and its value as (batch, head, query, key)."""
    x = x.reshape((1,) * (max(len(batch), 1) + 3 - x.ndim) + x.shape)
    if x.ndim > 4:
        x = np.broadcast_to(x, (*batch, *x.shape[-3:])).reshape(-1, *x.shape[-3:]).copy()
    if x.dtype == bool:
        return "mask", x
    hidden = x <= _HIDDEN + 16  # bf16 rounds it to -9984
    if (hidden | (x == 0)).all():
        return "mask", ~hidden
    x[hidden] = -np.inf
    return "bias", x


def _padding_and_options(visible: Array) -> tuple[Array, Array, dict[str, Any]] | None:
    """Which queries and keys are not padding, each as (batch, token), and the options that give
    the mask on those. None if no options do."""
    keys, queries = np.asarray(visible.any(1)), np.asarray(visible.any(2))
    choices = [queries & keys] if queries.shape == keys.shape else []
    for chosen in (*choices, queries):
        parts = [mask[np.ix_(q, k)] for mask, q, k in zip(visible, chosen, keys, strict=True)]
        for align in ("bottom_right", "top_left"):
            options = _window_options([part for part in parts if part.size], align)
            # Only in self-attention, which causality or a window implies, is a padding key sure
            # to be a padding query too.
            if options and (chosen is queries or options != {"causal": False}):
                return chosen, keys, options
            if options:
                break
    return None


def _window_options(masks: list[Array], align: str) -> dict[str, Any] | None:
    """`causal` and `window`, if every mask is the same band round the diagonal."""
    if not masks:
        return None
    ahead = []  # how far each key lies after its query's diagonal
    for queries, keys in (mask.shape for mask in masks):
        shift = keys - queries if align == "bottom_right" else 0
        diagonal = np.arange(queries, dtype=np.int32) + shift
        ahead.append(np.arange(keys, dtype=np.int32) - diagonal[:, None])
    seen = [x[mask] for x, mask in zip(ahead, masks, strict=True)]
    low = min(int(x.min(initial=0)) for x in seen)
    high = max(int(x.max(initial=0)) for x in seen)
    if any(((x >= low) & (x <= high) != mask).any() for x, mask in zip(ahead, masks, strict=True)):
        return None
    left = -low if any(x.min() < low for x in ahead) else -1
    right = high if any(x.max() > high for x in ahead) else -1
    options: dict[str, Any] = {"causal": right == 0}
    if left >= 0 or right > 0:
        options["window"] = (left, right)
    return options | ({"causal_align": align} if align == "top_left" else {})
