"""The memory that a simulated kernel may touch."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..reference.numerics.arrays import Array
from .errors import SimulationError


class Memory:
    """The storages of one launch's tensors. Those on a GPU are copied to the host and back.

    The interpreter follows raw addresses, so each is checked: a stray one would corrupt Python.
    """

    def __init__(self, kernel_name: str) -> None:
        self.kernel_name = kernel_name
        self._checks_bounds = True
        self._storages: dict[int, tuple[Any, Any]] = {}
        self._spans: list[tuple[int, int]] = []

    def address_of(self, tensor: Any) -> int:
        base = tensor if hasattr(tensor, "untyped_storage") else tensor.base  # triton.reinterpret
        storage = base.untyped_storage()
        if storage.data_ptr() not in self._storages:
            on_host = storage.cpu()
            self._storages[storage.data_ptr()] = (storage, on_host)
            self._spans.append((on_host.data_ptr(), on_host.data_ptr() + on_host.nbytes()))
        on_host = self._storages[storage.data_ptr()][1]
        return int(on_host.data_ptr() + base.storage_offset() * base.element_size())

    def trust_addresses(self) -> None:
        """Stop checking bounds: a pointer made from an integer may lead to any tensor."""
        if any(storage.device.type != "cpu" for storage, _ in self._storages.values()):
            raise SimulationError(
                f"{self.kernel_name} casts integers to pointers, which simulate() can follow only "
                "when every tensor is on the CPU"
            )
        self._checks_bounds = False

    def check(self, action: str, addresses: Array, mask: Any, size: int, program: Any) -> None:
        used = addresses[np.broadcast_to(mask, addresses.shape)]
        if not self._checks_bounds or not used.size:
            return
        low, high = int(used.min()), int(used.max()) + size
        if any(start <= low and high <= stop for start, stop in self._spans):
            return
        inside = np.zeros(used.shape, bool)
        for start, stop in self._spans:
            inside |= (used >= start) & (used <= stop - size) if stop > start else False
        if not inside.all():
            raise SimulationError(
                f"{self.kernel_name}, program {program}: {np.count_nonzero(~inside)} of the "
                f"{used.size} addresses of a {action} lie outside every tensor argument. "
                "Check its mask and strides"
            )

    def write_back(self) -> None:
        for storage, on_host in self._storages.values():
            if storage.device.type != "cpu":
                storage.copy_(on_host)
