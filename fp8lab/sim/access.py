"""The half of the builder that deals with pointers: loads, stores and atomic operations."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ..reference.numerics.arrays import Array
from .errors import SimulationError, kernel_line
from .memory import Memory
from .tracer import TRACER
from .values import compact, flushed, handle_of, storage_of

_ATOMICS = {
    "ADD": np.add, "FADD": np.add,
    "MIN": np.fmin, "UMIN": np.fmin, "MAX": np.fmax, "UMAX": np.fmax,
    "AND": np.bitwise_and, "OR": np.bitwise_or, "XOR": np.bitwise_xor,
}  # fmt: skip


class AccessBuilder(InterpreterBuilder):  # type: ignore[misc]
    """A mask is a handle, a bare array or None. Trailing arguments say how to cache or order."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self.memory = memory

    def __getattr__(self, name: str) -> Any:
        if name.startswith("create_"):
            self.refuse(f"Triton's {name.removeprefix('create_')} operation")
        raise AttributeError(f"the builder has no {name}")

    def refuse(self, what: str) -> NoReturn:
        raise SimulationError(
            f"{self.memory.kernel_name} uses {what}, which simulate() cannot run ({kernel_line()})"
        )

    # Pointers

    def create_addptr(self, pointers: Any, offsets: Any) -> Any:
        steps = compact(offsets.data).astype(np.int64)
        if (size := size_of(pointers.dtype.element_ty)) > 1:
            steps *= size
        return TensorHandle(pointers.data + steps.view(np.uint64), pointers.dtype)

    def create_int_to_ptr(self, source: Any, dtype: Any) -> Any:
        self.memory.trust_addresses()
        return TensorHandle(source.data.astype(np.uint64), dtype.scalar)

    # Loads and stores

    def create_load(self, pointers: Any, *_: Any) -> Any:
        return self.create_masked_load(pointers, None, None)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        dtype, (used, lanes) = pointers.get_element_ty(), self._check("load", pointers, mask)
        if lanes is None:
            return TensorHandle(self._read(used, dtype), dtype)
        data = np.zeros(lanes.shape, storage_of(dtype))
        if other is not None:
            data[...] = other.data
        if used.size:
            data[lanes] = self._read(used, dtype)
        return TensorHandle(data, dtype)

    def create_store(self, pointers: Any, value: Any, *_: Any) -> None:
        self.create_masked_store(pointers, value, None)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *_: Any) -> None:
        used, lanes = self._check("store", pointers, mask)
        if used.size:
            self._write(used, _selected(value, pointers, lanes), pointers.get_element_ty())

    def _check(self, action: str, pointers: Any, mask: Any) -> tuple[Array, Array | None]:
        """The addresses that are used, and the mask as an array if it leaves any out."""
        used, lanes = pointers.data, mask.data if type(mask) is TensorHandle else mask
        if lanes is None or compact(lanes).all():
            lanes = None
        else:
            lanes = np.broadcast_to(lanes, used.shape) if lanes.shape != used.shape else lanes
            used = used[lanes]
        if used.size:
            self.memory.check(action, used, size_of(pointers.get_element_ty()), self.grid_idx)
        return used, lanes

    def _read(self, addresses: Array, dtype: Any) -> Array:
        return self.memory.read(addresses, storage_of(dtype))

    def _write(self, addresses: Array, data: Array, dtype: Any) -> None:
        self.memory.write(addresses, data)

    # Block pointers and tensor descriptors

    def create_tensor_pointer_load(self, block: Any, checked: Any, padding: Any, *_: Any) -> Any:
        pointers, mask = block.materialize_pointers(checked)
        return self._padded_load(pointers, mask, padding)

    def create_make_tensor_descriptor(self, *args: Any) -> Any:
        try:
            return super().create_make_tensor_descriptor(*args)
        except AssertionError as error:
            raise SimulationError(f"{kernel_line()}: a tensor descriptor's {error}") from None

    def create_descriptor_load(self, descriptor: Any, offsets: Any, *_: Any) -> Any:
        """Most blocks are plain strided copies, which need no address for each element."""
        dtype, starts = descriptor.base.dtype.element_ty, [x.data.item() for x in offsets]
        size, block = size_of(dtype), descriptor.block_shape
        strides = [size * x.data.item() for x in descriptor.strides]
        inside = [
            min(n, x.data.item() - at)
            for n, x, at in zip(block, descriptor.shape, starts, strict=True)
        ]
        plain = min(inside) > 0 and min(*starts, *strides) >= 0 and starts[-1] * size % 16 == 0
        if plain and descriptor.padding != ir.PADDING_OPTION.PAD_NAN and not TRACER.get():
            first = descriptor.base.data.item() + sum(map(operator.mul, starts, strides))
            found = self.memory.strided(first, inside, strides, storage_of(dtype))
            if found is not None:
                data = np.zeros(block, found.dtype)
                data[tuple(map(slice, inside))] = found
                return TensorHandle(data, dtype)
        return self._padded_load(*_addressed(descriptor, offsets), descriptor.padding)

    def create_descriptor_store(self, descriptor: Any, value: Any, offsets: Any) -> None:
        pointers, mask = _addressed(descriptor, offsets)
        self.create_masked_store(pointers, value, mask)

    def _padded_load(self, pointers: Any, mask: Any, padding: Any) -> Any:
        nans = padding == ir.PADDING_OPTION.PAD_NAN
        other = handle_of(np.array([np.nan]), pointers.get_element_ty()) if nans else None
        return self.create_masked_load(pointers, mask, other)

    # Atomic operations

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *_: Any) -> Any:
        def updated(old: Any, new: Any) -> Any:
            if op.name == "XCHG":
                return new
            if old.dtype.is_fp32():  # `atom.add.f32` flushes subnormals
                return self.binary_op(old, new, lambda x, y: flushed(flushed(x) + flushed(y)))
            return self.binary_op(old, new, _ATOMICS[op.name])

        return self._update(pointers, mask, updated, value)

    def create_atomic_cas(self, pointers: Any, expected: Any, value: Any, *_: Any) -> Any:
        if not pointers.get_element_ty() == expected.dtype == value.dtype:
            raise SimulationError(f"{kernel_line()}: cmp and val must have the pointer's type")

        def updated(old: Any, expected: Any, new: Any) -> Any:
            bits = f"u{old.data.itemsize}"
            same = old.data.view(bits) == expected.data.view(bits)
            return TensorHandle(np.where(same, new.data, old.data), old.dtype)

        return self._update(pointers, None, updated, expected, value)

    def create_descriptor_reduce(
        self, kind: Any, descriptor: Any, value: Any, offsets: Any
    ) -> None:
        pointers, mask = _addressed(descriptor, offsets)
        self._update(pointers, mask, lambda x, y: self.binary_op(x, y, _ATOMICS[kind.name]), value)

    def create_atomic_load(self, pointers: Any, mask: Any, *_: Any) -> Any:
        return self.create_masked_load(pointers, mask, None)

    def _update(self, pointers: Any, mask: Any, updated: Callable[..., Any], *operands: Any) -> Any:
        """Store `updated(old, *operands)`, and return `old`. Lanes with one address take turns."""
        used, lanes = self._check("atomic operation", pointers, mask)
        dtype, used = pointers.get_element_ty(), used.ravel()
        arrays = [_selected(x, pointers, lanes).ravel() for x in operands]
        order = np.argsort(used, kind="stable")
        turns = np.arange(used.size) - np.searchsorted(used[order], used[order])
        found = np.zeros(used.shape, storage_of(dtype))
        for turn in range(turns.max(initial=-1) + 1):
            now = order[turns == turn]
            found[now] = self._read(used[now], dtype)
            new = updated(*(TensorHandle(x[now], dtype) for x in (found, *arrays)))
            self._write(used[now], new.data, dtype)
        old = np.zeros(pointers.data.shape, found.dtype)
        old[np.ones(old.shape, bool) if lanes is None else lanes] = found
        return TensorHandle(old, dtype)


