"""Run torch operations on the float32 shadows of narrow tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..reference.numerics.formats import E2M1
from .controls import Controls
from .facts import Untraceable
from .operators import MATMULS, ORDERING, RUNNING_SUMS, STEPS, Operator, operator_of, scaled_mm
from .shadows import FORMATS, NARROW, whole

_PER_OPERATION = 1.5e-4  # seconds, as are the next two
_PER_ELEMENT_ON_A_CPU = 6e-9
_PER_ELEMENT_ON_A_GPU = 3e-11
_PRODUCTS_PER_ELEMENT = 150  # so many products of a matmul take as long as one element elsewhere
_DTYPES: dict[Any, list[torch.dtype]] = {}  # those of each operator's results, by its signature


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_mapped(item, convert) for item in value])
    return convert(value)


class WideOperators(TorchDispatchMode):
    def __init__(self, controls: Controls) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.controls, self.facts, self.shadows = controls, controls.facts, controls.shadows

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it. Compiled functions run eagerly while they are traced

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(kind is not Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # the subclass turns it into operations on plain tensors
        kwargs, operator = kwargs or {}, operator_of(op)
        with torch._C.DisableTorchFunction():
            if torch.is_grad_enabled():
                self.controls.lines.remember_for_backward()
            if operator.composite or operator.foreign or op is torch.ops.aten._scaled_mm.default:
                return self._opened(op, operator, args, kwargs)
            if operator.name == "lift_fresh":  # torch.tensor(...)
                self.shadows.add(args[0])
            if operator.view:
                return op(*args, **kwargs)
            if "empty" in operator.name:
                made = op(*args, **kwargs)
                made.untyped_storage().fill_(0)  # other integers might be followed as addresses
                if made.dtype in NARROW or made.dtype in (torch.float32, torch.float64):
                    whole(made, made.dtype).fill_(self.controls.fill)
                self.shadows.add(made)
                return made
            return self._run(op, operator, args, kwargs)

    def _opened(self, op: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Trace the operators inside this one. If it is native code, its writes go unseen."""
        devices = {x.device.type for x in _tensors([*args, *kwargs.values()])}
        # Packed FP4 is bytes to torch, so it shows only where a custom op is told to cast to it.
        if any(isinstance(x, str) and x == E2M1.name for x in args):
            self.facts.formats.add(E2M1)
        with self:
            if operator.composite:
                return op.decompose(*args, **kwargs)
            if operator.foreign and devices:
                key = torch.DispatchKey.CUDA if "cuda" in devices else torch.DispatchKey.CPU
                return op.redispatch(torch.DispatchKeySet(key), *args, **kwargs)
            if not operator.foreign:
                try:
                    return scaled_mm(*args, **kwargs)
                except NotImplementedError as error:
                    self.facts.stop(f"calls torch._scaled_mm with {error}")
        return op(*args, **kwargs)

    def _run(self, op: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        keyed: dict[Any, Any] = dict(enumerate(args)) | kwargs
        read = [x for key in keyed if key not in operator.unread for x in _tensors(keyed[key])]
        written = [x for key in keyed if key in operator.written for x in _tensors(keyed[key])]
        for tensor in read:
            self.shadows.reading(tensor)
        for tensor in written:
            self.shadows.writing(tensor)
        narrow = any(x.dtype in NARROW for x in _tensors(list(keyed.values()))) or any(
            isinstance(x, torch.dtype) and x in NARROW for x in keyed.values()
        )
        carried = {key: _mapped(x, self._widened) for key, x in keyed.items()}
        if operator.name in ("_softmax", "_log_softmax"):
            carried[2] = False  # half_to_float
        dtypes = self._result_dtypes(op, args, kwargs) if narrow and not written else None
        targets = [x for key in keyed if key in operator.written for x in _tensors(carried[key])]
        origin = self._origin(operator, read)
        if self.controls.dither:
            self._dither_operands(operator, keyed, carried, dtypes or [x.dtype for x in written])
        results = self._call(op, operator, carried, len(args), narrow)
        made = targets or list(_tensors(results))
        terms = self._account(operator, keyed, read, made)

        floats = [x.dtype for x in read if x.is_floating_point()]

        def finished(values: Tensor, dtype: torch.dtype) -> Tensor:
            """`values` with whatever rounding this run gives a result of this dtype."""
            if dtype not in FORMATS:
                return values
            self.facts.formats.add(FORMATS[dtype])
            bits = FORMATS[dtype].bits
            narrows = any(x != dtype and x.itemsize * 8 >= bits for x in floats)
            if operator.moves and floats and not narrows:
                return values
            return self._rounded(values, dtype, origin["from_inputs"], terms)

        if written:
            for tensor, values in zip(written, targets, strict=True):
                self._update(tensor, finished(values, tensor.dtype), origin)
            own = {id(values): x for x, values in zip(written, targets, strict=True)}
            return _mapped(results, lambda x: own.get(id(x), x))
        kinds = iter(dtypes or [x.dtype for x in made])

        def new(values: Any) -> Any:
            if not isinstance(values, Tensor):
                return values
            dtype = next(kinds)
            final = finished(values, dtype)
            if dtype not in NARROW:
                tensor = values if final is values else values.copy_(final)
                self.shadows.add(tensor, **origin)
                return tensor
            tensor = torch.empty_like(values, dtype=dtype).copy_(final)
            self.shadows.add(tensor, **origin).coded |= dtype.itemsize == 1
            self.shadows.carried(tensor).copy_(final)
            return tensor

        return _mapped(results, new)

    def _widened(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self.shadows.carried(x)
        return torch.float32 if isinstance(x, torch.dtype) and x in NARROW else x

    def _call(
        self, op: Any, operator: Operator, carried: dict[Any, Any], count: int, narrow: bool
    ) -> Any:
        args = [carried[i] for i in range(count)]
        kwargs = {key: x for key, x in carried.items() if isinstance(key, str)}
        dither, edit = self.controls.dither, self.controls.edit
        try:
            if edit:
                return edit(operator.name, self.controls.lines.current(), op, args, kwargs)
            results = op(*args, **kwargs)
        except (RuntimeError, NotImplementedError) as error:
            if not narrow or isinstance(error, torch.OutOfMemoryError):
                raise
            raise Untraceable(f"calls {op}, which does not take float32") from error
        if dither and dither.level.fp8 and operator.name in ("mm", "bmm", "addmm", "baddbmm"):
            results.copy_(dither.accumulated(results, *(args[i] for i in MATMULS[operator.name])))
        if dither and operator.name == "_softmax_backward_data":
            results.copy_(dither.softmax_gradient(results, *args[:3]))
        return results

    def _result_dtypes(self, op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.dtype]:
        """Found by running the operator for real, once for each signature."""

        def kind(x: Any) -> Any:
            if isinstance(x, Tensor):
                return x.dtype, x.ndim == 0, x.device.type
            if isinstance(x, list | tuple):
                return tuple(map(kind, x))
            return x if isinstance(x, torch.dtype | bool) else type(x)

        signature = op, kind(args), tuple(kwargs), kind(list(kwargs.values()))
        if signature not in _DTYPES:
            gpus = {x.device for x in _tensors(args) if x.device.type == "cuda"}
            with torch.random.fork_rng(gpus):
                _DTYPES[signature] = [x.dtype for x in _tensors(op(*args, **kwargs))]
        return _DTYPES[signature]

    def _origin(self, operator: Operator, read: Sequence[Tensor]) -> dict[str, bool]:
        """What `Held` is to say of the results."""
        floats = [x for x in read if x.is_floating_point()]
        largest = max((x.numel() for x in floats), default=0)
        coded = [self.shadows.held(x).coded for x in floats if x.numel() == largest]
        return {
            "from_inputs": any(self.shadows.held(x).from_inputs for x in floats),
            "coded": any(coded) and (operator.moves or operator.name in ("mul", "div")),
        }

    def _dither_operands(
        self,
        operator: Operator,
        keyed: Mapping[Any, Any],
        carried: dict[Any, Any],
        dtypes: Sequence[torch.dtype],
    ) -> None:
        dither = self.controls.dither
        assert dither is not None
        for key, x in keyed.items():
            is_codes = isinstance(x, Tensor) and x.dtype in NARROW and x.itemsize == 1
            if is_codes and key not in operator.written and x.dtype not in dtypes:
                carried[key] = dither.codes(carried[key], NARROW[x.dtype])
        for key in MATMULS.get(operator.name, ()):
            if keyed[key].is_floating_point():
                coded, terms = self.shadows.held(keyed[key]).coded, self._depth(operator, keyed)
                carried[key] = dither.operand(carried[key], coded, terms)
        first = keyed.get(0)
        if not (isinstance(first, Tensor) and first.is_floating_point()):
            return
        if operator.name == "round":
            moved = dither.off_ties(carried[0])
            carried[0] = carried[0].copy_(moved) if 0 in operator.written else moved
        elif operator.name in ORDERING:
            axis = keyed.get(ORDERING[operator.name], keyed.get("dim"))
            carried[0] = dither.off_ties(carried[0], -1 if axis is None else axis)

    def _depth(self, operator: Operator, keyed: Mapping[Any, Any]) -> int:
        left, right = (keyed[key] for key in MATMULS[operator.name])
        return math.prod(right.shape[1:]) if operator.name == "convolution" else left.shape[-1]

    def _account(
        self,
        operator: Operator,
        keyed: Mapping[Any, Any],
        read: Sequence[Tensor],
        made: Sequence[Tensor],
    ) -> int:
        """Note the operation in the run's facts. Returns how many terms each result sums."""
        size = max((x.numel() for x in made), default=0)
        elements = max([size, *(x.numel() for x in read)])
        terms = elements // size if size else 1
        if operator.name in MATMULS:
            self.facts.has_matmul, terms = True, self._depth(operator, keyed)
            elements += size * terms // _PRODUCTS_PER_ELEMENT
        on_cpu = all(x.device.type == "cpu" for x in made)
        if operator.name in RUNNING_SUMS:
            dtype = keyed[RUNNING_SUMS[operator.name]].dtype
            self.facts.running_sums.append(dtype if on_cpu and dtype in NARROW else None)
        each = _PER_ELEMENT_ON_A_CPU if on_cpu else _PER_ELEMENT_ON_A_GPU
        self.facts.spend(_PER_OPERATION + elements * each)
        if any(x.is_floating_point() for x in read):
            to_integers = operator.name in ("_to_copy", "copy") and not (
                made[0].is_floating_point()
                or made[0].dtype == torch.bool
                or torch.equal(values := self.shadows.carried(read[-1]), values.trunc())
            )
            if to_integers or operator.name in STEPS:
                what = "a cast to integers" if to_integers else operator.name
                self.facts.steps[f"{what} at {self.controls.lines.current()}"] = None
        return terms

    def _rounded(self, values: Tensor, dtype: torch.dtype, from_inputs: bool, terms: int) -> Tensor:
        dither, format, unrounded = self.controls.dither, NARROW.get(dtype), values
        if dither and values.dtype in (torch.float32, torch.float64) and dtype.itemsize > 1:
            values = dither.result(values, from_inputs, format, terms)
        if format:
            return self.controls.narrowed(values, format, lambda: unrounded.to(dtype).float())
        return values

    def _update(self, tensor: Tensor, values: Tensor, origin: Mapping[str, bool]) -> None:
        held = self.shadows.held(tensor)
        held.from_inputs |= origin["from_inputs"]
        held.coded = origin["coded"] or (tensor.dtype in NARROW and tensor.itemsize == 1)
        if tensor.shape != values.shape:  # an `out=` that the operator resized
            tensor.resize_(values.shape)
        if tensor.dtype in NARROW:
            self.shadows.store(tensor, values)
        else:
            if values is not tensor:
                tensor.copy_(values)
            self.shadows.written(tensor)
