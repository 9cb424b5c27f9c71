"""A recorded call of a planned function, ready to be run on other tensors.

Memory is named by a `Place`: one of the call's buffers, and an offset into it. The buffers are the
argument tensors, followed by what the replay allocates.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import driver


class NotReplayable(Exception):
    """Says what a function did that cannot be replayed."""


class Place(NamedTuple):
    buffer: int
    offset: int  # in bytes


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    fill: float | None


@dataclass(frozen=True, eq=False)
class Descriptor:
    """A TMA descriptor without its address: its other fields, and what the compiler added."""

    fields: dict[str, Any]
    metadata: dict[str, Any]


class Launch:
    """One launch of a compiled kernel, through a launcher of Triton's that takes flat arguments.

    The usual one walks nested tuples, asks the driver about each pointer and encodes each TMA
    descriptor anew. This one is handed integers, and descriptors that are encoded already.
    """

    def __init__(
        self, compiled: Any, grid: tuple[int, ...], values: Any, place_of: Callable[[Any], Place]
    ) -> None:
        """`values` are those of all the kernel's parameters, in order."""
        self.compiled = compiled  # Triton unloads a kernel that nothing holds
        # The Nones stand for the stream, and for a profiler's metadata and two hooks.
        head = [*(*grid, 1, 1)[:3], None, compiled.function, compiled.packed_metadata, *[None] * 3]
        self.values: list[Any] = head
        self.addressed: list[tuple[int, int, int, Descriptor | None]] = []
        types = []
        metadata = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
        for kind, x in _leaves(compiled.src.signature.values(), values):
            if kind.startswith("tensordesc"):
                if (compilers := next(metadata, None)) is None:
                    raise NotReplayable("it passes a descriptor to a GPU without TMA")
                descriptor = Descriptor(vars(x) | {"base": None}, compilers)
                self.addressed.append((len(self.values), *place_of(x.base), descriptor))
                self.values += [None, *x.shape, *x.strides]
                types += ["nvTmaDesc", *["i32"] * len(x.shape), *["i64"] * len(x.shape)]
            elif kind != "constexpr":
                if is_pointer := kind.startswith("*"):
                    self.addressed.append((len(self.values), *place_of(x), None))
                self.values.append(None if is_pointer else x)
                types.append(kind)
        self.launcher = _flat_launcher(compiled, tuple(types))

    def bound(self, stream: int, addresses: Sequence[int]) -> Callable[[], None]:
        values = self.values.copy()
        values[3] = stream
        for position, buffer, offset, descriptor in self.addressed:
            address = addresses[buffer] + offset
            values[position] = address if descriptor is None else _encoded(descriptor, address)
        return partial(self.launcher, *values)


@dataclass(frozen=True, eq=False)
class Replay:
    device: torch.device
    allocations: list[Allocation]
    launches: list[Launch]
    results: Callable[[list[Tensor]], Any]  # from the buffers
    allocate: Callable[..., Tensor]  # on the current device
    driver: Any

    def run(self, buffers: list[Tensor], addresses: list[int]) -> Any:
        """`buffers` and `addresses` are those of the arguments, and are extended."""
        device = self.device
        if self.driver.get_current_device() != device.index:
            with torch.cuda.device(device):
                return self.run(buffers, addresses)
        for shape, strides, dtype, fill in self.allocations:
            x = self.allocate(shape, strides, dtype)
            buffers.append(x if fill is None else x.fill_(fill))
            addresses.append(x.data_ptr())
        for launch in _bound(self, self.driver.get_current_stream(device.index), *addresses):
            launch()
        return self.results(buffers)


@lru_cache(4096)
def _bound(replay: Replay, stream: int, *addresses: int) -> list[Callable[[], None]]:
    """Step after step, torch's allocator hands a layer the same addresses."""
    return [launch.bound(stream, addresses) for launch in replay.launches]


def _leaves(types: Iterable[Any], values: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for kind, x in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from _leaves(kind, x)
        else:
            yield kind, x


@cache
def _flat_launcher(compiled: Any, types: tuple[str, ...]) -> Any:
    source = SimpleNamespace(signature=dict(enumerate(types)), constants={})
    metadata = SimpleNamespace(**compiled.metadata._asdict() | {"tensordesc_meta": None})
    return driver.active.launcher_cls(source, metadata)


@lru_cache(8192)
def _encoded(descriptor: Descriptor, address: int) -> Any:
    """The 128 bytes that the GPU reads. torch's allocator hands out the same addresses often."""
    base = SimpleNamespace(data_ptr=lambda: address)
    encode, unused = _encoder()
    at_address = SimpleNamespace(**descriptor.fields | {"base": base})
    return encode(at_address, descriptor.metadata, *unused)[0]


@cache
def _encoder() -> tuple[Callable[..., Any], list[None]]:
    """Triton's function, and a value for the parameter that later releases add and do not use."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    parameters = inspect.signature(make_tensordesc_arg).parameters
    return make_tensordesc_arg, [None] * (len(parameters) - 2)
