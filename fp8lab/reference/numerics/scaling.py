"""Choose a scale for each block, and cast."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import Array, as_floats, as_offsets, check_choice
from .blocks import Blocks, as_block
from .casts import coded_format, encode, round_to
from .formats import E4M3, E8M0, Format
from .quantized import Quantized

RULES = ("amax", "pow2", "mx_floor", "mx_ceil", "mx_even", "mx_rceil", "nvfp4", "nvfp4_te")
# How a value is scaled before it is rounded. With d = amax / max, these are x * (max / amax),
# x / d, x * (1 / d) and x / (amax * (1 / max)). They differ by an ulp, which moves ties.
CASTS = ("multiply", "divide", "reciprocal", "divide_by_product")
# A float32 scale and its descale both stay normal numbers, so that no GPU flushes either.
_EXPONENT_LIMIT = 126


def quantize(
    x: Any,
    format: Format | str,
    *,
    block: Sequence[int] | int | None = None,
    rule: str = "amax",
    cu_seqlens: Any = None,
    amax_floor: float = 0.0,
    amax_cap: float = math.inf,
    rounding: str = "nearest_even",
    saturate: bool = True,
    seed: int | None = None,
    cast: str = "multiply",
) -> Quantized:
    """Scale each block of `x` to `format`'s range and round it.

    `block` holds sizes on the last axes, -1 for a whole axis; None is one scale for the tensor.
    With `cu_seqlens`, axis 0 holds packed sequences and no block spans two of them. Each block's
    amax is clamped between `amax_floor` and `amax_cap` before `rule` makes a scale of it.
    `cast` says whether to round `x * scale`, `x / descale` or the like, which differ at a few ties.
    """
    format = coded_format(format)
    check_choice(rule, RULES, "rule")
    check_choice(cast, CASTS, "cast")
    check_amax_bounds(amax_floor, amax_cap)
    values = as_floats(x, "x", integers=True)
    if cu_seqlens is not None:
        cu_seqlens = as_offsets(cu_seqlens, len(values) if values.ndim else 0)
    blocks = Blocks(values.shape, as_block(block, values.ndim), cu_seqlens)

    with np.errstate(all="ignore"):
        amax = np.clip(blocks.reduce(np.abs(values)), amax_floor, amax_cap)
        stored, tensor_descale = _stored_descales(amax, format, rule, cast)
        scaled = scaled_values(values, blocks, amax, format, rule, cast)
    # A block that holds a NaN or Inf is marked by its descale alone; its codes are zeros.
    if np.isnan(stored).any():
        scaled = np.where(blocks.spread(np.isnan(stored)), 0, scaled)
    codes = encode(scaled, format, rounding=rounding, saturate=saturate, seed=seed)
    scale_format = scale_format_of(rule)
    return Quantized(
        codes,
        encode(stored, scale_format) if scale_format else stored,
        format,
        blocks.block,
        cu_seqlens=cu_seqlens,
        scale_format=scale_format,
        tensor_descale=None if tensor_descale is None else float(tensor_descale),
    )


@np.errstate(all="ignore")
def descales_for(amax: Array, format: Format, rule: str) -> Array:
    """The `descales()` of a `quantize` whose blocks have these amaxes."""
    stored, tensor_descale = _stored_descales(amax, format, rule, "multiply")
    return stored if tensor_descale is None else stored * np.float64(tensor_descale)


@np.errstate(all="ignore")
def scaled_values(
    x: Array, blocks: Blocks, amax: Array, format: Format, rule: str, cast: str
) -> Array:
    """`x` as it goes into the rounding."""
    descale, tensor_descale = _stored_descales(amax, format, rule, cast)
    if tensor_descale is not None:
        descale = np.maximum(descale * tensor_descale, np.float32(2.0**-_EXPONENT_LIMIT))
    if cast.startswith("divide"):
        return x / blocks.spread(descale)
    if cast == "reciprocal" or tensor_descale is not None:
        return x * blocks.spread(1 / descale)
    return x * blocks.spread(_scales(amax, format, rule)[0])


def scale_format_of(rule: str) -> Format | None:
    """The format in which a rule stores its descales; None for float32."""
    return E8M0 if rule.startswith("mx_") else E4M3 if rule.startswith("nvfp4") else None


def check_amax_bounds(amax_floor: float, amax_cap: float) -> None:
    if not 0 <= amax_floor <= amax_cap or amax_cap == 0 or math.isinf(amax_floor):
        raise ValueError(
            "amax_floor must be finite and from 0 to amax_cap, and amax_cap positive, "
            f"got amax_floor={amax_floor} and amax_cap={amax_cap}"
        )


def raising_significand(format: Format, rule: str) -> tuple[float, bool]:
    """Every power-of-two rule takes the descale `2 ** (floor(log2 amax) - max_exponent)`, and
    doubles it if the amax's significand is over this, or, with True, equal to it."""
    if rule == "mx_floor":
        return 2.0, False
    if rule == "mx_ceil":
        return 1.0, False
    if rule == "mx_even":
        return 2 - 2.0 ** -(format.mantissa_bits + 1), True
    return format.max / 2.0**format.max_exponent, False


