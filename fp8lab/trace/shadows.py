"""Keep a float32 shadow beside each tensor of narrow floats.

Wrappers assert on dtypes and strides, so the real tensors stay, and hold the rounded values. Each
storage's shadow has the same layout, which makes any view of the one a view of the other.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..reference.numerics.arrays import dtype_name
from ..reference.numerics.formats import DTYPE_FORMATS, Format
from .facts import Facts
from .lines import Lines

FORMATS: dict[torch.dtype, Format] = {
    getattr(torch, name): format for name, format in DTYPE_FORMATS.items() if hasattr(torch, name)
}
# e8m0 is left out: a cast to it chooses a scale, and is part of the logic.
NARROW = {dtype: f for dtype, f in FORMATS.items() if f.bits < 32 and f.mantissa_bits}
NARROW_DTYPES = {format: dtype for dtype, format in NARROW.items()}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNSEEN = (
    "computes where it cannot be seen into, as a CUDA extension or another thread does: "
    "a tensor changed that no torch or Triton operation wrote"
)


@dataclass(eq=False)
class Held:
    """What is known of one storage.

    `arguments` names those that lie in it, and `outside` says that it was neither given nor made.
    `from_inputs` says that its values depend on the inputs, and `coded` that they are FP8 codes,
    or such codes times their scales. `shadow` goes with the narrow `dtype`. `seen` is a copy of the
    bytes, to notice other writers by. `before` has an outside storage's bytes as they were found.
    """

    arguments: list[str] = field(default_factory=list)
    outside: bool = False
    from_inputs: bool = False
    coded: bool = False
    read: bool = False
    dtype: torch.dtype | None = None
    shadow: Tensor | None = None
    seen: Tensor | None = None
    before: Tensor | None = None


def whole(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """All of a tensor's storage, as a flat tensor."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def _like(flat: Tensor, tensor: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Shadows:
    """With `watching`, a write that went through no traced operation stops the run."""

    def __init__(self, facts: Facts, lines: Lines, watching: bool) -> None:
        self._facts, self._lines, self._watching = facts, lines, watching
        self._held: WeakKeyDictionary[Any, Held] = WeakKeyDictionary()

    def add(self, tensor: Tensor, **known: Any) -> Held:
        """Register an argument or a new result. A storage that is known already stays as it is."""
        storage = tensor.untyped_storage()
        if storage not in self._held:
            seen = whole(tensor, torch.uint8).clone() if self._watching else None
            self._held[storage] = Held(seen=seen, **known)
        return self._held[storage]

    def held(self, tensor: Tensor) -> Held:
        found = self._held.get(tensor.untyped_storage())
        if found is None:
            narrow = tensor.dtype in NARROW
            found = self.add(
                tensor, outside=True, from_inputs=narrow, coded=narrow and tensor.itemsize == 1
            )
            self._facts.outside.append(tensor)
            self._facts.formats |= {NARROW[tensor.dtype]} if narrow else set()
        return found

    def carried(self, tensor: Tensor) -> Tensor:
        """The tensor's values: a view of its shadow if it is narrow, and otherwise itself."""
        shadow = self.shadow(tensor, tensor.dtype)
        return tensor if shadow is None else _like(shadow, tensor)

    def shadow(self, tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
        """The shadow of a tensor's whole storage, read as `dtype`."""
        held = self.held(tensor)
        self._check_unchanged(tensor, held)
        if held.shadow is not None and held.dtype and held.dtype != dtype:
            real = whole(tensor, held.dtype).float()
            if not torch.allclose(held.shadow, real, 0, 0, equal_nan=True):
                what = f"a view of {NARROW[held.dtype].name} values as {dtype_name(tensor)}"
                self._facts.stuck[f"{what}, read at {self._lines.current()}"] = None
            held.shadow = None
        count = tensor.untyped_storage().nbytes() // dtype.itemsize
        if dtype in NARROW and (held.shadow is None or len(held.shadow) != count):
            held.dtype, held.shadow = dtype, whole(tensor, dtype).float()
        return held.shadow

    def reading(self, tensor: Tensor) -> None:
        held = self.held(tensor)
        held.read = True
        self._facts.read.update(held.arguments)

    def writing(self, tensor: Tensor, before: Tensor | None = None) -> None:
        """Call this after `reading` if the write depends on the old values. Call it before the
        write, or pass the storage's bytes as they were `before` it."""
        held = self.held(tensor)
        if held.outside and held.before is None:
            held.before = whole(tensor, torch.uint8).clone() if before is None else before
            if held.read and tensor.is_floating_point():
                self._facts.stop(
                    f"keeps state between calls: at {self._lines.current()} it updates a tensor "
                    "that is not one of its arguments"
                )

    def store(self, tensor: Tensor, values: Tensor) -> None:
        """Give a narrow tensor these values: exactly in its shadow, and rounded in its bytes."""
        self.carried(tensor).copy_(values)
        tensor.copy_(values)
        self.written(tensor)

    def written(self, tensor: Tensor) -> None:
        """Call this after a write."""
        held = self.held(tensor)
        if held.seen is None:
            return
        if pair := self._now_and_seen(tensor, held):
            pair[1].copy_(pair[0])
        else:
            held.seen = whole(tensor, torch.uint8).clone()

    def restore_outside(self) -> None:
        """Undo the run's writes to tensors that are not its own."""
        for tensor in self._facts.outside:
            before, now = self.held(tensor).before, whole(tensor, torch.uint8)
            if before is not None and before.shape == now.shape:
                now.copy_(before)

    def _check_unchanged(self, tensor: Tensor, held: Held) -> None:
        pair = self._now_and_seen(tensor, held)
        if pair and not torch.equal(*pair):
            self._facts.stop(_UNSEEN)

    def _now_and_seen(self, tensor: Tensor, held: Held) -> tuple[Tensor, Tensor] | None:
        """The bits of a tensor's elements, unless it is unwatched or its storage was resized."""
        size, bits = tensor.untyped_storage().nbytes(), _INTEGERS.get(tensor.itemsize)
        if held.seen is None or len(held.seen) != size or not bits or 0 in tensor.stride():
            return None
        return _like(whole(tensor, bits), tensor), _like(whole(held.seen, bits), tensor)
