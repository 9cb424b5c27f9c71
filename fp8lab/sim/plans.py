"""Run Triton's built-in functions by plan.

Triton's front end checks and promotes types, which takes far longer than the arithmetic on a tile.
It never sees a value. So it runs once for each combination of types and constants, with
placeholders, and its calls of the builder are kept as a plan for all later calls.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.core import base_value
from triton.language.semantic import TritonSemantic

from .errors import SimulationError, kernel_line

_MOST_PLANS = 50_000
_PLANS: dict[Hashable, Callable[..., Any]] = {}
_EVERYTHING = slice(None)
# Builder methods whose results are the same in every launch: types, and constants with no cast.
_CONSTANT = re.compile(r"get_(\w+_ty|u?int\d+|fp32|fp64|cache_policy)|create_make_range")


def run(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], builder: Any) -> Any:
    """What the built-in `function` gives on `builder`."""
    handles: list[Any] = []
    key: tuple[Hashable, ...] = (function, builder.settings, _key(args, handles))
    if kwargs:
        key += (*kwargs, _key(kwargs.values(), handles))
    plan = _PLANS.get(key) or _planned(key, function, args, kwargs, len(handles), builder)
    return plan(builder, *handles)


def run_operator(function: Any, left: Any, right: Any, builder: Any) -> Any:
    """`run`, with a shorter way for the most frequent calls."""
    kind = type(right)
    if kind is tensor:
        plan = _PLANS.get((function, builder.settings, (left.type.name, right.type.name)))
        if plan:
            return plan(builder, left.handle, right.handle)
    elif kind is int and (
        plan := _PLANS.get((function, builder.settings, (left.type.name, right)))
    ):
        return plan(builder, left.handle)
    return run(function, (left, right), {}, builder)


def _key(items: Any, handles: list[Any]) -> tuple[Hashable, ...]:
    """All that the front end can see of some arguments. The rest is added to `handles`."""
    key: list[Any] = []
    for x in items:
        kind = type(x)
        if kind is constexpr:
            kind = type(x := x.value)
        if kind is tensor:
            handles.append(x.handle)
            key.append(x.type.name)
        elif kind is int or x is None:
            key.append(x)
        elif kind is tuple or kind is list or kind is tl.tuple:
            key.append((tuple, *_key(x, handles)))
        elif kind is slice and x == _EVERYTHING:
            key.append(slice)
        elif kind is tl.dtype:
            key.append((kind, x.name))
        elif kind is float or kind is slice or isinstance(x, dict | tl.dtype):
            key.append((kind, repr(x)))  # which tells -0.0 from 0.0, and equates NaNs
        elif isinstance(x, base_value):
            x._flatten_ir(handles)
            key.append((kind, x.type.mangle()))
        else:
            key.append((kind, x))
    return tuple(key)


def _planned(
    key: Hashable, function: Any, args: Any, kwargs: Mapping[str, Any], handles: int, builder: Any
) -> Callable[..., Any]:
    """A Python function of the builder and the arguments' handles."""
    source = _Source()
    inputs = [_Placeholder(f"handle_{number}") for number in range(handles)]
    header = f"def plan(builder, {', '.join(x.name for x in inputs)}):"
    args = [_as_compiled(x, inputs) for x in args]
    kwargs = {name: _as_compiled(x, inputs) for name, x in kwargs.items()}
    if "_generator" in inspect.signature(function).parameters:
        kwargs["_generator"] = None
    try:
        result = function(*args, **kwargs, _semantic=_Semantic(Recorder(source, builder)))
    except SimulationError:
        raise
    except Exception as error:
        raise SimulationError(
            f"{kernel_line()}: Triton does not accept this use of {function.__name__}. "
            f"{type(error).__name__}: {error}"
        ) from error
    exec("\n    ".join([header, *source.lines, f"return {source.of(result)}"]), source.scope)
    if len(_PLANS) >= _MOST_PLANS:
        _PLANS.clear()
    return _PLANS.setdefault(key, source.scope["plan"])


class _Source:
    """The lines of a plan, and the constants that they name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {"__name__": __name__, "with_handle": with_handle}

    def call(self, method: str, *args: Any) -> _Placeholder:
        name = f"step_{len(self.lines)}"
        self.lines.append(f"{name} = builder.{method}({', '.join(map(self.of, args))})")
        return _Placeholder(name)

    def of(self, x: Any) -> str:
        """An expression for `x`, with real handles."""
        if isinstance(x, _Placeholder):
            return x.name
        if isinstance(x, constexpr):
            return self.of(x.value)
        if isinstance(x, tensor):
            return f"with_handle({self._named(x)}, {self.of(x.handle)})"
        if isinstance(x, list | tuple | tl.tuple):
            return f"({''.join(f'{self.of(item)}, ' for item in x)})"
        if isinstance(x, base_value):  # such as a tensor descriptor
            handles: list[Any] = []
            x._flatten_ir(handles)
            return f"{self._named(x.type)}._unflatten_ir({self.of(handles)}, 0)[0]"
        return self._named(x)

    def _named(self, x: Any) -> str:
        self.scope[name := f"constant_{len(self.scope)}"] = x
        return name


class _Placeholder:
    """Stands for an argument's handle, or for the result of a line."""

    def __init__(self, name: str) -> None:
        self.name = name

    def get_result(self, number: int) -> _Placeholder:
        return _Placeholder(f"{self.name}[{number}]")

    def __iter__(self) -> Iterator[_Placeholder]:
        return map(self.get_result, range(2))  # the halves of `tl.split`


def with_handle(like: Any, handle: Any) -> Any:
    """A tensor of the same type as `like`. Triton's own constructor is slow."""
    made = object.__new__(tensor)
    made.handle, made.type, made.dtype = handle, like.type, like.dtype
    made.shape, made.numel = like.shape, like.numel
    return made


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

    def __init__(self, source: _Source, builder: Any) -> None:
        self._source, self._builder = source, builder

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._builder, name)
        if not callable(found) or _CONSTANT.fullmatch(name):
            return found
        return partial(self._source.call, name)

    def get_null_value(self, dtype: Any) -> Any:
        return (
            getattr(self, f"get_{dtype.name}")(0)
            if dtype.is_int()
            else self._source.call("get_null_value", dtype)
        )


class _Semantic(TritonSemantic):  # type: ignore[misc]
    def _has_native_tma(self) -> bool:
        return True
