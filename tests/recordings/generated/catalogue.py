"""The expressions. Each sees tiles `x`, `y` and `z`, their indices `i`, and a pointer `p` to room
for a tile like `x`. Statements before the last are separated by semicolons.

An oracle is numpy source that shares nothing with the simulator. It gets floats as float64 and
integers as Python's, and its result is rounded or wrapped to the kernel's dtype. It states C's
meaning, or where that differs, the meaning of the PTX that Triton compiles to.
"""

import re
from dataclasses import dataclass, replace
from itertools import product

import triton.language as tl
from triton.language.extra.cuda import libdevice

from .dtypes import EVERY, FLOATS, FP8, INTEGERS, NUMBERS, SIGNED, WIDE_FLOATS


@dataclass(frozen=True)
class Case:
    """`dtypes` are those of x, y and z. An `approximate` result may be off in its last few bits."""

    source: str
    dtypes: tuple[str, str, str]
    oracle: str | None = None
    data: str = "awkward"
    approximate: bool = False
    shape: tuple[int, int] = (4, 16)

    @property
    def name(self):
        return f"{self.source} | {', '.join(dict.fromkeys(self.dtypes))} | {self.data}"


def each(dtypes, table, **options):
    """`table` has the oracle of each source: None if there is none, or ... if it reads the same."""
    for (source, oracle), dtype in product(table.items(), dtypes):
        three = (dtype,) * 3 if isinstance(dtype, str) else (*dtype, dtype[-1])[:3]
        yield Case(source, three, source if oracle is ... else oracle, **options)


BITS = ("int1", *INTEGERS)
WORDS = ("int32", "uint32", "int64", "uint64")
SOME = ("int1", "uint8", "int32", "int64", "bfloat16", "float32", "float8e4nv")
_MIXED = ("int1", "int8", "uint8", "uint32", "int64", "float16", "bfloat16", "float32")
NAN = "tl.PropagateNan.ALL"


def arithmetic():
    yield from each(
        ("int1", *NUMBERS),
        dict.fromkeys(
            ("x + y", "x - y", "x * y", "x < y", "x <= y", "x > y", "x >= y", "x == y", "x != y"),
            ...,
        ),
    )
    yield from each(
        NUMBERS,
        {
            "-x": None,
            "tl.abs(x)": "abs(x)",
            "3 - x": ...,
            "x * 3": ...,
            "x > 2": ...,
            "tl.add(x, tl.mul(tl.sub(y, y), 0))": None,
            "tl.maximum(x, y)": "larger(x, y)",
            "tl.minimum(x, y)": "-larger(-x, -y)",
            "tl.where(x > y, x, z)": "np.where(x > y, x, z)",
        },
    )
    yield from each(
        NUMBERS, {"x / y": "x.astype(float) / y.astype(float)"}, data="tame", approximate=True
    )
    yield from each(
        FLOATS,
        {
            "x * y + z": "fused(x, y, z)",
            "z - x * y": "fused(-x, y, z)",
            "x * y - z": "fused(x, y, -z)",
            "tl.fma(x, y, z)": "fused(x, y, z)",
            "x % y": None,
            "x * 0.1": None,
            "x + 1e-7": None,
            "x * -0.0": None,
            "x < 0.3": None,
            f"tl.maximum(x, y, {NAN})": (
                "np.where(np.isnan(x + 0 * np.sign(y)), np.nan, larger(x, y))"
            ),
            f"tl.minimum(x, y, {NAN})": None,
            "tl.clamp(x, -1.0, 2.5)": "np.fmin(np.fmax(x, -1), 2.5)",
        },
    )
    yield from each(
        FLOATS[:3],
        {"tl.clamp(x + y, -448.0, 448.0)": None, f"tl.clamp(x, -2.0, 2.0, {NAN})": "x.clip(-2, 2)"},
    )
    yield from each(BITS, dict.fromkeys(("x & y", "x | y", "x ^ y", "~x"), ...))
    yield from each(
        INTEGERS,
        {
            "x // (y & 62 | 1)": "quotient(x, y & 62 | 1)",
            "x // y": None,
            "x % y": None,
            "x % (y | 2) ": None,
            "x << (y & 7)": ...,
            "x >> (y & 7)": ...,
            "1 << (y & 3)": ...,
            "x << y": None,
            "x >> y": None,
            "tl.cdiv(x & 63, 5)": "((x & 63) + 4) // 5",
            "x * 0.5": None,
        },
    )
    yield from each(SIGNED, {"x // -7": "quotient(x, -7)", "x % 7": "x - 7 * quotient(x, 7)"})
    yield from each(WORDS, {"tl.umulhi(x, y)": None})
    mixed = [pair for pair in product(_MIXED, repeat=2) if pair[0] != pair[1]]
    yield from each(mixed, {"x + y": None, "x < y": None, "tl.where(i % 2 == 0, x, y)": None})
    yield from each(product(INTEGERS[::2] + INTEGERS[1::4], repeat=2), {"x >> (y & 3)": None})
    yield from each(
        ("int1",), {"not x": "1 - x", "x and y": "x & y", "x or (y and z)": "x | y & z"}
    )


