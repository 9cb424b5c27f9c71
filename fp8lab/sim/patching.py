"""Patch Triton and torch for a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def restoring(*owners: Any) -> Iterator[None]:
    """On exit, give each module or class exactly the attributes that it had on entry."""
    before = [(owner, dict(vars(owner))) for owner in owners]
    try:
        yield
    finally:
        for owner, saved in before:
            now = vars(owner)
            for name in now.keys() - saved.keys():
                if not isinstance(now[name], ModuleType):  # a submodule imported meanwhile stays
                    delattr(owner, name)
            for name, value in saved.items():
                if name not in now or now[name] is not value:
                    setattr(owner, name, value)
