"""One launch: bind the arguments and walk the grid."""

from __future__ import annotations

import inspect
from dataclasses import fields
from itertools import product
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.amd.compiler import HIPOptions
from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from ..reference.cores.tensor_core import TensorCore
from .builder import Builder
from .errors import SimulationError
from .language import interpreting
from .memory import Memory
from .rewrite import unwrap

_LAUNCH_OPTIONS = {field.name for kind in (CUDAOptions, HIPOptions) for field in fields(kind)}


def launch(
    kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], model: TensorCore
) -> None:
    """Programs run one after another, in the order of their ids."""
    if kernel.is_gluon():
        raise SimulationError(
            f"{kernel.fn.__name__} is a Gluon kernel, which simulate() cannot run"
        )
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    signature = inspect.signature(kernel.fn)
    options = _LAUNCH_OPTIONS - signature.parameters.keys()
    bound = signature.bind(*args, **{k: v for k, v in kwargs.items() if k not in options})
    bound.apply_defaults()
    sizes = [int(unwrap(n)) for n in (grid(dict(bound.arguments)) if callable(grid) else grid)]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"grid must have 1 to 3 sizes, got {sizes}")
    sizes += [1] * (3 - len(sizes))

    memory = Memory(kernel.fn.__name__)
    builder = Builder(model, memory, kwargs)
    builder.set_grid_dim(*sizes)
    with interpreting(builder) as semantic:
        values = {
            param.name: unwrap(value)
            if param.is_constexpr
            else _argument(value, param.annotation_type, memory, semantic)
            for param, value in zip(kernel.params, bound.arguments.values(), strict=True)
        }
        for program in product(*map(range, reversed(sizes))):
            builder.set_grid_idx(*reversed(program))
            kernel(**values)
    memory.write_back()


def _argument(value: Any, annotation: str, memory: Memory, semantic: Any) -> Any:
    """What the kernel sees of a run-time argument."""
    if isinstance(value, tuple):
        items = [_argument(item, "", memory, semantic) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, TensorDescriptor):
        return semantic.make_tensor_descriptor(
            _argument(value.base, "", memory, semantic),
            [semantic.to_tensor(n) for n in value.shape],
            [*map(semantic.to_tensor, value.strides[:-1]), tl.constexpr(1)],
            [tl.constexpr(n) for n in value.block_shape],
            value.padding,
        )
    if hasattr(value, "data_ptr"):
        pointer = tl.str_to_ty(triton.runtime.jit.mangle_type(value), None)
        address = np.array([memory.address_of(value)], np.uint64)
        return tl.tensor(interpreter.TensorHandle(address, pointer), pointer)
    if isinstance(value, bool | int | float):
        if annotation:
            return semantic.scalar_constant(value, tl.str_to_ty(annotation, None))
        if isinstance(value, float):
            return semantic.scalar_constant(value, tl.float32)
        if 2**31 <= value < 2**63:  # as a literal it would be unsigned
            return semantic.scalar_constant(value, tl.int64)
        return semantic.to_tensor(value)
    return unwrap(value)
