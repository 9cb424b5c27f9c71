"""Run the kernel as its user would: on the GPU, or for tensors on the CPU, in the simulator."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

from ...interop.arrays import copy_of
from ...reference.cores.models import ANY, HOPPER, TensorCore
from ...trace.program import seeded, simulator, tensors_of
from .arguments import Arguments

T = TypeVar("T")


def run_for_real(
    call: Callable[[Mapping[str, Any]], T],
    arguments: Arguments,
    simulating: ExitStack,
    core: TensorCore,
) -> tuple[T, str]:
    """The result, and where it was computed, in words.

    A Triton kernel fails on CPU tensors, and so may its wrapper's questions about the GPU. It is
    then run again inside `simulate()` of this `core`, which stays open in `simulating` for the runs
    to come.
    """
    on_gpu = any(x.device.type != "cpu" for x in tensors_of(arguments.kept).values())
    try:
        with seeded(arguments.seeds):
            return call(arguments.given), "on the GPU" if on_gpu else "in the real run"
    except Exception:
        if on_gpu or "triton" not in sys.modules or simulator().is_simulating():
            raise
    simulating.enter_context(simulator().simulate(HOPPER if core is ANY else core))
    with seeded(arguments.seeds):
        return call(copy_of(arguments.kept)), "in the real run"
