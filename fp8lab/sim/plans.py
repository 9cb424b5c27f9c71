"""Run Triton's built-in functions by plan.

Triton's front end checks and promotes types, which takes far longer than the arithmetic on a tile.
It never sees a value. So it runs once for each combination of types and constants, with
placeholders, and its calls of the builder are kept as a plan for all later calls.
"""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import triton.language as tl
from triton.language.core import base_value
from triton.language.semantic import TritonSemantic

from .errors import SimulationError, kernel_line

_MOST_PLANS = 50_000
_PLANS: dict[Hashable, _Plan] = {}
# Builder methods whose results are the same in every launch: types, and constants with no cast.
_CONSTANT = re.compile(r"get_(\w+_ty|u?int\d+|fp32|fp64|cache_policy)")


def run(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], builder: Any) -> Any:
    """What the built-in `function` gives on `builder`."""
    handles: list[Any] = []
    key: tuple[Hashable, ...] = (function, builder.settings, _key(args, handles))
    if kwargs:
        key += (*kwargs, _key(tuple(kwargs.values()), handles))
    if (plan := _PLANS.get(key)) is None:
        if len(_PLANS) >= _MOST_PLANS:
            _PLANS.clear()
        plan = _PLANS[key] = _Plan(function, args, kwargs, len(handles), builder)
    values = handles + plan.values
    for target, method, sources in plan.steps:
        call = getattr(builder, method) if type(method) is str else method
        values[target] = call(*[values[source] for source in sources])
    return plan.result(values)


def _key(items: Any, handles: list[Any]) -> tuple[Hashable, ...]:
    """All that the front end can see of some arguments. The rest is added to `handles`."""
    key: list[Hashable] = []
    for x in items:
        kind = type(x)
        if kind is tl.constexpr:
            kind = type(x := x.value)
        if kind is tl.tensor:
            handles.append(x.handle)
            key.append(x.type.name)
        elif kind is int or x is None:
            key.append(x)
        elif kind is tuple or kind is list or kind is tl.tuple:
            key.append((tuple, *_key(x, handles)))
        elif kind is float or kind is slice or isinstance(x, dict | tl.dtype):
            key.append((kind, repr(x)))  # which tells -0.0 from 0.0, and equates NaNs
        elif isinstance(x, base_value):
            x._flatten_ir(handles)
            key.append((kind, x.type.mangle()))
        else:
            key.append((kind, x))
    return tuple(key)


class _Placeholder:
    """Stands for the value at `index`: an argument's handle, or the result of a step."""

    def __init__(self, plan: _Plan, index: int) -> None:
        self.plan, self.index = plan, index

    def get_result(self, number: int) -> _Placeholder:
        return self.plan.step(operator.getitem, self, number)

    def __iter__(self) -> Iterator[_Placeholder]:
        return map(self.get_result, range(2))  # the halves of `tl.split`


class _Plan:
    """Each step is the index of its result, a function or the name of a builder's method, and the
    indices of its arguments. These count the arguments' handles, and then `values`."""

    def __init__(
        self, function: Any, args: Any, kwargs: Mapping[str, Any], handles: int, builder: Any
    ) -> None:
        self.values: list[Any] = []
        self.steps: list[tuple[int, Any, list[int]]] = []
        self._handles = handles
        inputs = [_Placeholder(self, index) for index in range(handles)]
        args = [_as_compiled(x, inputs) for x in args]
        kwargs = {name: _as_compiled(x, inputs) for name, x in kwargs.items()}
        if "_generator" in inspect.signature(function).parameters:
            kwargs["_generator"] = None
        try:
            result = function(*args, **kwargs, _semantic=_Semantic(Recorder(self, builder)))
        except SimulationError:
            raise
        except Exception as error:
            raise SimulationError(
                f"{kernel_line()}: Triton does not accept this use of {function.__name__}. "
                f"{type(error).__name__}: {error}"
            ) from error
        self.result = self._template(result)

    def step(self, method: Any, *args: Any) -> _Placeholder:
        sources = list(map(self._index, args))
        self.steps.append((self._index(None), method, sources))
        return _Placeholder(self, self.steps[-1][0])

    def _index(self, x: Any) -> int:
        if type(x) is _Placeholder:
            return x.index
        if isinstance(x, list | tuple | tl.tuple):
            x = [item.value if isinstance(item, tl.constexpr) else item for item in x]
            if any(type(item) is _Placeholder for item in x):
                return self.step(lambda *items: list(items), *x).index
        self.values.append(x.value if isinstance(x, tl.constexpr) else x)
        return self._handles + len(self.values) - 1

    def _template(self, x: Any) -> Callable[[list[Any]], Any]:
        """A function that makes a value like `x`, with real handles."""
        if isinstance(x, tl.constexpr):
            return self._template(x.value)
        if isinstance(x, tl.tensor):
            index = self._index(x.handle)
            return lambda values: with_handle(x, values[index])
        if isinstance(x, tuple | tl.tuple):
            parts = list(map(self._template, x))
            return lambda values: tuple(part(values) for part in parts)
        if isinstance(x, base_value):  # such as a tensor descriptor
            handles: list[Any] = []
            x._flatten_ir(handles)
            indices = list(map(self._index, handles))
            return lambda values: x.type._unflatten_ir([values[i] for i in indices], 0)[0]
        return lambda _: x


def with_handle(like: Any, handle: Any) -> Any:
    """A tensor of the same type as `like`. Triton's own constructor is slow."""
    tensor = object.__new__(tl.tensor)
    tensor.__dict__ = {**like.__dict__, "handle": handle}
    return tensor


def _as_compiled(x: Any, inputs: list[_Placeholder]) -> Any:
    """An argument as the compiler would pass it. Its handles come off the front of `inputs`."""
    x = x.value if isinstance(x, tl.constexpr) else x
    if type(x) in (tuple, list, tl.tuple):
        return _Sequence([_as_compiled(item, inputs) for item in x])
    if isinstance(x, slice):
        return tl.core.slice(x.start, x.stop, x.step)
    if isinstance(x, base_value):
        value, count = x.type._unflatten_ir(inputs, 0)
        del inputs[:count]
        return value
    return tl.constexpr(x) if x is None or isinstance(x, int | float | str) else x


class _Sequence(tl.tuple):  # type: ignore[misc]
    def copy(self) -> list[Any]:  # `extern_elementwise` takes its arguments for a list
        return list(self)


class Recorder:
    """The builder that the front end sees while a plan is made."""

    def __init__(self, plan: _Plan, builder: Any) -> None:
        self._plan, self._builder = plan, builder

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._builder, name)
        if not callable(found) or _CONSTANT.fullmatch(name):
            return found
        return lambda *args: self._plan.step(name, *args)


class _Semantic(TritonSemantic):  # type: ignore[misc]
    def _has_native_tma(self) -> bool:
        return True
