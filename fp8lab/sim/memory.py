"""The memory that a simulated kernel may touch."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..reference.numerics.arrays import Array
from ..reference.numerics.casts import code_dtype, decode
from ..reference.numerics.formats import Format
from .errors import SimulationError, kernel_line
from .tracer import Tracer

# A program that reads one address this many times, with nothing else in between, is waiting.
_MOST_POLLS = 5_000


@dataclass(eq=False)
class Span:
    """One storage, with the addresses of its bytes on the host. Under a tracer, a storage of narrow
    floats has their `format`, and a float32 `shadow`."""

    tensor: Any
    on_host: Any
    start: int
    stop: int
    format: Format | None = None
    shadow: Array | None = None
    read_first: bool = False
    read: bool = False
    written: bool = False

    def decoded(self, at: Array) -> Array:
        """The values that the real bytes of these elements hold."""
        assert self.format is not None
        whole = self.tensor.new_empty(0, device="cpu").byte().set_(self.on_host).numpy()
        return decode(whole.view(code_dtype(self.format))[at], self.format)


class Memory:
    """The storages of one launch's tensors. Those on a GPU are copied to the host and back.

    The interpreter follows raw addresses, so each is checked: a stray one would corrupt Python.
    """

    def __init__(self, kernel_name: str, tracer: Tracer | None = None) -> None:
        self.kernel_name, self._tracer = kernel_name, tracer
        self.touched: list[Span] = []  # by the latest access
        self._bounds = 0, 0  # of the same
        self._checks_bounds = True
        self._spans: dict[int, Span] = {}
        self._polled: tuple[int, Any] | None = None
        self._polls = 0

    def address_of(self, tensor: Any, format: Format | None) -> int:
        """`format` is that of the tensor's elements, if they are narrow floats."""
        base = tensor if hasattr(tensor, "untyped_storage") else tensor.base  # triton.reinterpret
        storage = base.untyped_storage()
        if storage.data_ptr() not in self._spans:
            on_host = storage.cpu()
            start = on_host.data_ptr()
            span = self._spans[storage.data_ptr()] = Span(
                base, on_host, start, start + on_host.nbytes()
            )
            if self._tracer:
                span.format, span.shadow = format, self._tracer.shadow_of(base, format)
        start = self._spans[storage.data_ptr()].start
        return int(start + base.storage_offset() * base.element_size())

    def trust_addresses(self) -> None:
        """Stop checking bounds: a pointer made from an integer may lead to any tensor."""
        if any(span.tensor.device.type != "cpu" for span in self._spans.values()):
            raise SimulationError(
                f"{self.kernel_name} casts integers to pointers, which simulate() can follow only "
                "when every tensor is on the CPU"
            )
        self._checks_bounds = False

    def check(self, action: str, used: Array, size: int, program: Any) -> None:
        """Before `read` or `write`, with all of their addresses. There is at least one."""
        if used.size == 1:
            low = last = bits = used.item()
        else:
            low, last = int(np.minimum.reduce(used, None)), int(np.maximum.reduce(used, None))
            bits = int(np.bitwise_or.reduce(used, None)) if size > 1 else 0
        low, high = self._bounds = low, last + size
        if bits % size:
            raise SimulationError(
                f"{self.kernel_name}, program {program}: the addresses of a {action} are not all "
                f"multiples of its {size} bytes, which is a fault on a GPU, at {kernel_line()}"
            )
        self._check_progress(action, low, used.size, program)
        self.touched = [x for x in self._spans.values() if x.start <= low and high <= x.stop]
        if not self.touched:
            inside = np.zeros(used.shape, bool)
            for span in (x for x in self._spans.values() if x.stop > x.start):
                here = (used >= span.start) & (used <= span.stop - size)
                self.touched += [span] * bool(here.any())
                inside |= here
            if self._checks_bounds and not inside.all():
                raise SimulationError(
                    f"{self.kernel_name}, program {program}: {np.count_nonzero(~inside)} of the "
                    f"{used.size} addresses of a {action} lie outside every tensor argument. "
                    f"Check its mask and strides, at {kernel_line()}"
                )
        for span in self.touched:
            span.read |= action != "store"
            span.read_first |= span.read and not span.written
            span.written |= action != "load"

    def read(self, addresses: Array, storage: np.dtype[Any]) -> Array:
        elements, at = self._elements(addresses, storage)
        return elements.take(at)

    def write(self, addresses: Array, data: Array) -> None:
        elements, at = self._elements(addresses, data.dtype)
        elements[at] = data

    def _elements(self, addresses: Array, storage: np.dtype[Any]) -> tuple[Array, Array]:
        """An array over the memory that was checked last, and the addresses as indices into it."""
        low, high = self._bounds
        at = (addresses - low).view(np.int64)
        if storage.itemsize > 1:
            at >>= storage.itemsize.bit_length() - 1
        return _array_at(low, [(high - low) // storage.itemsize], None, storage), at

    def strided(
        self, first: int, shape: list[int], strides: list[int], storage: np.dtype[Any]
    ) -> Array | None:
        """A view for reading, if it lies within one tensor. No stride is negative."""
        last = first + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        for span in self._spans.values():
            if span.start <= first and last + storage.itemsize <= span.stop:
                self._polled = None
                return _array_at(first, shape, tuple(strides), storage)
        return None

    def _check_progress(self, action: str, address: int, count: int, program: Any) -> None:
        polled = (address, program) if count == 1 and action != "store" else None
        self._polls = self._polls + 1 if polled and polled == self._polled else 0
        self._polled = polled
        if self._polls > _MOST_POLLS:
            raise SimulationError(
                f"{self.kernel_name}, program {program}: it keeps reading one address, as if "
                "waiting for another program, but simulate() runs them one after another"
            )

    def write_back(self) -> None:
        for span in self._spans.values():
            if span.written and span.tensor.device.type != "cpu":
                span.tensor.untyped_storage().copy_(span.on_host)
            if self._tracer:
                self._tracer.used(
                    span.tensor, span.read_first, span.read, span.written, span.shadow
                )


def _array_at(address: int, shape: list[int], strides: Any, storage: np.dtype[Any]) -> Array:
    layout = {"shape": tuple(shape), "strides": strides, "typestr": storage.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__={"data": (address, False), **layout}))
