"""Recognise results that a kernel stored in FP8 and handed over as codes, or restored."""

from __future__ import annotations

import numpy as np

from ..diff import Actual
from ..reference.contract import limits
from ..reference.contract.expected import Storage
from ..reference.numerics.arrays import Array
from ..reference.numerics.quantized import Quantized

# With no scale known, it is taken to leave at most about this factor of the range unused.
_UNUSED = 4


def as_stored(got: Actual, storage: Storage | None, bare: bool) -> Actual:
    """`got` with the rounding that it has really been through. `bare` says it had no descale.

    Values that lie on no grid of the storage's format keep their own dtype's tighter budget.
    """
    if storage is None or got.format is None:
        return got
    if got.format.bits <= 8:
        if bare and storage.descale:
            return Actual(got.values * np.float64(storage.descale), got.format, storage.descale)
        return got
    finite = np.isfinite(got.values)
    values = np.where(finite, got.values, np.float64(0))
    amax, bits = float(np.abs(values).max(initial=0)), storage.format.mantissa_bits
    # The largest value is one of the format's few significands, times the descale.
    significands = 1 + np.arange(1 << bits) / (1 << bits)
    top = 2.0**storage.format.max_exponent / _UNUSED
    guesses = [amax / (top * significand) for significand in significands if amax]
    slack = 2.0 ** -min(got.format.mantissa_bits, 20) * np.abs(values) + got.format.smallest_step
    for descale in [storage.descale] if storage.descale else guesses:
        codes = _significant(values / descale, bits)
        if (np.abs(codes * descale - values) <= slack).all():
            if not storage.descale:
                descale = float(np.vdot(codes, values) / np.vdot(codes, codes))
            return Actual(np.where(finite, codes * descale, got.values), storage.format, descale)
    return got


@np.errstate(all="ignore")
def trusted_descales(x: Quantized, exact: Array) -> Array:
    """The kernel's descales, by element. One that wastes the format's range is lowered by a power
    of two, which keeps the steps between normal values and refines those between subnormal ones."""
    sizes = x.blocks.reduce(np.where(np.isfinite(exact), np.abs(exact), 0))
    sizes = np.maximum(sizes, limits.LEAST_BLOCK * sizes.max(initial=0))
    least_code = min(limits.LEAST_TOP_CODE * 2.0**x.format.min_exponent, x.format.max / 4)
    descales = x.descales().astype(np.float64)
    excess = np.ceil(np.log2(np.abs(descales) * least_code / sizes))
    return x.blocks.spread(np.where((excess > 0) & (sizes > 0), descales / 2**excess, descales))


def _significant(x: Array, mantissa_bits: int) -> Array:
    half, exponent = np.frexp(x)
    return np.ldexp(np.rint(np.ldexp(half, mantissa_bits + 1)), exponent - mantissa_bits - 1)
