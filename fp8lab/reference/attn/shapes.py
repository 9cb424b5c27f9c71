"""The shape of an attention problem: one validator for the reference and the kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ..arrays import check_choice

LAYOUT_AXES = {
    "bshd": ("batch", "seq", "head", "dim"),
    "bhsd": ("batch", "head", "seq", "dim"),
    "thd": ("token", "head", "dim"),
}
CAUSAL_ALIGNS = ("bottom_right", "top_left")


@dataclass(frozen=True)
class AttentionShape:
    """`q_tokens` and `k_tokens` count one sequence when dense, and all sequences when packed."""

    layout: str
    sequences: int
    q_tokens: int
    k_tokens: int
    heads: int
    kv_heads: int
    dim: int

    @property
    def packed(self) -> bool:
        return self.layout == "thd"

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


def attention_shape(
    q: Any, k: Any, v: Any, dout: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, layout: str | None
) -> AttentionShape:
    """Check that the arguments' shapes agree. Reads no values, so it never waits for a GPU."""
    packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    if layout is None:
        layout = "thd" if packed else "bshd"
    check_choice(layout, LAYOUT_AXES, "layout")
    if packed and layout != "thd":
        raise ValueError(f"layout must be 'thd' or None when cu_seqlens are given, got {layout!r}")
    axes = LAYOUT_AXES[layout]
    for name, x in (("q", q), ("k", k)):
        if len(x.shape) != len(axes):
            hint = "" if packed else "; packed tensors need cu_seqlens_q and cu_seqlens_k"
            raise ValueError(
                f"{name} must have shape ({', '.join(axes)}), got {tuple(x.shape)}"
                + hint * (len(x.shape) == 3)
            )
    of_q, of_k = dict(zip(axes, q.shape, strict=True)), dict(zip(axes, k.shape, strict=True))
    for axis in ("batch", "dim"):
        if of_k.get(axis) != of_q.get(axis):
            raise ValueError(
                f"k must have q's {axis} size {of_q[axis]}, got {of_k[axis]} "
                f"(q is {tuple(q.shape)}, k is {tuple(k.shape)}, layout {layout!r})"
            )
    for name, x, like, twin in (("v", v, "k", k), ("dout", dout, "q", q)):
        if x is not None and tuple(x.shape) != tuple(twin.shape):
            raise ValueError(
                f"{name} must have {like}'s shape {tuple(twin.shape)}, got {tuple(x.shape)}"
            )
    if not of_q["dim"] or not of_q["head"]:
        raise ValueError(f"q must have at least one head and one channel, got {tuple(q.shape)}")
    if not of_k["head"] or of_q["head"] % of_k["head"]:
        raise ValueError(
            f"k must have a number of heads that divides q's {of_q['head']}, got {of_k['head']} "
            f"(layout {layout!r})"
        )
    rows = "token" if layout == "thd" else "seq"
    sequences = _count(cu_seqlens_q, cu_seqlens_k) if layout == "thd" else of_q["batch"]
    return AttentionShape(
        layout, sequences, of_q[rows], of_k[rows], of_q["head"], of_k["head"], of_q["dim"]
    )


def check_mask(causal: Any, causal_align: str) -> None:
    if causal not in (False, True):
        raise ValueError(f"causal must be True or False, got {causal!r}")
    check_choice(causal_align, CAUSAL_ALIGNS, "causal_align")


def softmax_scale_or_default(softmax_scale: Any, dim: int) -> float:
    if softmax_scale is None:
        return float(dim**-0.5)
    if not isinstance(softmax_scale, Real) or not 0 <= float(softmax_scale) < math.inf:
        raise ValueError(f"softmax_scale must be a finite number, 0 or more, got {softmax_scale!r}")
    return float(softmax_scale)


def _count(cu_seqlens_q: Any, cu_seqlens_k: Any) -> int:
    counts = []
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        if offsets is None:
            raise ValueError(f"{name} must be given for packed tensors, got None")
        listed = isinstance(offsets, list | tuple | range)
        shape = (len(offsets),) if listed else tuple(getattr(offsets, "shape", ()))
        if len(shape) != 1 or shape[0] < 2:
            raise ValueError(f"{name} must have shape (sequences + 1,), got {shape}")
        counts.append(shape[0])
    if counts[0] != counts[1]:
        raise ValueError(
            f"cu_seqlens_k must have as many entries as cu_seqlens_q, {counts[0]}, got {counts[1]}"
        )
    return int(counts[0]) - 1