def size_of(dtype: Any) -> int:
    return 8 if dtype.is_ptr() else max(1, int(dtype.primitive_bitwidth) // 8)


def _selected(value: Any, pointers: Any, lanes: Array | None) -> Array:
    data, shape = value.data, pointers.data.shape
    data = data if data.shape == shape else np.broadcast_to(data, shape)
    return data if lanes is None else data[lanes]


def _addressed(descriptor: Any, offsets: list[Any]) -> tuple[Any, Array | None]:
    """The pointers to a block, and its mask if a part of it lies outside the tensor."""
    size, rank = size_of(descriptor.base.dtype.element_ty), len(offsets)
    if offsets[-1].data.item() * size % 16:
        raise SimulationError(f"{kernel_line()}: a descriptor's block must start 16-byte aligned")
    addresses, mask = descriptor.base.data.view(np.int64), None
    for axis, length in enumerate(descriptor.block_shape):
        start, stop = offsets[axis].data.item(), descriptor.shape[axis].data.item()
        at = np.arange(start, start + length).reshape(-1, *[1] * (rank - axis - 1))
        addresses = addresses + at * (size * descriptor.strides[axis].data.item())
        if start < 0 or start + length > stop:
            mask = (at >= 0) & (at < stop) & (True if mask is None else mask)
    return TensorHandle(addresses.view(np.uint64), descriptor.base.dtype), mask
