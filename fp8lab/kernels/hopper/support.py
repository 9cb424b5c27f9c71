"""Where the Hopper kernels can run. Elsewhere a call falls back to the portable ones, and says so.

if is_supported("matmul", device):
    results = checked_at_first_use("matmul", device, plan, run_hopper, run_portable)
else:
    results = run_portable()
"""

import warnings
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import TypeVar

import torch
import triton

from ..device import is_simulated, may_wait, properties

# The releases of Triton that each part is tested with: Gluon and the launcher change with each.
RELEASES = {
    "matmul": ("3.6", "3.7", "3.8", "3.9"),
    "attention": ("3.6", "3.7", "3.8", "3.9"),
    "replay": ("3.6", "3.7", "3.8", "3.9"),
}
RUN_ON_A_GPU = ("3.6",)  # with the others the kernels have only been compiled
RELEASE = ".".join(triton.__version__.split(".")[:2])

Results = TypeVar("Results", bound=Mapping[str, torch.Tensor])
_passed: dict[Hashable, bool] = {}  # whether each kernel that has been checked passed


class FallbackWarning(UserWarning):
    """A call takes a slower path than it might. Each reason is given once."""


@cache
def warn_of_fallback(operation: str, reason: str) -> None:
    warnings.warn(f"fp8lab's {operation} takes a slower path: {reason}", FallbackWarning, 2)


def is_supported(operation: str, device: torch.device, obstacle: str | None = None) -> bool:
    """Whether to use the operation's Hopper kernels. If not, this warns, except under `simulate()`.

    `obstacle` is the caller's own reason why they cannot take this call, if it has one.
    """
    if is_simulated():
        return False
    if torch.version.hip or properties(device).major != 9:  # AMD's gfx9 has that number too
        obstacle = f"the fast kernels need an H100 or H200, and this is {properties(device).name}"
    elif RELEASE not in RELEASES[operation]:
        known = ", ".join(RELEASES[operation])
        obstacle = f"the fast kernels need Triton {known}, and this is {triton.__version__}"
    if obstacle:
        warn_of_fallback(operation, obstacle)
    return not obstacle


def checked_at_first_use(
    operation: str,
    device: torch.device,
    variant: Hashable,
    hopper: Callable[[], Results],
    portable: Callable[[], Results],
    tolerance: float = 0.0,
) -> Results:
    """`hopper()`. Under a Triton that has not run on a GPU, it must first agree with `portable()`.

    That is tried once for each `variant`, which stands for what the kernel is compiled for. Both
    give their results by name, and may be called again. With no `tolerance` they must be equal,
    and otherwise each may differ by that share of its norm. A kernel that fails, or does not
    compile, is not used again.
    """
    if RELEASE in RUN_ON_A_GPU or is_simulated():
        return hopper()
    key = (operation, device, variant)
    if key not in _passed:
        if not may_wait(device):
            warn_of_fallback(operation, "its fast kernel cannot be checked inside a CUDA graph. "
                             "Make the call once before capturing it")  # fmt: skip
            return portable()
        failure = _failure(hopper, portable, tolerance)
        _passed[key] = failure is None
        if failure:
            warn_of_fallback(operation, f"under Triton {triton.__version__}, {failure}")
    return hopper() if _passed[key] else portable()


def _failure(
    hopper: Callable[[], Results], portable: Callable[[], Results], tolerance: float
) -> str | None:
    try:
        found = {name: x.clone() for name, x in hopper().items()}  # both may write to one buffer
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Gluon and its compiler may fail in any way
        return f"the fast kernel does not build ({type(error).__name__})"
    for name, wanted in portable().items():
        if not _agree(found[name].float(), wanted.float(), tolerance):
            return f"the fast kernel's {name} differs from the portable kernel's"
    return None


def _agree(found: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> bool:
    same = (found == wanted) | (found.isnan() & wanted.isnan())
    if not tolerance:
        return bool(same.all())
    error = torch.where(same, 0, found - wanted).norm(dtype=torch.float64)
    return bool(error <= tolerance * wanted.nan_to_num(0, 0, 0).norm(dtype=torch.float64))
