"""Triton kernels as users write them."""

import triton
import triton.language as tl


@triton.jit
def cast(source, target, count, ROUNDING: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, mask=at < count)
    tl.store(target + at, x.to(target.dtype.element_ty, ROUNDING), mask=at < count)


@triton.jit
def matmul(
    a, b, c, depth,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    IMPRECISE: tl.constexpr = None, STYLE: tl.constexpr = "accumulate",
):  # fmt: skip
    """`c += a @ b.T`, with M rows to a program."""
    rows = tl.program_id(0) * M + tl.arange(0, M)
    columns, steps = tl.arange(0, N), tl.arange(0, K)
    c += rows[:, None] * N + columns[None, :]
    acc = tl.load(c)
    for k in range(0, depth, K):
        x = tl.load(a + rows[:, None] * depth + k + steps[None, :])
        y = tl.load(b + columns[None, :] * depth + k + steps[:, None])
        if STYLE == "accumulate":
            acc = tl.dot(x, y, acc, max_num_imprecise_acc=IMPRECISE)
        elif STYLE == "add":
            acc += tl.dot(x, y)
        else:
            acc += tl.dot(x, y) * (0.3 + k.to(tl.float32))
    tl.store(c, acc)


@triton.jit
def scaled_matmul(a, a_scales, b, b_scales, c, A: tl.constexpr, B: tl.constexpr):
    """`c = a @ b.T` for MX operands of 128 by 128."""
    at = tl.arange(0, 128)
    a_bytes: tl.constexpr = 64 if A == "e2m1" else 128
    b_bytes: tl.constexpr = 64 if B == "e2m1" else 128
    x = tl.load(a + at[:, None] * a_bytes + tl.arange(0, a_bytes)[None, :])
    y = tl.load(b + at[None, :] * b_bytes + tl.arange(0, b_bytes)[:, None])
    scales = at[:, None] * 4 + tl.arange(0, 4)[None, :]
    product = tl.dot_scaled(x, tl.load(a_scales + scales), A, y, tl.load(b_scales + scales), B)
    tl.store(c + at[:, None] * 128 + at[None, :], product)


@triton.jit
def arithmetic(x, y, z, out, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    a, b, c = tl.load(x + at), tl.load(y + at), tl.load(z + at)
    tl.store(out + at, a * b + c)
    tl.store(out + COUNT + at, c - a * c)
    tl.store(out + 2 * COUNT + at, tl.where(a < b, a + c, tl.maximum(-b, c)))
    tl.store(out + 3 * COUNT + at, (a * 100.0).to(tl.int32))
