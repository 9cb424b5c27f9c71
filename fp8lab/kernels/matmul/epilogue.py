"""From a tile's sums to its outputs. Both kernels use these functions, so their bits agree.

They are compiled without fusion: every FMA is written out, and the reference's emulation has it.
"""

import triton
import triton.language as tl

from .plan import Descales

_LOG2_E = 1.4426950408889634
_TANH_LINEAR = tl.constexpr(-2 * _LOG2_E * 0.7978845608028654)
_TANH_CUBIC = tl.constexpr(_TANH_LINEAR.value * 0.044715)
# A minimax fit of log2 of the normal distribution's tail, highest power first. The tail is within
# 2e-7 of the true one, and flushes to 0 at _TAIL_END.
_TAIL = tl.constexpr(
    (2.5884206e-5, -6.980013e-4, 7.8335265e-3, -0.053028785, -0.4590439, -1.1511213, -1.0)
)
_TAIL_END = tl.constexpr(16.0)


@triton.jit
def row_descales(
    descales: Descales, group: tl.tensor, rows: tl.tensor, limit: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Pointers to the descales of an operand's `rows` at the start of K: a single one if `BLOCK`
    is 0, and all rows share it. Rows from `limit` on repeat the last."""
    pointers = descales.tensor + group.to(tl.int64) * descales.group_stride
    if BLOCK != 0:
        pointers += (tl.minimum(rows, limit - 1) // BLOCK).to(tl.int64) * descales.row_stride
    return pointers


@triton.jit
def load_descales(
    pointers: tl.tensor, descales: Descales, at: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Those for the value `at` of K, in float32. Bytes are e8m0."""
    if BLOCK != 0:
        pointers += tl.cast(at // BLOCK, tl.int64) * descales.depth_stride
    values = tl.load(pointers)
    if values.dtype == tl.uint8:
        exponent = values.to(tl.int32)
        # The bytes 0 and 255 are 2^-127, a subnormal, and NaN: both have the top fraction bit.
        bits = (exponent << 23) | tl.where((exponent == 0) | (exponent == 255), 1 << 22, 0)
        values = bits.to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def along(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """A scalar, or one value for each index on a tile's `AXIS`, ready to broadcast."""
    if len(values.shape) == 1:
        values = tl.expand_dims(values, 1 - AXIS)
    return values


@triton.jit
def load_bias(bias: tl.tensor, columns: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Without a bias, a scalar that stands in for it."""
    values = 0.0 if bias is None else tl.load(bias + columns, columns < limit, 0.0)
    return tl.cast(values, tl.float32)


@triton.jit
def finish(
    sums: tl.tensor, a_descale: tl.tensor, b_descale: tl.tensor, bias: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Descale, add the bias and activate. Blockwise sums are descaled already."""
    if PLAN.blockwise:
        y = sums + bias[None, :] if len(bias.shape) == 1 else sums
    else:
        if PLAN.b_rows == 0:
            y, factor = tl.broadcast(sums, along(a_descale * b_descale, 0))
        else:
            y, factor = tl.broadcast(sums * along(b_descale, 1), along(a_descale, 0))
        if len(bias.shape) == 1:
            y = tl.fma(y, factor, tl.broadcast(bias[None, :], y)[0])
        else:
            y *= factor
    if PLAN.activation == "relu":
        y = tl.maximum(y, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif PLAN.activation is not None:
        y = gelu(y, PLAN.activation == "gelu")
    return y


@triton.jit
def gelu(x: tl.tensor, ERF: tl.constexpr) -> tl.tensor:
    """`relu(x) - |x| tail(|x|)`, which cancels nothing and takes a third of erf's instructions."""
    size = tl.minimum(tl.abs(x), _TAIL_END)
    if ERF:
        exponent = tl.fma(size, _TAIL[0], _TAIL[1])
        for power in tl.static_range(2, len(_TAIL)):
            exponent = tl.fma(exponent, size, _TAIL[power])
        tail = tl.exp2(exponent)
    else:
        odds = tl.exp2(tl.fma(size * size, _TANH_CUBIC, _TANH_LINEAR) * size)
        tail = tl.fdiv(odds, odds + 1)
    return tl.fma(size * -1.0, tail, tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def row_amax(y: tl.tensor, rows_exist: tl.tensor, columns_exist: tl.tensor) -> tl.tensor:
    """Each row's, as the bits of a float32: an integer maximum keeps a NaN."""
    bits = y.to(tl.int32, bitcast=True) & tl.where(columns_exist, 0x7FFFFFFF, 0)[None, :]
    return tl.where(rows_exist, tl.max(bits, 1), 0)