def functions():
    table = {
        f"tl.{name}(x)": f"np.{name}(x)" for name in ("exp", "exp2", "log", "log2", "sin", "cos")
    }
    table |= {
        "tl.sqrt(x)": "np.sqrt(flushed(x))",
        "tl.rsqrt(x)": "1 / np.sqrt(flushed(x))",
        "tl.erf(x)": "precise('erf', x)",
        "tl.sigmoid(x)": "1 / (1 + np.exp(-x))",
    }
    for data in ("tame", "awkward"):
        yield from each(WIDE_FLOATS, table, data=data, approximate=True)
    yield from each(
        WIDE_FLOATS,
        {
            "tl.softmax(x)": "np.exp(x) / np.exp(x).sum(0)",
            "tl.fdiv(x, y)": "x / y",
        },
        data="tame",
        approximate=True,
    )
    yield from each(
        WIDE_FLOATS, {"tl.floor(x)": "np.floor(flushed(x))", "tl.ceil(x)": "np.ceil(flushed(x))"}
    )
    yield from each(("float32",), {"tl.sqrt_rn(x)": "np.sqrt(x)", "tl.div_rn(x, y)": "x / y"})


def casts():
    for source, target in product(EVERY, repeat=2):
        pair = {source, target}
        if source == target or (pair & {*FP8} and not pair & {"float16", "bfloat16", "float32"}):
            continue
        if source in FLOATS and target in INTEGERS:  # out of range, it is undefined
            yield from each(
                [source], {f"tl.abs(x).to(tl.{target})": "np.trunc(abs(x))"}, data="tame"
            )
        quirk = (source, target) == ("float8e5", "bfloat16")  # Inf and NaN become numbers
        yield from each([source], {f"x.to(tl.{target})": None if quirk else "converted(x)"})
    for target in ("float16", "bfloat16", "float8e5"):
        yield from each(["float32"], {f"tl.cast(x, tl.{target}, 'rtz')": None})
    for dtype in NUMBERS + FP8:
        twin = f"tl.int{8 if dtype in FP8 else re.search(r'[0-9]+', dtype)[0]}"
        yield from each(
            [dtype], {f"(x.to({twin}, bitcast=True) >> 1).to(x.dtype, bitcast=True)": None}
        )
    yield from each(FP8, {"tl.abs(x)": "abs(x)", "tl.where(i > 9, x, y)": "np.where(i > 9, x, y)"})


