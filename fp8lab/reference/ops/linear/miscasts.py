"""Wrong ways to cast, or to read, one operand of a layer's matmul."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...numerics.casts import round_to
from ..quantize.misreadings import misread_codes, misread_descales
from .casts import CastOperand, cast_operand, rotated
from .layer import Layer, Use

# A kind of finding, a message that has `{}` for the operand, and what the matmul then reads.
Miscast = tuple[str, str, CastOperand]

_AGAIN = "Cast it again from its unquantized values, with scales along the axis that is summed"


def miscasts(layer: Layer, use: Use) -> Iterator[Miscast]:
    own = layer.operand(use)
    if layer.recipe is None or own.nearest is None or not own.operand.codes.size:
        return
    cast, values, signs = getattr(layer.recipe, use.tensor), layer.values(use), layer.rotation(use)
    if use.transposed and not cast.is_square:
        yield from _reused(layer, use)
    # Tensor cores read an MX or NVFP4 scale for each row, so square blocks store theirs repeated.
    stored = [own]
    if own.nearest.scale_format and cast.sides[0] > 1:
        by_row = np.repeat(own.nearest.descale, cast.sides[0], 0)[: len(values)]
        repeated = replace(own.nearest, descale=by_row, block=(1, cast.sides[1]))
        stored.insert(0, replace(own, nearest=repeated))
    for operand in stored:
        assert operand.nearest is not None
        for kind, words, descales in misread_descales(operand.nearest):
            yield kind, words, operand.with_descales(descales)
    for words, format, codes in misread_codes(own.nearest) if not cast.is_stochastic else ():
        misread = replace(own.operand, codes=codes, format=format)
        yield "format_mixup", words, replace(own, operand=misread)
    if signs:
        padded = np.pad(values, [(0, 0), (0, own.operand.codes.shape[1] - values.shape[1])])
        words = "the rotation is left out for {}: rotate both operands of dw, with the same signs"
        yield "rotation", words, cast_operand(padded, cast)
    words = "the cast is left out for {}, which the matmul takes unquantized"
    yield (
        "input_quantization",
        words,
        CastOperand.uncast(rotated(values, signs) if signs else values),
    )
    if layer.half and not cast.has_exact_scales:
        words = (
            f"the codes of {{}} are multiplied by their descales in {layer.half.name}: apply the "
            "descales to the float32 sum"
        )
        rounded = CastOperand.uncast(round_to(own.values(), layer.half))
        yield "rounding_mode", words, replace(own, operand=rounded.operand, nearest=None)


def _reused(layer: Layer, use: Use) -> Iterator[Miscast]:
    """The transposed operand is made from the tensor's cast for its first matmul."""
    assert layer.recipe is not None
    own, first, signs = layer.operand(use), layer.operand(use.other), layer.rotation(use)
    assert own.nearest is not None
    assert first.nearest is not None
    turned = first.values().T
    doubt = None if first.doubt is None else first.doubt.T
    shift = None if doubt is None else np.zeros(len(doubt))

    words = f"for {{}}, the first matmul's cast is dequantized and cast a second time. {_AGAIN}"
    again = cast_operand(turned, getattr(layer.recipe, use.tensor), signs)
    if doubt is not None and again.doubt is not None and not signs:
        again = replace(again, doubt=np.hypot(again.doubt, doubt))
    yield "cast_reused", words, again
    if signs:  # the first cast is not rotated, so it cannot be used as it is
        return
    words = f"for {{}}, the first matmul's cast is reused, scales and all. {_AGAIN}"
    yield "cast_reused", words, replace(CastOperand.uncast(turned), doubt=doubt, shift=shift)

    words = (
        f"for {{}}, the first matmul's codes are transposed, but do not fit the scales. {_AGAIN}"
    )
    codes = replace(own.operand, codes=first.operand.codes.T)
    if doubt is not None:  # in the codes' units, and then under the other descales
        size = replace(first.operand, codes=np.ones_like(first.operand.codes))
        doubt = np.nan_to_num(doubt / CastOperand(size).values().T, posinf=0)
        doubt = CastOperand(replace(codes, codes=doubt)).values()
    moved = replace(own, operand=codes, doubt=doubt, shift=shift)
    yield "cast_reused", words, moved
    theirs, shape = first.nearest.descales(), own.nearest.blocks.scale_shape
    for descales in (theirs, theirs.T):
        yield "cast_reused", words, moved.with_descales(np.resize(descales, shape))
