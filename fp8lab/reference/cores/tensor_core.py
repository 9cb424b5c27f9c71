"""What an FP8 tensor core computes, bit for bit."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from ..numerics.arrays import Array, as_floats
from ..numerics.casts import as_codes, coded_format, decode
from ..numerics.formats import FP32, Format

_TILE = (16, 128)  # outputs at a time: a step's products stay in the cache
_STEPS_AT_ONCE = 16
_NAN = np.uint32(0x7FFFFFFF).view(np.float32)  # the only NaN that the GPU gives


@dataclass(frozen=True)
class TensorCore:
    """One step adds `products` exact products to the accumulator.

    With E the largest exponent among them all, each term is cut toward zero to a multiple of
    `2 ** (E - fraction_bits)`; the exact sum of these is cut to `sum_bits` fraction bits.
    Products are not normalised: their exponent is the sum of their operands', and zeros take no
    part. `recorded_on` names the GPU whose recorded outputs confirm the model, if any do.
    """

    name: str
    products: int
    fraction_bits: int
    sum_bits: int
    recorded_on: str | None = None

    def __post_init__(self) -> None:
        for name, most in (("products", 64), ("fraction_bits", 26), ("sum_bits", 23)):
            if not 1 <= getattr(self, name) <= most:
                raise ValueError(f"{name} must be from 1 to {most}, got {getattr(self, name)}")


HOPPER = TensorCore("hopper", products=32, fraction_bits=13, sum_bits=13, recorded_on="H100, H200")
ADA = TensorCore("ada", products=16, fraction_bits=13, sum_bits=13)
BLACKWELL = TensorCore("blackwell", products=32, fraction_bits=25, sum_bits=23)
_MODELS = {model.name: model for model in (HOPPER, ADA, BLACKWELL)}


def as_model(model: TensorCore | str) -> TensorCore:
    """The model itself, or the one with that name, with a warning if no recording confirms it."""
    if isinstance(model, TensorCore):
        return model
    if isinstance(model, str) and model in _MODELS:
        if _MODELS[model].recorded_on is None:
            warnings.warn(
                f"the {model!r} model follows published descriptions; no recording in fp8lab "
                f"confirms it (pass reference.{model.upper()} to use it without this warning)",
                stacklevel=3,
            )
        return _MODELS[model]
    raise ValueError(f"model must be a TensorCore or one of {', '.join(_MODELS)}, got {model!r}")


def tensor_core_dot(
    a_codes: Any,
    b_codes: Any,
    *,
    formats: Sequence[Format | str] | Format | str,
    acc: Any = None,
    model: TensorCore | str = "hopper",
    promote_every: int | None = None,
) -> Array:
    """`acc + a @ b.T` in float32 as the tensor core gives it, for codes a (M, K) and b (N, K).

    `formats` is the pair of the operands' formats, or one for both. With `promote_every`, the
    tensor core restarts from zero after that many values of K, and the parts are added in float32.
    """
    pair = (formats, formats) if isinstance(formats, Format | str) else tuple(formats)
    if len(pair) != 2:
        raise ValueError(f"formats must be one format or a pair, got {formats!r}")
    a_format, b_format = (coded_format(f, "formats") for f in pair)
    for format in (a_format, b_format):
        if format.bits > 8 or format.exponent_bits > 5:
            raise ValueError(f"formats must be FP8 or narrower element formats, got {format.name}")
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
    return accumulate(a, b, (a_format, b_format), as_model(model), acc, promote_every)


@np.errstate(invalid="ignore", over="ignore")
def accumulate(
    a: Array,
    b: Array,
    formats: tuple[Format, Format],
    model: TensorCore,
    acc: Array | None = None,
    promote_every: int | None = None,
) -> Array:
    """`tensor_core_dot` on decoded values, with no check of the arguments."""
    out = np.zeros((len(a), len(b)), np.float32) if acc is None else acc.astype(np.float32)
    depth = a.shape[1] if out.size else 0
    if promote_every is not None:
        for at in range(0, depth, promote_every):
            part = slice(at, at + promote_every)
            out += accumulate(a[:, part], b[:, part], formats, model)
        return np.where(np.isnan(out), _NAN, out)

    special = None
    if not all(np.isfinite(x).all() for x in (a, b, out)):  # NaN and Inf spread as in IEEE 754
        special = out + np.einsum("mk,nk->mn", a, b, dtype=np.float64)
        a, b, out = (np.where(np.isfinite(x), x, 0) for x in (a, b, out))
    for at in range(0, depth, model.products * _STEPS_AT_ONCE):
        part = slice(at, at + model.products * _STEPS_AT_ONCE)
        a_values, a_weights = _by_step(a[:, part], formats[0], model)
        b_values, b_weights = _by_step(b[:, part], formats[1], model)
        for row in range(0, len(a), _TILE[0]):
            for column in range(0, len(b), _TILE[1]):
                m, n = slice(row, row + _TILE[0]), slice(column, column + _TILE[1])
                exponents = _top_exponents(a_weights[..., m], b_weights[..., n])
                out[m, n] = _steps(a_values[..., m], b_values[..., n], exponents, out[m, n], model)
    if special is not None:
        np.copyto(out, special, casting="same_kind", where=np.isinf(special))
        np.copyto(out, _NAN, where=np.isnan(special))
    return out


# Each value gets the weight 2 ** (_SPREAD * exponent). A matmul of the weights then shows the
# largest exponent among a step's products, as there are fewer than 2 ** _SPREAD of them.
_SPREAD = 7


def _by_step(x: Array, format: Format, model: TensorCore) -> tuple[Array, Array]:
    """The values, and the weights of their exponents, as (step, product, row)."""
    values = np.zeros((-(-x.shape[1] // model.products) * model.products, len(x)), np.float32)
    values[: x.shape[1]] = x.T
    values = values.reshape(-1, model.products, len(x))
    exponent = np.maximum((values.view(np.int32) >> 23 & 0xFF) - 127, format.min_exponent)
    fields = (1023 + _SPREAD * exponent) * (values != 0)
    return values, (fields.astype(np.int64) << 52).view(np.float64)


def _top_exponents(a_weights: Array, b_weights: Array) -> Array:
    total = a_weights.transpose(0, 2, 1) @ b_weights
    exponent = (total.view(np.int64) >> 52).astype(np.int32) - 1023
    return np.maximum(exponent // _SPREAD, FP32.min_exponent)


def _steps(a: Array, b: Array, exponents: Array, acc: Array, model: TensorCore) -> Array:
    """Add each step's products to `acc`. This works on the floats' bits, as frexp and ldexp are far
    slower."""
    keep = np.int64(-1 << (52 - model.sum_bits))
    sum_dtype = np.float32 if model.fraction_bits <= 15 else np.float64  # either way it is exact
    terms = np.empty((model.products, *acc.shape), np.float32)
    total = acc.astype(np.float64)
    for a_step, b_step, top in zip(a, b, exponents, strict=True):
        top = np.maximum(top, (total.view(np.int64) >> 52 & 0x7FF) - 1023)
        per_unit = ((1023 + model.fraction_bits - top) << 52).view(np.float64)
        np.einsum("km,kn->kmn", a_step, b_step, out=terms)
        terms *= np.minimum(per_unit, FP32.max).astype(np.float32)  # larger only with no products
        np.trunc(terms, out=terms)
        units = terms.sum(0, dtype=sum_dtype) + np.trunc(total * per_unit)
        total = ((units / per_unit + 0.0).view(np.int64) & keep).view(np.float64)  # a zero is +0
    return total.astype(np.float32)