def reductions():
    yield from each(
        ("int1", *NUMBERS),
        {
            "tl.sum(x, 1)": "x.sum(1) + 0",
            "x.sum(0, keep_dims=True)": "x.sum(0)",
            "tl.sum(x)": "x.sum()",
            "tl.cumsum(x, 1)": "x.cumsum(1)",
            "tl.cumsum(x, 0, True)": "x[::-1].cumsum(0)[::-1]",
            "tl.argmax(x, 1)": "x.argmax(1)",
            "tl.argmin(x, 0)": "x.argmin(0)",
            "tl.max(x, 1, return_indices=True)[0]": "x.max(1)",
        },
        data="whole",
    )
    yield from each(
        NUMBERS,
        {
            "tl.cumprod(x, 0)": "x.cumprod(0)",
            "tl.reduce(x, 1, plus)": "x.sum(1)",
            "tl.associative_scan(x, 1, plus)": "x.cumsum(1)",
            "tl.reduce(x, 0, branching)": "x.max(0)",
            "tl.associative_scan((x, y), 0, affine)[1]": None,
            "tl.sort(x)": "np.sort(x)",
        },
        data="whole",
    )
    yield from each(
        NUMBERS + FP8,
        {
            "tl.max(x, 1)": "reduce(larger, x.T)",
            "tl.min(x, 0)": "-reduce(larger, -x)",
        },
    )
    yield from each(
        INTEGERS,
        {
            "tl.sum(x, 1)": "x.sum(1)",
            "tl.xor_sum(x, 1)": "np.bitwise_xor.reduce(x, 1)",
            "tl.reduce_or(x, 0)": "np.bitwise_or.reduce(x, 0)",
            "tl.argmax(x, 0)": "x.argmax(0)",
        },
    )
    yield from each(
        ("int32", "bfloat16", "float32"),
        {
            "tl.topk(x, 4)": "np.sort(x)[:, :-5:-1]",
            "tl.sort(x, descending=True)": "np.sort(x)[:, ::-1]",
            "tl.bitonic_merge(tl.sort(x))": "np.sort(x)",
            "tl.map_elementwise(branching, x, y)": "larger(x, y)",
        },
        data="tame",
    )
    yield from each(
        ("int32", "float32"),
        {"tl.map_elementwise(differences, x, y, pack=2)[0]": "x - y"},
        shape=(16, 32),
    )
    yield from each(
        ("bfloat16",), {"tl.cumsum(x, 1, dtype=tl.bfloat16)": "x.cumsum(1)"}, data="whole"
    )
    yield from each(
        ("int32",),
        {
            "tl.histogram(tl.ravel(x) & 31, 32)": (
                "np.bincount((x & 31).ravel().astype(int), None, 32)"
            ),
            "tl.histogram(tl.ravel(x) & 31, 32, tl.ravel(y) > 0)": None,
        },
    )


def shapes():
    yield from each(
        SOME,
        {
            "x.T": ...,
            "tl.trans(x)": "x.T",
            "tl.reshape(x, 8, 8)": "x",
            "tl.ravel(x)": "x",
            "tl.permute(x.reshape(2, 4, 8), 2, 0, 1)": "x.reshape(2, 4, 8).transpose(2, 0, 1)",
            "tl.join(x, y)": "np.stack([x, y], -1)",
            "tl.interleave(x, y)": "np.stack([x, y], -1)",
            "tl.split(x.reshape(32, 2))[1]": "x.ravel()[1::2]",
            "tl.broadcast_to(tl.expand_dims(x, 1), 4, 2, 16)": "x[:, None].repeat(2, 1)",
            "tl.broadcast(x[None], y[:, None])[0]": "x[None].repeat(4, 0)",
            "tl.flip(x, 1)": "x[:, ::-1]",
            "tl.gather(x, i * 5 % 16, 1)": "np.take_along_axis(x, i * 5 % 16, 1)",
            "tl.zeros_like(x)": "0 * i",
            "tl.zeros([2], x.dtype)": "np.zeros(2)",
        },
    )
    yield from each(NUMBERS, {"tl.full([4], 3, x.dtype)": "np.full(4, 3)"})
    yield from each(
        ("int32",),
        {
            "tl.sum(tl.cat(tl.ravel(x), tl.ravel(y), True))": "x.sum() + y.sum()",
            "tl.sum(tl.view(x, 64))": "x.sum()",
            "tl.arange(8, 16)": "np.arange(8, 16)",
            "tl.swizzle2d(i // 16, i % 16, 4, 16, 3)[0]": None,
            "x + tl.program_id(0)": "x",
            "x * tl.num_programs(1)": "x",
            "tl.sum(x, None, True).item()": "x.sum()",
            "tl.max_constancy(tl.max_contiguous(tl.multiple_of(x, [1, 1]), [1, 1]), [1, 1])": "x",
            "tl.assume(tl.program_id(0) == 0); tl.static_assert(x.numel == 64); x": "x",
            "tl.device_assert(i >= 0); x": "x",
            "x * (1 if tl.target_info.cuda_capability_geq(9, 0) else -1)": "x",
        },
    )
    if hasattr(tl, "to_tensor"):
        yield from each(NUMBERS, {"tl.where(i > 9, x, tl.to_tensor(x))": "x"})
    if hasattr(tl, "squeeze"):
        yield from each(
            SOME,
            {
                "tl.squeeze(tl.unsqueeze(x, 0), 0)": "x",
                "tl.cat(x, y, dim=1)": "np.hstack([x, y])",
            },
        )
        yield from each(
            ("int32", "float32"),
            {
                "tl.expect_zero(x, i < 0)": "x",
                "tl.atomic_store(p + i, x); tl.debug_barrier(); tl.atomic_load(p + i)": "x",
            },
        )


