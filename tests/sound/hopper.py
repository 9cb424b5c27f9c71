"""A bit-exact model of the FP8 dot product of Hopper's tensor cores."""

import ml_dtypes
import numpy as np

DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2": ml_dtypes.float8_e5m2,
}

_STEP = 32  # Products in one instruction.
_FRACTION_BITS = 13
_KEEP = np.uint32(0xFFFFFFFF << (23 - _FRACTION_BITS) & 0xFFFFFFFF)
# The exponent given to zero: it loses to any real product, and twice it fits an int8.
_ABSENT = -60
_CHUNK = 4096  # Outputs worked on at once, so that their products stay in cache.


def _exponents(x, least):
    exponents = np.maximum(np.frexp(x)[1] - 1, least)
    return np.where(x == 0, _ABSENT, exponents).astype(np.int8)


def _step(acc, a, a_exp, b, b_exp):
    """One instruction, on `a` of shape (k, m) and `b` of shape (k, n)."""
    top = (a_exp[:, :, None] + b_exp[:, None, :]).max(axis=0)
    top = np.maximum(top, _exponents(acc, _ABSENT))
    per_unit = np.ldexp(np.float32(1), _FRACTION_BITS - top)
    # Counted in units every term is an integer below 2**15, so float32 adds them exactly.
    terms = np.einsum("km,kn->kmn", a, b)
    terms *= per_unit
    np.trunc(terms, out=terms)
    total = (terms.sum(axis=0) + np.trunc(acc * per_unit)) / per_unit
    return (total.view(np.uint32) & _KEEP).view(np.float32)


def dot(a, b, a_format="e4m3", b_format="e4m3", promote=None):
    """`a @ b` for finite FP8 values held in float32.

    The tensor core's accumulator is added to a float32 one, and cleared, after every `promote`
    products; None keeps the whole sum in the tensor core. The formats set the exponent that
    subnormal values count as.
    """
    if a.shape[0] > b.shape[1]:  # numpy is quickest with the longer side innermost.
        return dot(b.T, a.T, b_format, a_format, promote).T
    a = np.ascontiguousarray(a.T, np.float32)
    b = np.ascontiguousarray(b, np.float32)
    a_exp = _exponents(a, ml_dtypes.finfo(DTYPES[a_format]).minexp)
    b_exp = _exponents(b, ml_dtypes.finfo(DTYPES[b_format]).minexp)
    out = np.zeros((a.shape[1], b.shape[1]), np.float32)
    if out.size == 0 or len(a) == 0:
        return out
    span = promote or len(a)
    height = max(1, _CHUNK // out.shape[1])
    for row in range(0, len(out), height):
        rows = slice(row, row + height)
        for start in range(0, len(a), span):
            stop = min(start + span, len(a))
            acc = np.zeros_like(out[rows])
            for first in range(start, stop, _STEP):
                k = slice(first, min(first + _STEP, stop))
                acc = _step(acc, a[k, rows], a_exp[k, rows], b[k], b_exp[k])
            out[rows] += acc
    return out
