"""Patch `triton.language` to run on the simulator for one launch, and restore it afterwards."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from .builder import Builder
from .rewrite import as_python, unwrap
from .tracer import TRACER
from .values import format_of, handle_of, narrow_format, values_of

# Triton's interpreter patches only the modules that a kernel's globals name. This names them all.
_NAMES_ALL_OF_TL = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
_PATCHED = (
    interpreter,
    interpreter.ReduceOps,
    interpreter.ScanOps,
    triton.JITFunction,
    libdevice,
    cuda_libdevice,
    tl,
    tl.core,
    tl.math,
    tl.dtype,
    tl.tensor,
    tl.condition,
    tl.core.tensor_descriptor_base,
)
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    name: getattr(np, name)
    for name in (
        *("tanh", "sin", "cos", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "pow"),
        *("rint", "floor", "ceil", "trunc"),
    )
} | {
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda x: x**-0.5,
    "div_rn": np.divide,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
_STEPS = ("rint", "floor", "ceil", "trunc", "round")


class _FormatName(str):
    """A format for `dot_scaled`. Triton reads it as a constexpr up to 3.7, later as a string."""

    @property
    def value(self) -> str:
        return str(self)


class _Semantic(TritonSemantic):  # type: ignore[misc]
    def dot_scaled(self, *args: Any) -> Any:
        return super().dot_scaled(*(_FormatName(x) if isinstance(x, str) else x for x in args))

    def _has_native_tma(self) -> bool:
        return True


@contextmanager
def restoring(*owners: Any) -> Iterator[None]:
    """On exit, give each module or class exactly the attributes that it had on entry."""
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


@contextmanager
def interpreting(builder: Builder) -> Iterator[Any]:
    """Inside the block, a jitted function runs on `builder`. Yields its `TritonSemantic`."""
    semantic = _Semantic(builder)
    functions: dict[Any, Callable[..., Any]] = {}

    def call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kernel.fn not in functions:
            functions[kernel.fn] = as_python(kernel.fn, semantic)
        return functions[kernel.fn](*map(unwrap, args), **{k: unwrap(v) for k, v in kwargs.items()})

    # This imports Gluon on first use, which would keep whatever `tl` held at that moment.
    triton.runtime.jit.mangle_type(0)
    with restoring(*_PATCHED), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        interpreter.interpreter_builder, interpreter.interpreter_semantic = builder, semantic
        interpreter.TritonSemantic = _Semantic
        interpreter._patch_lang(_NAMES_ALL_OF_TL)
        triton.JITFunction.__call__ = call
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, triton.JITFunction):  # such as max: only the compiler binds them
                setattr(tl.tensor, name, lambda *args, f=member, **kwargs: f(*args, **kwargs))
        tl.tensor.__index__ = lambda x: int(x.handle.data.item())
        tl.dtype.to_ir = lambda dtype, builder: dtype
        interpreter.ReduceOps.sum = _in_float32(interpreter.ReduceOps.sum)
        interpreter.ScanOps.apply_impl = _scan_in_float32(interpreter.ScanOps.apply_impl)
        _choose_storage(wide=TRACER.get() is not None)
        for module in (libdevice, cuda_libdevice):
            for name, _ in inspect.getmembers(module, inspect.isfunction):
                setattr(module, name, partial(_libdevice_call, builder, name))
        yield semantic


def _in_float32(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a sum to run in float32, as the interpreter would add up bf16 codes as integers."""

    def widened(self: Any, x: Any) -> Any:
        return reduce(self, x.to(tl.float32)).to(x.dtype) if format_of(x.dtype) else reduce(self, x)

    return widened


def _scan_in_float32(scan: Callable[..., Any]) -> Callable[..., Any]:
    def widened(self: Any, inputs: Any) -> Any:
        if not any(format_of(x.dtype) for x in inputs):
            return scan(self, inputs)
        results = scan(self, [x.to(tl.float32) if format_of(x.dtype) else x for x in inputs])
        return [result.to(x.dtype) for result, x in zip(results, inputs, strict=True)]

    return widened


def _choose_storage(wide: bool) -> None:
    """Tell the interpreter which numpy dtype holds each Triton one: if `wide`, float32 holds all
    the narrow floats. Its own look-up is slow, so the answers are kept."""
    look_up, fits = interpreter._get_np_dtype, interpreter._validate_np_data_size
    known: dict[str, Any] = {}

    def storage(dtype: Any) -> Any:
        scalar = dtype.scalar
        if scalar.name not in known:
            narrow = wide and narrow_format(scalar)
            known[scalar.name] = np.dtype(np.float32) if narrow else look_up(scalar)
        return known[scalar.name]

    interpreter._get_np_dtype = storage
    if wide:
        interpreter._validate_np_data_size = lambda x, dtype: (
            fits(x, dtype) or x.dtype == storage(dtype)
        )


def _libdevice_call(builder: Builder, name: str, *args: Any) -> Any:
    """Correctly rounded, where the GPU's functions may be a few units off in the last place."""
    if name not in _LIBDEVICE:
        builder.refuse(f"libdevice.{name}")
    if name in _STEPS and (tracer := TRACER.get()):
        tracer.stepped(name)
    like = max((x for x in args if isinstance(x, tl.tensor)), key=lambda x: x.handle.data.size)
    operands = [values_of(x.handle) if isinstance(x, tl.tensor) else unwrap(x) for x in args]
    result = _LIBDEVICE[name](*(np.asarray(x, np.float64) for x in operands))
    return tl.tensor(handle_of(result, like.dtype), like.type)