def control():
    yield from each(
        ("int8", "uint32", "int64", "bfloat16", "float32"),
        {
            "looped(x, tl.sum(i) % 5, 9, 2)": None,
            "looped(x, 3, tl.sum(i) % 5, -1)": None,
            "looped(x, tl.sum(i).to(tl.int64) % 5, 4, 1)": None,
            "halved(x, tl.sum(i))": None,
            "unrolled(x)": None,
            "n = 3; x * n": None,
            "n: tl.constexpr = 3; x * n": "x * 3",
            "x * three()": None,
            "x * (2 if tl.sum(i) > 0 else 3)": None,
            "x += 1; x": "x + 1",
            "n = 2**31 - 1; x + (n + 1)": None,
            "min(x, y, z)": None,
            "x if tl.sum(i) else y": "x",
        },
        data="tame",
    )


def randomness():
    yield from each(
        ("int32", "uint32"),
        {
            "tl.randint(7, x)": None,
            "tl.randint4x(2**40 + 3, x)[3]": None,
            "tl.rand(7, x)": None,
            "tl.rand4x(7, x)[2]": None,
            "tl.uint_to_uniform_float(x)": None,
            "tl.philox(5, x, y, z, x)[1]": None,
        },
    )
    yield from each(("uint32", "uint64"), {"tl.philox_impl(x, y, z, x, y, z)[0]": None})
    yield from each(
        ("uint32",),
        {
            "tl.randn(7, x)": None,
            "tl.randn4x(7, x)[3]": None,
            "tl.pair_uniform_to_normal(tl.rand(1, x), tl.rand(2, x))[0]": None,
        },
        approximate=True,
    )


def memory():
    stored, then = (
        "tl.store(p + i, x); tl.debug_barrier(); ",
        "; tl.debug_barrier(); tl.load(p + i)",
    )
    yield from each(
        EVERY,
        {
            stored + "tl.load(p + 63 - i)": "x.ravel()[::-1]",
            stored + "tl.load(p + i, i % 3 == 0, y)": "np.where(i % 3 == 0, x, y)",
            stored + "tl.store(p + i, y, i > 40)" + then: "np.where(i > 40, y, x)",
        },
    )
    yield from each(
        FLOATS + FP8,
        {
            stored + "tl.load(p + i, i < 9, -2.5)": "np.where(i < 9, x, -2.5)",
            "tl.store(p + i, i * 0.37)" + then: None,
        },
    )
    for name, dtypes, oracle in (
        ("add", WORDS + FLOATS, "flushed(flushed(x) + flushed(y))"),
        ("max", WORDS + WIDE_FLOATS, None),
        ("min", WORDS + WIDE_FLOATS, None),
        ("and", WORDS, "x & y"),
        ("or", WORDS, "x | y"),
        ("xor", WORDS, "x ^ y"),
        ("xchg", WORDS + WIDE_FLOATS, "y"),
    ):
        yield from each(
            dtypes,
            {
                f"{stored}tl.atomic_{name}(p + i, y){then}": oracle,
                f"{stored}tl.where(i > 9, tl.atomic_{name}(p + i, y, i > 9), z)": (
                    "np.where(i > 9, x, z)"
                ),
            },
        )
    yield from each(
        WORDS + FLOATS,
        {
            stored
            + "tl.atomic_add(p + i // 4, y)"
            + then: "x.ravel() + np.pad(y.reshape(16, 4).sum(1), (0, 48))",
        },
        data="whole",
    )
    yield from each(
        ("int16", *WORDS, *FLOATS),
        {
            stored + "tl.atomic_cas(p + i, y, z)" + then: "np.where(x == y, z, x)",
        },
        data="whole",
    )
    made = stored + "d = tl.make_tensor_descriptor(p, [3, 16], [16, 1], [4, 16]); "
    yield from each(
        ("uint8", "int32", "bfloat16", "float32"),
        {
            made + "tl.load_tensor_descriptor(d, [1, 0])": "np.vstack([x[1:3], 0 * i[:2]])",
            made + "d.load([-1, 0])": "np.vstack([0 * i[:1], x[:3]])",
        },
    )
    made = "d = tl.make_tensor_descriptor(p, [4, 16], [16, 1], [4, 16]); "
    made += "tl.store_tensor_descriptor(d, [0, 0], x); "
    yield from each(
        ("int32", "bfloat16", "float16"),
        {
            made + "d.atomic_add([0, 0], y); d.load([0, 0])": "x + y",
            made + "d.atomic_max([0, 0], y); d.load([0, 0])": "larger(x, y)",
        },
        data="whole",
    )
    if tl.make_block_ptr.__doc__ and "removed" not in tl.make_block_ptr.__doc__:
        made = stored + "b = tl.make_block_ptr(p, (3, 12), (16, 1), (0, 0), (4, 16), (1, 0)); "
        yield from each(
            ("bfloat16", "float32", "float8e4nv"),
            {
                made
                + "tl.load(tl.advance(b, (1, 0)), boundary_check=(0, 1), padding_option='nan')": (
                    "np.pad(x[1:3, :12], ((0, 2), (0, 4)), constant_values=np.nan)"
                ),
            },
        )


