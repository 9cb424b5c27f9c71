"""`simulate()`: send Triton's launches to the simulator for the length of a block."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from ..reference.cores.tensor_core import TensorCore, as_model
from .errors import SimulationError
from .launch import launch
from .patches import restoring

TESTED_VERSIONS = ("3.6", "3.7", "3.8", "3.9")


@contextmanager
def simulate(model: TensorCore | str = "hopper") -> Iterator[None]:
    """Inside the block, Triton kernels run on the CPU with the casts and dots of a GPU.

    It changes Triton for the whole process, not for one thread, and restores it on exit.
    """
    core = as_model(model)
    _check_triton()

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if not warmup:
            launch(kernel, grid, args, kwargs, core)

    with restoring(triton.JITFunction, Autotuner):
        Autotuner.run = _run_first_config
        triton.JITFunction.run = run
        triton.JITFunction.fp8lab_needs_no_gpu = True  # read by fp8lab.kernels
        yield


def _run_first_config(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """The first config that the tuner's own pruning keeps. Its cache is left for the GPU."""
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
