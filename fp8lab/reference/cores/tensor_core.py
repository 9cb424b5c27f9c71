"""What a tensor core computes, bit for bit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np

from ..numerics.arrays import Array, as_floats
from ..numerics.casts import as_codes, coded_format, decode
from ..numerics.formats import E2M1, E4M3, E8M0, Format
from . import narrow, steps
from .models import HOPPER, TensorCore, as_model
from .steps import Terms

__all__ = ["HOPPER", "BlockScales", "TensorCore", "accumulate", "as_model", "tensor_core_dot"]

_TILE = (16, 128)  # outputs at a time: a step's products stay in the cache
_NAN = np.uint32(0x7FFFFFFF).view(np.float32)  # the only NaN that the GPU gives
_SCALE_BLOCKS = {E8M0: 32, E4M3: 16}


@dataclass(frozen=True)
class BlockScales:
    """The scale of each element of a and of b, which the instruction itself applies."""

    a: Array
    b: Array
    format: Format

    def along(self, part: slice) -> BlockScales:
        return replace(self, a=self.a[:, part], b=self.b[:, part])


def tensor_core_dot(
    a_codes: Any,
    b_codes: Any,
    *,
    formats: Sequence[Format | str] | Format | str,
    acc: Any = None,
    model: TensorCore | str = "hopper",
    promote_every: int | None = None,
    scales: Sequence[Any] | None = None,
    scale_format: Format | str = "e8m0",
) -> Array:
    """`acc + a @ b.T` in float32 as the tensor core gives it, for codes a (M, K) and b (N, K).

    `formats` is the pair of the operands' formats, or one for both. With `promote_every`, the
    tensor core restarts from zero after that many values of K, and the parts are added in float32.

    `scales` is for a core that applies block scales. It is the pair of a's and b's scale codes:
    e8m0 for each 32 values of K, or for NVFP4, with `scale_format="e4m3"`, for each 16.
    """
    a_format, b_format = _element_formats(formats)
    a = decode(as_codes(a_codes, a_format, "a_codes"), a_format)
    b = decode(as_codes(b_codes, b_format, "b_codes"), b_format)
    if a.ndim != 2:
        raise ValueError(f"a_codes must have shape (M, K), got {a.shape}")
    if b.ndim != 2 or b.shape[1] != a.shape[1]:
        raise ValueError(f"b_codes must have shape (N, {a.shape[1]}), got {b.shape}")
    if acc is not None:
        acc = as_floats(acc, "acc")
        if acc.shape != (len(a), len(b)):
            raise ValueError(f"acc must have shape {(len(a), len(b))}, got {acc.shape}")
    if promote_every is not None and not (
        isinstance(promote_every, Integral) and promote_every > 0
    ):
        raise ValueError(f"promote_every must be a positive integer or None, got {promote_every!r}")
    core, of_scales = as_model(model), coded_format(scale_format, "scale_format")
    if of_scales != E8M0 and (
        of_scales != E4M3 or scales is None or {a_format, b_format} != {E2M1}
    ):
        raise ValueError(
            f"scale_format must be e8m0, or e4m3 for scales of e2m1 codes, got {of_scales.name}"
        )
    if scales is not None and (not core.block_scales or a_format.bits > 8):
        raise ValueError(f"scales must be None, as {core.name} applies none to {a_format.name}")
    block_scales = None if scales is None else _block_scales(scales, of_scales, a, b)
    core = core.half if a_format.bits == 16 else core
    return accumulate(a, b, (a_format, b_format), core, acc, promote_every, block_scales)


def _element_formats(formats: Sequence[Format | str] | Format | str) -> tuple[Format, Format]:
    pair = (formats, formats) if isinstance(formats, Format | str) else tuple(formats)
    if len(pair) != 2:
        raise ValueError(f"formats must be one format or a pair, got {formats!r}")
    a, b = (coded_format(f, "formats") for f in pair)
    if not (a == b and a.bits == 16) and any(x.bits > 8 or x.exponent_bits > 5 for x in (a, b)):
        raise ValueError(
            "formats must be FP8 or narrower element formats, or both fp16, or both bf16, "
            f"got {a.name} and {b.name}"
        )
    return a, b


def _block_scales(scales: Sequence[Any], format: Format, a: Array, b: Array) -> BlockScales:
    block, depth = _SCALE_BLOCKS[format], a.shape[1]
    values = [decode(as_codes(x, format, "scales"), format) for x in scales]
    shapes, wanted = [x.shape for x in values], [(len(x), -(-depth // block)) for x in (a, b)]
    if shapes != wanted:
        raise ValueError(f"scales must be a pair with the shapes {wanted}, got {shapes}")
    of_a, of_b = (x.repeat(block, 1)[:, :depth] for x in values)
    return BlockScales(of_a, of_b, format)


@np.errstate(invalid="ignore", over="ignore")
def accumulate(
    a: Array,
    b: Array,
    formats: tuple[Format, Format],
    model: TensorCore,
    acc: Array | None = None,
    promote_every: int | None = None,
    scales: BlockScales | None = None,
) -> Array:
    """`tensor_core_dot` on decoded values, with no check of the arguments."""
    out = np.zeros((len(a), len(b)), np.float32) if acc is None else acc.astype(np.float32)
    depth = a.shape[1] if out.size else 0
    if promote_every is None and model.adds == "afterwards":
        promote_every, model = model.products, replace(model, adds="together")
    if promote_every is not None:
        for at in range(0, depth, promote_every):
            part = slice(at, at + promote_every)
            own = scales and scales.along(part)
            out += accumulate(a[:, part], b[:, part], formats, model, scales=own)
        return np.where(np.isnan(out), _NAN, out)

    special = None
    left, right = (a * scales.a.astype(float), b * scales.b.astype(float)) if scales else (a, b)
    if not all(np.isfinite(x).all() for x in (left, right, out)):  # they spread as in IEEE 754
        special = out + np.einsum("mk,nk->mn", left, right, dtype=np.float64)
        a, b, out = (np.where(np.isfinite(x), x, 0) for x in (a, b, out))
    is_plain = model.adds == "together" and not scales
    if depth and is_plain and all(map(narrow.is_narrow, (a, b), formats)):
        narrow.add_products(out, a, b, formats, model)
    elif depth:
        _add_step_by_step(out, a, b, formats, model, scales)
    if special is not None:
        np.copyto(out, special, casting="same_kind", where=np.isinf(special))
        np.copyto(out, _NAN, where=np.isnan(special))
    return out


def _add_step_by_step(
    out: Array,
    a: Array,
    b: Array,
    formats: tuple[Format, Format],
    model: TensorCore,
    scales: BlockScales | None,
) -> None:
    left, right = Terms.of(a.T, formats[0]), Terms.of(b.T, formats[1])
    is_fp4 = scales is not None and formats == (E2M1, E2M1)
    if scales:
        of_a, of_b = (Terms.of(np.nan_to_num(x.T), scales.format) for x in (scales.a, scales.b))
        left, right = (left, right) if is_fp4 else (left.scaled(of_a), right.scaled(of_b))
    step = steps.cdna3 if model.adds == "cdna3" else steps.aligned
    depth = steps.FP4_PRODUCTS if is_fp4 else model.products
    for row, column in product(range(0, len(a), _TILE[0]), range(0, len(b), _TILE[1])):
        m, n = slice(row, row + _TILE[0]), slice(column, column + _TILE[1])
        c = out[m, n].astype(np.float64)
        for k in (slice(at, at + depth) for at in range(0, a.shape[1], depth)):
            if is_fp4:
                c = steps.scaled_fp4(left[k, m], right[k, n], of_a[k, m].times(of_b[k, n]), c)
            else:
                c = step(left[k, m], right[k, n], c, model)
        out[m, n] = c
