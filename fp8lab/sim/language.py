"""What each construct of a kernel's source means, as in Triton's compiler.

Constants are plain Python values here. They may arrive as `tl.constexpr`, and are unwrapped on use.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from types import FunctionType, MethodType
from typing import Any

import triton
import triton.language as tl
from triton.compiler.code_generator import CodeGenerator
from triton.language.core import base_value
from triton.language.extra.cuda import libdevice
from triton.runtime.jit import JITCallable

from . import plans, reductions
from .builder import Builder
from .errors import SimulationError, kernel_line, warn
from .rewrite import as_python
from .values import number_of

_RETURNS_CONSTANTS = hasattr(CodeGenerator, "decide_return_type")  # in 3.6 they become tensors


def unwrap(value: Any) -> Any:
    return value.value if type(value) is tl.constexpr else value


def _plain(value: Any) -> Any:
    """Triton's source has one kind of sequence."""
    value = unwrap(value)
    return tuple(map(_plain, value)) if type(value) in (tuple, list, tl.tuple) else value


class Language:
    """Runs the jitted functions of one launch on `builder`. The rewritten source calls these
    methods, so nothing in `triton.language` is patched."""

    unwrap, slice = staticmethod(unwrap), slice

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._functions: dict[Any, Callable[..., Any]] = {}

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is MethodType:
            function, args = function.__func__, (function.__self__, *args)
        if type(function) is FunctionType and (builtin := _builtin(function)):
            return plans.run(builtin, args, kwargs, self.builder)
        if isinstance(function, triton.JITFunction):
            if function.fn not in self._functions:
                self._functions[function.fn] = as_python(function.fn, self)
            return self._functions[function.fn](*args, **kwargs)
        if type(function) is tl.constexpr:
            return self.call(function.value, *args, **kwargs)
        if not isinstance(function, JITCallable) and function in _REPLACED:
            return _REPLACED[function](self, *args, **kwargs)
        return function(*map(unwrap, args), **{name: unwrap(x) for name, x in kwargs.items()})

    def attribute(self, owner: Any, name: str) -> Any:
        if name == "T" and type(owner) is tl.tensor:
            return self.call(tl.permute, owner, (1, 0))
        if name == "value":
            return getattr(owner, name, owner)
        found = getattr(owner.value if type(owner) is tl.constexpr else owner, name)
        is_method = type(found) is triton.JITFunction and isinstance(owner, base_value)
        return MethodType(found, owner) if is_method else found

    def item(self, owner: Any, index: Any) -> Any:
        if type(owner := unwrap(owner)) is tl.tensor:
            return plans.run(tl.tensor.__getitem__, (owner, index), {}, self.builder)
        return self.call(self.attribute(owner, "__getitem__"), index)

    def unary(self, name: str, x: Any) -> Any:
        if isinstance(x := unwrap(x), base_value) and hasattr(type(x), name):
            return self.call(getattr(type(x), name), x)
        return getattr(operator, name)(x)

    def binary(self, name: str, left: Any, right: Any) -> Any:
        if type(left) is not tl.tensor:
            if type(left) is not int or type(right) is not int:
                left, right = _plain(left), _plain(right)
            if type(right) is tl.tensor:
                name, left, right = f"__r{name[2:]}", right, left
            elif isinstance(left, base_value) and not isinstance(left, tl.tuple):
                return self.call(getattr(type(left), name), left, right)
            else:
                return getattr(operator, name)(left, right)
        if (method := getattr(tl.tensor, name, None)) is None:
            raise SimulationError(f"{kernel_line()}: Triton's tensors have no operator {name}")
        return plans.run_operator(method, left, right, self.builder)

    def logical(self, is_and: bool, *operands: Callable[[], Any]) -> Any:
        """`and` and `or` go element by element on tensors, and stop early only at a constant."""
        tensors = []
        for operand in operands:
            value = unwrap(operand())
            if type(value) is tl.tensor:
                tensors.append(value)
            elif bool(value) != is_and:
                return value
        combine = partial(self.binary, "logical_and" if is_and else "logical_or")
        return reduce(combine, tensors) if tensors else value

    def holds(self, condition: Any) -> bool:
        if type(condition) is bool:
            return condition
        condition = unwrap(condition.condition if type(condition) is tl.condition else condition)
        if type(condition) is not tl.tensor:
            return bool(condition)
        if condition.numel.value != 1:
            raise SimulationError(f"{kernel_line()}: a condition must be a scalar, got {condition}")
        return bool(number_of(condition.handle))

    def chosen(self, condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
        value = first() if self.holds(condition) else second()
        return self.assigned(value) if type(condition) is tl.tensor else value

    def assigned(self, value: Any) -> Any:
        """An assignment turns a number into a scalar tensor, which has a width and can overflow."""
        if type(value) is tl.tensor:
            return value
        if type(value := unwrap(value)) is tuple:
            return tuple(map(self.assigned, value))
        return self.call(tl.core.to_tensor, value) if isinstance(value, int | float) else value

    def returned(self, value: Any) -> Any:
        return value if _RETURNS_CONSTANTS else self.assigned(value)

    def asserted(self, condition: Any, message: Any) -> None:
        is_tensor = type(condition) is tl.tensor
        self.call(tl.device_assert, condition if is_tensor else bool(condition), message)


@cache
def _builtin(function: Any) -> Any:
    """`function`, if it needs Triton's front end. For one of libdevice, this is NVIDIA's."""
    module = getattr(function, "__module__", None) or ""
    if module.startswith("triton.") and module.endswith(".libdevice"):
        if not hasattr(libdevice, function.__name__):
            raise SimulationError(f"{kernel_line()}: NVIDIA's libdevice has no {function.__name__}")
        return getattr(libdevice, function.__name__)
    needs = "_semantic" in inspect.signature(function).parameters and function not in _REPLACED
    return function if needs else None


def _range(
    language: Language, arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **hints: Any
) -> Iterator[Any]:
    """The counter is a scalar tensor, of the type that the bounds promote to."""
    bounds = [language.assigned(x) for x in _bounds(arg1, arg2, step)]
    like = reduce(partial(language.binary, "__or__"), bounds)
    start, stop, stride = (number_of(x.handle) for x in bounds)
    if stride == 0 or (stride < 0 and type(step) is tl.tensor):
        warn(f"a loop's step is {stride} at run time, where Triton takes it for positive")
        return
    constant = getattr(language.builder, f"get_{like.dtype.name}")
    for count in range(start, stop, stride):
        yield plans.with_handle(like, constant(count))


def _static_range(_: Language, arg1: Any, arg2: Any = None, step: Any = None) -> range:
    bounds = _bounds(arg1, arg2, step)
    if any(type(x) is tl.tensor for x in bounds):
        raise SimulationError(f"{kernel_line()}: the bounds of tl.static_range must be constexprs")
    return range(*bounds)


def _bounds(first: Any, second: Any, step: Any) -> tuple[Any, Any, Any]:
    first, second, step = map(unwrap, (first, second, step))
    start, stop = (0, first) if second is None else (first, second)
    return start, stop, 1 if step is None else step


def _static_assert(_: Language, cond: Any, msg: Any = "") -> None:
    if not unwrap(cond):
        raise SimulationError(f"{kernel_line()}: a static assertion fails. {unwrap(msg)}".strip())


def _extreme(
    builtin: Any, elementwise: Any, language: Language, *values: Any, **options: Any
) -> Any:
    """Python's `min` or `max`, which goes element by element on tensors."""
    if not any(type(value) is tl.tensor for value in values):
        return builtin(*map(_plain, values))
    return reduce(partial(language.call, elementwise, **options), values)


def _hint(_: Language, input: Any, values: Any) -> Any:
    return input


# What the compiler itself implements, and what takes a jitted function as an argument.
_REPLACED: dict[Any, Callable[..., Any]] = {
    range: _range,
    min: partial(_extreme, min, tl.minimum),
    max: partial(_extreme, max, tl.maximum),
    print: lambda language, *args, **kwargs: language.call(tl.device_print, *args, **kwargs),
    tl.range: _range,
    tl.static_range: _static_range,
    tl.static_assert: _static_assert,
    tl.static_print: lambda _, *args, **kwargs: print(*map(unwrap, args), **kwargs),
    tl.multiple_of: _hint,
    tl.max_contiguous: _hint,
    tl.max_constancy: _hint,
    tl.reduce: reductions.reduce,
    tl.tensor.reduce: reductions.reduce,
    tl.core._reduce_with_indices: reductions.reduce_with_indices,
    tl.associative_scan: reductions.scan,
    tl.tensor.associative_scan: reductions.scan,
    tl.map_elementwise: reductions.map_elementwise,
}
