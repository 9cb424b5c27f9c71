"""Find the line of the user's code that is running."""

from __future__ import annotations

import sys
from types import FrameType

import torch

from ..reference.contract.sites import SourceLine

_LIBRARIES = ("torch", "triton", "contextlib")
_OWN = ("fp8lab.trace.", "fp8lab.sim.", "fp8lab.interop.", "fp8lab.check.")
_UNKNOWN = SourceLine("<torch>", 0)


class Lines:
    """Autograd's own operations have no Python frame, so they go by their forward line."""

    def __init__(self) -> None:
        self._of_nodes: dict[int, SourceLine] = {}

    def current(self) -> SourceLine:
        frame: FrameType | None = sys._getframe(1)
        layer = _UNKNOWN  # serves for a model that is made of torch's own layers
        while frame is not None:
            module = frame.f_globals.get("__name__") or ""
            if module.startswith("torch.autograd.graph") and (
                node := torch._C._current_autograd_node()
            ):
                return self._of_nodes.get(node._sequence_nr(), _UNKNOWN)
            if module == "fp8lab.trace.program":  # where the run began
                break
            if module.partition(".")[0] not in _LIBRARIES and not module.startswith(_OWN):
                return SourceLine(frame.f_code.co_filename, frame.f_lineno)
            if layer is _UNKNOWN and module.startswith("torch.nn.modules."):
                layer = SourceLine(frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return layer

    def remember_for_backward(self) -> None:
        """Call this in each forward operation: autograd has just made its node."""
        node = torch._C._autograd._get_sequence_nr() - 1
        if node not in self._of_nodes:
            self._of_nodes[node] = self.current()
