"""Change attributes of Triton's modules and classes, and put them back exactly."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def restoring(*owners: Any) -> Iterator[None]:
    """On exit, each owner has the very attributes that it had on entry, whoever changed them."""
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
