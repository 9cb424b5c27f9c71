"""These run on a Hopper GPU if there is one, and otherwise in the simulator."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from fp8lab import compare, compare_kernel, kernels, reference
from fp8lab.reference import Quantized

from ..matmuls import SCALINGS, assert_emulated, on_device, operands, uneven

with_amax = partial(kernels.scaled_matmul, return_amax=True)


def check(a, b, **options):
    out, amax = with_amax(a, b, **options)
    expected = reference.scaled_matmul(a, b, **options)
    compare((out, amax), expected).check()
    if options.get("activation") in (None, "relu"):
        assert_emulated(out, expected["out"])
        assert_emulated(amax, expected["amax"])
    return out, amax


@pytest.mark.parametrize("accumulator", ["promoted", "fast"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_every_scaling_gives_the_emulated_bits(scaling, accumulator, device, rng):
    a, b = operands(rng, (140, 300), (150, 300), scaling, device)
    check(a, b, accumulator=accumulator, out_format="fp32")


@pytest.mark.parametrize("formats", [("e4m3", "e5m2"), ("e5m2", "e4m3"), ("e5m2", "e5m2")])
def test_mixed_formats(formats, device, rng):
    out, _ = check(*operands(rng, (50, 256), (48, 256), "row", device, formats))
    assert out.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 5, 7), (1, 260, 16), (257, 1, 129), (1100, 9, 33)]
)
@pytest.mark.parametrize("scaling", ["tensor", "1x128 with 128x128"])
def test_any_shape(shape, scaling, device, rng):
    m, n, k = shape
    check(*operands(rng, (m, k), (n, k), scaling, device))


@pytest.mark.parametrize("shape", [(0, 4, 16), (4, 0, 16), (4, 5, 0)])
@pytest.mark.parametrize("scaling", ["row", "mx"])
def test_an_empty_axis(shape, scaling, device, rng):
    m, n, k = shape
    bias = torch.arange(n, device=device).float()
    out, amax = with_amax(*operands(rng, (m, k), (n, k), scaling, device), bias=bias)
    assert torch.equal(out.float(), bias.expand(m, n))
    assert amax.item() == (n - 1 if m * n else 0)


@pytest.mark.parametrize(
    ("activation", "out_format", "scaling", "accumulator"),
    [
        (None, "e4m3", "tensor", "fast"),
        ("relu", "e5m2", "row", "promoted"),
        ("relu", "fp16", "1x128 with 128x128", "promoted"),
        ("gelu", "e4m3", "row", "promoted"),
        ("gelu", "fp32", "mx", "promoted"),
        ("gelu_tanh", "e4m3", "tensor", "fast"),
        ("gelu_tanh", "bf16", "row", "promoted"),
    ],
)
def test_the_fused_epilogue(activation, out_format, scaling, accumulator, device, rng):
    a, b = operands(rng, (70, 160), (144, 160), scaling, device)
    a = a if a.scale_format else replace(a, descale=a.descale / 16)
    bias = torch.tensor(rng.standard_normal(144), device=device).bfloat16()
    out, amax = check(
        a, b, bias=bias, activation=activation, out_format=out_format, accumulator=accumulator,
        out_scale=torch.tensor([100.0], device=device),
    )  # fmt: skip
    if out_format == "e4m3":
        assert 100 * amax > 448
        assert out.float().max() == 448


@pytest.mark.parametrize(("activation", "form"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_gelu_is_as_exact_as_float32(activation, form, device):
    x = torch.cat([torch.linspace(-20, 20, 1017), torch.tensor([-1e30, -1e4, 0, 1e-9, 1e4, 1e30])])
    x = torch.cat([x, torch.tensor([torch.nan])]).to(device)
    zeros = torch.zeros(len(x), 16, device=device).to(torch.float8_e4m3fn)
    out = kernels.scaled_matmul(zeros[:1], zeros, bias=x, activation=activation, out_format="fp32")
    exact = torch.nn.functional.gelu(x.double(), approximate=form)
    assert ((out[0] - exact).abs() <= 4e-7 * x.abs())[:-1].all()
    assert not out[0, x < -17].any()
    assert out[0, -1].isnan()


def test_rows_past_the_end_do_not_reach_the_amax(device):
    a = torch.full((3, 16), -1.0, device=device).to(torch.float8_e4m3fn)
    _, amax = with_amax(a, a, bias=torch.full((3,), -17.0, device=device), out_scale=0.5)
    assert amax.item() == 1


@pytest.mark.parametrize("out_format", ["bf16", "e4m3"])
@pytest.mark.parametrize("scaling", ["row", "mx"])
def test_a_nan_reaches_its_row_and_the_amax(scaling, out_format, device, rng):
    x, y = uneven(rng, (2, 20, 64))
    x[3, 40], x[5] = np.nan, 0
    a, b = (
        on_device(reference.quantize(v, "e4m3", **SCALINGS[scaling][0]), device) for v in (x, y)
    )
    out, amax = check(a, b, activation="relu", out_format=out_format)
    assert out.float().isnan().all(1).nonzero().tolist() == [[3]]
    assert amax.isnan()


def test_fp16_overflows_to_inf(device, rng):
    a, b = operands(rng, (20, 64), (24, 64), "row", device)
    out, _ = check(a, b, out_format="fp16", out_scale=4096.0)
    assert out.isinf().any()


def test_operands_in_any_layout(device, rng):
    a, b = operands(rng, (40, 256), (48, 256), "1x128 with 1x128", device)
    wanted = kernels.scaled_matmul(a, b)
    wider = torch.full((40, 304), 0x7F, dtype=torch.uint8, device=device)
    for start in (16, 3):
        wider[:, start : start + 256] = a.codes.view(torch.uint8)
        inside = replace(a, codes=wider[:, start : start + 256])
        assert torch.equal(kernels.scaled_matmul(inside, b), wanted)
    turned = replace(b, codes=b.codes.T.contiguous().T, descale=b.descale.T.contiguous().T)
    assert torch.equal(kernels.scaled_matmul(a, turned), wanted)


def test_descales_in_any_form(device, rng):
    a, b = operands(rng, (40, 160), (130, 160), "mx")
    check(on_device(a.swizzled(), device), on_device(b.swizzled(), device))
    a, b = on_device(a, device), on_device(b, device)
    check(replace(a, descale=a.descale.view(torch.float8_e8m0fnu)), replace(b, tensor_descale=0.5))
    by_row = torch.rand(130, 1, device=device).bfloat16()
    check(Quantized(a.codes, 0.25, "e4m3"), Quantized(b.codes, by_row, "e4m3", (1, 160)))
    check(a, b.codes)


def test_compare_kernel_takes_the_kernel_as_it_is(device, rng):
    a, b = operands(rng, (30, 2048), (40, 2048), "row", device)
    options = {"bias": torch.ones(40, device=device), "activation": "relu", "out_format": "fp32"}
    compare_kernel(reference.scaled_matmul, with_amax, a, b, **options).check()
    fast = partial(kernels.scaled_matmul, accumulator="fast")
    report = compare_kernel(reference.scaled_matmul, fast, a, b, **options)
    assert (report.verdict, report.findings[0].kind) == ("convention", "accumulator")


def test_it_is_one_graph_under_torch_compile(device, rng):
    def layer(a, b, bias):
        options = {"activation": "gelu", "out_format": "e4m3", "out_scale": 2.0}
        out, amax = kernels.scaled_matmul(a, b, bias=bias, return_amax=True, **options)
        return out.float(), amax + 1

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for rows, scaling in ((20, "row"), (33, "row"), (47, "row"), (20, "mx")):
        inputs = *operands(rng, (rows, 64), (32, 64), scaling, device), torch.ones(32).to(device)
        assert all(map(torch.equal, compiled(*inputs), layer(*inputs)))


def test_quantizing_joins_the_graph(device, rng):
    def layer(x, w):
        a, turned = kernels.quantize(x, "e4m3", block=32, rule="mx_rceil", transposed=True)
        return kernels.scaled_matmul(a, kernels.quantize(w, "e5m2")), turned.codes.float()

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for rows in (20, 33):
        inputs = [torch.tensor(uneven(rng, (n, 64)), device=device) for n in (rows, 16)]
        assert all(map(torch.equal, compiled(*inputs), layer(*inputs)))


@pytest.mark.parametrize(
    ("trained", "compiled"), [("x", False), ("w", False), ("bias", False), ("x", True)]
)
def test_a_backward_pass_that_reaches_a_kernel_raises(trained, compiled, device):
    def layer(x, w, bias):
        a, b = (kernels.quantize(y, "e4m3", block=-1) for y in (x, w))
        return x + kernels.scaled_matmul(a, b, bias=bias)

    shapes = {"x": (16, 16), "w": (16, 16), "bias": (16,)}
    inputs = [torch.ones(shapes[n], device=device, requires_grad=n == trained) for n in shapes]
    backend = "inductor" if device == "cuda" else "aot_eager"
    run = torch.compile(layer, fullgraph=True, backend=backend) if compiled else layer
    for _ in range(3):  # a replay must not lose the error
        out = run(*inputs)
        assert (out == 18).all()
        with pytest.raises(RuntimeError, match=r"kernels.(quantize|scaled_matmul) has no gradient"):
            out.sum().backward()


def test_a_cast_does_not_drop_the_gradient(device):
    x = torch.ones(4, 16, device=device, requires_grad=True)
    cast = kernels.quantize(x, "e4m3")
    assert not cast.descale.requires_grad
    with pytest.raises(RuntimeError, match="quantize has no gradient"):
        (x + cast.codes.float()).sum().backward()


CODES = torch.zeros(4, 64).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (
            {"a": torch.zeros(4, 64)},
            TypeError,
            "a must be a Quantized, or a torch tensor of float8",
        ),
        ({"a": reference.quantize(np.ones((4, 64)), "e4m3")}, TypeError, "a must hold its codes"),
        ({"a": CODES[None]}, ValueError, r"a must have shape \(M, K\)"),
        ({"b": CODES.T}, ValueError, r"b must have shape \(N, 64\)"),
        ({"b": CODES.to("meta")}, ValueError, "b must be on the first operand's device"),
        ({"b": Quantized(CODES, torch.ones((), device="meta"), "e4m3")}, ValueError, "b.descale"),
        ({"b": Quantized(CODES, torch.ones(4, 4), "e4m3", 16)}, ValueError, "multiple of 32"),
        ({"b": Quantized(CODES.view(torch.uint8), 1.0, "e4m3fnuz")}, ValueError, "e4m3 or e5m2"),
        ({"b": Quantized(CODES.float().int(), 1.0, "e4m3")}, TypeError, "b.codes must have 8-bit"),
        ({"bias": torch.ones(5)}, ValueError, r"bias must have shape \(4,\)"),
        ({"bias": torch.ones(4, device="meta")}, ValueError, "bias must be on"),
        ({"out_scale": torch.ones(4)}, ValueError, "out_scale must be one number"),
        ({"activation": "silu"}, ValueError, "activation must be one of"),
        ({"accumulator": True}, ValueError, "accumulator must be one of"),
        ({"out_format": "e2m1"}, ValueError, "out_format must be one of"),
        ({}, RuntimeError, "scaled_matmul is a GPU kernel"),
    ],
)
def test_bad_arguments_are_named(changes, error, words):
    with pytest.raises(error, match=words):
        kernels.scaled_matmul(**{"a": CODES, "b": CODES} | changes)
