"""Features of Triton that users' kernels rely on."""

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language import exp2
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8lab import simulate
from fp8lab.sim import SimulationError

from ..recordings import cases, programs

HALF = tl.constexpr(0.5)


@triton.jit
def apply(x, out, FUNCTION: tl.constexpr):
    at = tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, FUNCTION(tl.load(x + at)))


def applied(function, x):
    out = torch.empty_like(x)
    with simulate():
        apply[1,](x, out, function)
    return out


@pytest.fixture
def x(rng):
    return torch.tensor(rng.standard_normal((8, 16)), dtype=torch.float32)


@pytest.mark.parametrize(
    ("dtype", "twin"),
    [(tl.float8e4b8, ml_dtypes.float8_e4m3fnuz), (tl.float8e5b16, ml_dtypes.float8_e5m2fnuz)],
)
def test_fnuz_casts_equal_ml_dtypes_and_saturate(dtype, twin):
    values = cases.cast_inputs()
    codes, back = torch.empty(len(values), dtype=torch.uint8), torch.empty(len(values))
    with simulate():
        grid, typed = (len(values) // 2**16,), triton.reinterpret(codes, dtype)
        programs.cast[grid](torch.tensor(values), typed, len(values), "rtne", 2**16)
        programs.cast[grid](typed, back, len(values), None, 2**16)
    top = float(ml_dtypes.finfo(twin).max)
    with np.errstate(invalid="ignore"):
        wanted = np.clip(values, -top, top).astype(twin)
    np.testing.assert_array_equal(codes, wanted.view(np.uint8))
    np.testing.assert_array_equal(back, wanted.astype(np.float32))


def test_methods_and_the_standard_library(x):
    @triton.jit
    def function(x):
        rows = x.max(1) + x.abs().min(1) + x.argmax(1) + x.sigmoid().sum(1)
        return rows[:, None] + x.cumsum(1) + tl.clamp(x, -HALF, HALF.value) + tl.flip(x, 1)

    rows = x.amax(1) + x.abs().amin(1) + x.argmax(1) + x.sigmoid().sum(1)
    wanted = rows[:, None] + x.cumsum(1) + x.clamp(-0.5, 0.5) + x.flip(1)
    torch.testing.assert_close(applied(function, x), wanted)


def test_bf16_reductions(x):
    @triton.jit
    def function(x):
        return x.sum(1, keep_dims=True) + x.max(1, keep_dims=True).to(tl.bfloat16) + 0 * x

    x = (8 * x).round().bfloat16()
    assert torch.equal(applied(function, x), (x.sum(1, True) + x.amax(1, True)).expand_as(x))


def test_names_imported_one_by_one_closures_and_libdevice(x):
    offset = tl.constexpr(2.0)

    @triton.jit
    def function(x):
        return exp2(x) + tanh(x) + libdevice.pow(tl.abs(x), offset)

    torch.testing.assert_close(applied(function, x), x.exp2() + x.tanh() + x**2)


def test_and_or_min_and_max_go_element_by_element(x):
    @triton.jit
    def function(x):
        return tl.where((x > 0 and x < 1) or x < -1, min(x, 0.5), max(x, -0.5))

    inside = ((x > 0) & (x < 1)) | (x < -1)
    assert torch.equal(
        applied(function, x), torch.where(inside, x.clamp(max=0.5), x.clamp(min=-0.5))
    )


def test_loops_with_run_time_bounds_count_in_32_bits():
    @triton.jit
    def kernel(out, stop, factor):
        total = tl.zeros([], tl.int64)
        for i in tl.range(tl.program_id(0), stop, 2, num_stages=3):
            total += i.to(tl.int64) * factor + i * factor  # the second product wraps, as on a GPU
        tl.store(out + tl.program_id(0), total)

    out = torch.zeros(2, dtype=torch.int64)
    with simulate():
        kernel[lambda arguments: (arguments["stop"] - 2,)](out, 4, factor=2**30)
    assert out.tolist() == [2**31 - 2**31, 2 * 2**30 + 3 * 2**30 - 2**30]


def test_tensor_descriptors_from_the_host_and_the_device(x):
    @triton.jit
    def kernel(source, target, rows):
        tiles = tl.make_tensor_descriptor(target, [rows, 16], [16, 1], [4, 16])
        row = tl.program_id(0) * 4
        tiles.store([row, 0], source.load([row + 3, 0]))
        tiles.atomic_add([row, 0], tl.full([4, 16], 1, tl.bfloat16))

    x = x.bfloat16()
    out = torch.full_like(x, 7)
    with simulate():
        kernel[2,](TensorDescriptor.from_tensor(x, [4, 16]), out, 7)
    assert torch.equal(out, torch.cat([x[3:] + 1, torch.ones(2, 16), torch.full((1, 16), 7)]))


def test_autotune_takes_the_first_config_and_leaves_its_cache_alone():
    hooked = []
    configs = [triton.Config({"BLOCK": n}, pre_hook=hooked.append) for n in (4, 8)]
    with simulate():

        @triton.autotune(configs, key=["count"])
        @triton.heuristics({"TWICE": lambda arguments: 2 * arguments["BLOCK"]})
        @triton.jit
        def kernel(out, count, BLOCK: tl.constexpr, TWICE: tl.constexpr):
            tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), TWICE)

        out = torch.zeros(8, dtype=torch.int32)
        kernel[lambda arguments: (8 // arguments["BLOCK"],)](out, 8)
    assert out.tolist() == [8] * 8
    assert [arguments["BLOCK"] for arguments in hooked] == [4]
    assert not kernel.cache


def test_pointers_made_from_integers(x):
    @triton.jit
    def kernel(table, out):
        tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32)) + 5))

    out = torch.zeros(1)
    with simulate():
        kernel[1,](torch.tensor([x.data_ptr()]), out)
    assert out == x[0, 5]


def test_an_access_out_of_bounds_is_an_error_and_not_a_crash():
    with simulate(), pytest.raises(SimulationError, match=r"cast, program \(0, 0, 0\): 2 of the 6"):
        programs.cast[1,](torch.ones(8), torch.ones(4).half(), 6, "rtne", 8)


def test_what_cannot_run_says_so(x):
    @triton.jit
    def directed(x):
        return libdevice.add_rz(x.to(tl.float64), x.to(tl.float64))

    with pytest.raises(
        SimulationError, match=r"apply uses .* __nv_dadd_rz, which simulate.. cannot"
    ):
        applied(directed, x)


def test_plans_tell_apart_constants_that_python_equates(x):
    @triton.jit
    def function(x):
        mask = x > 0
        return (mask + True) + 10 * (mask + 1) + 100 * ((mask + 1.0) / 2)

    assert torch.equal(applied(function, x), torch.where(x > 0, 120.0, 61.0))
