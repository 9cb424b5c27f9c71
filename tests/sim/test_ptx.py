"""Inline PTX that a Hopper GPU lacks, PTX with rounding switched off, and what is refused. The
generated kernels have the rest."""

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from fp8lab import compare_kernel, simulate
from fp8lab.sim import SimulationError


@triton.jit
def assembly(x, y, out, TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr):
    at = tl.arange(0, 256)
    operands = [tl.load(x + at), tl.load(y + at)]
    dtype: tl.constexpr = out.dtype.element_ty
    tl.store(out + at, tl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, dtype, True, PACK))


def assembled(text, x, y, dtype, constraints="=r,r,r", pack=1):
    out = torch.empty(256, dtype=dtype)
    with simulate():
        assembly[1,](torch.as_tensor(x), torch.as_tensor(y), out, text, constraints, pack)
    return out


X = np.arange(-128, 128, dtype=np.float32) / 16  # with every tie of e2m1, and values beyond 6


def test_fp4_casts_pack_the_first_operand_high_and_widen_again():
    pairs = [f"cvt.rn.satfinite.e2m1x2.f32 b{n}, ${n + 5}, ${n + 1};" for n in range(4)]
    text = (
        "{ .reg .b8 b<4>; // four bytes\n" + "\n".join(pairs) + " mov.b32 $0, {b0, b1, b2, b3}; }"
    )
    codes = assembled(text, X, X / -3, torch.uint8, "=r" + ",r" * 8, pack=4)
    low, high = (x.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn) for x in (X, X / -3))
    np.testing.assert_array_equal(codes, low.view(np.uint8) | high.view(np.uint8) << 4)

    text = "cvt.u8.u32 b, $1; cvt.rn.f16x2.e2m1x2 h, b; mov.b32 {_, u}, h; cvt.f32.f16 $0, u;"
    np.testing.assert_array_equal(assembled(text, codes, X, torch.float32), high.astype(float))


@pytest.mark.parametrize(("mode", "whole"), [("rp", np.ceil), ("rz", np.floor)])
def test_e8m0_scales(mode, whole):
    x = np.concatenate([np.abs(X[4:]) * 1e-3, np.float32([1e-39, 1, 3e38, np.nan])])
    text = f"cvt.{mode}.satfinite.ue8m0x2.f32 $0, 0.0, $1;"
    with np.errstate(divide="ignore"):
        wanted = np.nan_to_num((whole(np.log2(x, dtype=float)) + 127).clip(0, 254), nan=255)
    np.testing.assert_array_equal(assembled(text, x, x, torch.int16, "=h,r,r"), wanted)


def test_stochastic_rounding_adds_the_random_bits(rng):
    x, draws = np.float32(rng.standard_normal(256)), rng.integers(2**16, size=256, dtype=np.int32)
    got = assembled("cvt.rs.bf16x2.f32 $0, 0.0, $1, $2;", x, draws, torch.int32)
    np.testing.assert_array_equal(got, x.view(np.int32) + draws >> 16 & 0xFFFF)


def test_guards_and_approximations():
    text = "tanh.approx.f32 $0, $1; setp.gt.f32 p, $2, 0f00000000; @!p neg.f32 $0, $1;"
    got = assembled(text, X, X, torch.float32)
    np.testing.assert_allclose(got, np.where(X > 0, np.tanh(X), -X), rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "constraints", "words"),
    [
        ("mov.u32 $0, %tid.x;", "=r,r,r", "`mov.u32 .0, %tid.x`, which simulate.. cannot run"),
        ("ld.global.f32 $0, [$1];", "=r,r,r", "`ld.global"),
        ("bra end; end: mov.b32 $0, $1;", "=r,r,r", "`bra end`"),
        ("add.novel.f32 $0, $1, $2;", "=r,r,r", "`add.novel"),
        ("add.f32 $0, $1, $2, $2;", "=r,r,r", "`add.f32"),
        ("neg.f32 $0, $1, $2;", "=r,r,r", "`neg.f32"),
        ("and.b32 $0, $1, $2, $2;", "=r,r,r", "`and.b32"),
        ("v_rcp_f32 $0, $1", "=v,v,v", "`v_rcp_f32"),
        ("mov.b32 $0, $1;", "=r,r", "constraints must list 1 outputs and then 2 inputs"),
        ("setp.gt.f32 p, $1, 7.0; @p trap;", "=r,r,r", "traps"),
    ],
)
def test_the_rest_is_refused(text, constraints, words):
    with pytest.raises(SimulationError, match=words):
        assembled(text, X, X, torch.float32, constraints)


@triton.jit
def casting(x, out, factor, WAY: tl.constexpr):
    at = tl.arange(0, 256)
    y = tl.load(x + at).to(tl.float32) * factor
    if WAY == "fp4 and back":
        text: tl.constexpr = """cvt.rn.satfinite.e2m1x2.f32 b, 0.0, $1; cvt.rn.f16x2.e2m1x2 h, b;
            mov.b32 {l, u}, h; cvt.f32.f16 $0, l;"""
        y = tl.inline_asm_elementwise(text, "=f,f", [y], tl.float32, True, 1)
    elif WAY == "pairs":
        text: tl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
        y = tl.inline_asm_elementwise(text, "=h,f,f", [y], tl.float8e4nv, True, 2)
    else:
        text: tl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 h, 0.0, $1; cvt.u32.u16 $0, h;"
        y = tl.inline_asm_elementwise(text, "=r,f", [y], tl.int32, True, 1)
        y = (y % 256 if WAY == "arithmetic on codes" else y).to(tl.uint8)
        if WAY == "stored as bytes":
            out = out.to(tl.pointer_type(tl.uint8))
        else:
            y = y.to(tl.float8e4nv, bitcast=True)
    tl.store(out + at, y)


def checked(way, factor):
    def kernel(x):
        out = torch.empty_like(x, dtype=torch.float8_e4m3fn if "bytes" in way else torch.float32)
        casting[1,](x, out, factor, way)
        return out.float()

    x = torch.randn(256, generator=torch.Generator().manual_seed(0)).bfloat16()
    return compare_kernel(lambda x: x.float() * 1.1, kernel, x)


@pytest.mark.parametrize("way", ["fp4 and back", "pairs", "through integers", "stored as bytes"])
def test_a_cast_in_ptx_is_switched_off_like_any_other(way):
    sound = checked(way, 1.1)
    assert (sound.ok, sound.logic) == (True, "same")
    assert ("e2m1" if "fp4" in way else "e4m3") in {site.format for site in sound.roundings}
    assert checked(way, 1.102).logic == "different"


def test_codes_that_cannot_be_carried_are_not_taken_for_a_bug():
    report = checked("arithmetic on codes", 1.1)
    assert report.ok
    assert report.logic not in ("same", "different")
