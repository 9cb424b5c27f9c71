"""`simulate()`: intercept each launch of a Triton kernel, and run its programs on the CPU."""

from __future__ import annotations

import inspect
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import fields
from functools import wraps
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
from ..reference.numerics.working import with_progress
from ..running import simulated_models
from . import dots
from .builder import Builder
from .device import OWN_MODEL, answering, simulated_gpu, simulated_model
from .errors import SimulationError
from .language import Language, unwrap
from .memory import Memory
from .patching import restoring
from .plans import Recorder
from .tracer import TRACER, Tracer
from .values import handle_of, narrow_format, storage_of
from .wide import WideBuilder

TESTED_VERSIONS = ("3.6", "3.7", "3.8", "3.9")
_LAUNCH_OPTIONS = {field.name for kind in (CUDAOptions, HIPOptions) for field in fields(kind)}


class _Shared:
    """A patch that stays while any block uses it, in whatever order their threads leave them."""

    def __init__(self, patch: Callable[[], AbstractContextManager[None]]) -> None:
        self._patch, self._applied = patch, ExitStack()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._applied.enter_context(self._patch())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._applied.close()


@contextmanager
def _intercepting() -> Iterator[None]:
    """While one thread is traced outside simulate(), the others still launch on the GPU."""
    launch, tune, compiled_type = triton.JITFunction.run, Autotuner.run, tl.dtype.to_ir
    real_target = tl.target_info.current_target

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        tracer = TRACER.get()
        if not (tracer or simulated_models):
            return launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if not warmup:
            with tracer.launching() if tracer else nullcontext():
                _launch(kernel, grid, args, kwargs, simulated_model())
        return None

    def run_tuned(*args: Any, **kwargs: Any) -> Any:
        return (_run_first_config if TRACER.get() or simulated_models else tune)(*args, **kwargs)

    def to_ir(dtype: Any, builder: Any) -> Any:
        """The compiler's integer types have no sign, and the interpreter's need theirs."""
        return dtype if type(builder) is Recorder else compiled_type(dtype, builder)

    @wraps(real_target)
    def current_target() -> Any:
        return simulated_gpu().target if TRACER.get() or simulated_models else real_target()

    handle = interpreter.TensorHandle
    with restoring(triton.JITFunction, Autotuner, tl.dtype, tl.target_info, interpreter, handle):
        tl.target_info.current_target = current_target
        tl.dtype.to_ir, interpreter._get_np_dtype = to_ir, storage_of
        handle.__init__ = _unchecked_handle
        Autotuner.run, triton.JITFunction.run = run_tuned, run
        triton.JITFunction.fp8lab_needs_no_gpu = True  # read by fp8lab.kernels
        yield


def _unchecked_handle(handle: Any, data: Any, dtype: Any) -> None:
    """Triton's own constructor is slow, and would not let float32 hold a narrower float."""
    handle.data, handle.dtype, handle.attr = data, dtype, {}


_INTERCEPTING, _ANSWERING = _Shared(_intercepting), _Shared(answering)


@contextmanager
def simulate(model: TensorCore | str = "hopper") -> Iterator[None]:
    """Inside the block, Triton kernels run on the CPU with the casts and dots of a GPU.

    It changes Triton for the whole process, not for one thread, and restores it on exit.
    """
    core = as_model(model)
    dots.lowering_for(core)  # which checks its target
    _check_triton()
    with _INTERCEPTING, _ANSWERING:
        simulated_models.append(core)
        outer = OWN_MODEL.get()
        OWN_MODEL.set(core)
        try:
            yield
        finally:
            OWN_MODEL.set(outer)
            del simulated_models[-1 - simulated_models[::-1].index(core)]


def is_simulating() -> bool:
    return bool(simulated_models)


@contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    """Inside the block, this thread's Triton kernels are simulated under `tracer`."""
    token = TRACER.set(tracer)
    try:
        with _INTERCEPTING:
            yield
    finally:
        TRACER.reset(token)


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
    if TRACER.get() and not simulated_models:
        _check_triton()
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

    chosen = {"debug": kernel.debug} | {k: v for k, v in kwargs.items() if k in options}
    tracer = TRACER.get()
    memory = Memory(kernel.fn.__name__, tracer)
    builder = (
        WideBuilder(model, memory, chosen, tracer) if tracer else Builder(model, memory, chosen)
    )
    builder.programs = math.prod(sizes)
    builder.set_grid_dim(*sizes)
    language = Language(builder)
    with np.errstate(all="ignore"):
        values = {
            param.name: unwrap(value)
            if param.is_constexpr
            else _argument(value, param.annotation_type, language)
            for param, value in zip(kernel.params, bound.arguments.values(), strict=True)
        }
        programs = product(*map(range, reversed(sizes)))
        task = f"simulating {kernel.fn.__name__}: {{}} programs"
        for program in with_progress(programs, task, builder.programs):
            builder.set_grid_idx(*reversed(program))
            language.call(kernel, **values)
            builder.programs_done += 1
    memory.write_back()


def _argument(value: Any, annotation: str, language: Language) -> Any:
    """What the kernel sees of a run-time argument."""
    if isinstance(value, tuple):
        items = [_argument(item, "", language) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, TensorDescriptor):
        base = _argument(value.base, "", language)
        shape, strides = map(language.assigned, (tuple(value.shape), tuple(value.strides[:-1])))
        layout = shape, (*strides, 1), value.block_shape, value.padding
        descriptor = language.call(tl.make_tensor_descriptor, base, *layout)
        if getattr(value, "round_f32_to_tf32", False):
            language.builder.refuse("a descriptor with round_f32_to_tf32")
        return descriptor
    if hasattr(value, "data_ptr"):
        pointer = tl.str_to_ty(triton.runtime.jit.mangle_type(value), None)
        address = language.builder.memory.address_of(value, narrow_format(pointer.element_ty))
        return tl.tensor(interpreter.TensorHandle(np.array([address], np.uint64), pointer), pointer)
    if isinstance(value, bool | int | float):
        dtype = tl.str_to_ty(annotation or triton.runtime.jit.mangle_type(value), None)
        return tl.tensor(handle_of(np.array([value]), dtype), dtype)
    return unwrap(value)
