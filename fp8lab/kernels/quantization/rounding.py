"""The roundings that Hopper has no instruction for: to FP4, and stochastic ones."""

import triton
import triton.language as tl


@triton.jit
def codes_for(
    scaled: tl.tensor, seed: tl.tensor, index: tl.tensor, RULE: tl.constexpr
) -> tl.tensor:
    """What to store for scaled values: e2m1 codes, or floats that the store casts to FP8. With a
    `seed` the rounding is stochastic, and `index` gives each element a random number of its own."""
    if seed is None and not RULE.fp4:
        return scaled
    size = tl.minimum(tl.abs(scaled), RULE.top)
    binade = tl.maximum((size.to(tl.int32, bitcast=True) >> 23) - 127, RULE.min_exponent)
    steps = size * _power_of_two(RULE.mantissa_bits - binade)
    whole = steps.to(tl.int32)
    rest = steps - whole
    if seed is None:
        up = (rest > 0.5) | ((rest == 0.5) & (whole % 2 == 1))
    else:
        up = tl.rand(tl.load(seed), index) < rest
    whole += up.to(tl.int32)
    negative = scaled.to(tl.int32, bitcast=True) < 0
    if RULE.fp4:  # `whole` includes the leading one, so a carry raises the exponent
        codes = (whole + 2 * binade + tl.where(negative, 8, 0)).to(tl.uint8)
    else:
        codes = whole * _power_of_two(binade - RULE.mantissa_bits) * tl.where(negative, -1.0, 1.0)
    return codes


@triton.jit
def packed_pairs(codes: tl.tensor) -> tl.tensor:
    """Two e2m1 codes to a byte along the rows, the even one low."""
    even, odd = codes.reshape(codes.shape[0], codes.shape[1] // 2, 2).split()
    return even | odd << 4


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)
