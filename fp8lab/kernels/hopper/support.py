"""Where the Hopper kernels can run. The portable kernels run everywhere else."""

import torch
import triton

from ..device import is_simulated, properties

# Gluon's interface changes with each release of Triton, so each one has to be listed.
RELEASES = {"matmul": ("3.6", "3.7", "3.8", "3.9"), "attention": ("3.6",)}
RELEASE = ".".join(triton.__version__.split(".")[:2])


def is_supported(operation: str, device: torch.device) -> bool:
    """Whether `device` is an H100 or H200, and the operation's kernels build with this Triton."""
    if is_simulated() or torch.version.hip:  # AMD's gfx9 has the major number 9 too
        return False
    return properties(device).major == 9 and RELEASE in RELEASES[operation]
