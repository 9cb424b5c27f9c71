"""`simulate()`: intercept each launch of a Triton kernel, and run its programs on the CPU."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from itertools import product
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.amd.compiler import HIPOptions
from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

from ..reference.cores.tensor_core import TensorCore, as_model
from .builder import Builder
from .errors import SimulationError
from .language import interpreting, restoring
from .memory import Memory
from .rewrite import unwrap

TESTED_VERSIONS = ("3.6", "3.7", "3.8", "3.9")
_LAUNCH_OPTIONS = {field.name for kind in (CUDAOptions, HIPOptions) for field in fields(kind)}


@contextmanager
def simulate(model: TensorCore | str = "hopper") -> Iterator[None]:
    """Inside the block, Triton kernels run on the CPU with the casts and dots of a GPU.

    It changes Triton for the whole process, not for one thread, and restores it on exit.
    """
    core = as_model(model)
    _check_triton()

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if not warmup:
            _launch(kernel, grid, args, kwargs, core)

    with restoring(triton.JITFunction, Autotuner):
        Autotuner.run = _run_first_config
        triton.JITFunction.run = run
        triton.JITFunction.fp8lab_needs_no_gpu = True  # read by fp8lab.kernels
        yield


def _run_first_config(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the first config that the autotuner's pruning keeps, and leave its cache alone."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        config = (tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)[0]
        tuner.best_config = config
        if config.pre_hook is not None:
            config.pre_hook(tuner.nargs | kwargs | config.all_kwargs())
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
    finally:
        tuner.nargs = None


def _check_triton() -> None:
    release = ".".join(triton.__version__.split(".")[:2])
    if release not in TESTED_VERSIONS:
        message = (
            f"simulate() is tested with Triton {', '.join(TESTED_VERSIONS)}, "
            f"and this is {triton.__version__}"
        )
        if tuple(map(int, release.split("."))) < tuple(map(int, TESTED_VERSIONS[0].split("."))):
            raise SimulationError(f"{message}: upgrade Triton")
        warnings.warn(f"{message}: it may fail, or round unlike the GPU", stacklevel=4)
    if triton.knobs.runtime.interpret:
        raise SimulationError(
            "simulate() replaces Triton's interpreter, which misrounds FP8: unset TRITON_INTERPRET"
        )


def _launch(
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
