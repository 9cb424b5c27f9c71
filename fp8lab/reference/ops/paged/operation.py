"""The operation `reference.paged_attention`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ...contract.axes import LAYOUT_AXES
from ...contract.expected import Expected
from ...contract.operation import Operation, Output
from ...cores.models import TensorCore
from ..attention.recipes import Recipe
from ..attention.solve import solve
from .cases import PagedCases
from .faults.catalogue import PagedFaults
from .problem import paged_problem


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    seq_lens: Any,
    *,
    cu_seqlens_q: Any = None,
    cache_layout: str = "nhd",
    v_dim: int | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    lse_base: str | int = "e",
    lse_layout: str | None = None,
    lse_includes_sinks: bool = True,
    empty_lse: float = -math.inf,
    recipe: Recipe | str | None = None,
    sample_heads: int | None = None,
    core: TensorCore | str | None = None,
) -> Mapping[str, Expected]:
    """What attention over a paged KV cache should give: `out` and `lse`.

    q is (batch, head, dim) for one new token of each request, (batch, seq, head, dim) for several,
    or (token, head, dim) with `cu_seqlens_q`. The LSE is then (batch, head), (batch, head, seq) or
    (head, token). The caches are arrays or `Quantized`, as (page, slot, head, dim), or with
    `cache_layout="hnd"` as (page, head, slot, dim). Key `j` of request `b` is in the page
    `block_table[b, j // page_size]`, and `seq_lens` counts the new tokens too. Nothing past a
    request's length is read. For MLA, `v_cache` is None and V is K's first `v_dim` channels.

    The `recipe` is by default "generic" for an FP8 q, and otherwise "bf16". The other keywords are
    those of `attention`.
    """
    problem = paged_problem(**locals())
    results = solve(problem.packed)
    catalogue = PagedFaults(problem, results)
    return {name: x.changed(catalogue=catalogue) for name, x in problem.for_caller(results).items()}


# The axes are those of one new token for each request. Each call's results have their own.
PAGED_ATTENTION = Operation.in_one_pass(
    paged_attention,
    outputs={"out": Output(LAYOUT_AXES["thd"]), "lse": Output(("token", "head"))},
    cases=PagedCases(),
    reference_only=("sample_heads", "core"),
)
