"""Bring small tables from the host to the GPU without waiting for it."""

from __future__ import annotations

from typing import Any

import torch

_captured: list[torch.Tensor] = []  # a CUDA graph reads these again at each replay


def uploaded(values: Any, device: torch.device) -> torch.Tensor:
    table = torch.tensor(values, dtype=torch.int64)
    if device.type != "cuda":
        return table
    table = table.pin_memory()
    if torch.cuda.is_current_stream_capturing():
        _captured.append(table)
    return table.to(device, non_blocking=True)
