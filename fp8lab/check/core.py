"""Find out which tensor core computes a kernel's results."""

from __future__ import annotations

import sys
from typing import Any

from .. import running
from ..interop.arrays import arrays_in
from ..reference.contract.operation import Operation
from ..reference.cores.models import HOPPER, TensorCore, as_core


def core_of(arguments: Any) -> TensorCore:
    """That of an open `simulate()`, or else that of the arguments' GPU, or else Hopper's."""
    if running.simulated_models:
        return running.simulated_models[-1]
    on_gpu = next((x for x in arrays_in(arguments) if getattr(x, "is_cuda", False)), None)
    if on_gpu is None:
        return HOPPER
    torch = sys.modules["torch"]
    gpu = torch.cuda.get_device_properties(on_gpu.device)
    if torch.version.hip:
        return as_core(gpu.gcnArchName.split(":")[0])
    return as_core(f"sm_{gpu.major}{gpu.minor}")


def core_option(operation: Operation, core: TensorCore) -> dict[str, TensorCore]:
    """What tells an operation of the core that was found. It asks to be told by listing `core`
    among its `reference_only` options, whose default is Hopper's."""
    return {"core": core} if core != HOPPER and "core" in operation.reference_only else {}