def _stored_descales(
    amax: Array, format: Format, rule: str, cast: str
) -> tuple[Array, np.float32 | None]:
    """Each block's descale, and the whole tensor's if the rule has one."""
    if rule.startswith("nvfp4"):
        return _nvfp4_scales(amax, format, has_floor=rule == "nvfp4")
    descale = _scales(amax, format, rule)[1]
    if rule == "amax" and cast == "divide_by_product":
        product = amax.astype(np.float32) * np.float32(1 / format.max)
        descale = np.where(np.isfinite(amax) & (product > 2.0**-_EXPONENT_LIMIT), product, descale)
    return descale, None


def _scales(amax: Array, format: Format, rule: str) -> tuple[Array, Array]:
    """The float32 scale and descale of each amax; NaN where it is not finite."""
    one = np.float32(1)
    if rule == "amax":
        amax = amax.astype(np.float32)
        top, limit = np.float32(format.max), np.float32(2.0**_EXPONENT_LIMIT)
        scale, descale = np.minimum(top / amax, limit), np.maximum(amax / top, one / limit)
    else:
        bound = _EXPONENT_LIMIT if rule == "pow2" else E8M0.max_exponent
        exponent = np.clip(_descale_exponent(amax, format, rule), -bound, bound)
        scale, descale = np.ldexp(one, -exponent), np.ldexp(one, exponent)
    for_zeros = np.float32(E8M0.smallest_step) if rule.startswith("mx_") else one
    scale = np.where(amax == 0, one / for_zeros, scale)
    descale = np.where(amax == 0, for_zeros, descale)
    finite = np.isfinite(amax)
    return np.where(finite, scale, np.nan), np.where(finite, descale, np.nan)


def _descale_exponent(amax: Array, format: Format, rule: str) -> Array:
    half, exponent = np.frexp(amax)
    threshold, inclusive = raising_significand(format, rule)
    raised = 2 * half >= threshold if inclusive else 2 * half > threshold
    return exponent - 1 - format.max_exponent + raised


def _nvfp4_scales(amax: Array, format: Format, has_floor: bool) -> tuple[Array, np.float32]:
    """Each block's descale as an e4m3 value, and the tensor's, which brings those into range."""
    amax = np.where(np.isfinite(amax), amax, np.nan).astype(np.float32)
    largest = np.nanmax(amax, initial=0)
    whole = largest / np.float32(E4M3.max * format.max) if largest else np.float32(1)
    whole = np.maximum(whole, np.float32(2.0**-120))  # keeps each block's product a normal number
    if not has_floor:  # Transformer Engine multiplies by the tensor's scale
        scale = np.float32(E4M3.max * format.max) / largest if largest > 2.0**-108 else 1 / whole
        return round_to(amax * (scale * np.float32(1 / format.max)), E4M3), whole
    least = np.float32(2.0**E4M3.min_exponent)
    return round_to(np.maximum(amax / np.float32(format.max) / whole, least), E4M3), whole
