"""One call of an attention op, as the few plain types that a custom op can take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...reference.ops.attention.options import Options
from ...reference.ops.attention.shapes import AttentionShape

SCHEMA = (
    "(Tensor[] tensors, str names, SymInt[] sizes, float[] numbers, str words, ScalarType dtype)"
    " -> Tensor[]"
)
Packed = tuple[list[torch.Tensor], str, list[int], list[float], str, torch.dtype]


class Call(NamedTuple):
    """`tensors` goes by name. An input that is FP8 codes comes with "NAME.descale", and one that
    was restored from block scales is "NAME.e8m0" or "NAME.blocks". `dtype` is the results', and
    `recipe` a recipe's `text`. `flags` are among "training", "amax", "codes" (FP8 results are not
    restored) and "check" (read the offsets)."""

    tensors: dict[str, torch.Tensor]
    shape: AttentionShape
    options: Options
    recipe: str
    dtype: torch.dtype
    flags: tuple[str, ...]

    def pack(self) -> Packed:
        s, o = self.shape, self.options
        sizes = [s.sequences, s.q_tokens, s.k_tokens, s.heads, s.kv_heads, s.dim, s.v_dim]
        words = [s.layout, o.causal_align, o.lse_base, o.lse_layout, ",".join(self.flags)]
        return (
            list(self.tensors.values()),
            " ".join(self.tensors.keys()),
            [*sizes, o.left, o.right],
            [o.softmax_scale, o.softcap, o.dropout_p, o.empty_lse],
            " ".join([*words, self.recipe]),
            self.dtype,
        )


def unpack(
    tensors: Sequence[torch.Tensor],
    names: str,
    sizes: Sequence[int],
    numbers: Sequence[float],
    words: str,
    dtype: torch.dtype,
) -> Call:
    layout, align, lse_base, lse_layout, flags, recipe = words.split(" ", 5)
    *counts, left, right = sizes
    scale, softcap, dropout_p, empty_lse = numbers
    return Call(
        dict(zip(names.split(), tensors, strict=True)),
        AttentionShape(layout, *counts),
        Options(scale, left, right, align, softcap, dropout_p, lse_base, lse_layout, empty_lse),
        recipe,
        dtype,
        tuple(flags.split(",")),
    )
