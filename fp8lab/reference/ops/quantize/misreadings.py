"""Ways to misread a quantized tensor. Each message has `{}` for the tensor's name."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...numerics.arrays import Array
from ...numerics.casts import decode
from ...numerics.formats import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, Format
from ...numerics.layouts import swizzle_scales, swizzled_shape, unswizzle_scales
from ...numerics.quantized import Quantized

LOOKALIKES = {
    E4M3: (E4M3FNUZ, E5M2),
    E5M2: (E5M2FNUZ, E4M3),
    E4M3FNUZ: (E4M3,),
    E5M2FNUZ: (E5M2,),
}


def misread_codes(x: Quantized) -> Iterator[tuple[str, Format, Array]]:
    """The codes' values under another format. `x` holds numpy arrays."""
    for other in LOOKALIKES.get(x.format, ()):
        words = f"the {x.format.name} codes of {{}} are read as {other.name}: use one format"
        yield words, other, decode(x.codes.view(np.uint8), other)


def misread_descales(x: Quantized) -> Iterator[tuple[str, str, Array]]:
    """Each one's kind of finding, its message, and the descales as they are then read."""
    own = x.descales()
    if x.scale_format and (whole := x.tensor_descale) and whole != 1:
        words = (
            "the global scale of {} is inverted: divide where the kernel multiplies, or the reverse"
        )
        yield "gain", words, own / whole / whole
        yield "gain", "the global scale of {} is not applied: multiply by its descale", own / whole
    if own.size < 2:
        return
    for words, other in reordered(own):
        yield "scale_layout", f"the descales of {{}} {words}", other
    if own.ndim > 1 and x.scale_format and own.shape[-1] > 1:
        for words, other in _swizzles(own, filler=float(decode(0, x.scale_format))):
            yield "scale_layout", f"the descales of {{}} {words}", other
    yield "gain", "the descales of {} are not applied: multiply by them", np.ones_like(own)


def reordered(own: Array) -> Iterator[tuple[str, Array]]:
    """The same descales at other places."""
    if own.ndim > 1 and min(own.shape[-2:]) > 1:
        words = "are read transposed: swap their strides"
        yield words, own.swapaxes(-1, -2).reshape(own.shape)
        yield words, own.reshape(own.swapaxes(-1, -2).shape).swapaxes(-1, -2)
    for axis, along in ((-1, "along the last axis"), (-2, "down the rows"))[: own.ndim]:
        count = own.shape[axis]
        if count < 2:
            continue
        at, advice = np.arange(count), "check the index of the block"
        yield f"do not advance {along}: {advice}", own.take(at * 0, axis)
        yield f"are all the last one {along}: {advice}", own.take(at * 0 - 1, axis)
        for step, which in ((-1, "previous"), (1, "next")):
            for mode in ("clip", "wrap"):
                words = f"are the {which} block's {along}: {advice}"
                yield words, own.take(at + step, axis, mode=mode)
        yield f"advance at half the rate {along}: {advice}", own.take(at // 2, axis)
        for tile in (32, 64, 128) if axis == -2 else ():
            words = f"start anew in each tile of {tile}: add the tile's offset"
            yield words, own.take(at % tile, -2)


def _swizzles(own: Array, filler: float) -> Iterator[tuple[str, Array]]:
    batch, size = own.shape[:-2], own.shape[-2] * own.shape[-1]
    stored = swizzle_scales(own)
    stored = np.where(stored == 0, filler, stored)
    words = "are in the 128x4 swizzle, and are read as linear: unswizzle them"
    yield words, stored[..., :size].reshape(own.shape)
    linear = np.full(swizzled_shape(own.shape), filler)
    linear[..., :size] = own.reshape(*batch, size)
    words = "are linear, and are read as the 128x4 swizzle: swizzle them first"
    yield words, unswizzle_scales(linear, own.shape)
    linear = np.resize(np.arange(size), linear.shape[-1])  # or what follows is the start again
    yield words, unswizzle_scales(own.reshape(*batch, size)[..., linear], own.shape)
    padding = [(0, 0)] * len(batch) + [(0, -own.shape[-2] % 128), (0, -own.shape[-1] % 4)]
    padded = np.pad(own, padding, constant_values=filler)
    yield words, unswizzle_scales(padded.reshape(*batch, -1), own.shape)
