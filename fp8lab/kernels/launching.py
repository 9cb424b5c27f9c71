"""Plan a function's launches once for each shape and option set, and replay them after that.

Checking arguments, choosing tiles and Triton's own dispatch cost the host far more than a small
kernel costs the GPU. So write the function plainly, start its kernels with `launch`, and mark it:

    @planned
    def doubled(x, block):
        out = torch.empty_like(x)
        launch(double_kernel, (triton.cdiv(x.numel(), block),), x, out, x.numel(), BLOCK=block)
        return out

The first call with some shapes and options just runs. The second is recorded. Later ones skip the
function: they allocate what it allocated, and hand the compiled kernels the new addresses.

- Arguments are positional. They and the results may be tensors, `Quantized`, immutable hashable
  values, and tuples, lists and dicts of these. The function must depend on nothing else.
- It may check its arguments, take views, allocate (`empty`, `zeros`, `ones`, `full` and their
  `new_` and `_like` forms), `launch`, and call planned functions and ops made by `custom_op`.
  Tensors and TMA descriptors may be anywhere among a kernel's arguments.
- What it allocates and does not return is carved from one workspace, and all such zeros from a
  second, which is cleared at once. Nothing is freed before it returns, so a loop should reuse its
  buffers. Each result costs an allocation, and one that is a view costs about two.
- If it does anything else, such as a copy or a read on the host, it is run every time. `plans`
  on the function says why. It is also run under `simulate()`, torch.compile and dispatch modes,
  and when autograd would have to follow it, so plan what is inside an `autograd.Function`.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from ..reference.numerics.quantized import Quantized
from .device import is_simulated, may_wait
from .recording import RECORDER, record
from .replay import Replay

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_PLANS = 4096  # of one function
_PLAIN = {bool, int, float, str}
_SEEN_ONCE = "called only once"
_all_plans: list[dict[Any, Replay | str]] = []


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """`kernel[grid](*arguments, **options)`, in a way that `planned` can record."""
    compiled = kernel[grid](*arguments, **options)
    if recorder := RECORDER.get():
        recorder.add_launch(kernel, compiled, grid, arguments, options)


def planned(function: Function) -> Function:
    """See the module's docstring."""
    plans: dict[Any, Replay | str] = {}  # a replay, or the reason why there is none
    _all_plans.append(plans)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or _is_intercepted():
            return function(*arguments)
        traits: list[Any] = [torch.is_grad_enabled()]
        tensors: list[Tensor] = []
        addresses: list[int] = []
        try:
            _describe(arguments, traits, tensors, addresses)
            if len(set(addresses)) < len(addresses):  # a recording cannot tell these apart
                traits += map(addresses.index, addresses)
            plan = plans.get(key := tuple(traits))
        except (TypeError, RuntimeError):  # no hash or no address, as with a numpy array
            tensors, plan = [], None
        if type(plan) is Replay:
            return plan.run(tensors, addresses)
        # While a CUDA graph is captured, a kernel that awaits its first check is not the one used.
        if plan not in (None, _SEEN_ONCE) or not tensors or not may_wait(tensors[0].device):
            return function(*arguments)
        if plan is None:
            results, plans[key] = function(*arguments), _SEEN_ONCE
        else:
            results, plans[key] = record(function, arguments, tensors)
        if len(plans) > _MOST_PLANS:
            plans.clear()
        return results

    vars(call)["plans"] = plans
    return cast(Function, call)


def forget_plans() -> None:
    """For tests that change what a planned function would choose."""
    for plans in _all_plans:
        plans.clear()


def _is_intercepted() -> bool:
    """Whether something must see each step. A recording is a dispatch mode too."""
    return is_simulated() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def _describe(
    values: Iterable[Any], traits: list[Any], tensors: list[Tensor], addresses: list[int]
) -> None:
    """Gather the tensors, their addresses, and all else that the function or Triton can depend on.
    Of an address, that is its alignment to 16 bytes."""
    for x in values:
        if x is None:
            traits.append(x)
        elif (kind := type(x)) is Tensor or kind is Parameter:
            tensors.append(x)
            addresses.append(address := x.data_ptr())
            traits += (x.shape, x.stride(), x.dtype, x.get_device(), x.requires_grad, address % 16)
        elif kind in _PLAIN:
            traits += (kind, x)  # the type too, as 1, 1.0 and True are equal
        elif kind is Quantized:  # the kernels know formats by name, and a name is quicker to hash
            scale_format = x.scale_format and x.scale_format.name
            traits += (kind, x.format.name, scale_format, x.block, x.cu_seqlens)
            traits += (x.scale_layout, x.packed)
            _describe((x.codes, x.descale, x.tensor_descale), traits, tensors, addresses)
        elif kind is dict:
            traits += (kind, tuple(x))
            _describe(x.values(), traits, tensors, addresses)
        elif issubclass(kind, (tuple, list)):
            traits += (kind, len(x))
            _describe(x, traits, tensors, addresses)
        elif issubclass(kind, Tensor):
            raise TypeError("a subclass of Tensor may do anything")
        else:
            traits += (kind, x)
