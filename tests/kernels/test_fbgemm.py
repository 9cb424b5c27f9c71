"""These run on a Hopper GPU if there is one, and otherwise in the simulator."""

import pytest
import torch

from fp8lab import compare, reference
from fp8lab.kernels import fbgemm
from fp8lab.reference import Quantized

from ..matmuls import assert_emulated, uneven


def quantized(rng, shape, device):
    return fbgemm.quantize_fp8_row(torch.tensor(uneven(rng, shape), device=device).bfloat16())


def wrapped(codes, descale):
    return Quantized(codes, descale[..., None], "e4m3", -1)


def by_definition(x, cap=torch.inf):
    x = x.cpu().float()
    amax = x.abs().amax(-1).clamp(1e-12, cap)
    scale = torch.full_like(amax, 448) / amax
    return (x * scale[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn), 1 / scale


def assert_same(got, wanted):
    assert torch.equal(got[0].cpu().float(), wanted[0].float())
    assert torch.equal(got[1].cpu(), wanted[1])


@pytest.mark.parametrize("shape", [(7,), (5, 100), (2, 3, 48), (2, 9000)])
def test_rows_are_quantized_by_fbgemms_rule(shape, device, rng):
    x = torch.tensor(uneven(rng, shape), device=device).bfloat16()
    assert_same(fbgemm.quantize_fp8_row(x), by_definition(x))
    for cap in (1.5, torch.tensor([1.5], device=device)):
        assert_same(fbgemm.quantize_fp8_row(x, cap), by_definition(x, 1.5))


def test_rows_that_are_zero_invalid_padded_or_nan(device, rng):
    x = torch.tensor(uneven(rng, (3, 20, 4)), device=device).mT
    x[0, 0], x[0, 3], x[1] = 0, torch.nan, torch.inf
    counts = torch.tensor([3, 0, 9], device=device)
    codes, descale = fbgemm.quantize_fp8_row(x, None, counts, align_rows_to=16)
    padded = torch.nn.functional.pad(x.nan_to_num(0, 0), (0, 12))
    assert_same((codes, descale), by_definition(padded))
    assert fbgemm.quantize_fp8_row(x[0])[1].isnan().tolist() == [False, False, False, True]


def test_stacked_and_dynamic(device, rng):
    WQ, w_scale = quantized(rng, (3, 24, 272), device)
    sizes, fast = torch.tensor([7, 0, 13], device=device), {"accumulator": "fast"}
    XQ, x_scale = quantized(rng, (20, 272), device)
    out = fbgemm.f8f8bf16_rowwise_grouped_stacked(XQ, WQ, x_scale, w_scale, sizes)
    operands = wrapped(XQ, x_scale), wrapped(WQ, w_scale)
    assert_emulated(out, reference.grouped_matmul(*operands, group_sizes=sizes, **fast)["out"])

    XQ, x_scale = quantized(rng, (3, 16, 272), device)
    operands = wrapped(XQ, x_scale), wrapped(WQ, w_scale)
    for zeroing, padding in ((True, "zero"), (False, "ignore")):
        out = fbgemm.f8f8bf16_rowwise_grouped_dynamic(
            XQ, WQ, x_scale.flatten(), w_scale, sizes, zeroing
        )
        expected = reference.grouped_matmul(*operands, valid_rows=sizes, padding=padding, **fast)
        assert_emulated(out, expected["out"])


def test_lists(device, rng):
    x = [quantized(rng, shape, device) for shape in ((5, 272), (9, 32))]
    w = [quantized(rng, shape, device) for shape in ((16, 272), (48, 32))]
    (XQ, x_scale), (WQ, w_scale) = zip(*x, strict=True), zip(*w, strict=True)
    outs = fbgemm.f8f8bf16_rowwise_grouped(XQ, WQ, x_scale, w_scale)
    a, b = ([wrapped(*pair) for pair in pairs] for pairs in (x, w))
    compare(outs, reference.grouped_matmul(a, b, accumulator="fast")).check()


def test_quantizing_and_multiplying_is_one_graph_under_torch_compile(device, rng):
    def experts(x, WQ, w_scale, sizes):
        XQ, x_scale = fbgemm.quantize_fp8_row(x, 3.0, sizes)
        return fbgemm.f8f8bf16_rowwise_grouped_dynamic(XQ, WQ, x_scale, w_scale, sizes)

    x, sizes = torch.randn(2, 6, 32, device=device), torch.tensor([6, 2], device=device)
    inputs = x, *quantized(rng, (2, 16, 32), device), sizes
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(experts, fullgraph=True, backend=backend)
    assert torch.equal(compiled(*inputs), experts(*inputs))


def test_errors_use_fbgemms_names():
    XQ, WQ = (torch.zeros(shape).to(torch.float8_e4m3fn) for shape in ((6, 16), (2, 4, 16)))
    stacked, sizes = fbgemm.f8f8bf16_rowwise_grouped_stacked, torch.tensor([3, 3])
    with pytest.raises(ValueError, match=r"w_scale must have shape \(2, 4\)"):
        stacked(XQ, WQ, torch.ones(6), torch.ones(4, 2), sizes)
    with pytest.raises(ValueError, match=r"M_sizes must have shape \(2,\)"):
        stacked(XQ, WQ, torch.ones(6), torch.ones(2, 4), sizes[:1])
    with pytest.raises(TypeError, match="XQ must be a torch tensor of float8"):
        stacked(XQ.float(), WQ, torch.ones(6), torch.ones(2, 4), sizes)
    with pytest.raises(ValueError, match="scale_ub must be positive"):
        fbgemm.quantize_fp8_row(torch.ones(4), 0.0)
    with pytest.raises(ValueError, match="zero_start_index_M must have shape"):
        fbgemm.quantize_fp8_row(torch.ones(3, 4, 4), None, sizes)
