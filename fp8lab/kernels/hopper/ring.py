"""A ring of slots in shared memory. One warp fills them by TMA, and warpgroups read them.

The loading warp `claim`s a slot and starts its loads. Each warpgroup `acquire`s the slot, reads it
and `release`s it. Every one of them keeps its own `slot_count`, the number of slots that it has
passed, from which the slot's index and its barriers' phase follow.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

ROWS = gl.constexpr(64)  # of one warpgroup's matmul
# These three were renamed after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


class Ring(NamedTuple):
    """The caller's buffers, and two barriers for each slot, which say that it is loaded or free."""

    buffers: gl.tuple
    loaded: gl.tensor
    free: gl.tensor


def descriptor(x: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    """For TMA copies of tiles of x's last two axes, swizzled as the tensor core reads them."""
    layout = gl.NVMMASharedLayout(min(columns * x.itemsize, 128), 8 * x.itemsize, rank=x.ndim)
    return TensorDescriptor(x, x.shape, x.stride(), [1] * (x.ndim - 2) + [rows, columns], layout)


@gluon.jit
def buffers_for(descriptors: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    """Room for `COUNT` tiles of each TMA descriptor."""
    buffers: gl.tuple = ()
    for i in gl.static_range(len(descriptors)):
        x = descriptors[i]
        buffers += (gl.allocate_shared_memory(x.dtype, _stacked(COUNT, x.block_shape), x.layout),)
    return buffers


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def new_ring(buffers: gl.tuple, SLOTS: gl.constexpr, WARPGROUPS: gl.constexpr) -> Ring:
    """Call `fence_async_shared` once all rings are made, so that TMA sees their barriers."""
    loaded = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(loaded.index(slot), count=1)
        mbarrier.init(free.index(slot), count=WARPGROUPS)
    return Ring(buffers, loaded, free)


@gluon.jit
def slot_of(ring: Ring, slot_count: gl.tensor) -> gl.tensor:
    return (slot_count.to(gl.uint32) % ring.loaded.shape[0]).to(gl.int32)


@gluon.jit
def phase_of(ring: Ring, slot_count: gl.tensor) -> gl.tensor:
    return (slot_count.to(gl.uint32) // ring.loaded.shape[0] & 1).to(gl.int32)


@gluon.jit
def claim(ring: Ring, slot_count: gl.tensor) -> gl.tuple:
    """Wait until the slot is free. Returns its index, and the barrier that its loads signal."""
    slot = slot_of(ring, slot_count)
    mbarrier.wait(ring.free.index(slot), phase_of(ring, slot_count) ^ 1)
    return slot, ring.loaded.index(slot)


@gluon.jit
def acquire(ring: Ring, slot_count: gl.tensor, wanted: gl.tensor = True) -> gl.tensor:
    """Wait until the slot is loaded, if it is `wanted`. Returns its index."""
    slot = slot_of(ring, slot_count)
    mbarrier.wait(ring.loaded.index(slot), phase_of(ring, slot_count), wanted)
    return slot


@gluon.jit
def release(
    ring: Ring, slot_count: gl.tensor, held: gl.tensor = True, COUNT: gl.constexpr = 1
) -> None:
    """Give back `COUNT` slots from this one on, if they are `held`."""
    barrier()  # one thread arrives for all four warps
    for i in gl.static_range(COUNT):
        mbarrier.arrive(ring.free.index(slot_of(ring, slot_count + i)), pred=held)


@gluon.jit
def skip(ring: Ring, slot_count: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Pass `count` slots that only other warpgroups read. Returns the new slot count."""
    for _ in range(count):
        acquire(ring, slot_count)
        release(ring, slot_count)
        slot_count += 1
    return slot_count
