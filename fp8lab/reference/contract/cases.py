"""Which cases a sweep may make."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from ..numerics.arrays import Array

Spec = dict[str, Any]  # all that decides a case's inputs, in plain values


@dataclass(frozen=True)
class Limits:
    features: Collection[str]
    max_length: int
    multiple_of: int
    dims: tuple[int, ...]
    fixed: Mapping[str, Any]  # options that every case has

    def __contains__(self, feature: str) -> bool:
        return feature in self.features

    def length(self, wanted: int) -> int:
        """The nearest that is allowed. Only 0 becomes 0."""
        step = self.multiple_of
        return min(-(-wanted // step), self.max_length // step) * step

    def allows(self, lengths: Iterable[int]) -> bool:
        return all(n == self.length(n) and (n or "empty" in self) for n in lengths)


def read_limits(
    usual: Collection[str],
    optional: Collection[str],
    skip: Any,
    also: Any,
    max_length: Any,
    multiple_of: Any,
    dims: Any,
    fixed: Mapping[str, Any],
) -> Limits:
    chosen = {}
    for name, given in (("skip", skip), ("also", also)):
        chosen[name] = {given} if isinstance(given, str) else set(given)
        if unknown := chosen[name] - {*usual, *optional}:
            raise ValueError(
                f"{name} must hold features among {', '.join((*usual, *optional))}, "
                f"got {', '.join(sorted(map(repr, unknown)))}"
            )
    dims = (dims,) if isinstance(dims, Integral) else tuple(dims)
    for name, values in (("multiple_of", [multiple_of]), ("dims", dims or [None])):
        for value in values:
            check_count(value, name)
    check_count(max_length, "max_length", least=multiple_of)
    features = (set(usual) | chosen["also"]) - chosen["skip"]
    return Limits(features, int(max_length), int(multiple_of), tuple(map(int, dims)), fixed)


def check_count(value: Any, name: str, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def shorter(length: int) -> list[int]:
    """Smaller lengths to try, the smallest first. Some keep the length's remainder by a tile."""
    kept = [length % tile + tile * whole for tile in (32, 64, 128) for whole in (0, 1)]
    return sorted({n for n in (*kept, 8, 16, length // 4, length // 2) if 0 < n < length})


def pick(rng: np.random.Generator, choices: Any) -> Any:
    return list(choices)[rng.integers(len(choices))]


def offsets_of(lengths: Iterable[int]) -> Array:
    return np.cumsum([0, *lengths]).astype(np.int32)
