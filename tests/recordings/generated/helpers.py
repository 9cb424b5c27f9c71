"""The jitted functions that the generated kernels call."""

import triton
import triton.language as tl

from .dtypes import EVERY

ROOM = tl.constexpr(512)  # words for one tile
NUMBERS = {getattr(tl, name): number for number, name in enumerate(EVERY)}


@triton.constexpr_function
def _number_of(dtype):
    return NUMBERS[dtype]


@triton.constexpr_function
def _unsigned(dtype):
    return tl.core.get_int_dtype(dtype.primitive_bitwidth, False)


@triton.jit
def loaded(words, DTYPE: tl.constexpr):
    return tl.load(words).to(_unsigned(DTYPE)).to(DTYPE, bitcast=True)


@triton.jit
def keep(out, result):
    """The result's dtype, its size, and then its bits."""
    tl.store(out, _number_of(result.dtype))
    tl.store(out + 1, result.numel)
    bits = result.to(_unsigned(result.dtype), bitcast=True).to(tl.uint64)
    tl.store(out + 2 + tl.arange(0, result.numel), tl.ravel(bits[None]))


@triton.jit
def plus(a, b):
    return a + b


@triton.jit
def branching(a, b):
    if a > b:
        b = a
    return b


@triton.jit
def affine(a, b, c, d):
    """It does not commute."""
    return a * c, b * c + d


@triton.jit
def differences(a, b, c, d):
    return a - c, b - d


@triton.jit
def three():
    return 3


@triton.jit
def looped(x, start, stop, STEP: tl.constexpr):
    total = x + start + stop
    for n in tl.range(start, stop, STEP):
        total += n
    return total


@triton.jit
def unrolled(x):
    for n in tl.static_range(1, 6, 2):
        x += n
    return x


@triton.jit
def halved(x, n):
    while tl.condition(n > 100):
        n //= 2
        x += 1
    return x
