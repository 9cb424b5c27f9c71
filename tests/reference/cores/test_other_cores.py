"""The cores other than Hopper's, against their descriptions in exact rational arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from fp8lab.reference import (
    ADA,
    AMPERE,
    BLACKWELL,
    BLACKWELL_MMA,
    CDNA3,
    HOPPER,
    tensor_core_dot,
)

DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
}
TWO = Fraction(2)


def exponent(x, least=-126):
    return max(math.frexp(x)[1] - 1, least)


def cut(x, bit, rounding=math.trunc):
    return rounding(x / TWO**bit) * TWO**bit


def nearest(x):
    return cut(x, exponent(x) - 23, round)


def products(a, b, format):
    """(value, exponent) for those that are not zero, or else None."""
    least = ml_dtypes.finfo(DTYPES[format]).minexp
    pairs = zip(map(float, a), map(float, b), strict=True)
    return [
        (Fraction(x) * Fraction(y), exponent(x, least) + exponent(y, least)) if x * y else None
        for x, y in pairs
    ]


def nvidia(terms, c, bits, sum_bits=23):
    terms = [x for x in terms if x] + ([(c, exponent(c))] if c else [])
    top = max((e for _, e in terms), default=0)
    total = sum(cut(x, top - bits) for x, _ in terms)
    return cut(total, exponent(total) - sum_bits)


def amd(terms, c):
    is_fp8 = len(terms) == 16
    halves = [[x for x in half if x] for half in ((terms[::2], terms[1::2]) if is_fp8 else [terms])]
    tops = [max((e for _, e in half), default=-999) for half in halves]
    sums = [sum(cut(x, e - 24) for x, _ in half) for half, e in zip(halves, tops, strict=True)]
    total = sum(cut(x, max(tops) - 24, math.floor) for x in sums)
    top = max(*tops, exponent(c) if c else -999)
    c = 0 if is_fp8 and exponent(c) < top - 25 else c
    return nearest(cut(total, top - 31, math.floor) + cut(c, top - 24, math.floor))


def operands(rng, format, depth):
    """With a wide spread of sizes, so that much is cut. bf16's products leave float32's range."""
    top = min(float(ml_dtypes.finfo(DTYPES[format]).max), 2.0**50)
    spread = {"bf16": 110, "e2m1": 3}.get(format, 20)
    x = rng.uniform(-top, top, (2, 6, depth)) * 2 ** -rng.uniform(0, spread, (2, 6, depth))
    acc = rng.normal(size=(6, 6)) * top**2 * 2 ** -rng.uniform(0, 40, (6, 6))
    return *x.astype(DTYPES[format]), acc.astype(np.float32)


def codes(x):
    return x.view(f"u{x.itemsize}")


def summed(terms_at, acc, step, depth):
    out = np.zeros_like(acc)
    for at in np.ndindex(acc.shape):
        terms, c = terms_at(*at), Fraction(float(acc[at]))
        for k in range(0, len(terms), depth):
            c = step(terms[k : k + depth], c)
        out[at] = c
    return out


@pytest.mark.parametrize(
    ("model", "format", "depth", "step"),
    [
        (HOPPER, "bf16", 16, lambda terms, c: nvidia(terms, c, 25)),
        (ADA, "e4m3", 16, lambda terms, c: nvidia(terms, c, 13, 13)),
        (ADA, "fp16", 8, lambda terms, c: nvidia(terms, c, 24)),
        (AMPERE, "e5m2", 8, lambda terms, c: nvidia(terms, c, 24)),
        (AMPERE, "bf16", 8, lambda terms, c: nvidia(terms, c, 24)),
        (BLACKWELL, "e5m2", 32, lambda terms, c: nvidia(terms, c, 25)),
        (BLACKWELL_MMA, "e4m3", 32, lambda terms, c: nearest(nvidia(terms, 0, 25) + c)),
        (BLACKWELL_MMA, "fp16", 16, lambda terms, c: nvidia(terms, c, 25)),
        (CDNA3, "e4m3fnuz", 16, amd),
        (CDNA3, "e5m2fnuz", 16, amd),
        (CDNA3, "bf16", 8, amd),
    ],
    ids=lambda x: getattr(x, "name", x if isinstance(x, str) else ""),
)
def test_every_bit_is_as_described(model, format, depth, step, rng):
    a, b, acc = operands(rng, format, 64)
    wanted = summed(lambda m, n: products(a[m], b[n], format), acc, step, depth)
    got = tensor_core_dot(codes(a), codes(b), formats=format, acc=acc, model=model)
    np.testing.assert_array_equal(got, wanted)


def test_mx_scales_join_the_products_exponents(rng):
    a, b, acc = operands(rng, "e4m3", 64)
    scales = rng.integers(100, 150, (2, 6, 2))

    def terms_at(m, n):
        shifts = (scales[0, m] + scales[1, n] - 254).repeat(32).tolist()
        pairs = zip(products(a[m], b[n], "e4m3"), shifts, strict=True)
        return [x and (x[0] * TWO**shift, x[1] + shift) for x, shift in pairs]

    wanted = summed(terms_at, acc, lambda terms, c: nvidia(terms, c, 25), 32)
    scales[0, 0, 1], wanted[0] = 255, np.nan
    got = tensor_core_dot(
        codes(a), codes(b), formats="e4m3", acc=acc, model=BLACKWELL, scales=scales
    )
    np.testing.assert_array_equal(got, wanted)


def test_nvfp4_sums_each_16_exactly_before_its_scales(rng):
    a, b, acc = operands(rng, "e2m1", 128)
    scales = (2 ** rng.uniform(-8, 8, (2, 6, 8))).astype(DTYPES["e4m3"])

    def terms_at(m, n):
        sums = (a[m].astype(float) * b[n].astype(float)).reshape(-1, 16).sum(1)
        pairs = zip(products(scales[0, m], scales[1, n], "e4m3"), sums, strict=True)
        return [(x[0] * Fraction(total), x[1]) if total else None for x, total in pairs]

    got = tensor_core_dot(
        codes(a), codes(b), formats="e2m1", acc=acc, model=BLACKWELL,
        scales=codes(scales), scale_format="e4m3",
    )  # fmt: skip
    wanted = summed(terms_at, acc, lambda terms, c: nvidia(terms, c, 35), 4)
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "hopper"}, "scales must be None, as hopper applies none to e4m3"),
        ({"scales": ([[127]], [[127]])}, r"scales must be a pair with the shapes \[\(1, 2\)"),
        ({"scale_format": "e4m3"}, "scale_format must be e8m0, or e4m3 for scales of e2m1"),
    ],
)
def test_bad_scales(change, message):
    given = {"formats": "e4m3", "model": BLACKWELL, "scales": np.full((2, 1, 2), 127)}
    with pytest.raises(ValueError, match=message):
        tensor_core_dot(*np.ones((2, 1, 64), int), **given | change)
