"""Watch one call of a planned function, and make a `Replay` of it."""

from collections.abc import Callable
from contextvars import ContextVar
from operator import itemgetter
from typing import Any

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..reference.numerics.quantized import Quantized
from .hopper.support import RELEASE, RELEASES, warn_of_fallback
from .replay import Allocation, Launch, NotReplayable, Place, Replay

RECORDER: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)
OWN_OPS: dict[Any, Callable[..., Any]] = {}  # the functions behind custom ops: we look inside them
_FILLS = {"empty": None, "empty_strided": None, "zeros": 0, "ones": 1}
_ALIGNMENT = 512  # that of torch's allocator


def record(
    function: Callable[..., Any], arguments: tuple[Any, ...], tensors: list[Tensor]
) -> tuple[Any, Replay | str]:
    """The call's results, and its replay or the reason why it has none."""
    if reason := _obstacle(tensors):
        return function(*arguments), reason
    recorder, hooks = Recorder(tensors), triton.knobs.runtime.launch_enter_hook
    token = RECORDER.set(recorder)
    hooks.add(recorder.count_launch)
    try:
        with recorder:
            results = function(*arguments)
    finally:
        hooks.remove(recorder.count_launch)
        RECORDER.reset(token)
    try:
        return results, recorder.replay(results)
    except NotReplayable as error:
        return results, str(error)
    finally:
        vars(recorder).clear()  # its tensors must not wait for the garbage collector


def _obstacle(tensors: list[Tensor]) -> str | None:
    if not _on_one_gpu(tensors):
        return "its tensors are not all on one NVIDIA GPU"
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return "autograd follows it"
    if not isinstance(triton.knobs.runtime.launch_enter_hook, triton.knobs.HookChain):
        return "a profiler has replaced Triton's launch hook"
    if RELEASE not in RELEASES["replay"]:
        reason = f"it does not know the launcher of Triton {triton.__version__}"
        warn_of_fallback("launching", reason)
        return reason
    return None


def _on_one_gpu(tensors: list[Tensor]) -> bool:
    devices = {x.device for x in tensors}
    return len(devices) == 1 and tensors[0].is_cuda and not torch.version.hip


