"""Give names to the tensors of a result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


def is_sequence_of_tensors(result: Any) -> bool:
    """A list of numbers is one array; a list of arrays is several."""
    return isinstance(result, list | tuple) and (
        not result or any(getattr(part, "shape", ()) or part is None for part in result)
    )


def named(result: Any, names: Sequence[str | None] | None, argument: str) -> dict[str, Any]:
    """One array is `out`. A sequence takes `names` in order, or else its positions."""
    if result is None:
        raise TypeError(f"{argument} must be an array, a sequence or a mapping of them, got None")
    if isinstance(result, Mapping):
        pairs = [(str(name), part) for name, part in result.items()]
    elif hasattr(result, "_fields"):
        pairs = list(zip(result._fields, result, strict=True))
    elif not is_sequence_of_tensors(result):
        pairs = [("out", result)]
    elif names is None:
        pairs = [(f"out[{i}]" if i else "out", part) for i, part in enumerate(result)]
    elif len(result) > len(names):
        raise ValueError(
            f"{argument} must have at most {len(names)} parts "
            f"({', '.join(map(str, names))}), got {len(result)}"
        )
    else:
        pairs = [(name, part) for name, part in zip(names, result, strict=False) if name]
    return {name: part for name, part in pairs if part is not None}
