"""Make a launch a torch custom op, which `torch.compile` keeps whole."""

from collections.abc import Callable
from typing import Any

import torch


def custom_op(name: str, results: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Register a function that has no gradient as `fp8lab::name`, by its annotations. `results`
    takes the same arguments, and only allocates what it returns.

    `torch.library.custom_op` would add its autograd and aliasing checks, in Python, to every call.
    """

    def register(launch: Callable[..., Any]) -> Any:
        qualified = f"fp8lab::{name}"
        schema = torch.library.infer_schema(launch, mutates_args=())
        torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(qualified, "default", launch)
        torch.library.register_fake(qualified, results)
        return getattr(torch.ops.fp8lab, name).default

    return register