def dots():
    whole = {"tl.dot(x, y.T)": "x @ y.T + 0"}
    yield from each(("int8", *FLOATS, *FP8), whole, data="whole", shape=(16, 32))
    yield from each(
        ("float16", "bfloat16", "float32", *FP8),
        {"tl.dot(x, y.T)": None},
        data="tame",
        shape=(16, 32),
    )
    yield from each(
        ("float32",),
        {
            f"tl.dot(x, y.T, input_precision='{precision}')": "x @ y.T"
            for precision in ("ieee", "tf32x3", "bf16x3", "bf16x6")
        },
        data="tame",
        approximate=True,
        shape=(16, 32),
    )
    yield from each(
        FP8[:1],
        {
            "s = tl.full([16, 1], 128, tl.uint8); "
            "tl.dot_scaled(x, s, 'e4m3', y.T, s, 'e4m3')": "4 * x @ y.T + 0",
        },
        data="whole",
        shape=(16, 32),
    )


def assembly():
    def asm(text, constraints, args, dtype, pack=1):
        operands = f"[{args}], tl.{dtype}, True, {pack}"
        return f"tl.inline_asm_elementwise('{text}', '{constraints}', {operands})"

    for target, name in (("float8e4nv", "e4m3x2"), ("float8e5", "e5m2x2")):
        yield from each(
            ("float32",),
            {
                asm(
                    f"cvt.rn.satfinite.{name}.f32 $0, $2, $1;", "=h,r,r", "x", target, 2
                ): "converted(x)",
            },
        )
        yield from each(
            (target,), {asm(f"cvt.rn.f16x2.{name} $0, $1;", "=r,h", "x", "float16", 2): "x"}
        )
    yield from each(
        ("float32",),
        {
            asm("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", "x", "bfloat16", 2): "x",
            asm("cvt.rz.relu.satfinite.f16.f32 $0, $1;", "=h,r", "x", "float16"): None,
            asm("cvt.rna.tf32.f32 $0, $1;", "=r,r", "tl.clamp(x, -1e30, 1e20)", "float32"): None,
            asm(
                "cvt.rni.s32.f32 $0, $1;", "=r,r", "x", "int32"
            ): "np.rint(np.nan_to_num(x)).clip(-2**31, 2**31 - 1)",
            asm(
                "max.NaN.xorsign.abs.f32 $0, $1, $2;", "=r,r,r", "x, y", "float32"
            ): "np.maximum(abs(x), abs(y)) * np.copysign(1, x) * np.copysign(1, y)",
            **{
                asm(f"{op}.f32 $0, $1, $2;", "=f,f,f", "x, y", "float32"): oracle
                for op, oracle in (
                    ("add.rn", "x + y"),
                    ("add.rm", None),
                    ("sub.rz.ftz", None),
                    ("mul.rp", None),
                    ("mul.rn.sat", "np.nan_to_num(x * y).clip(0, 1) + 0"),
                    ("div.rn", "x / y"),
                    ("max", "larger(x, y)"),
                )
            },
        },
    )
    yield from each(
        ("float32",),
        {
            asm(f"{op}.f32 $0, $1;", "=f,f", "x", "float32"): oracle
            for op, oracle in (
                ("ex2.approx.ftz", "2**x"),
                ("lg2.approx", "np.log2(x)"),
                ("rcp.approx.ftz", "1 / x"),
                ("rsqrt.approx", "x**-0.5"),
            )
        },
        data="tame",
        approximate=True,
    )
    yield from each(
        ("bfloat16",),
        {
            asm(
                "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", "x, y, z", "bfloat16", 2
            ): "fused(x, y, z)",
        },
    )
    yield from each(
        ("uint32",),
        {
            asm("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", "x, y, z", "uint32"): None,
            asm(
                "lop3.b32 $0, $1, $2, $3, 0xCA;", "=r,r,r,r", "x, y, z", "uint32"
            ): "x & y | ~x & z",
            asm(
                "shf.r.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", "x, y, z", "uint32"
            ): "(y << 32 | x) >> (z & 31)",
            asm(
                "{.reg .pred p; setp.lt.s32 p, $1, $2; selp.b32 $0, $1, $3, p;}",
                "=r,r,r,r",
                "x, y, z",
                "uint32",
            ): "np.where((x ^ 2**31) < (y ^ 2**31), x, z)",
        },
    )


