"""The shape of an attention problem: one validator for the reference and the kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...contract.axes import LAYOUT_AXES as LAYOUT_AXES
from ...numerics.arrays import check_choice

KEY_SIDE = ("k", "v", "dk", "dv")  # the tensors that have a row for each key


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
    v_dim: int

    @property
    def packed(self) -> bool:
        return self.layout == "thd"

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    def of(self, name: str, axes: tuple[str, ...] | None = None) -> tuple[int, ...]:
        """The shape of an input or a result, in the problem's layout or with these axes."""
        tokens = self.k_tokens if name in KEY_SIDE else self.q_tokens
        sizes = {
            "batch": self.sequences,
            "seq": tokens,
            "token": tokens,
            "head": self.kv_heads if name in KEY_SIDE else self.heads,
            "dim": self.v_dim if name in ("v", "dv", "out", "dout") else self.dim,
        }
        return tuple(sizes[axis] for axis in axes or LAYOUT_AXES[self.layout])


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
    if tuple(v.shape[:-1]) != tuple(k.shape[:-1]) or (of_k["dim"] and not v.shape[-1]):
        raise ValueError(
            f"v must have k's shape {tuple(k.shape)}, got {tuple(v.shape)}; only the head dim may "
            "differ, and it must not be 0"
        )
    of_out = (*q.shape[:-1], v.shape[-1])
    if dout is not None and tuple(dout.shape) != of_out:
        like = "q's" if of_out == tuple(q.shape) else "the output's"
        raise ValueError(f"dout must have {like} shape {of_out}, got {tuple(dout.shape)}")
    if not of_q["dim"] or not of_q["head"]:
        raise ValueError(f"q must have at least one head and one channel, got {tuple(q.shape)}")
    if not of_k["head"] or of_q["head"] % of_k["head"]:
        raise ValueError(
            f"k must have a number of heads that divides q's {of_q['head']}, got {of_k['head']} "
            f"(layout {layout!r})"
        )
    rows = "token" if layout == "thd" else "seq"
    return AttentionShape(
        layout=layout,
        sequences=_count(cu_seqlens_q, cu_seqlens_k) if layout == "thd" else of_q["batch"],
        q_tokens=of_q[rows],
        k_tokens=of_k[rows],
        heads=of_q["head"],
        kv_heads=of_k["head"],
        dim=of_q["dim"],
        v_dim=v.shape[-1],
    )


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
