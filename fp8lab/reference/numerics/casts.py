"""Values to codes and back."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from .arrays import Array, as_floats, check_choice, on_host
from .formats import Format, as_format

ROUNDINGS = ("nearest_even", "toward_zero", "stochastic")
_CHUNK = 1 << 15  # a chunk's temporaries stay in the cache
_FLOAT64_MAX = float(np.finfo(np.float64).max)
# float32's top 16 bits have 7 of its mantissa, less one for the rounding bit and one sticky bit.
_TABLE_MANTISSA_BITS = 5


def encode(
    x: Any,
    format: Format | str,
    *,
    rounding: str = "nearest_even",
    saturate: bool = True,
    seed: int | None = None,
) -> Array:
    """Round `x` once to `format`. The codes are uint8, or uint16 for formats of over 8 bits.

    With `saturate`, whatever is too large, Inf too, becomes the largest value. Without, it becomes
    Inf, or NaN where the format has no Inf. `rounding="stochastic"` needs a `seed`.
    """
    format = coded_format(format)
    check_choice(rounding, ROUNDINGS, "rounding")
    if (rounding == "stochastic") != (seed is not None):
        raise ValueError(
            "seed and rounding='stochastic' must be given together, "
            f"got seed={seed!r} with rounding={rounding!r}"
        )
    values = as_floats(x, "x", integers=True)
    if format.nan_code is None:
        if not saturate:
            raise ValueError(f"saturate must be True for {format.name}, which has no Inf or NaN")
        if np.isnan(values).any():
            raise ValueError(f"x must hold no NaN, for which {format.name} has no code")
    flat = values.reshape(-1)
    codes = np.empty(flat.shape, code_dtype(format))
    rng = None if seed is None else np.random.default_rng(seed)
    if rng is None and flat.dtype == np.float32 and _fits_table(format):
        _look_up(flat, _encode_table(format, rounding, bool(saturate)), codes)
    else:
        for at in range(0, flat.size, _CHUNK):
            chunk = slice(at, at + _CHUNK)
            codes[chunk] = _compute_codes(flat[chunk], format, rounding, saturate, rng)
    return codes.reshape(values.shape)


def decode(codes: Any, format: Format | str) -> Array:
    """The float32 values of `codes`."""
    format = coded_format(format)
    return np.asarray(_decode_table(format)[as_codes(codes, format)])  # take() widens the codes


def code_distance(a: Any, b: Any, format: Format | str) -> Array:
    """How many steps lie between codes, as float64. The two zeros are one value.

    Two NaNs are 0 apart; a NaN and anything else are infinitely far apart.
    """
    format = coded_format(format)
    ranks, nans = [], []
    for name, given in (("a", a), ("b", b)):
        codes = as_codes(given, format, name).astype(np.int32)
        magnitude = codes & ~format.sign_bit
        ranks.append(np.where(codes & format.sign_bit, -magnitude, magnitude))
        nans.append(np.isnan(decode(codes, format)))
    distance = np.where(nans[0] & nans[1], 0.0, np.abs(ranks[0] - ranks[1]))
    return np.where(nans[0] != nans[1], np.inf, distance)


def step_at(x: Array, format: Format) -> Array:
    """The gap between `format`'s values at the magnitude of `x`."""
    if getattr(x, "dtype", None) == np.float64 and x.ndim:  # masking bits beats frexp
        sizes = np.abs(x)
        np.fmin(np.maximum(sizes, 2.0**format.min_exponent, out=sizes), _FLOAT64_MAX, out=sizes)
        sizes.view(np.int64)[...] &= 0x7FF << 52
        return np.multiply(sizes, 2.0**-format.mantissa_bits, out=sizes)
    exponent = np.frexp(np.maximum(np.abs(x), 2.0**format.min_exponent))[1] - 1
    return np.asarray(np.ldexp(np.ones_like(x), exponent - format.mantissa_bits))


def round_to(x: Array, format: Format) -> Array:
    """The nearest values of `format`, saturating, in the dtype of `x`."""
    step = step_at(x, format)
    rounded = np.asarray(x / step)
    np.multiply(np.rint(rounded, out=rounded), step, out=rounded)
    return np.minimum(np.maximum(rounded, -format.max, out=rounded), format.max, out=rounded)