def library():
    """Every function of libdevice, with each of its signatures."""
    exact = (
        r"_r[nzud]$|_as_|^(fma|fmod|floor|ceil|trunc|(ll)?r(int|ound)|i?logb|nextafter|remainder)$"
    )
    with open(libdevice.__file__) as file:
        definitions = re.findall(r"def (\w+)\((.*?)(?=\ndef |\Z)", file.read(), re.S)
    for name, body in definitions:
        for operands in re.findall(r"\(((?:core.dtype\(\"\w+\"\),?\s*)+)\):", body):
            dtypes = [x.replace("fp", "float") for x in re.findall(r'"(\w+)"', operands)]
            source = f"libdevice.{name}({', '.join('xyzx'[: len(dtypes)])})"
            if (re.search(exact, name) and name != "rsqrt_rn") or not set(dtypes) & {*FLOATS}:
                yield from each([(*dtypes, dtypes[0])[:3]], {source: None})
            else:
                if dtypes[-1] == "float32" and not re.match(r"fast_|[jy][01n]", name):
                    yield from each([(*dtypes, dtypes[0])[:3]], {source: None}, approximate=True)
                options = {"data": "tame", "approximate": True}
                yield from each(
                    [(*dtypes, dtypes[0])[:3]], {source: _meaning(name, dtypes)}, **options
                )


def _meaning(name, dtypes):
    """For the functions that mpmath has."""
    renamed = {
        "j0": "besselj', 0", "j1": "besselj', 1", "y0": "bessely', 0", "y1": "bessely', 1",
        "cyl_bessel_i0": "besseli', 0", "cyl_bessel_i1": "besseli', 1", "tgamma": "gamma'",
        "normcdf": "ncdf'", "pow": "power'",
    }  # fmt: skip
    same = r"a?(sin|cos|tan)h?|(sin|cos)pi|exp(m1)?|log(10|1p)?|erfc?|atan2|hypot|sqrt"
    function = renamed.get(name, f"{name}'" if re.fullmatch(same, name) else None)
    return function and f"precise('{function}, {', '.join('xy'[: len(dtypes)])})"


def edges():
    """A draw of awkward values lacks some edges. These have all, and many pairs of them."""
    for group in (arithmetic, functions, casts, assembly, library):
        for case in group():
            if case.data == "awkward" and case.dtypes[0] in WIDE_FLOATS:
                yield replace(case, data="edges", shape=(16, 32))


GROUPS = (
    arithmetic, functions, casts, reductions, shapes, control, randomness, memory, dots, assembly,
    library, edges,
)  # fmt: skip
CASES = list({case.name: case for group in GROUPS for case in group()}.values())
