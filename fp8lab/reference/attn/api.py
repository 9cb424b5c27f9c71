"""`reference.attention`: check the arguments, then solve."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from ..arrays import as_offsets, dtype_name
from ..expected import Expected
from ..recipes import Recipe, as_recipe
from .operands import read_input
from .problem import Problem
from .shapes import attention_shape, check_mask, softmax_scale_or_default
from .solve import solve


def attention(
    q: Any,
    k: Any,
    v: Any,
    dout: Any = None,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    layout: str | None = None,
    causal_align: str = "bottom_right",
    empty_lse: float = -math.inf,
    recipe: Recipe | str = "generic",
) -> Mapping[str, Expected]:
    """What an FP8 attention kernel should give: `out` and `lse`, and with `dout`, `dq`, `dk`, `dv`.

    Tensors are (batch, seq, head, dim), (batch, head, seq, dim) with `layout="bhsd"`, or packed as
    (token, head, dim) with both `cu_seqlens`. Query head `h` reads KV head `h // group`. The LSE is
    a natural logarithm, (batch, head, seq) or (head, token). A row that sees no key has an output
    of 0 and an LSE of `empty_lse`. Inputs that are `Quantized` or FP8 are taken as they are; others
    go through the recipe's cast, if it has one.
    """
    given = {"q": q, "k": k, "v": v} | ({} if dout is None else {"dout": dout})
    inputs = {name: read_input(x, name) for name, x in given.items()}
    shape = attention_shape(
        inputs["q"],
        inputs["k"],
        inputs["v"],
        inputs.get("dout"),
        cu_seqlens_q,
        cu_seqlens_k,
        layout,
    )
    check_mask(causal, causal_align)
    if not isinstance(empty_lse, Real):
        raise TypeError(f"empty_lse must be a number, got {empty_lse!r}")
    return solve(
        Problem(
            inputs,
            shape,
            as_offsets(cu_seqlens_q, shape.q_tokens, "cu_seqlens_q") if shape.packed else None,
            as_offsets(cu_seqlens_k, shape.k_tokens, "cu_seqlens_k") if shape.packed else None,
            causal_align if causal else None,
            softmax_scale_or_default(softmax_scale, shape.dim),
            float(empty_lse),
            as_recipe(recipe),
            half=hasattr(v, "dtype") and dtype_name(v) == "float16",
        )
    )