class Recorder(TorchDispatchMode):
    """Sees each torch operation. A tensor's root is the argument or allocation that it views."""

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.arguments = arguments
        self.allocated: list[tuple[Tensor, float | None]] = []  # each with its fill
        # By id, each tensor and its root. Holding the tensor keeps its id from being used again.
        self.roots = {id(x): (x, x) for x in arguments}
        self.launches: list[tuple[Any, tuple[int, ...], Any]] = []
        self.launch_count = 0
        self.obstacle: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in OWN_OPS:
            with self:
                return OWN_OPS[op](*args, **kwargs or {})
        result = op(*args, **kwargs or {})
        outputs = result if isinstance(result, (list, tuple)) else [result]
        name = op.overloadpacket.__name__.removeprefix("new_").removesuffix("_like")
        if (name in _FILLS or name == "full") and result.device == self.arguments[0].device:
            self.allocated.append((result, args[-1] if name == "full" else _FILLS[name]))
            self.roots[id(result)] = (result, result)
        elif op.is_view and id(args[0]) in self.roots and all(_shared(x, args[0]) for x in outputs):
            self.roots |= {id(x): (x, self.roots[id(args[0])][1]) for x in outputs}
        else:
            self.obstacle = self.obstacle or f"it calls {op}"
        return result

    def add_launch(
        self, kernel: Any, compiled: Any, grid: tuple[int, ...], arguments: Any, options: Any
    ) -> None:
        named = {name: x for name, x in options.items() if name in kernel.arg_names}
        bound = kernel.signature.bind(*arguments, **named)
        bound.apply_defaults()
        self.launches.append((compiled, grid, bound.arguments.values()))

    def count_launch(self, metadata: Any) -> None:
        """Triton calls this at each launch on any thread, whether or not through `launch`."""
        if RECORDER.get() is self:
            self.launch_count += 1

    def replay(self, results: Any) -> Replay:
        if self.obstacle:
            raise NotReplayable(self.obstacle)
        if self.launch_count != len(self.launches):
            raise NotReplayable("it starts a kernel without `launch`")
        self.allocations: list[Allocation] = []
        self.places = {id(x): Place(i, 0) for i, x in enumerate(self.arguments)}  # of the roots
        builder = self._builder(results)
        for fill in (None, 0):
            self._carve([x for x, own in self.allocated if own == fill], fill)
        for x, _ in self.allocated:
            self._allocate(x)
        launches = [Launch(*launch, self._place_of) for launch in self.launches]
        device, driver = self.arguments[0].device, triton.runtime.driver.active
        # What torch.compile's own code allocates with: half the cost of `torch.empty_strided`.
        allocate = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
        return Replay(device, self.allocations, launches, builder, allocate, driver)

    def _allocate(self, root: Tensor) -> None:
        """Give it a buffer of its own, unless it has a place already."""
        if id(root) not in self.places:
            fill = next(fill for x, fill in self.allocated if x is root)
            self.places[id(root)] = Place(len(self.arguments) + len(self.allocations), 0)
            self.allocations.append(Allocation(tuple(root.shape), root.stride(), root.dtype, fill))

    def _carve(self, roots: list[Tensor], fill: float | None) -> None:
        """Put those that have no place yet into one workspace."""
        buffer, size = len(self.arguments) + len(self.allocations), 0
        for x in roots:
            if id(x) not in self.places:
                self.places[id(x)] = Place(buffer if x.numel() else 0, size)
                size += -(-x.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
        if size:
            self.allocations.append(Allocation((size,), (1,), torch.uint8, fill))

    def _root_of(self, x: Any) -> Tensor:
        if id(x) not in self.roots:
            raise NotReplayable("it uses a tensor that it was not given and did not allocate")
        return self.roots[id(x)][1]

    def _place_of(self, x: Any) -> Place:
        root = self._root_of(x)
        buffer, offset = self.places[id(root)]
        return Place(buffer, offset + _byte_offset(x) - _byte_offset(root))

    def _builder(self, result: Any) -> Callable[[list[Tensor]], Any]:
        """A function that makes such a result from a replay's buffers. It holds no tensor."""
        kind = type(result)
        if isinstance(result, Tensor):
            root = self._root_of(result)
            self._allocate(root)
            place, form = self._place_of(result), _form(result)
            if place.offset == 0 and form == _form(root):
                return itemgetter(place.buffer)
            return lambda buffers: _view(buffers[place.buffer], place.offset, *form)
        if kind is Quantized:
            tensors = {name: x for name, x in vars(result).items() if isinstance(x, Tensor)}
            others, build_tensors = vars(result) | dict.fromkeys(tensors), self._builder(tensors)
            return lambda buffers: _quantized(others, build_tensors(buffers))
        if kind is dict:
            named = [(name, self._builder(x)) for name, x in result.items()]
            return lambda buffers: {name: build(buffers) for name, build in named}
        if isinstance(result, (tuple, list)):
            parts, make = [self._builder(x) for x in result], getattr(kind, "_make", kind)
            return lambda buffers: make([build(buffers) for build in parts])
        if result is None or kind in (bool, int, float, str, torch.dtype):
            return lambda buffers: result
        raise NotReplayable(f"it returns a {kind.__name__}")


def _shared(x: Tensor, y: Tensor) -> bool:
    """Some operations that count as views, such as `reshape`, may copy."""
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()


def _byte_offset(x: Tensor) -> int:
    return int(x.storage_offset()) * x.itemsize


def _form(x: Tensor) -> tuple[Any, Any, torch.dtype]:
    return x.shape, x.stride(), x.dtype


def _view(buffer: Tensor, offset: int, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    start = (_byte_offset(buffer) + offset) // dtype.itemsize
    if dtype == buffer.dtype:
        return buffer.as_strided(shape, strides, start)
    return buffer.new_empty(0, dtype=dtype).set_(buffer.untyped_storage(), start, shape, strides)


def _quantized(fields: dict[str, Any], tensors: dict[str, Tensor]) -> Quantized:
    result = object.__new__(Quantized)
    vars(result).update(fields, **tensors)
    return result
