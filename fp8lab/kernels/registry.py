"""Make a launch a torch custom op, which `torch.compile` keeps whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .launching import planned
from .recording import OWN_OPS


def custom_op(name: str, results: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Register a function as `fp8lab::name`, by its annotations, and plan it. `results` takes the
    same arguments, and only allocates what it returns. A planned caller's replay skips the op.

    `torch.library.custom_op` would add its autograd and aliasing checks, in Python, to every call.
    """

    def register(function: Callable[..., Any]) -> Any:
        qualified = f"fp8lab::{name}"
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(qualified, "default", planned(function))
        torch.library.register_fake(qualified, results)
        op = getattr(torch.ops.fp8lab, name).default
        OWN_OPS[op] = function
        return op

    return register


def without_gradient(name: str, op: Any, *arguments: Any) -> Any:
    """`op(*arguments)` for the public function `name`. A backward pass that reaches it raises."""
    flat = [x for given in arguments for x in (given if isinstance(given, list) else [given])]
    sources = [x for x in flat if isinstance(x, Tensor) and x.requires_grad]
    if not sources or not torch.is_grad_enabled():
        return op(*arguments)
    return _WithoutGradient.apply(name, lambda: tuple(op(*arguments)), *sources)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Any], *sources: Tensor) -> Any:
        ctx.operation, ctx.sources = name, [(x.shape, x.dtype) for x in sources]
        results = run()
        ctx.mark_non_differentiable(*(x for x in results if x.dtype != results[0].dtype))  # scales
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *(_refuse(grads[0], ctx.operation, *x) for x in ctx.sources)


@custom_op("refuse_gradient", lambda grad, _, shape, dtype: grad.new_empty(shape, dtype=dtype))
def _refuse(grad: Tensor, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An op, so that it raises when the backward pass runs, and not when it is compiled."""
    raise RuntimeError(
        f"fp8lab.kernels.{name} has no gradient, and a backward pass has reached it. Call it "
        "inside a torch.autograd.Function of your own, or detach its inputs"
    )
