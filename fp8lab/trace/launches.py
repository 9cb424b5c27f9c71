"""Follow a run into its Triton kernels: this is the simulator's `Tracer`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..reference.numerics.arrays import Array
from ..reference.numerics.formats import Format
from .controls import Controls
from .shadows import NARROW_DTYPES, whole


class Launches:
    def __init__(self, controls: Controls) -> None:
        self._controls, self._facts, self._shadows = controls, controls.facts, controls.shadows
        self.spend = controls.facts.spend
        self._found: dict[int, Tensor] = {}  # outside storages as they were before the launch

    @contextmanager
    def launching(self) -> Iterator[None]:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            yield

    def shadow_of(self, tensor: Tensor, format: Format | None) -> Array | None:
        everything = whole(tensor, torch.uint8)
        self._shadows.held(tensor)  # an outside tensor is listed as it was given, not as bytes
        shadow = self._shadows.shadow(everything, NARROW_DTYPES[format] if format else tensor.dtype)
        if self._shadows.held(everything).outside:
            self._found[everything.data_ptr()] = everything.clone()
        return None if shadow is None else shadow.cpu().numpy()

    def used(
        self, tensor: Tensor, read_first: bool, read: bool, written: bool, shadow: Array | None
    ) -> None:
        everything, held = whole(tensor, torch.uint8), self._shadows.held(tensor)
        found = self._found.pop(everything.data_ptr(), None)
        if read_first:
            self._shadows.reading(tensor)
        if written:
            self._shadows.writing(tensor, found)
            self._shadows.written(everything)
            held.from_inputs = True
            held.coded = held.dtype is not None and held.dtype.itemsize == 1
            if held.shadow is not None and held.shadow.device.type != "cpu":
                held.shadow.copy_(torch.from_numpy(shadow))
        if read:
            self._shadows.reading(tensor)

    def rounded(
        self, values: Array, format: Format, cast: Callable[[], Array], toward_zero: bool
    ) -> Array:
        self._facts.formats.add(format)
        controls = self._controls
        if controls.dither and controls.dither.level.casts:
            values = controls.dither.rounded(_tensor(values), format).numpy()
        if controls.switches is None and format.bits > 8:
            return values
        x = controls.narrowed(_tensor(values), format, lambda: _tensor(cast()), toward_zero)
        return x.numpy()

    def computed(self, values: Array) -> Array:
        dither = self._controls.dither
        return dither.result(_tensor(values), False, None).numpy() if dither else values

    def models_accumulator(self) -> bool:
        switches = self._controls.switches
        return switches is not None and switches.models_accumulator(self._controls.lines.current())

    def stepped(self, what: str) -> None:
        self._facts.steps[f"{what} at {self._controls.lines.current()}"] = None

    def cannot_carry(self, what: str) -> None:
        self._facts.stuck[f"{what} at {self._controls.lines.current()}"] = None


def _tensor(values: Array) -> Tensor:
    return torch.from_numpy(np.array(values))  # a copy, as broadcast arrays are read-only
