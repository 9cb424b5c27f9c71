"""Ways in which kernels misread an argument, or misplace an output."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..reference.numerics.formats import E4M3
from ..reference.numerics.layouts import swizzle_scales


@dataclass(frozen=True)
class Misreading:
    """`words` says what a kernel does with "{}", the tensor's name. `stored` says the same of an
    output, if an output can go wrong in this way."""

    kind: str
    variety: str
    words: str
    change: Callable[[Tensor], Tensor]
    stored: str | None = None


def misreadings(shape: torch.Size) -> Iterator[Misreading]:
    """Those that apply to a tensor of this shape, the likeliest first."""
    for variety, value in (("zeros", 0.0), ("ones", 1.0), ("-inf", -math.inf)):
        words = f"ignores {{}}, as if it held {variety}"
        yield Misreading(
            "ignored_argument", variety, words, partial(torch.full_like, fill_value=value)
        )
    wrong = partial(Misreading, "misread_argument")
    yield wrong("inverted", "takes the reciprocal of {}", torch.reciprocal, "holds the reciprocals")
    yield wrong("squared", "applies {} twice", torch.square)
    if math.prod(shape) == 1:
        return
    yield wrong("first", "uses the first entry of {} for all", partial(_first, None))
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(long_axes) > 1:
        for axis in long_axes:
            words = f"does not advance along axis {axis} of {{}}, and uses index 0 for all"
            yield wrong(f"first on axis {axis}", words, partial(_first, axis))
    if len(shape) > 1 and min(shape[-2:]) > 1:
        yield wrong(
            "transposed",
            "reads {} as column-major, but it is row-major: check its strides",
            lambda x: x.reshape(x.mT.shape).mT,
            "is stored row-major, but has the strides of column-major",
        )
        yield wrong(
            "untransposed",
            "reads {} as row-major, but it is column-major: check its strides",
            lambda x: x.mT.reshape(x.shape),
            "is stored column-major, but has the strides of row-major",
        )
    if len(shape) > 1 and shape[-2] % 128 == 0 and shape[-1] % 4 == 0:
        yield wrong(
            "unswizzled",
            "reads {} in the 128x4 layout of cuBLAS and CUTLASS, but it is stored row by row",
            partial(_swizzled, True),
        )
        yield wrong(
            "swizzled",
            "is given {} in the 128x4 layout, but reads it row by row",
            partial(_swizzled, False),
            "is stored in the 128x4 layout of cuBLAS and CUTLASS, and not row by row",
        )
    yield wrong(
        "clipped",
        f"clips {{}} at {E4M3.max:g}, as a cast to e4m3 with no scale does",
        lambda x: x.clamp(-E4M3.max, E4M3.max),
    )


def _first(axis: int | None, x: Tensor) -> Tensor:
    return (x.flatten()[0] if axis is None else x.narrow(axis, 0, 1)).expand(x.shape).clone()


def _swizzled(inverse: bool, x: Tensor) -> Tensor:
    places = torch.arange(x.shape[-2] * x.shape[-1]).reshape(x.shape[-2:])
    order = torch.from_numpy(swizzle_scales(places)).to(x.device)
    return x.flatten(-2)[..., order.argsort() if inverse else order].reshape(x.shape)