def code_dtype(format: Format) -> np.dtype[Any]:
    return np.dtype(np.uint8 if format.bits <= 8 else np.uint16)


def coded_format(format: Format | str, name: str = "format") -> Format:
    """`as_format`, for the formats whose codes fit 16 bits and whose values fit float32."""
    format = as_format(format, name)
    if format.bits > 16 or format.max_exponent > 127 or format.smallest_step < 2.0**-149:
        raise ValueError(
            f"{name} must have at most 16 bits and lie in float32's range, got {format.name}"
        )
    return format


def as_codes(codes: Any, format: Format, name: str = "codes") -> Array:
    """`codes` as unsigned integers. Signed integers of the same width are taken bit for bit."""
    array, dtype = on_host(codes), code_dtype(format)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers ({dtype} for {format.name}), got {array.dtype}")
    if array.dtype.itemsize == dtype.itemsize:
        array = array.view(dtype)
    if array.size and array.dtype.itemsize * 8 > format.bits:
        low, high = int(array.min()), int(array.max())
        if low < 0 or high >> format.bits:
            raise ValueError(
                f"{name} must be from 0 to {(1 << format.bits) - 1} for {format.name}, "
                f"got {low if low < 0 else high}"
            )
    return array.astype(dtype, copy=False)


@np.errstate(invalid="ignore")  # widening a signalling NaN
def _compute_codes(
    x: Array, format: Format, rounding: str, saturate: bool, rng: np.random.Generator | None = None
) -> Array:
    x = x.astype(np.float64)
    nan, negative = np.isnan(x), np.signbit(x)
    magnitude = np.fmin(np.abs(x), 4 * format.max)
    step = step_at(magnitude, format)
    steps = magnitude / step
    if rounding == "nearest_even":
        whole = np.rint(steps)
    else:
        whole = np.floor(steps)
        if rng is not None:
            whole += rng.random(x.shape) < steps - whole
    # `whole` includes the leading one, so a carry out of the mantissa raises the exponent.
    binades = np.frexp(step / format.smallest_step)[1] - 1
    codes = (binades << format.mantissa_bits) + whole.astype(np.int32)
    if not format.subnormals:
        codes = np.maximum(codes - (1 << format.mantissa_bits), 0)
        nan |= x == 0

    over = codes > format.max_code
    codes = np.minimum(codes, format.max_code)
    if not saturate:
        if rounding == "toward_zero":
            over = np.isinf(x)
        if format.specials == "ieee":
            codes += over
        else:
            nan |= over
    if not format.signed:
        nan |= x < 0
    if format.specials == "fnuz":
        negative &= codes != 0
    return np.asarray(np.where(nan, format.nan_code or 0, codes) | negative * format.sign_bit)


def _fits_table(format: Format) -> bool:
    """Whether a float32's top 16 bits decide its code, once the lower bits are ORed into them."""
    return format.mantissa_bits <= _TABLE_MANTISSA_BITS and format.smallest_step >= 2.0**-131


@cache
def _encode_table(format: Format, rounding: str, saturate: bool) -> Array:
    values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    return _compute_codes(values, format, rounding, saturate).astype(code_dtype(format))


def _look_up(values: Array, table: Array, codes: Array) -> None:
    bits = values.view(np.uint32)
    for at in range(0, bits.size, _CHUNK):
        chunk = bits[at : at + _CHUNK]
        index = chunk & 0xFFFF
        index += 0xFFFF  # carries into bit 16 if any low bit is set
        index |= chunk
        index >>= 16
        table.take(index, out=codes[at : at + _CHUNK], mode="wrap")


@cache
def _decode_table(format: Format) -> Array:
    codes = np.arange(1 << format.bits)
    magnitude, one = codes & ~format.sign_bit, 1 << format.mantissa_bits
    field, fraction = np.divmod(magnitude, one)
    subnormal = (field == 0) & format.subnormals
    values = np.ldexp(fraction / one + ~subnormal, field + subnormal - format.bias)
    values[magnitude > format.max_code] = np.nan
    if format.specials == "ieee":
        values[magnitude == format.max_code + 1] = np.inf
    if format.specials == "fnuz":
        values[format.sign_bit] = np.nan
    return np.where(codes & format.sign_bit, -values, values).astype(np.float32)
