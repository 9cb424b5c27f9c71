"""What the simulator asks of `fp8lab.trace`, which runs kernels with rounding switched off."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Protocol

from ..reference.numerics.arrays import Array
from ..reference.numerics.formats import Format


class Tracer(Protocol):
    """Under a tracer, FP8, bf16 and fp16 values are held as float32: in registers, and in a shadow
    of each tensor. Every rounding is handed to the tracer, which may leave it out."""

    def launching(self) -> AbstractContextManager[None]:
        """The context of one launch."""

    def shadow_of(self, tensor: Any, format: Format | None) -> Array | None:
        """The float32 values of a tensor's whole storage, if it is taken as narrow floats."""

    def used(self, tensor: Any, read_first: bool, read: bool, written: bool, shadow: Any) -> None:
        """What a launch has done with a storage, and what its shadow now holds."""

    def rounded(
        self, values: Array, format: Format, cast: Callable[[], Array], toward_zero: bool
    ) -> Array:
        """What to carry on with, where the GPU would carry on with `cast()`."""

    def computed(self, values: Array) -> Array:
        """What to carry on with after float32 arithmetic."""

    def models_accumulator(self) -> bool:
        """Whether this FP8 dot is to be summed as the tensor core does."""

    def stepped(self, what: str) -> None:
        """The kernel has applied a step function, such as a cast to integers."""

    def cannot_carry(self, what: str) -> None:
        """The kernel has rounded in a way that cannot be switched off."""

    def spend(self, seconds: float, still_to_come: float) -> None:
        """Estimates of the work just done, and of the rest of the launch. This may raise."""


# Set in the one thread that is being traced.
TRACER: ContextVar[Tracer | None] = ContextVar("tracer", default=None)
