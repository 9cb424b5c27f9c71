"""Join a dump's FP8 codes with the descales that lie beside them."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import numpy as np

from ..reference import Quantized
from ..reference.numerics.arrays import Array, dtype_name
from ..reference.numerics.formats import DTYPE_FORMATS, Format
from ..reference.ops.attention.shapes import KEY_SIDE, LAYOUT_AXES
from . import names
from .dumps import Dump, offsets_of


def format_of(x: Any) -> Format | None:
    return DTYPE_FORMATS.get(dtype_name(x)) if isinstance(x, np.ndarray) else None


def is_fp8(x: Any) -> bool:
    format = format_of(x)
    return bool(format and format.bits <= 8 and format.signed)


def _beside(dump: Dump, name: str, part: str) -> str | None:
    """The entry that holds a tensor's "descale", "scale" or "block"."""
    path, last = names.split(name)
    found = names.find(dump.entries, f"{last}_{part}", path)
    return found if found and dump.entries[found] is not None else None


def joined(options: Namespace, dump: Dump, name: str) -> tuple[Any, list[str]]:
    """`with_descale`, with the layout and offsets that the command's options or the dump give."""
    path, last = names.split(name)
    offsets = offsets_of(options, [dump], "k" if last in KEY_SIDE else "q", path)
    layout = options.layout or dump.value("layout", path) if offsets is None else "thd"
    return with_descale(dump, name, layout, offsets)


def with_descale(dump: Dump, name: str, layout: Any, offsets: Any) -> tuple[Any, list[str]]:
    """The tensor, as a `Quantized` if it has a descale, and the names of the entries used.

    With a `layout`, there may be one descale for each sequence and head.
    """
    codes = dump.tensor(name)
    layout = layout if layout in tuple(LAYOUT_AXES) else None
    descale, scale, block = (_beside(dump, name, part) for part in ("descale", "scale", "block"))
    if is_fp8(codes) and scale and not descale:
        raise ValueError(
            f"{dump.path}: {scale!r} may multiply before the cast or after it. If value = code * "
            f"{scale}, pass --name {names.usual(name)}_descale={scale}; if not, dump its reciprocal"
        )
    if not is_fp8(codes) or descale is None:
        return codes, []
    values, format = np.asarray(dump.tensor(descale)), DTYPE_FORMATS[dtype_name(codes)]
    try:
        if block:
            sizes = np.atleast_1d(dump.entries[block]).tolist()
            along_tokens = len(sizes) == codes.ndim and sizes[0] != 1
            offsets, used = offsets if along_tokens else None, [descale, block]
        else:
            values, sizes, offsets = _infer_blocks(codes.shape, values, layout, offsets)
            used = [descale]
        return Quantized(codes, values, format, sizes, cu_seqlens=offsets), used
    except (TypeError, ValueError) as error:
        raise ValueError(f"{dump.path}: {descale!r} does not fit {name!r}: {error}") from None


def _infer_blocks(
    shape: tuple[int, ...], descale: Array, layout: str | None, offsets: Any
) -> tuple[Array, Any, Any]:
    """Read the blocks from the descale's shape. Returns the descale, block and offsets."""
    if descale.size == 1:
        return descale.reshape(()), None, None
    is_matrix = descale.ndim > 1 and descale.shape[2:] in ((), (1,))
    if is_matrix and layout and len(layout) == len(shape):
        sequences = shape[0] if offsets is None else len(offsets) - 1
        heads = shape[layout.index("h")]
        # FlashAttention-3 gives even Q one descale for each KV head.
        if descale.shape[0] == sequences and heads % descale.shape[1] == 0:
            each = np.repeat(descale.reshape(sequences, -1), heads // descale.shape[1], 1)
            if layout == "bhsd":
                return each[:, :, None, None], (-1, -1), None
            if layout == "bshd":
                return each[:, None, :, None], (-1, 1, -1), None
            return each[:, :, None], (-1 if offsets is not None else 1, 1, -1), offsets
    if descale.shape == shape[:-1]:
        descale = descale[..., None]
    if descale.ndim != len(shape):
        raise ValueError(
            f"it must have as many axes as {shape}, or one number, got {descale.shape}"
        )
    return descale, list(map(_block_size, shape, descale.shape)), None


def _block_size(length: int, count: int) -> int:
    """The power of two that cuts `length` into `count` blocks. If in doubt, it is an error."""
    if count in (1, length):
        return -1 if count == 1 else 1
    size = 1 << (-(-length // max(count, 1)) - 1).bit_length()
    if -(-length // size) != count or (length % count == 0 and length // count != size):
        raise ValueError(
            f"{count} descales for an axis of {length} do not settle the block's size: "
            "dump it too, as in q_block=[1, 1, 32]"
        )
    return size
