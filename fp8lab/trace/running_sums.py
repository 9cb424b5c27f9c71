"""The error of the sums that torch's LayerNorm and Embedding keep in 16 bits on a CPU.

Their backward adds each row to dweight and dbias in the input's dtype, so the error grows with the
rows that a thread takes. That rounding is inside one operator, where a traced run has none.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ..reference.contract.expected import Expected
from ..reference.contract.sites import SourceLine
from .budgets import Budget, flattened
from .dither import Level
from .operators import RUNNING_SUMS
from .program import Program, Run

_SAMPLES = 8


def sampled_errors(kernel: Program, wide: Run) -> dict[str, Expected]:
    """The noise and bias of just those outputs that such sums reach. `wide` has no rounding."""
    if not any(wide.facts.running_sums):
        return {}
    budget, exact, reached = Budget(wide.results, Level()), flattened(wide.results), set[str]()
    for scale in 2 ** -np.linspace(0, 1, _SAMPLES, endpoint=False):
        run = kernel.run(edit=partial(_as_torch_sums, iter(wide.facts.running_sums), float(scale)))
        budget.add(run)
        for name, x in flattened(run.results).items():
            if not np.array_equal(x, exact[name], equal_nan=True):
                reached.add(name)
    return {name: x for name, x in budget.expected().items() if name in reached}


def _as_torch_sums(
    dtypes: Iterator[torch.dtype | None],
    scale: float,
    name: str,
    line: SourceLine,
    op: Any,
    args: list[Any],
    kwargs: dict[str, Any],
) -> Any:
    """An `Edit` in which torch itself makes the sums. The `scale` moves the grid of their dtype."""
    results = op(*args, **kwargs)
    if name not in RUNNING_SUMS or not (dtype := next(dtypes, None)):
        return results
    if name == "embedding_dense_backward":
        return op((args[0] * scale).to(dtype), *args[1:], **kwargs).float() / scale
    dout, x, shape, mean, rstd, weight, *rest = args
    weight = mean.new_ones(shape) if weight is None else weight
    _, *sums = op((dout * scale).to(dtype), x.to(dtype), shape, mean, rstd, weight, *rest, **kwargs)
    return results[0], *(None if total is None else total.float() / scale for total in sums)
