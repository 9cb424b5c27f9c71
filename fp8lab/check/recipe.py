"""Tell `recipe=None` from a `recipe` that was left out."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

from ..reference.contract.operation import operation_of

F = TypeVar("F", bound=Callable[..., Any])


def honours_no_recipe(function: F) -> F:
    """For a function of `ref` whose `recipe` defaults to None, and so cannot see that it was given.

    Where None makes an operation cast nothing, it is bound to `ref`. For any other reference it
    stands for the default.
    """

    @wraps(function)
    def call(ref: Any, *args: Any, **options: Any) -> Any:
        operation = operation_of(ref) if callable(ref) else None
        uncast = operation.without_casts if operation else {}
        if all(x.get("recipe", "") is None for x in (options, uncast)):
            ref = partial(ref, recipe=None)
        return function(ref, *args, **options)

    return cast(F, call)
